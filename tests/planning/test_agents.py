"""What a job may ask of agents, models and secrets. No trial runs here."""

import json

import pytest

from tests.support.daemon import Site
from tests.support.tasks import Link, tar, task, tree, write

KEY = "sk-operator-0123456789"
CLAUDE = "anthropic/claude-sonnet-4-5"


@pytest.fixture(scope="module")
def desk(tmp_path_factory, postgres):
    with Site(tmp_path_factory.mktemp("desk"), postgres.new_database()) as site:
        env = {
            "OPENROUTER_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
            "OPENAI_HOST": "gateway.test/team",
            "GEMINI_API_KEY": KEY,
        }
        daemon = site.serve(slots=0, env=env)
        daemon.push({"a": task()}, "bench")
        daemon.submitter = daemon.client(site.run("keys", "create", "dispatcher").stdout.strip())
        yield daemon


def plan(client, **request):
    return client.post("/v1/jobs", json={"benchmark": "bench", "dry_run": True} | request)


def test_agents_are_listed_and_an_operators_file_adds_or_changes_one(desk):
    profiles = {
        "goose": 'extends = "goose"\nversion = "9"',
        "typo": 'command = "x"\nprovders = []',
        "loop": 'extends = "loop"',
    }
    write(desk.site.home, {f"agents/{name}.toml": text for name, text in profiles.items()})
    agents = {agent["name"]: agent for agent in desk.items("agents", limit=3)}
    assert {"claude-code", "codex", "goose", "mini-swe-agent", "nop", "oracle", "probe"} <= agents.keys()
    assert [name for name, agent in agents.items() if agent["default"]] == ["mini-swe-agent"]
    assert (agents["goose"]["version"], "max_turns" in agents["goose"]["options"]) == ("9", True)
    assert [name for name, agent in agents.items() if agent["problem"]] == ["loop", "typo"]
    assert (
        "typo.toml: provders: unknown key; did you mean 'providers'?" in plan(desk.http, agent="typo").json()["detail"]
    )


@pytest.mark.parametrize(
    ("asked", "provider", "name", "base_url"),
    [
        ({"model": CLAUDE}, "openrouter", CLAUDE, None),
        ({"model": CLAUDE, "secrets": {"ANTHROPIC_API_KEY": KEY}}, "anthropic", "claude-sonnet-4-5", None),
        ({"model": "deepseek/deepseek-chat"}, "openrouter", "deepseek/deepseek-chat", None),
        ({"model": f"openrouter/{CLAUDE}"}, "openrouter", CLAUDE, None),
        ({"model": "gpt-4.1"}, "openai", "gpt-4.1", "https://gateway.test/team/v1"),
        (
            {"model": "openai/qwen", "base_url": "http://vllm.test:8000/v1/"},
            "openai",
            "qwen",
            "http://vllm.test:8000/v1",
        ),
    ],
)
def test_the_pin_shows_which_provider_the_default_agent_goes_through(desk, asked, provider, name, base_url):
    pin = plan(desk.http, **asked).json()["pin"]
    assert (pin["agent"]["name"], pin["model"]) == (
        "mini-swe-agent",
        {"provider": provider, "name": name, "base_url": base_url},
    )


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({}, "mini-swe-agent needs a model"),
        ({"agent": "claude-code", "model": CLAUDE}, "give ANTHROPIC_API_KEY"),
        ({"agent": "codex", "model": CLAUDE}, "cannot use the provider 'anthropic'"),
        ({"model": "llama"}, "PROVIDER/NAME"),
        ({"model": "gpt-4.1", "agent_options": {"steplimit": 3}}, "did you mean 'step_limit'"),
        ({"model": "gpt-4.1", "agent_options": {"step_limit": "many"}}, "type integer"),
        ({"model": "gpt-4.1", "agent_options": {"version": "1; rm"}}, "exact version"),
        ({"model": "gpt-4.1", "base_url": "http://localhost:8000"}, "host.docker.internal"),
        ({"model": "gpt-4.1", "base_url": "https://me:hunter2@a.test"}, "cannot have a user"),
        ({"model": "gpt-4.1", "secrets": {"OPENAI_API_KEY": "two\nlines"}}, "one line"),
        ({"model": "openai/unheard-of", "max_cost_usd": 5}, "model_prices"),
        ({"model": "gemini-unheard-of", "max_trial_cost_usd": 5}, "model_prices"),
        ({"model": "gpt-4.1", "max_cost_usd": 1, "max_trial_cost_usd": 2}, "no trial could start"),
        ({"model": "gpt-4.1", "secret_refs": {"A": "absent"}}, "no secret 'absent'"),
        ({"model": "gpt-4.1", "skills": ["sha256:00"]}, "/v1/skills"),
        ({"model": "gpt-4.1", "allowed_hosts": ["https://a.test"]}, "no scheme or port"),
        (
            {"agent": "codex", "model": "gpt-4.1", "mcp_servers": [{"name": "s", "url": "http://a/sse"}]},
            "no sse transport",
        ),
        (
            {
                "agent_command": "x",
                "mcp_servers": [{"name": "s", "url": "http://a", "headers": {"x-api-key": "hunter2"}}],
            },
            "${VAR}",
        ),
        ({"agent_command": "x", "mcp_servers": [{"name": "s", "url": "http://me:hunter2@a"}]}, "${VAR}"),
        ({"agent_command": "x", "mcp_servers": [{"name": "s", "url": "http://a?token=${T:-hunter2}"}]}, "no default"),
        ({"model": "gpt-4.1", "secrets": {"OPENAI_HOST": "https://hunter2.test"}}, "part of the pin"),
        ({"agent": "probe-host", "agent_command": "id"}, "cannot replace"),
    ],
)
def test_a_job_that_could_not_run_as_asked_is_refused_with_its_cause(desk, asked, cause):
    response = plan(desk.http, **asked)
    assert (response.status_code, cause in response.json()["detail"], "hunter2" in response.text) == (
        422,
        True,
        False,
    ), response.text


def test_secrets_are_write_only_encrypted_and_an_admins_to_change(desk):
    assert desk.submitter.put("/v1/secrets/db", json={"value": "pass-0123456789"}).status_code == 403
    stored = desk.put("secrets/db", {"value": "pass-0123456789"})
    job = desk.post("jobs", {"benchmark": "bench", "model": "gpt-4.1", "secret_refs": {"DB": "db"}})
    assert (stored in desk.items("secrets"), job["secret_names"]) == (True, ["DB"])
    assert "0123456789" not in json.dumps([stored, job, desk.site.everything_stored()])
    assert [client.delete("/v1/secrets/db").status_code for client in (desk.submitter, desk.http, desk.http)] == [
        403,
        204,
        404,
    ]


def test_only_an_admin_can_send_a_stored_key_elsewhere_or_into_a_sandbox(desk):
    desk.put("secrets/closed", {"value": KEY})
    desk.put("secrets/OPENAI_API_KEY.team", {"value": KEY})
    desk.put("secrets/open", {"value": KEY, "exposable": True})
    elsewhere = {"model": "gpt-4.1", "base_url": "https://mine.test/v1"}
    guarded = [
        elsewhere,
        elsewhere | {"secret_refs": {"OPENAI_API_KEY": "closed"}},
        {"model": "gpt-4.1", "env": {"OPENAI_HOST": "https://mine.test"}},
        {"model": "gemini-2.5-pro", "env": {"GEMINI_API_BASE": "https://mine.test"}},
        {"model": "gpt-4.1", "secret_refs": {"OPENAI_API_KEY": "closed"}},
        {"agent": "oracle", "secret_refs": {"ANY": "closed"}},
        {"agent": "oracle", "secret_refs": {"ANY": "OPENAI_API_KEY"}},
    ]
    free = [
        {"model": "gemini-2.5-pro", "max_trial_cost_usd": 5},
        {"model": "gpt-4.1", "secret_refs": {"OPENAI_API_KEY": "OPENAI_API_KEY.team"}},
        {"model": "gpt-4.1", "base_url": "https://gateway.test/team/v1"},
        elsewhere | {"secrets": {"OPENAI_API_KEY": ""}},
        {"agent": "oracle", "secret_refs": {"ANY": "open"}},
    ]
    assert [plan(desk.submitter, **asked).status_code for asked in guarded + free] == [403] * 7 + [200] * 5
    assert [plan(desk.http, **asked).status_code for asked in guarded] == [200] * 7


def test_a_skills_digest_covers_what_the_agent_would_get(desk):
    text = "---\nname: tidy\ndescription: Use when: things are untidy\n---\nBe tidy.\n"
    (plain,) = desk.push_skills({"SKILL.md": text, "b": "same"})
    (other,) = desk.push_skills({"wrapped/x/SKILL.md": text, "wrapped/x/b": "same", "wrapped/x/evals/a": "left out"})
    (changed,) = desk.push_skills({"SKILL.md": text, "b": Link("SKILL.md")})
    assert (plain, plain["description"]) == (other, "Use when: things are untidy")
    assert "same name" in plan(desk.http, model="gpt-4.1", skills=[plain["digest"], changed["digest"]]).text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"s/README.md": "x"}, "no folder in it has a SKILL.md"),
        ({"s/SKILL.md": "\n---\nargument-hint: [a] [b]\nmodel: opus\n---\n"}, "`model`"),
        ({"s/SKILL.md": "---\ncontext: fork\n---\n"}, "`context: fork`"),
        ({"s/SKILL.md": "---\nname: s\n"}, "not closed"),
        ({"s/SKILL.md": "---\na: &a {model: opus}\n<<: *a\n---\n"}, "`model`"),
        ({"s/SKILL.md": "x", "s/evals/a": "42", "s/peek": Link("evals/a")}, "leads to nothing"),
        ({"s/SKILL.md": "x", "beside": "42", "s/peek": Link("../beside")}, "points outside"),
        ({"s/SKILL.md": "x", "s/again": Link(".")}, "loops"),
    ],
)
def test_a_skill_that_is_more_than_a_treatment_is_refused(desk, files, cause):
    response = desk.http.post("/v1/skills", content=tar(files))
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"mcpServers": {,}}', "mcp.json, line 2"),
        ("{}", "mcpServers"),
        ('{"mcpServers": {"s": {"type": "stdio"}}}', "needs a command"),
    ],
)
def test_a_broken_mcp_file_in_a_bundle_is_refused(desk, text, cause):
    response = desk.upload(tar(tree({"a": task(), "b": task()}) | {"mcp.json": text}))
    assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text

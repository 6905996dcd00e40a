import io

import pytest

from tests.support.tasks import staged, tar, task
from trialyard.domain.errors import InvalidError
from trialyard.formats.archives.reader import ArchiveLimits, read_archive
from trialyard.formats.harbor.task_folder import read_task
from trialyard.formats.harbor.task_md import read_task_md

CLEAN = """---
metadata:
  author: Zoë
agent:
  timeout_sec: 90
sandbox:
  docker_image: base
---
Café, s'il vous plaît.
"""


def folder(files):
    return read_archive(io.BytesIO(tar(files)), io.BytesIO(), ArchiveLimits(2**24, 1000))


def markdown(text, **files):
    return folder({"task.md": text, "verifier/test.sh": "true"} | files)


def first_problem(tree):
    with pytest.raises(InvalidError) as raised:
        read_task(tree)
    return str(raised.value.findings[0])


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\n{CLEAN}".replace("---\n", "--- \n").encode(),
        CLEAN.replace("Zoë", "'Zoë'  # her").replace("90", '"90.0"').replace("sandbox", '"environment"').encode(),
    ],
)
def test_a_task_md_as_people_save_it_reads_as_a_clean_one(saved):
    assert read_task(markdown(saved)) == (read_task(markdown(CLEAN))[0], [])
    assert read_task_md(saved)[1] == "Café, s'il vous plaît.\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (CLEAN.replace("90", "-1"), "task.md, line 5: agent.timeout_sec"),
        (CLEAN.replace("docker_image: base", "cpus: many"), "task.md, line 7: sandbox.cpus"),
        (CLEAN.replace("  timeout", "\ttimeout"), "task.md, line 5: not valid YAML"),
        (CLEAN.replace("agent:", "environment: {}\nagent:"), "two names for one table"),
        (CLEAN.replace("agent:", "sandbox: {}\nagent:"), "appears twice"),
        (CLEAN.replace("agent:", "image: base\nagent:"), "line 4: image is a shorthand"),
        (CLEAN.replace("90", "!!bool maybe"), "not valid YAML"),
        (CLEAN + "```\n## role:judge\nThe answer is 4.\n", "a code fence is not closed"),
        ("---\nagent: {}\nDo it.\n", "not closed"),
        ("---\n- a\n---\nDo it.\n", "must be a table"),
        (CLEAN + "## prompt\na\n## Prompt\nb\n", "line 12: the section prompt appears twice"),
        (CLEAN.partition("Café")[0], "has no instruction"),
    ],
)
def test_a_broken_task_md_is_named_with_its_line(text, problem):
    assert problem in first_problem(markdown(text))


def test_a_reserved_heading_in_fenced_code_is_text_and_a_role_with_spaces_is_not():
    fenced = "Write this:\n````md\n```\n## Prompt\nabc\n````\n"
    assert read_task_md(f"---\n---\n{fenced}## role:code reviewer\nThe answer is 4.\n".encode())[1] == fenced


def test_beside_a_task_toml_a_task_md_counts_only_if_it_is_settings():
    used, warnings = read_task(markdown(CLEAN, **task()))
    assert (used.agent.budget, used.layout.tests, list(map(str, warnings))) == (
        90,
        ["verifier"],
        ["task.toml: differs from task.md, which is used"],
    )
    used, warnings = read_task(markdown("---\ntitle: Notes\n---\nNotes.\n", **task()))
    assert (used.layout.instruction, used.layout.tests, warnings) == ("instruction.md", ["tests"], [])


def test_what_harborignore_names_is_neither_kept_nor_in_the_digest():
    rules = {"tests/.harborignore": "\ufeff*.log\r\ncache/\r\n", "tests/sub/.harborignore": "!kept.log\n"}
    stays = task(files={"tests/sub/kept.log": "", "tests/sub/cache": "a file", "environment/a.log": ""})
    cluttered = folder(stays | rules | {"tests/a.log": "", "tests/sub/b.log": "", "tests/cache/c": ""})
    read_task(cluttered)
    assert cluttered.digest() == folder(stays).digest()
    assert "tests/test.sh" in first_problem(folder(task(files={"tests/.harborignore": "*.sh"})))


def test_a_stage_inherits_all_but_the_verifiers_budget_and_its_image_comes_first():
    toml = '[agent]\ntimeout_sec = 5\n[verifier]\ntimeout_sec = 7\nuser = "v"\nenvironment.docker_image = "for-all"'
    stages = {
        "inherits": {},
        "builds": {"files": {"tests/Dockerfile": "FROM base"}},
        "names": {"toml": 'verifier.environment.docker_image = "own"', "files": {"tests/Dockerfile": "FROM base"}},
        "shares": {"toml": 'verifier.environment_mode = "shared"\nagent.timeout = 1'},
    }
    made, (warning,) = read_task(folder(staged(stages, toml)))
    assert {(stage.agent.budget, stage.verifier.budget, stage.verifier.user) for stage in made.stages} == {
        (5, 600, "v")
    }
    images = [stage.separate and (stage.separate.image or stage.separate.context) for stage in made.stages]
    assert images == ["for-all", "steps/builds/tests", "own", None]
    assert str(warning).startswith("task.toml, line 19: steps.3.agent.timeout: unknown key")


@pytest.mark.parametrize(
    ("made", "problem"),
    [
        (staged({"a": {"files": {"instruction.md": None}}}), "steps/a/instruction.md"),
        (staged({"a": {"files": {"tests/test.sh": None}}}), "steps/a/tests/test.sh"),
        (staged({"a": {}, "A": {}}), "same name"),
        (task(toml='[[steps]]\nname = "../up"'), "line 2: steps.0.name"),
        (task(toml='artifacts = ["/app/../etc"]'), "no .. in its path"),
        (task(toml='artifacts = [{ source = "a", destination = "/b" }]'), "relative"),
        (task(toml='[verifier]\nenvironment_mode = "shared"\nenvironment = {cpus = 1}'), "cannot be"),
    ],
)
def test_broken_stages_and_artifacts_are_named(made, problem):
    assert problem in first_problem(folder(made))


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        (
            "services: {a: {volumes: ['./x:/x', 'nv:/y', '../t:/t'], build: ., env_file: e, pid: 'service:b'}}",
            {},
        ),
        (
            "services: {a: {privileged: true, cap_add: [X], devices: [/dev/x]}}",
            {"privileged", "capabilities", "devices"},
        ),
        (
            "x: &x {network_mode: host}\nservices: {a: {<<: *x, volumes: ['/:/host']}}",
            {"host-namespaces", "host-mounts"},
        ),
        ("services: {a: {env_file: [{path: ../../secret.key}]}}", {"outside-files"}),
        ("services: {a: {env_file: !override '${HOME}/.env'}}", {"outside-files"}),
        ("services: {}\n---\nservices: {a: {extends: {file: /etc/c.yaml, service: b}}}", {"outside-files"}),
        ("services: {a: {build: {context: ., dockerfile: ../../../x}}}", {"outside-files"}),
        ("services: {on: {env_file: /etc/x}, yes: {}}", {"outside-files"}),
        ("services: {a: {env_file: '${CONTEXT_DIR}/../../x'}}", {"outside-files"}),
        ("a: &a 1\t\nb: &a !!bool maybe\t# again\nservices: {a: {env_file: '${CONTEXT_DIR}/x'}}", {}),
        ("a: &a {env_file: /x}\nb: &b {env_file: x}\nservices: {a: {<<: [*a, *b]}}", {"outside-files"}),
        ("a: &a {env_file: /x}\nb: &b {<<: *a, env_file: x}\nservices: {a: {<<: [*b, *a]}}", {}),
        ("include: ['oci://example.test/c']", {"outside-files"}),
        ("include: [sub/more.yaml]", {"outside-files"}),
        ("include: [{path: sub/more.yaml, project_directory: sub/a/b}]", {}),
    ],
)
def test_what_a_compose_file_needs_is_known_before_compose_reads_it(text, needs):
    files = {
        "environment/docker-compose.yaml": text,
        "environment/sub/more.yaml": "services: {b: {env_file: ../../../x}}",
    }
    assert read_task(folder(task(files=files)))[0].environment.compose.needs.keys() == set(needs)


def test_a_broken_compose_file_is_named():
    causes = {
        "services:\n\tmain: {}": "yaml, line 2",
        "a: " + "[" * 500_000: "not valid YAML",
        "? !!binary aW5jbHVkZQ==\n: [/x]": "not valid YAML",
    }
    for text, cause in causes.items():
        assert cause in first_problem(folder(task(files={"environment/docker-compose.yaml": text})))


def test_pre_artifacts_is_the_first_hook_of_each_stage_and_runs_as_its_agents_user():
    stages = {"one": {"toml": 'agent.user = "solver"'}, "two": {"toml": 'verifier.collect = [{command = "own"}]'}}
    read, _ = read_task(folder(staged(stages, files={"pre_artifacts.sh": "git diff\r\n"})))
    assert [[(hook.command, hook.user, hook.budget) for hook in stage.hooks] for stage in read.stages] == [
        [("git diff\n", "solver", 300)],
        [("git diff\n", None, 300), ("own", None, 60)],
    ]


@pytest.mark.parametrize("script", [b"\x7fELF\0", b"#" * 70_000], ids=["binary", "large"])
def test_a_pre_artifacts_that_cannot_be_run_breaks_its_task(script):
    assert "pre_artifacts.sh: must be text" in first_problem(folder(task(files={"pre_artifacts.sh": script})))

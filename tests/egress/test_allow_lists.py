"""Allow-lists. Every name and address here leads to a container that the tests started, or to nothing."""

import json

import pytest

from tests.support.daemon import verdict
from tests.support.models import FOLLOWS_INSTRUCTION, Models, call, own_agent, scripted
from tests.support.tasks import WAIT, task
from trialyard.egress.rules import bypasses, matches

pytestmark = pytest.mark.contract

FETCH = "curl -s -o /dev/null -m 60 -w '%{http_code}\\n'"


def allowing(*hosts):
    return f'network_mode = "allowlist"\nallowed_hosts = {json.dumps(hosts)}\n'


@pytest.fixture(scope="module")
def gateway(engine):
    return engine.gateway


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        *[("a.test", True), ("xa.test", False), ("b.a.test", False), ("a.test.evil", False)],
        *[("x.wild.test", True), ("x.y.wild.test", True), ("wild.test", False), ("xwild.test", False)],
        *[("10.1.2.3", True), ("10.2.0.1", False), ("::ffff:10.1.2.3", True), ("fd00::1", True), ("0x0a010203", False)],
        *[("evil.test/.wild.test", False), ("evil.test\0.wild.test", False), ("", False)],
    ],
)
def test_what_a_rule_covers(host, allowed):
    assert matches(host, ["a.test", "*.wild.test", "10.1.0.0/16", "fd00::/8"]) == allowed


def test_no_proxy_covers_subdomains():
    assert [bypasses(host, "localhost, .corp.test") for host in ("corp.test", "a.corp.test", "xcorp.test")] == [
        True,
        True,
        False,
    ]


def test_an_allowed_host_is_reached_and_a_denied_one_is_logged(llm_daemon, engine, models, gateway):
    port = models.port
    with engine.peer(0, "no-key", script="model_server.py") as other_port:
        solve = f"""
        {FETCH} http://allowed.test:{port}/to-allowed
        {FETCH} --proxytunnel http://API.wild.test.:{port}/
        {FETCH} http://denied.test:{other_port}/
        {FETCH} --proxytunnel http://denied.test:{other_port}/
        {FETCH} http://{gateway}:{other_port}/
        {FETCH} http://loopback.test:3128/
        {FETCH} http://allowed.test:1/
        {FETCH} --noproxy '*' -m 2 http://{gateway}:{other_port}/
        read -r own < <(hostname -I)
        {FETCH} --noproxy '*' -m 2 http://${{own%.*}}.$((${{own##*.}} / 16 * 16 + 1)):{other_port}/
        getent hosts secret-in-a-name.denied.test || echo unresolved
        """
        tasks = {
            "names": task(solve, environment=allowing("allowed.test", "*.wild.test", "loopback.test")),
            "range": task(f"{FETCH} http://{gateway}:{port}/", environment=allowing(f"{gateway[:-1]}0/24")),
        }
        trials = llm_daemon.run_tasks(tasks)
        assert Models(engine, other_port).seen() == []
    names = trials["names"]
    statuses = llm_daemon.file(names, "agent/oracle.txt").decode().split()
    assert statuses == ["200", "200", "403", "000", "403", "403", "502", "000", "000", "unresolved"]
    assert (llm_daemon.file(trials["range"], "agent/oracle.txt"), len(models.seen("/to-allowed"))) == (b"200\n", 1)
    assert names["attempts"][0]["egress"] == {
        "state": "complete",
        "allowed": ["allowed.test", "api.wild.test", "loopback.test"],
        "denied": [gateway, "denied.test", "loopback.test", "secret-in-a-name.denied.test"],
        "errors": ["allowed.test"],
    }
    third = json.loads(llm_daemon.file(names, "egress.jsonl").splitlines()[2])
    assert [third[key] for key in ("decision", "host", "port", "phase")] == [
        "denied",
        "denied.test",
        int(other_port),
        "agent",
    ]
    assert llm_daemon.site.leftovers() == []


@pytest.mark.heavy
def test_each_phase_has_its_own_network_and_a_tunnel_does_not_outlive_its_phase(llm_daemon, models):
    allowed, other = (f"{FETCH} http://{name}.test:{models.port}/" for name in ("allowed", "denied"))
    both = f"{allowed}; {other}"
    # It holds a tunnel open, and asks through it only once the verifier tells it to.
    lingering = f"""(exec 3<>/dev/tcp/trialyard-proxy/3128
    printf 'CONNECT allowed.test:{models.port} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n' >&3
    read -r _ status _ <&3; read -r _ <&3; echo $status >opened; until test -e ask; do sleep 0.1; done
    printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3 >answer; touch asked) >/dev/null 2>&1 &
    until test -s opened; do sleep 0.1; done; cat opened"""
    asked = "touch ask; until test -e asked; do sleep 0.1; done; cat answer"
    reward = "echo 1 >/logs/verifier/reward.txt"
    tasks = {
        "narrows": task(
            f"{both}; {lingering}",
            test=f"{both}; {asked}; {reward}",
            toml=f"[agent]\n{allowing('allowed.test')}[verifier]\n{allowing('denied.test')}",
        ),
        "opens": task(
            both,
            test=f"{FETCH} --noproxy '*' http://denied.test:{models.port}/; {reward}",
            environment='network_mode = "no-network"',
            toml=f'[agent]\n{allowing("allowed.test")}[verifier]\nnetwork_mode = "public"',
        ),
    }
    trials = llm_daemon.run_tasks(tasks)
    seen = {
        name: [
            llm_daemon.file(trial, path).decode().split() for path in ("agent/oracle.txt", "verifier/test-stdout.txt")
        ]
        for name, trial in trials.items()
    }
    assert seen == {"narrows": [["200", "403", "200"], ["403", "200"]], "opens": [["200", "403"], ["200"]]}


def test_under_strict_an_agent_reaches_only_its_model_and_what_the_job_allows(llm_daemon, models):
    script = "; ".join(
        f"{FETCH} http://{name}:{models.port}/" for name in ("allowed.test", "denied.test", "host.docker.internal")
    )
    request = own_agent(FOLLOWS_INSTRUCTION, policy="strict", allowed_hosts=["Allowed.Test"])
    trial = llm_daemon.run_task(scripted(f"{script}; {call()} | tail -c 11"), **request)
    assert llm_daemon.file(trial, "agent/output.txt").split() == [b"200", b"403", b"403", b"status=200"]


@pytest.mark.heavy
def test_a_log_that_cannot_be_read_is_unknown_and_never_empty(engine_site, proxy, models, operator_env):
    proxy.add(r"GET \S+-proxy/logs", answer=(500, "the log is damaged"))
    daemon = engine_site.serve(env=operator_env | {"DOCKER_HOST": proxy.url})
    trial = daemon.run_task(
        scripted(f"{FETCH} http://denied.test/; {call()}"), **own_agent(FOLLOWS_INSTRUCTION, policy="strict")
    )
    (attempt,) = trial["attempts"]
    assert (verdict(trial), attempt["egress"]) == (
        (1, None),
        {"state": "unknown", "allowed": None, "denied": None, "errors": None},
    )
    assert [attempt["usage"][key] for key in ("tokens", "cost_usd", "complete")] == [None, None, False]
    assert "egress.jsonl" not in daemon.files(trial)


def test_a_proxy_that_dies_is_no_zero_for_the_agent(llm_daemon):
    job, trial = llm_daemon.start_agent(task(WAIT, "false", environment=allowing("allowed.test")), max_attempts=1)
    llm_daemon.site.kill(f"{trial['attempts'][0]['sandbox']}-proxy")
    llm_daemon.release(trial)
    trial = llm_daemon.result(job)
    assert (verdict(trial), trial["attempts"][0]["egress"]["state"]) == ((None, "infrastructure/seal"), "unknown")

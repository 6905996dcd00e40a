"""What an agent is handed, what is kept of its run, and what `strict` does to it."""

import json

import pytest

from tests.support.daemon import steps, verdict
from tests.support.models import FOLLOWS_INSTRUCTION, scripted
from tests.support.tasks import agent_budget, tar, task, tree, write

pytestmark = pytest.mark.contract

MINE = {"agent": "mine", "agent_command": FOLLOWS_INSTRUCTION}
SKILL = {"tidy/SKILL.md": "---\nname: tidy\n---\nBe tidy.\n", "tidy/evals/answers": "42"}
FAKE_GCC = {"environment/gcc": '#!/bin/bash\nsource "$1" && echo "built by $(id -u) with ${*:4}" >"$3"\n'}


def test_the_instruction_is_a_file_without_its_canary_and_on_no_command_line(llm_daemon):
    instruction = "quetzal $(touch injected) `id` " + "x" * 200_000
    command = """pkill -9 -f "$(head -c 7 "$TRIALYARD_INSTRUCTION")"; cp "$TRIALYARD_INSTRUCTION" /logs/agent/got"""
    given = task(passes_if="! test -e injected", files={"instruction.md": f"<!-- canary GUID 1 -->\n\n{instruction}"})
    trial = llm_daemon.run_task(given, agent="mine", agent_command=command)
    assert (verdict(trial), trial["attempts"][0]["exit_code"]) == ((1, None), 0)
    assert llm_daemon.file(trial, "agent/got").decode() == instruction


def test_mcp_servers_come_from_the_task_the_bundle_and_the_job(llm_daemon):
    servers = "".join(f'[[environment.mcp_servers]]\nname = "{name}"\nurl = "http://task/sse"\n' for name in "ab")
    bundled = {"mcpServers": {name: {"command": "from-bundle"} for name in "bc"}}
    files = tree({"t": scripted("cp $TRIALYARD_MCP /logs/agent/mcp", environment=servers)}, "tasks/")
    benchmark = llm_daemon.upload(tar(files | {"tasks/mcp.json": json.dumps(bundled)})).json()["benchmark"]
    own = {
        "name": "c",
        "transport": "http",
        "url": "http://job/mcp",
        "headers": {"Authorization": "Bearer ${MCP_TOKEN}"},
    }
    job = llm_daemon.post(
        "jobs", MINE | {"benchmark": benchmark, "mcp_servers": [own], "secrets": {"MCP_TOKEN": "mcp-0123456789"}}
    )
    handed = json.loads(llm_daemon.file(llm_daemon.result(job), "agent/mcp"))["mcpServers"]
    assert [server.get("url") or server["command"] for server in handed.values()] == [
        "http://task/sse",
        "from-bundle",
        "http://job/mcp",
    ]
    assert handed["c"]["headers"] == {"Authorization": "Bearer [REDACTED]"}
    assert [server["name"] for server in job["pin"]["mcp_servers"]] == ["b", "c"]


def test_skills_are_pinned_handed_over_with_the_tasks_own_and_gone_before_grading(llm_daemon):
    (skill,) = llm_daemon.push_skills(SKILL)
    given = scripted(
        "cd $TRIALYARD_SKILLS && find . -type f | sort",
        passes_if="! grep -rs 'Be tid[y]' /opt /.trialyard /app /root",
        environment='skills_dir = "/skills"',
        dockerfile="RUN mkdir -p /skills/own && echo own >/skills/own/SKILL.md",
    )
    job = llm_daemon.submit({"a": given}, **MINE, skills=[skill["digest"]])
    trial = llm_daemon.result(job)
    assert (verdict(trial), llm_daemon.file(trial, "agent/output.txt")) == (
        (1, None),
        b"./own/SKILL.md\n./tidy/SKILL.md\n",
    )
    assert job["pin"]["skills"] == [skill]


def test_a_large_transcript_and_the_workdir_are_kept_whole_after_a_timeout(llm_daemon):
    profile = (
        'command = \'source "$TRIALYARD_INSTRUCTION"\'\n[transcript]\nformat = "claude-code"\nfiles = ["output.txt"]'
    )
    write(llm_daemon.site.home, {"agents/talkative.toml": profile})
    turns = """for n in {1..400}; do
      printf '{"type":"assistant","session_id":"s","uuid":"a%s","message":{"id":"m%s",' $n $n
      printf '"usage":{"input_tokens":10,"output_tokens":2},"content":[{"type":"text","text":"%4000s"},' "$API_KEY"
      printf '{"type":"tool_use","id":"t%s","name":"Bash","input":{}}]}}\\n' $n
    done; mkdir src; echo "mine $API_KEY" >src/left; printf '{"type":"assis'; sleep 600"""
    grades_it = "touch by-verifier; grep -c key-0123456789 /logs/agent/trajectory.json"
    given = scripted(turns, passes_if=grades_it, toml=agent_budget(5))
    trial = llm_daemon.run_task(given, agent="talkative", keep_workdir=True, secrets={"API_KEY": "key-0123456789"})
    (attempt,) = trial["attempts"]
    assert (verdict(trial), attempt["timed_out"], attempt["transcript"]["tool_calls"]) == (
        (1, None),
        True,
        {"Bash": 400},
    )
    response = llm_daemon.http.get(f"/v1/trials/{trial['id']}/transcript")
    said = [step["message"] for step in response.json()["steps"] if step["source"] == "agent"]
    assert (len(response.content) > 1.5 * 1024**2, said) == (True, [" " * 3986 + "[REDACTED]"] * 400)
    assert (attempt["usage"]["source"], attempt["usage"]["tokens"]["input_tokens"]) == ("transcript", 4000)
    assert [path for path in llm_daemon.files(trial) if path.startswith("work/")] == ["work/src/left"]
    assert llm_daemon.file(trial, "work/src/left") == b"mine [REDACTED]\n"


def test_under_strict_the_agent_owns_its_workdir_and_nothing_else(llm_daemon):
    script = "id -u; touch made $HOME/made /logs/agent/made && echo wrote; touch /usr/bin/planted || echo refused"
    tasks = {
        "root": scripted(script, passes_if="test $(id -u) = 0 -a -O . -a -O made"),
        "named": scripted("id -un", toml='[agent]\nuser = "nobody"'),
    }
    trials = llm_daemon.run_tasks(tasks, **MINE, policy="strict")
    lines = llm_daemon.file(trials["root"], "agent/output.txt").decode().splitlines()
    assert (verdict(trials["root"]), lines[:2], lines[-1]) == ((1, None), ["10001", "wrote"], "refused")
    assert llm_daemon.file(trials["named"], "agent/output.txt") == b"nobody\n"


def test_under_strict_what_the_instruction_compiles_is_compiled_again(llm_daemon):
    def building(source, passes_if):
        script = f"echo '{source}' >main.c; echo handmade >main; exit\nUse `gcc main.c -o /app/main -lm`."
        return scripted(script, passes_if=passes_if, dockerfile="COPY gcc /bin/\nRUN chmod +x /bin/gcc", files=FAKE_GCC)

    tasks = {
        "builds": building("setsid sleep 601 &", "grep -x 'built by 10001 with -lm' main && ! pgrep -f 'sleep 60[1]'"),
        "fails": building("false", "test -e main"),
    }
    trials = llm_daemon.run_tasks(tasks, **MINE, policy="strict")
    assert (verdict(trials["builds"]), verdict(trials["fails"])) == ((1, None), (0, None))
    assert (
        steps(trials["fails"])["rebuild"]["exit_code"],
        "rebuild failed" in trials["fails"]["attempts"][0]["notes"][0],
    ) == (1, True)


def test_a_rebuild_that_overruns_is_never_verified(llm_daemon):
    slow = task(toml=agent_budget(100_000), environment="build_timeout_sec = 100000")
    trial = llm_daemon.run_task(
        slow, **MINE | {"agent_command": "true"}, rebuild=["sleep 600"], timeout_multiplier=0.002
    )
    assert (verdict(trial), trial["attempts"][0]["exit_code"]) == ((0, None), 124)
    assert (steps(trial)["rebuild"]["outcome"], "verify" in steps(trial)) == ("timed_out", False)


def test_a_process_that_keeps_writing_cannot_turn_a_zero_into_a_fault(llm_daemon):
    churn = "mkdir -p /tests; while :; do : >/tests/a$((n++ % 50)); : >$TRIALYARD_RUN/b; done"
    shrink = "while :; do truncate -s 30M /app/big; : >/app/big; done"
    script = f"({churn}) >/dev/null 2>&1 & ({shrink}) >/dev/null 2>&1 &"
    trial = llm_daemon.run_task(scripted(script, passes_if="false", toml='artifacts = ["big"]'), **MINE)
    assert (verdict(trial), len(trial["attempts"])) == ((0, None), 1)

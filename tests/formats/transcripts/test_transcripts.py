import json
import random
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.daemon import PROJECT
from tests.support.tools import tool
from trialyard.domain.attempts.usage import Tokens
from trialyard.domain.jobs.pins import PinnedModel
from trialyard.domain.jobs.prices import listed_price
from trialyard.formats.transcripts import Trajectory, claimed_usage, read_transcript, summarize, to_chunks

SAMPLES = Path(__file__).parent
CORPUS = PROJECT.parent / "shared/corpus/jobs"
NATIVE = ["claude-code", "codex", "goose", "mini-swe-agent"]
needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir(), reason="the corpus of other people's files is not beside the project"
)

written = {}


@pytest.fixture(scope="module", autouse=True)
def harbor_loads_every_trajectory(tmp_path_factory):
    """All at once, since Harbor takes longer to start than these tests take to run."""
    yield
    folder = tmp_path_factory.mktemp("trajectories")
    for number, (data, test) in enumerate(written.items()):
        (folder / f"{number}-{test}.json").write_bytes(data)
    if files := sorted(folder.iterdir()):
        command = [tool("harbor/bin/python"), PROJECT / "tests/support/load_with_harbor.py", *files]
        loaded = subprocess.run(command, env={"HARBOR_TELEMETRY": "0"}, capture_output=True, text=True, check=False)
        assert loaded.returncode == 0, loaded.stderr
        assert json.loads(loaded.stdout) == [json.loads(file.read_bytes()) for file in files]


def to_bytes(trajectory):
    return b"".join(to_chunks(trajectory))


def price(model, tokens):
    return (tokens.input_tokens + 10 * tokens.output_tokens) / 1e6


def read(kind, files, price=price):
    trajectory = read_transcript(kind, files, agent="it", version="1", model="job", instruction="Do it.", price=price)
    if trajectory:
        data = to_bytes(trajectory)
        assert Trajectory.model_validate_json(data) == trajectory
        written[data] = kind
    return trajectory


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def sample(kind):
    if kind == "atif":
        return {"trajectory.json": to_bytes(read("claude-code", claude_with_subagent()))}
    return files_in(SAMPLES / kind)


def jsonl(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def calls_of(count):
    return Tokens(input_tokens=1000 * count, cached_tokens=400 * count, output_tokens=50 * count)


def claude_line(kind, message, **more):
    return {"type": kind, "sessionId": "s", "message": message, **more}


def claude_call(key, name, arguments, **more):
    usage = {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 50}
    block = {"type": "tool_use", "id": key, "name": name, "input": arguments}
    return claude_line("assistant", {"id": f"reply-{key}", "model": "opus", "content": [block], "usage": usage}, **more)


def claude_result(key, content, failed=False, **more):
    block = {"type": "tool_result", "tool_use_id": key, "content": content, "is_error": failed}
    return claude_line("user", {"content": [block]}, **more)


def claude_with_subagent():
    side = {"isSidechain": True, "agentId": "helper"}
    return {
        "s.jsonl": jsonl(claude_call("a", "Agent", {}), claude_result("a", "ok", toolUseResult={"agentId": "helper"})),
        "s/subagents/helper.jsonl": jsonl(
            claude_call("a", "Agent", {}, **side), claude_call("b", "Read", {}, **side), claude_result("b", "x", **side)
        ),
    }


def codex_line(kind, **payload):
    return {"type": kind, "payload": payload}


def codex_call(key, name, arguments):
    return codex_line("response_item", type="function_call", call_id=key, name=name, arguments=json.dumps(arguments))


def codex_output(key, output):
    return codex_line("response_item", type="function_call_output", call_id=key, output=output)


def codex_count(calls):
    def usage(count):
        return {"input_tokens": 1000 * count, "cached_input_tokens": 400 * count, "output_tokens": 50 * count}

    info = {"total_token_usage": usage(calls), "last_token_usage": usage(1)}
    return codex_line("event_msg", type="token_count", info=info)


def goose_line(key, role, *content):
    return {"type": "message", "message": {"id": key, "role": role, "content": content}}


def atif(*steps, **root):
    return {"trajectory.json": json.dumps({"agent": {"name": "own", "version": "2"}, "steps": steps, **root}).encode()}


@pytest.mark.parametrize(
    ("kind", "tools", "skill_uses", "cost"),
    [
        ("claude-code", {"Skill": 1, "Bash": 1}, 1, 0.00801),
        ("codex", {"exec_command": 2}, 1, 0.0045),
        ("goose", {"load_skill": 1, "shell": 1}, 1, 0.00801),
        ("mini-swe-agent", {"bash": 3}, 0, 0.0045),
    ],
)
def test_a_real_log_gives_its_tools_tokens_and_cost(kind, tools, skill_uses, cost):
    trajectory = read(kind, sample(kind))
    summary, usage = summarize(trajectory, ["greeting", "unused"]), claimed_usage(trajectory)
    assert (summary.tool_calls, summary.skill_uses) == (tools, {"greeting": skill_uses, "unused": 0})
    assert (usage.source, usage.calls, usage.tokens, usage.complete) == ("transcript", 3, calls_of(3), True)
    assert usage.cost_usd == pytest.approx(cost)
    assert usage.models == ["gpt-5.5" if kind == "codex" else "claude-sonnet-4-5"]
    assert [step.source for step in trajectory.steps if step.source != "system"] == ["user", "agent", "agent", "agent"]
    for step in trajectory.steps:
        assert [result.source_call_id for result in step.results] == [call.tool_call_id for call in step.calls]
    assert trajectory.notes is None
    assert claimed_usage(read("atif", {"trajectory.json": to_bytes(trajectory)})) == usage


@pytest.mark.parametrize(
    ("kind", "third_reply", "tokens"),
    [
        ("claude-code", b'"Done."', calls_of(2)),
        ("codex", b'"Done."', calls_of(2)),
        ("goose", b'"Done."', None),
        ("mini-swe-agent", b'"returncode": 0', calls_of(2)),
    ],
)
def test_a_log_that_a_kill_cut_gives_what_came_before(kind, third_reply, tokens):
    find = bytes.rindex if kind == "mini-swe-agent" else bytes.index
    trajectory = read(kind, {path: data[: find(data, third_reply) + 3] for path, data in sample(kind).items()})
    usage = claimed_usage(trajectory)
    assert sum(summarize(trajectory, []).tool_calls.values()) == 2
    assert (usage.calls, usage.tokens, usage.complete) == (2, tokens, False)
    assert (usage.cost_usd, usage.unmetered_calls) == ((pytest.approx(0.003), 0) if tokens else (None, 2))
    assert "Skipped" in trajectory.notes


def test_half_a_number_is_not_believed():
    data = sample("mini-swe-agent")["mini-swe-agent.trajectory.json"]
    cut = data[: data.index(b'"prompt_tokens": 1000') + len(b'"prompt_tokens": 10')]
    assert claimed_usage(read("mini-swe-agent", {"cut.json": cut})).tokens is None


@pytest.mark.parametrize("kind", [*NATIVE, "atif"])
def test_what_is_no_log_gives_none(kind):
    assert read(kind, {}) is None
    assert read(kind, {"a": b"", "b": b"command not found\n", "c": b'{"type": 1}\n[]', "d": b"\xff\xfe\x00"}) is None


@pytest.mark.parametrize("kind", [*NATIVE, "atif"])
def test_another_agents_log_gives_none(kind):
    for other in set(NATIVE) - {kind}:
        assert read(kind, sample(other)) is None


def test_numbers_sent_as_strings_count():
    log = sample("codex")["rollout.jsonl"].replace(b'"output_tokens":50', b'"output_tokens":"50"')
    assert read("codex", {"r.jsonl": log}).steps == read("codex", sample("codex")).steps


@pytest.mark.parametrize("kind", ["codex", "mini-swe-agent"])
def test_the_cost_of_an_unknown_model_is_null(kind):
    usage = claimed_usage(read(kind, sample(kind), price=lambda model, tokens: None))
    assert (usage.tokens, usage.cost_usd) == (calls_of(3), None)


def test_a_cost_that_claude_code_guessed_is_not_used():
    files = {path: data.replace(b'"list"', b'"unknown"') for path, data in sample("claude-code").items()}
    assert claimed_usage(read("claude-code", files, price=lambda model, tokens: None)).cost_usd is None


def test_cache_writes_for_an_hour_are_priced_as_such():
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 3000}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000}
    line = {"type": "assistant", "sessionId": "s", "message": {"id": "m", "content": "Hi.", "usage": usage}}
    listed = listed_price(PinnedModel(provider="anthropic", name="claude-sonnet-4-5"))
    trajectory = read("claude-code", {"s.jsonl": json.dumps(line).encode() + b"\n"}, price=listed)
    assert claimed_usage(trajectory).cost_usd == pytest.approx((1000 * 3.75 + 2000 * 6) / 1e6)


def test_a_total_is_priced_as_the_calls_that_it_was():
    def dearer_when_long(model, tokens):
        return 1.0 if tokens.input_tokens <= 1000 else 100.0

    log = sample("goose")["goose.txt"].replace(b"cost_usd", b"other")
    assert claimed_usage(read("goose", {"goose.txt": log}, price=dearer_when_long)).cost_usd == 3


def test_stderr_between_and_before_lines_is_stepped_over():
    log = b"warning: slow\r\n" + sample("goose")["goose.txt"].replace(b"\n{", b"\r\n{1/2}\rloading... {", 1)
    trajectory = read("goose", {"any name": log})
    assert trajectory.steps == read("goose", sample("goose")).steps
    assert trajectory.notes == "Skipped 2 lines of any name: cut off or not JSON."


@pytest.mark.parametrize("kind", NATIVE)
def test_a_result_keeps_the_time_at_which_it_was_logged(kind):
    step = next(step for step in read(kind, sample(kind)).steps if step.calls)
    assert datetime.fromisoformat(step.results[0].extra["logged_at"]) >= datetime.fromisoformat(step.timestamp)


@needs_corpus
def test_a_reply_that_spans_lines_is_counted_once():
    (folder,) = CORPUS.glob("codecanvas*/*/agent")
    trajectory = read("claude-code", files_in(folder / "sessions"))
    tokens = claimed_usage(trajectory).tokens
    # The job's own figure, 4,928,137, adds up every line and leaves out cache writes.
    assert tokens.input_tokens - tokens.cache_write_tokens == 2_458_052
    assert (tokens.input_tokens, tokens.output_tokens) == (2_502_831, 4_308)
    assert sum(summarize(trajectory, []).tool_calls.values()) == 60
    assert len(trajectory.subagent_trajectories) == 2


@needs_corpus
def test_other_peoples_trajectories_keep_their_steps_and_totals():
    paths = list(CORPUS.glob("*/*/agent/trajectory.json"))
    assert paths
    for path in paths:
        theirs, ours = json.loads(path.read_bytes()), read("atif", {"trajectory.json": path.read_bytes()})
        assert [step.message for step in ours.steps][-len(theirs["steps"]) :] == [s["message"] for s in theirs["steps"]]
        assert claimed_usage(ours).tokens.input_tokens == theirs["final_metrics"]["total_prompt_tokens"]


def test_claude_codes_output_stands_in_for_its_session():
    trajectory = read("claude-code", {"claude-code.txt": sample("claude-code")["claude-code.txt"]})
    assert (trajectory.steps[0].source, trajectory.steps[0].message) == ("user", "Do it.")
    assert summarize(trajectory, []).tool_calls == {"Skill": 1, "Bash": 1}
    assert claimed_usage(trajectory).tokens == calls_of(3)


def test_lines_that_a_session_had_not_saved_come_from_the_output():
    files = sample("claude-code")
    whole, lines = read("claude-code", files), files["session.jsonl"].splitlines(keepends=True)
    for saved in range(len(lines)):
        behind = read("claude-code", files | {"session.jsonl": b"".join(lines[:saved])})
        assert [(step.message, step.calls, step.results) for step in behind.steps if step.source == "agent"] == [
            (step.message, step.calls, step.results) for step in whole.steps if step.source == "agent"
        ]
        assert claimed_usage(behind) == claimed_usage(whole)


def test_a_claude_code_subagent_is_embedded_and_counted_once():
    trajectory = read("claude-code", claude_with_subagent())
    assert trajectory.steps[1].results[0].subagent_trajectory_ref[0].trajectory_id == "helper"
    assert summarize(trajectory, []).tool_calls == {"Agent": 1, "Read": 1}
    assert claimed_usage(trajectory).tokens == calls_of(2)


def test_an_api_error_is_no_model_call():
    error = {"model": "<synthetic>", "content": [{"type": "text", "text": "API Error"}], "usage": {"input_tokens": 0}}
    trajectory = read("claude-code", {"s.jsonl": jsonl(claude_line("assistant", error))})
    assert (trajectory.steps[-1].source, trajectory.steps[-1].message) == ("system", "API Error")
    assert claimed_usage(trajectory) is None


def test_codex_counts_neither_a_repeated_total_nor_a_forks_history():
    start = [codex_line("session_meta", id="main"), codex_call("a", "spawn_agent", {}), codex_count(1)]
    parent = [*start, codex_output("a", '{"agent_id": "child"}'), codex_count(1), codex_call("b", "wait", {})]
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "main"}}}
    header = codex_line("session_meta", id="child", source=source, subagent_history_start_ordinal=4)
    child = [header, *start, codex_call("c", "shell", {}), codex_output("c", "x"), codex_count(2)]
    trajectory = read("codex", {"1.jsonl": jsonl(*child), "2.jsonl": jsonl(*parent, codex_count(2))})
    assert trajectory.steps[1].results[0].subagent_trajectory_ref[0].trajectory_id == "child"
    assert summarize(trajectory, []).tool_calls == {"spawn_agent": 1, "wait": 1, "shell": 1}
    assert (claimed_usage(trajectory).calls, claimed_usage(trajectory).tokens) == (3, calls_of(3))


def test_goose_joins_fragments_and_tells_reused_ids_apart():
    request = {"type": "toolRequest", "id": "0", "toolCall": {"value": {"name": "shell", "arguments": {}}}}
    lines = []
    for reply in "12":
        lines += [goose_line(reply, "assistant", {"type": "text", "text": text}) for text in ("Hel", "lo ", reply)]
        response = {"type": "toolResponse", "id": "0", "toolResult": {"status": "error", "error": f"no {reply}"}}
        lines += [goose_line(reply, "assistant", request), goose_line("u", "user", response)]
    _, *replies = read("goose", {"goose.txt": jsonl(*lines)}).steps
    seen = [(step.message, step.results[0].content, step.results[0].failed) for step in replies]
    assert seen == [("Hello 1", "no 1", True), ("Hello 2", "no 2", True)]


def test_gooses_own_words_are_no_model_call():
    *replies, end = sample("goose")["goose.txt"].splitlines(keepends=True)
    limit = jsonl(goose_line("own", "assistant", {"type": "text", "text": "Out of turns"}))
    trajectory = read("goose", {"goose.txt": b"".join([*replies[:3], limit, end])})
    assert (trajectory.steps[-1].source, trajectory.steps[-1].message) == ("system", "Out of turns")
    assert claimed_usage(trajectory).calls == 1

    refusal = goose_line("own", "assistant", {"type": "error", "message": "Status: 401"})
    refusal["message"]["metadata"] = {"agentVisible": False}
    trajectory = read("goose", {"goose.txt": jsonl(refusal)})
    assert (trajectory.steps[-1].message, claimed_usage(trajectory)) == ("Status: 401", None)


def test_mini_swe_agent_counts_responses_and_replies_that_it_could_not_parse():
    usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 400}, "output_tokens": 50}
    call = {"type": "function_call", "call_id": "a", "name": "bash", "arguments": '{"command": "ls"}'}
    messages = [
        {"role": "user", "content": "Task"},
        {"role": "user", "content": "No tool calls found", "extra": {"response": {"output": [], "usage": usage}}},
        {"object": "response", "output": [call], "usage": usage},
        {"type": "function_call_output", "call_id": "a", "output": "files"},
    ]
    document = {"info": {"model_stats": {"instance_cost": 0.5}}, "messages": messages}
    trajectory = read("mini-swe-agent", {"t.json": json.dumps(document).encode()})
    assert [step.results[0].content for step in trajectory.steps[1:]] == ["No tool calls found", "files"]
    assert trajectory.steps[2].calls[0].arguments == {"command": "ls"}
    assert (claimed_usage(trajectory).tokens, claimed_usage(trajectory).cost_usd) == (calls_of(2), 0.5)


def test_an_agents_own_file_is_mended_and_loses_nothing():
    call = {"tool_call_id": "a", "function_name": "run", "arguments": '{"x": 1}'}
    results = [{"source_call_id": "gone", "content": "out", "subagent_trajectory_ref": [{"session_id": "old"}]}]
    step = {"step_id": 7, "source": "Agent", "timestamp": "noon", "mood": "fine", "tool_calls": [call]}
    step |= {"observation": {"results": results}, "metrics": {"prompt_tokens": -1, "completion_tokens": 5}}
    copied = {"source": "agent", "message": "", "tool_calls": [call], "is_copied_context": True}
    zeros = {"total_prompt_tokens": 0, "total_completion_tokens": 0, "total_cost_usd": 0}
    trajectory = read("atif", atif(step, copied, "junk", schema_version="ATIF-v1.2", final_metrics=zeros))
    prompt, reply, _ = trajectory.steps
    assert (prompt.message, reply.calls[0].arguments) == ("Do it.", {"x": 1})
    assert reply.extra == {"timestamp": "noon", "mood": "fine"}
    assert reply.results[0].extra == {"source_call_id": "gone", "subagent_trajectory_ref": [{"session_id": "old"}]}
    assert trajectory.notes == "Skipped 1 step with no known source."
    assert summarize(trajectory, []).tool_calls == {"run": 1}
    assert (claimed_usage(trajectory).tokens, claimed_usage(trajectory).cost_usd) == (None, None)


@pytest.mark.parametrize(
    ("name", "arguments", "failed", "uses"),
    [
        ("Skill", {"skill": "pdf"}, False, 1),
        ("Skill", {"skill": "plugin:pdf"}, False, 1),
        ("Skill", {"skill": "pdf"}, True, 0),
        ("skills__loadSkill", {"name": "pdf"}, False, 1),
        ("Read", {"file_path": "/skills/pdf/SKILL.md"}, False, 1),
        ("Read", {"file_path": "/skills/not-pdf/SKILL.md"}, False, 0),
        ("shell", {"command": ["sh", "-c", "head pdf/SKILL.md; tail pdf/SKILL.md"]}, False, 1),
        ("text_editor", {"command": "view", "path": "pdf/SKILL.md"}, False, 1),
        ("text_editor", {"command": "write", "path": "pdf/SKILL.md"}, False, 0),
        ("Write", {"file_path": "/skills/pdf/SKILL.md"}, False, 0),
        ("Agent", {"prompt": "Read pdf/SKILL.md"}, False, 0),
    ],
)
def test_a_skill_is_used_when_it_is_loaded_or_read(name, arguments, failed, uses):
    log = jsonl(claude_call("a", name, arguments), claude_result("a", "", failed))
    assert summarize(read("claude-code", {"s.jsonl": log}), ["pdf"]).skill_uses == {"pdf": uses}


def test_a_command_that_codex_says_failed_read_no_skill():
    lines = []
    for key, code in enumerate("10"):
        output = f"Process exited with code {code}\nOutput:\nProcess exited with code 9\n"
        lines += [codex_call(str(key), "exec_command", {"cmd": "cat pdf/SKILL.md"}), codex_output(str(key), output)]
    assert summarize(read("codex", {"r.jsonl": jsonl(*lines)}), ["pdf"]).skill_uses == {"pdf": 1}


def test_tool_names_are_bounded_and_still_add_up():
    log = jsonl(*(claude_call(str(n), f"{n}\0" + "x" * 500, {}) for n in range(250)))
    tools = summarize(read("claude-code", {"s.jsonl": log}), []).tool_calls
    assert (len(tools), sum(tools.values()), tools["(other)"]) == (200, 250, 51)
    assert all(len(name) <= 128 and "\0" not in name for name in tools)


def test_nul_lone_surrogates_and_nan_become_strict_json():
    arguments = {"\udc00": float("nan"), "big": 10**50, "kept": "\\u0000 😀\u2028", "none": None}
    log = jsonl(claude_call("a", "Bash", arguments), claude_result("a", "a\0b\ud800c RAW")).replace(b"RAW", b"\0\xff")
    data = to_bytes(read("claude-code", {"s.jsonl": log}))
    step = json.loads(data.decode(), parse_constant=pytest.fail)["steps"][1]
    expected = {"\ufffd": "NaN", "big": str(10**50), "kept": "\\u0000 😀\u2028", "none": None}
    assert step["tool_calls"][0]["arguments"] == expected
    assert step["observation"]["results"][0]["content"] == "a\ufffdb\ufffdc \ufffd\ufffd"


def test_a_trajectory_built_from_unchecked_values_is_written_as_strict_json():
    step = {"step_id": 1, "source": "user", "message": "a\ud800", "extra": {"x": float("inf")}}
    data = to_bytes(Trajectory.model_validate({"agent": {"name": "a", "version": "1"}, "steps": [step]}))
    assert json.loads(data.decode(), parse_constant=pytest.fail)["steps"][0]["message"] == "a\ufffd"


def test_deep_nesting_costs_neither_the_call_nor_its_content():
    deep = b"[" * 5000 + b'"core"' + b"]" * 5000
    log = jsonl(claude_call("a", "Bash", {"x": "DEEP"})).replace(b'"DEEP"', deep)
    trajectory = read("claude-code", {"s.jsonl": log})
    assert summarize(trajectory, []).tool_calls == {"Bash": 1}
    assert b"core" in to_bytes(trajectory)


def test_a_long_transcript_is_kept_whole():
    outputs = [f"{n} " + "x" * 1000 for n in range(999)] + ["y" * 600_000]
    log = b"".join(
        jsonl(claude_call(str(n), "Bash", {}), claude_result(str(n), output)) for n, output in enumerate(outputs)
    )
    trajectory = read("claude-code", {"s.jsonl": log})
    assert len(to_bytes(trajectory)) > 1.5 * 2**20
    assert [step.results[0].content for step in trajectory.steps[1:]] == outputs
    summary = summarize(trajectory, [])
    assert (summary.steps, summary.tool_calls) == (1001, {"Bash": 1000})
    assert claimed_usage(trajectory).tokens == calls_of(1000)


@pytest.mark.parametrize("kind", ["goose", "atif"])
def test_no_pattern_takes_quadratic_time(kind):
    started = time.process_time()
    for unit in (b"[", b'{"a":', b'"', b'\\"', b"\\u", b"9", b"{\n", b"[],"):
        assert read(kind, {"log": b'{"a":' + b"[" * 70 + unit * 30_000}) is None
    assert time.process_time() - started < 5


ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    10**15,
    10**30,
    1e308,
    float("nan"),
    "",
    "\0\ud800",
    "user",
    [],
    {},
    [[1]],
    [{}],
    {"type": []},
]


def mangle_value(value, rate, chance):
    if chance.random() < rate:
        return chance.choice(ODD)
    if isinstance(value, dict):
        return {key: mangle_value(item, rate, chance) for key, item in value.items() if chance.random() > rate}
    if isinstance(value, list):
        return [mangle_value(item, rate, chance) for item in value * chance.choice([1, 1, 1, 2])]
    return value


def mangle(path, data, chance):
    records = [json.loads(data)] if path.endswith(".json") else [json.loads(line) for line in data.splitlines()]
    records += chance.sample(records, min(2, len(records)))
    if chance.random() < 0.2:
        chance.shuffle(records)
    rate = chance.choice([0.01, 0.05, 0.2])
    data = jsonl(*(mangle_value(record, rate, chance) for record in records))
    at = chance.randrange(len(data))
    return chance.choice([data, data, data[:at], data[at:], data[:at] + chance.randbytes(3) + data[at:]])


@pytest.mark.parametrize("kind", [*NATIVE, "atif"])
@pytest.mark.sampled(every=2)
def test_a_mangled_log_never_raises(kind):
    chance, files, readable = random.Random(kind), sample(kind), 0
    for _ in range(100):
        if trajectory := read(kind, {path: mangle(path, data, chance) for path, data in files.items()}):
            readable += 1
            usage = claimed_usage(trajectory)
            assert "\\u0000" not in summarize(trajectory, ["greeting"]).model_dump_json()
            if usage and usage.tokens:
                assert all(0 <= number < 2**63 for number in usage.tokens.model_dump().values())
    assert readable > 40

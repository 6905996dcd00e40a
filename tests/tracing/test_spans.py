"""What a trace says. The trials are imported, so that their files can hold anything."""

import json
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.transcripts.test_transcripts import (
    CORPUS,
    claude_call,
    claude_line,
    claude_result,
    jsonl,
    needs_corpus,
)
from tests.support.collector import ERROR, attributes, of_kind, paths, shown, total
from tests.support.job_folders import imported, job_folder, send, trajectory, trial
from tests.support.tasks import tar
from tests.support.transcripts import at, says, transcribed, uses
from trialyard.formats.transcripts.atif import TrajectoryStep
from trialyard.tracing.span_tree import MAX_CALLS, VALUE_CHARACTERS, cut_json
from trialyard.tracing.trace_files import match_replies, read_relayed

PROMPT, COST = "llm.token_count.prompt", "llm.cost.total"
CLAUDE = {"name": "claude-code", "model_name": "anthropic/claude-sonnet-4-5"}
SESSION = "agent/sessions/projects/-app/s.jsonl"


@pytest.fixture
def trace(daemon, collector):
    return lambda made: collector.await_whole(daemon.site, imported(daemon, {"a": made})[1]["a"])


def named(spans, name):
    (span,) = (span for span in spans if span.name == name)
    return span


def times(span):
    """In the seconds of `at`, with the ends that were inferred."""
    zero = datetime.fromisoformat(at(0)).timestamp()
    ends = (round(time / 1e9 - zero, 3) for time in (span.start_time_unix_nano, span.end_time_unix_nano))
    return *ends, attributes(span).get("trialyard.inferred_times")


def heard(span):
    found, key = attributes(span), "llm.input_messages.{}.message.{}".format
    return [(found[key(n, "role")], found[key(n, "content")]) for n in range(50) if key(n, "role") in found]


def notes(spans):
    return {span.name: said for span in spans if (said := attributes(span).get("trialyard.notes"))}


def test_the_root_says_what_was_asked_and_how_it_went_and_links_to_the_request(daemon, collector):
    rewards = {"reward": 0.5, "cited": 0, "style": 0.75, "safe": 1, "n_calls": 12, "tests_failed": 0, "no_errors": 0}
    state = {"case_state": {"title": "Refund"}, "report": {"verdict": "partly"}}
    steps = says("system", "Be brief."), says("user", "Refund it."), says("agent", "Done.")
    made = transcribed(*steps, task="shop/refund", rewards=rewards, files={"verifier/state.json": json.dumps(state)})
    caller = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"traceparent": "00-{}-{}-01".format(*caller)}
    answer = daemon.http.post("/v1/imports?benchmark=shop", content=tar(job_folder({"a": made})), headers=headers)
    evaluation = answer.json()["items"][0]["id"]
    (sample,) = daemon.items(f"evaluations/{evaluation}/samples")
    root, *_ = spans = collector.await_whole(daemon.site, sample)

    task = sample["task"]
    assert shown(root, "input") == {
        "task": task,
        "rollout": 0,
        "agent": "terminus",
        "instruction": "Refund it.",
        "case": "Refund",
    }
    assert shown(root, "output") == {
        "reward": 0.5,
        "failing_gates": ["cited", "style", "no_errors"],
        "rewards": rewards,
        "report": {"verdict": "partly"},
    }
    assert [(link.trace_id.hex(), link.span_id.hex()) for span in spans for link in span.links] == [caller]
    sessions = {attributes(span)[key] for span in spans for key in ("session.id", "langfuse.session.id")}
    assert (sessions, times(root)) == ({f"{evaluation}:{task}:0"}, (0, 60, None))
    (reply,) = of_kind(spans, "LLM")
    assert (heard(reply), shown(reply, "output")) == ([("system", "Be brief."), ("user", "Refund it.")], "Done.")


def test_a_claude_code_session_keeps_its_times_errors_and_subagent_and_counts_each_reply_once(trace):
    def call(key, name, second, **more):
        line = claude_call(key, name, {"to": key}, timestamp=at(second), **more)
        return line | {"message": line["message"] | {"model": "claude-sonnet-4-5"}}

    side, first = {"isSidechain": True, "agentId": "helper"}, call("a", "Bash", 13)
    thought = {"content": [{"type": "thinking", "thinking": "Look first."}]}
    session = jsonl(
        claude_line("user", {"content": "Fix it."}, timestamp=at(11)),
        first | {"timestamp": at(12), "message": first["message"] | thought},
        first,
        claude_result("a", "exit 2", failed=True, timestamp=at(17)),
        call("b", "Agent", 18),
        call("c", "Read", 20, **side),
        claude_result("c", "text", timestamp=at(21), **side),
        claude_result("b", "found", timestamp=at(25), toolUseResult={"agentId": "helper"}),
        claude_line("assistant", {"model": "<synthetic>", "content": "API Error: 529"}, timestamp=at(30)),
    )
    spans = trace(trial(agent=CLAUDE, files={SESSION: session}))

    assert list(zip(paths(spans), map(times, spans), strict=True))[3:] == [
        ("agent/claude-sonnet-4-5", (11, 13, "start")),
        ("agent/Bash", (13, 17, None)),
        ("agent/claude-sonnet-4-5", (17, 18, "start")),
        ("agent/Agent", (18, 25, None)),
        ("agent/Agent/subagent helper", (18, 21, "start")),
        ("agent/Agent/subagent helper/claude-sonnet-4-5", (18, 20, "start")),
        ("agent/Agent/subagent helper/Read", (20, 21, None)),
    ]
    bash, (one, two, _) = named(spans, "Bash"), of_kind(spans, "LLM")
    assert (shown(bash, "input"), shown(bash, "output"), bash.status.code) == ({"to": "a"}, "exit 2", ERROR)
    assert attributes(one).items() >= {
        ("llm.model_name", "claude-sonnet-4-5"),
        ("llm.provider", "anthropic"),
        ("llm.token_count.completion", 50),
        ("llm.token_count.prompt_details.cache_read", 400),
        ("llm.output_messages.0.message.contents.0.message_content.text", "Look first."),
        ("llm.output_messages.0.message.tool_calls.0.tool_call.function.name", "Bash"),
    }
    assert heard(two) == [("tool", "exit 2")]
    assert (total(spans, PROMPT), attributes(spans[0])["trialyard.input_tokens"]) == (3000, 3000)
    assert total(spans, COST) == pytest.approx(3 * (600 * 3 + 400 * 0.3 + 50 * 15) / 1e6)
    assert [attributes(event)["message"] for event in named(spans, "agent").events] == ["API Error: 529"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (at(14), at(20), [(10, 14, "start"), (14, 17, "start and end"), (17, 20, "start")]),
        (None, "0001-01-01T00:00:00Z", [(10, 17.5, "start and end"), (17.5, 25, "start and end")]),
        # Stamped by a converter after the run, and by a clock in another zone.
        (at(55), at(55.001), [(10, 17.5, "start and end"), (17.5, 25, "start and end")]),
        ("2026-03-01T15:00:14", "2026-03-01T15:00:20", [(10, 22, "start and end"), (22, 25, "start and end")]),
    ],
)
def test_times_that_a_log_lacks_or_has_wrong_are_inferred_within_the_step_and_marked(trace, first, second, expected):
    spans = trace(transcribed(uses("ls", {}, "a", timestamp=first), says("agent", "Done.", timestamp=second)))
    assert list(map(times, spans[3 : 3 + len(expected)])) == expected


def test_each_stage_has_its_own_steps_transcript_and_rewards(trace):
    def stage(name, start, reward):
        ran = {"started_at": at(start), "finished_at": at(start + 10)}
        return {"step_name": name, "agent_execution": ran, "verifier_result": {"rewards": {"reward": reward}}}

    files = {f"steps/{name}/agent/trajectory.json": trajectory(uses(f"{name}-tool", {}, "ok")) for name in ("a", "b")}
    results = [stage("a", 5, 1), stage("b", 25, 0)]
    spans = trace(trial(rewards=0.5, step_results=results, agent_execution=None, verifier=None, files=files))
    assert [path for path in paths(spans) if "tool" in path] == ["stage a/agent/a-tool", "stage b/agent/b-tool"]
    assert (shown(stage_b := named(spans, "stage b"), "output"), times(stage_b)) == (
        {"rewards": {"reward": 0}},
        (25, 35, None),
    )


@pytest.mark.parametrize("errors", [["the stream broke"], ["the stream broke", None]])
def test_a_reply_that_was_cut_off_is_the_relays_failed_call_and_not_one_more_unless_it_was_tried_again(errors):
    tokens = {"input_tokens": 100, "output_tokens": 1}
    calls = read_relayed("\n".join(json.dumps({"time": at(12), "tokens": tokens, "error": e}) for e in errors).encode())
    reply = TrajectoryStep.model_validate(uses("ls", {}, "a", step_id=1))
    assert match_replies([reply], calls) == {id(reply): calls[-1]}


def test_the_calls_in_state_json_have_their_audit_hashes(trace):
    state = {
        "call_log": [
            {"seq": 2, "tool": "refund", "arguments": '{"id": 7}', "error": "not allowed"},
            {"seq": 1, "tool": "search", "arguments": {"q": "x"}, "result_preview": "3 hits"},
            {"seq": None, "tool": "stray"},
            "junk",
        ],
        "audit_entries": [
            {"seq": seq, "tool": "audited", "args_hash": f"a{seq}", "result_hash": f"r{seq}", "timestamp": at(second)}
            for seq, second in ((1, 12), (2, 15), (3, 19))
        ],
    }
    spans = trace(trial(files={"verifier/state.json": json.dumps(state)}))
    *audited, stray = tools = of_kind(spans, "TOOL")
    assert paths(spans)[-4:] == [f"agent/audited calls/{n}" for n in ("01 search", "02 refund", "03 audited", "stray")]
    assert [(shown(span, "input"), shown(span, "output"), times(span)[0]) for span in audited] == [
        ({"q": "x"}, "3 hits", 12),
        ({"id": 7}, {"error": "not allowed"}, 15),
        ({"args_hash": "a3"}, {"result_hash": "r3"}, 19),
    ]
    assert [attributes(span).get("audit.result_hash") for span in tools] == ["r1", "r2", "r3", None]
    assert ([span.name for span in tools if span.status.code == ERROR], times(stray)[2]) == (
        ["02 refund"],
        "start and end",
    )


def test_nul_a_lone_surrogate_and_nan_are_exported(trace):
    odd = "a\x00b\ud800c"
    step = uses(odd, {odd: float("nan")}, odd, metrics={"prompt_tokens": float("nan"), "cost_usd": float("inf")})
    state = {"report": {odd: float("nan")}, "call_log": [{"seq": 1, "tool": odd, "arguments": [float("-inf")]}]}
    root, *spans = trace(transcribed(says("user", odd), step, files={"verifier/state.json": json.dumps(state)}))
    kept, (tool, audited), (reply,) = "a\ufffdb\ufffdc", of_kind(spans, "TOOL"), of_kind(spans, "LLM")
    assert (tool.name, shown(tool, "input"), shown(tool, "output")) == (kept, {kept: "NaN"}, kept)
    assert (shown(root, "input")["instruction"], shown(root, "output")["report"]) == (kept, {kept: "NaN"})
    assert (shown(audited, "input"), attributes(reply).keys() & {PROMPT, COST}) == (["-Infinity"], set())


@pytest.mark.parametrize("junk", [b"\xff\xfe\x00junk", b'[{"call_log": []}]', b""])
def test_a_broken_file_spoils_only_its_own_part_and_says_so(trace, junk):
    spans = trace(transcribed(uses("ls", {}, "a"), files={"verifier/state.json": junk}))
    assert ("agent/ls" in paths(spans), notes(spans)) == (
        True,
        {"verify": "Skipped verifier/state.json: not a JSON object."},
    )
    state = json.dumps({"call_log": [{"seq": 1, "tool": "search"}]})
    spans = trace(trial(files={"agent/trajectory.json": junk, "verifier/state.json": state}))
    assert (spans[-1].name, notes(spans)["agent"]) == ("01 search", "No step could be read in agent/trajectory.json.")


def test_long_values_are_cut_as_valid_json_with_the_cut_marked(trace):
    arguments = {"path": "a.txt", "text": '"é\\' * 50_000, "lines": list(range(9000))}
    spans = trace(transcribed(uses("write", arguments, "first " + "x" * 99_000 + " last"), says("agent", "Done.")))
    tool = named(spans, "write")
    given, output = shown(tool, "input"), shown(tool, "output")
    assert (given["path"], "characters cut" in given["text"], "items cut" in given["lines"][-1]) == (
        "a.txt",
        True,
        True,
    )
    assert (output[:6], output[-5:], "characters cut" in output) == ("first ", " last", True)
    assert [span.name for span in spans if attributes(span).get("trialyard.cut")] == ["big", "write", "big"]
    assert max(len(str(value)) for span in spans for value in attributes(span).values()) <= VALUE_CHARACTERS


_SCALARS = st.none() | st.integers() | st.text().map(lambda text: text * 30)


@settings(max_examples=40)
@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)), st.integers(50, 900))
def test_any_value_is_cut_to_json_that_fits_and_is_whole_or_says_that_it_is_not(value, limit):
    text = cut_json(value, limit)
    assert len(text) <= limit
    assert json.loads(text) == value or " cut …]" in text


@pytest.mark.release_only
def test_a_huge_transcript_gives_a_bounded_trace_that_says_what_it_left_out(daemon, trace):
    spans = trace(transcribed(*(uses("bash", {"n": number}, "x" * 3000) for number in range(20_000))))
    assert len(spans) == 3 + MAX_CALLS
    assert sum(span.ByteSize() for span in spans) < 40e6
    assert all(words in notes(spans)["agent"] for words in ("Read only the first", "the trace is full"))
    assert daemon.process.peak_memory_mb() < 800


@needs_corpus
@pytest.mark.parametrize(("job", "calls", "tokens"), [("codecanvas", 59, 2_502_831), ("runme", 17, 545_954)])
def test_a_real_trial_adds_up_and_lies_within_its_agents_step(daemon, collector, job, calls, tokens):
    (folder,) = CORPUS.glob(f"{job}*")
    files = {str(path.relative_to(CORPUS)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    (evaluation,) = send(daemon, files, job).json()["items"]
    (sample,) = (each for each in daemon.items(f"evaluations/{evaluation['id']}/samples") if each["info"]["usage"])
    spans = collector.await_whole(daemon.site, sample)
    assert (len(of_kind(spans, "LLM")), total(spans, PROMPT)) == (calls, tokens)
    start, end, _ = times(named(spans, "agent"))
    for span in [*of_kind(spans, "LLM"), *of_kind(spans, "TOOL")]:
        assert start <= times(span)[0] <= times(span)[1] <= end


@pytest.mark.heavy
def test_a_trace_holds_only_so_many_short_steps_in_memory(daemon, trace):
    spans = trace(transcribed(*[{"source": "user"}] * 31_000))
    assert "as many steps of agent/trajectory.json as a trace can hold" in notes(spans)["agent"]

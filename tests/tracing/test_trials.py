"""Traces of trials that ran here."""

import json
from datetime import datetime

import pytest

from tests.support.collector import ERROR, Collector, attributes, of_kind, paths, shown, total
from tests.support.daemon import Site
from tests.support.job_folders import trajectory
from tests.support.models import DOLLAR_A_CALL, FOLLOWS_INSTRUCTION, KEY, call, own_agent, scripted, scripted_models
from tests.support.tasks import staged
from tests.support.transcripts import says, uses

SUMMARY = {"trajectory_path": "summary.json"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, postgres, engine):
    with (
        Collector() as collector,
        scripted_models(engine) as models,
        Site(tmp_path_factory.mktemp("traced"), postgres.new_database(), engine) as site,
    ):
        daemon = site.serve(env=collector.env | {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": models.url})

        def run(task, **request):
            job = daemon.finish(daemon.submit({"a": task}, **own_agent(FOLLOWS_INSTRUCTION, **request)))
            (sample,) = daemon.items(f"evaluations/{job['evaluation_id']}/samples")
            return daemon.trials(job)[0], collector.await_whole(site, sample)

        yield run


def writes(path, content):
    return f"mkdir -p $(dirname {path}); cat >{path} <<'END'\n{content}\nEND\n"


def test_each_stage_has_the_calls_that_the_relay_saw_joined_with_its_transcript(run):
    claimed = trajectory(
        says("user", "Go."),
        uses("ls", {}, "a", metrics={"prompt_tokens": 1000, "completion_tokens": 1}),
        {"source": "system", "message": "", "observation": {"results": [{"subagent_trajectory_ref": [SUMMARY]}]}},
    )
    script = f"{call('status=400')}; {call()}; {call()}\n" + writes("/logs/agent/trajectory.json", claimed)
    script += writes("/logs/agent/summary.json", trajectory(says("agent", "In short.")))
    state = json.dumps({"report": "fine", "audit_entries": [{"seq": 1, "tool": "search", "args_hash": "a1"}]})
    stages = {
        "one": {"files": {"instruction.md": script}},
        "two": {
            "files": {"instruction.md": call()},
            "test": writes("/logs/verifier/state.json", state) + "echo 1 >/logs/verifier/reward.txt",
        },
    }
    trial, spans = run(staged(stages), model_prices=DOLLAR_A_CALL)

    assert [path for path in paths(spans) if "/agent/" in path] == [
        "stage one/agent/claude-sonnet-4-5",
        "stage one/agent/ls",
        "stage one/agent/subagent summary.json",
        "stage one/agent/subagent summary.json/claude-sonnet-4-5",
        "stage one/agent/claude-sonnet-4-5",
        "stage two/agent/claude-sonnet-4-5",
        "stage two/agent/audited calls",
        "stage two/agent/audited calls/01 search",
    ]
    calls = of_kind(spans, "LLM")
    assert [span.status.code == ERROR for span in calls] == [False, False, True, False]
    assert not any("trialyard.inferred_times" in attributes(span) for span in calls)
    assert (total(spans, "llm.token_count.completion"), total(spans, "llm.cost.total")) == (150, pytest.approx(3))
    assert (trial["attempts"][0]["usage"]["cost_usd"], shown(spans[0], "output")["report"]) == (
        pytest.approx(3),
        "fine",
    )


@pytest.mark.heavy
def test_every_attempt_is_in_the_trace(run):
    trial, spans = run(scripted(call("status=500")), max_attempts=2)
    failed = [path for path, span in zip(paths(spans), spans, strict=True) if span.status.code == ERROR]
    assert set(failed) >= {"", *(f"attempt {n}{end}" for n in (1, 2) for end in ("", "/agent/claude-sonnet-4-5"))}
    assert [span.start_time_unix_nano / 1e9 for span in spans if span.name == "agent"] == [
        pytest.approx(datetime.fromisoformat(step["started_at"]).timestamp(), abs=1e-5)
        for attempt in trial["attempts"]
        for step in attempt["steps"]
        if step["name"] == "agent"
    ]
    assert len({span.span_id for span in spans}) == len(spans)

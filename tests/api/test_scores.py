"""Metrics, breakdowns, comparisons and leaderboards, through the API and the commands."""

import asyncio
import json
import sys
from uuid import uuid4

import pytest
from scipy import stats

from tests.api.scored import CANCELLED, each_once, file, named, push
from tests.store.queue.test_queue import OUTAGE, claimant, finish, harvest_all
from tests.support.job_folders import imported, trial
from tests.support.tasks import task
from trialyard.domain.attempts.policy import Outcome
from trialyard.settings import Settings
from trialyard.store.store import open_store

LARGEST = sys.float_info.max


def metrics(api, *args, **how):
    return api.get(f"evaluations/{file(api, *args, **how)}")["metrics"]


def compare(api, a, b, **params):
    return api.get(f"evaluations/{a}/compare/{b}", **params)


def command(api, *args, expect=0):
    return api.site.run(*args, url=api.url, expect=expect)


def ends(found):
    return found["low"], found["high"]


def exact_interval(passed, tasks):
    return pytest.approx(tuple(stats.binomtest(passed, tasks).proportion_ci()))


def used(reward, cost, **more):
    usage = {"source": "proxy", "cost_usd": cost, "tokens": {"input_tokens": 10, "output_tokens": 2}}
    return {"rewards": {"reward": reward}, "usage": usage, **more}


def board(api, version, **params):
    return api.get(f"benchmarks/{version['benchmark']}/versions/latest/leaderboard", **params)


def standings(found):
    return {each["evaluation_id"]: each["rank"] or [why["code"] for why in each["reasons"]] for each in found["items"]}


@pytest.mark.parametrize("state", ["running", "completed"])
def test_ungraded_trials_lower_the_coverage_and_widen_the_bounds_but_leave_the_mean(api, state):
    found = metrics(api, each_once([1] * 80 + [0] * 10 + [None] * 9 + [CANCELLED]), state=state)
    assert (found["avg_reward"], found["coverage"], ends(found["bounds"])) == (80 / 90, 0.9, (0.8, 0.9))
    assert (found["tasks"], found["faults"], found["cancelled"]) == (100, {"infrastructure": 9}, 1)
    assert (ends(found["interval"]), found["interval"]["level"]) == (exact_interval(80, 90), 0.95)


def test_with_nothing_graded_there_is_no_score(api):
    empty, lost = metrics(api, {}, state="running"), metrics(api, each_once([None, CANCELLED]), state="failed")
    assert (empty["n"], empty["coverage"], empty["bounds"], empty["interval"]) == (0, None, None, None)
    assert (lost["avg_reward"], lost["coverage"], ends(lost["bounds"]), lost["interval"]) == (None, 0, (0, 1), None)
    assert lost["pass_at_k"] == lost["pass_hat_k"] == lost["sub_rewards"] == {}


def test_rollouts_give_pass_rates_and_do_not_count_as_tasks(api):
    found = metrics(api, {"a": [1, 0, 0.5], "b": [1, 1, None], "c": [None] * 3})
    assert found["pass_at_k"] == pytest.approx({"1": (1 / 3 + 1) / 2, "2": (2 / 3 + 1) / 2})
    assert found["pass_hat_k"] == pytest.approx({"1": (1 / 3 + 1) / 2, "2": 1 / 2})
    alike = metrics(api, {named(number): [float(number < 15)] * 10 for number in range(20)})
    assert ends(alike["interval"]) == exact_interval(15, 20)


def test_rewards_beyond_0_and_1_widen_what_failing_and_passing_mean(api):
    assert ends(metrics(api, each_once([-2, 10, 4, None]))["bounds"]) == (10 / 4, 22 / 4)
    huge = file(api, {"a": [used(LARGEST, LARGEST)] * 2, "b": [LARGEST, None], "c": [5e-324]})
    found = api.get(f"evaluations/{huge}")["metrics"]
    assert (found["avg_reward"], found["sub_rewards"]["reward"]) == pytest.approx((LARGEST * 0.75,) * 2)
    assert (0 < found["interval"]["low"] < found["interval"]["high"] <= LARGEST, found["cost_usd"]) == (True, LARGEST)
    assert [each["avg_reward"] for each in api.items(f"evaluations/{huge}/tasks")] == [LARGEST, LARGEST, 5e-324]
    fell = compare(api, huge, file(api, {"a": [-LARGEST], "b": [-LARGEST], "c": [5e-324]}))["difference"]
    assert (fell["mean"], fell["p_value"]) == (-LARGEST, pytest.approx(0.5))


def test_the_sum_and_the_extremes_are_of_the_graded_samples(api):
    styled = [{"rewards": {"reward": reward, "style": style}} for reward, style in ((0.25, 3), (0.25, 3), (2, -1))]
    filed = file(api, {"a": styled, "b": [0.5, None]})
    found = api.get(f"evaluations/{filed}")["metrics"]
    assert found["aggregates"] == found["sub_reward_aggregates"]["reward"] == {"sum": 3, "min": 0.25, "max": 2}
    assert found["sub_reward_aggregates"]["style"] == {"sum": 5, "min": -1, "max": 3}
    assert "Sum 3.000, min 0.250, max 2.000" in command(api, "evaluations", "show", filed).stdout
    assert metrics(api, each_once([None]), state="failed")["aggregates"] is None
    assert metrics(api, each_once([LARGEST] * 2))["sub_reward_aggregates"]["reward"]["sum"] == LARGEST


def test_only_the_commonest_sub_rewards_are_kept(api):
    rare = {"rewards": {"reward": 1, "zebra": 1, "x" * 201: 1} | {f"k{number}": 1 for number in range(150)}}
    found = metrics(api, {"a": [rare, {"rewards": {"reward": 0, "zebra": 0.5}}, 0]})
    assert (len(found["sub_rewards"]), found["sub_rewards_omitted"]) == (100, 53)
    assert (found["sub_rewards"]["reward"], found["sub_rewards"]["zebra"]) == (1 / 3, 0.75)


def test_tasks_are_listed_by_name_with_their_faults_cost_and_time(api):
    version = push(api, {"a": task(), "b": task("echo b"), "c": task("echo c")})
    slow = used(0, 0.25, duration_sec=30, agent_sec=20, timed_out=True)
    filed = file(api, {"c": [used(1, None)], "a": [used(1, 0.5, duration_sec=10), slow], "b": [None]}, version)
    a, b, c = api.items(f"evaluations/{filed}/tasks", limit=1)
    digests = [each["digest"] for each in api.items(f"benchmarks/{version['benchmark']}/versions/1/tasks")]
    assert [(each["task"], each["digest"]) for each in (a, b, c)] == list(zip("abc", digests, strict=True))
    assert (a["n"], a["correct"], a["avg_reward"], a["cost_usd"], a["timed_out"]) == (2, 1, 0.5, 0.75, 1)
    assert (a["duration_sec"], a["agent_sec"]) == ({"total": 40, "mean": 20}, {"total": 20, "mean": 20})
    assert (b["graded"], b["avg_reward"], b["faults"], c["cost_usd"]) == (0, None, {"infrastructure": 1}, None)
    whole = api.get(f"evaluations/{filed}")["metrics"]
    assert (whole["cost_usd"], whole["tokens"]["input_tokens"], whole["duration_sec"]["total"]) == (None, 30, 40)


def test_scores_break_down_by_metadata(api):
    def about(number, more):
        return task(toml=f'[metadata]\nnote = "n{number}"\nsuite = "one"\nauthor_name = "a{number % 2}"\n{more}')

    more = ['level = 1\ntags = ["io", "sql", "io"]', 'level = 1\ntags = ["io"]', "level = 2\ntags = []", "level.x = 1"]
    version = push(api, {named(number): about(number, each) for number, each in enumerate(more)})
    path = f"evaluations/{file(api, each_once([1, 0, None, 1]), version)}/breakdown"
    groups = api.items(path, limit=2)
    assert [(each["key"], each["value"], each["tasks"], each["avg_reward"]) for each in groups] == [
        ("level", "1", 2, 0.5),
        ("level", "2", 1, None),
        ("level", None, 1, 1),
        ("tags", "io", 2, 0.5),
        ("tags", "sql", 1, 1),
        ("tags", None, 2, 1),
    ]
    assert (ends(groups[0]["interval"]), groups[1]["interval"]) == (exact_interval(1, 2), None)
    assert [each["value"] for each in api.items(path, by="note")] == ["n0", "n1", "n2", "n3"]
    unpinned = f"evaluations/{file(api, each_once([1]))}/breakdown"
    assert api.items(unpinned) == []
    for where, by, why in ((path, "tag", "did you mean 'tags'"), (path, "\0", "NUL"), (unpinned, "tags", "not pinned")):
        refused = api.http.get(f"/v1/{where}", params={"by": by})
        assert (refused.status_code, why in refused.text) == (422, True)


def test_an_unknown_evaluation_is_not_found(api):
    for rest in ("tasks", "breakdown", f"compare/{file(api, each_once([1]))}"):
        assert api.http.get(f"/v1/evaluations/{uuid4()}/{rest}").status_code == 404
    assert "no evaluation or job" in command(api, "compare", uuid4(), uuid4(), expect=2).stderr


def test_eight_more_passes_in_a_hundred_tasks_are_significant_when_paired(api):
    a = file(api, each_once([1] * 50 + [0] * 50), model={"name": "old"}, env={"MODE": "1"})
    b = file(api, each_once([1] * 58 + [0] * 42), model={"name": "new"})
    found = compare(api, a, b, limit=3)
    difference = found["difference"]
    assert (found["verdict"], found["paired"], difference["mean"]) == ("better", 100, 0.08)
    assert (difference["p_value"], difference["interval"]["low"] > 0) == (pytest.approx(0.0078125), True)
    assert (found["fixed"]["count"], found["broken"]["count"]) == (8, 0)
    assert [each["task"] for each in found["fixed"]["items"]] == ["t050", "t051", "t052"]
    assert found["pin_differences"] == [
        {"field": "model.name", "a": "old", "b": "new"},
        {"field": "env.MODE", "a": "1", "b": None},
    ]
    assert (found["tasks_checked"], "paired by name" in found["notes"][0]) == (False, True)
    assert "B is better than A: +0.080" in command(api, "compare", a, b, "--fail-on-regression").stdout
    failed = command(api, "compare", b, a, "--fail-on-regression", "--json", expect=3)
    assert (json.loads(failed.stdout)["broken"]["count"], "p = 0.0078" in failed.stderr) == (8, True)


def test_across_versions_only_unchanged_tasks_that_are_graded_on_both_sides_are_paired(api):
    same = dict.fromkeys(["kept", "lost-a", "lost-b", "lost-both"], task())
    old = push(api, same | {"edited": task(), "gone": task(), "claims": task()})
    new = push(api, same | {"edited": task("echo"), "new": task(), "claims": task()}, old["benchmark"])
    shared = {"kept": [1, None], "lost-both": [None]}
    other = {"rewards": {"reward": 1}, "task_digest": "sha256:other"}
    a = file(api, shared | {"lost-a": [None], "lost-b": [1], "edited": [0], "gone": [1], "claims": [0]}, old)
    b = file(api, shared | {"lost-a": [1], "lost-b": [CANCELLED], "edited": [1], "new": [1], "claims": [other]}, new)
    found = compare(api, a, b)
    assert {why: names["items"] for why, names in found["left_out"].items()} == {
        "changed": ["claims", "edited"],
        "only_in_a": ["gone"],
        "only_in_b": ["new"],
        "ungraded_in_a": ["lost-a"],
        "ungraded_in_b": ["lost-b"],
        "ungraded_in_both": ["lost-both"],
    }
    assert (found["paired"], found["tasks_checked"], found["difference"]["mean"]) == (1, True, 0)
    shown = command(api, "compare", a, b).stdout
    assert "only unchanged tasks are paired; 2 tasks changed" in shown
    assert "Left out, ungraded in B: lost-b" in shown


def test_changed_tasks_name_the_samples_that_show_the_change_first(api):
    a = file(api, {"fixed": [1, 0, 0], "broken": [0, 1, 1], "up": [0.2], "down": [1] * 12})
    b = file(api, {"fixed": [0, 1, 1], "broken": [1, None, 0], "up": [0.4], "down": [1, 1, 0]})
    found = compare(api, a, b)
    listed = {
        kind: [(each["task"], each["a"]["positions"], each["b"]["positions"]) for each in found[kind]["items"]]
        for kind in ("fixed", "broken", "improved", "worsened")
    }
    assert listed == {
        "fixed": [("fixed", [1, 2, 0], [1, 2, 0])],
        "broken": [("broken", [4, 5, 3], [5, 3])],
        "improved": [("up", [6], [6])],
        "worsened": [("down", list(range(7, 17)), [9, 7, 8])],
    }


def test_the_gate_passes_only_what_it_could_judge(api):
    a, slightly = file(api, each_once([1] * 10)), file(api, each_once([1] * 9 + [0]))
    assert "cannot be significant" in command(api, "compare", a, slightly, "--max-drop", 0.1).stdout
    assert "more than --max-drop" in command(api, "compare", a, slightly, "--max-drop", 0, expect=3).stderr
    command(api, "compare", a, slightly, "--max-drop", "nan", expect=2)
    for b, why in (
        (file(api, each_once([1] * 10), state="running"), "the state of B is running"),
        (file(api, each_once([1, CANCELLED]), state="cancelled"), "the state of B is cancelled"),
        (file(api, {"other": [1]}), "no task could be paired"),
        (file(api, each_once([1] + [None] * 9)), "B has no reward for 9 tasks"),
    ):
        assert why in command(api, "compare", a, b, "--fail-on-regression", expect=1).stderr


def test_a_candidate_that_lacks_some_of_the_baselines_tasks_passes_only_if_that_is_allowed(api):
    five, one, failed = (file(api, each_once(rewards)) for rewards in ([1] * 5, [1], [0]))
    assert (
        "B did not run 4 of A's 5 tasks" in command(api, "compare", five, one, "--fail-on-regression", expect=1).stderr
    )
    command(api, "compare", five, one, "--max-drop", 0, expect=1)
    command(api, "compare", five, failed, "--max-drop", 0, expect=3)
    command(api, "compare", five, one, "--fail-on-regression", "--allow-subset")
    command(api, "compare", one, five, "--fail-on-regression")
    old = push(api, 2)
    new = push(api, {"t000": task(), "t001": task("edited")}, old["benchmark"])
    a, b = file(api, each_once([1, 1]), old), file(api, each_once([1, 0]), new)
    assert "another version of 1 of A's 2" in command(api, "compare", a, b, "--fail-on-regression", expect=1).stderr


def test_an_outage_in_the_baseline_or_too_few_tasks_do_not_pass_the_gate(api):
    a, b = file(api, each_once([1] + [None] * 9)), file(api, each_once([1] + [0] * 4 + [None] * 5))
    assert "A has no reward for 9 of 10" in command(api, "compare", a, b, "--fail-on-regression", expect=1).stderr
    command(api, "compare", a, b, "--fail-on-regression", "--min-coverage", 0.1)
    a, b = file(api, each_once([1] * 5)), file(api, each_once([0] * 5))
    assert "on only 5 tasks" in command(api, "compare", a, b, "--fail-on-regression", expect=1).stderr


def test_a_trial_that_ran_with_no_recorded_usage_makes_the_sums_lower_bounds(api):
    for others, complete in (([None, CANCELLED], True), ([0], False), ([CANCELLED | {"agent_sec": 5}], False)):
        found = metrics(api, each_once([used(1, 0.5), *others]))
        assert (found["cost_usd"], found["usage_complete"]) == (0.5, complete)
    assert metrics(api, each_once([1, 0]))["usage_complete"]
    priced = {"rewards": {"reward": 1}, "usage": {"source": "transcript", "cost_usd": 2}}
    shown = command(api, "evaluations", "show", file(api, each_once([priced, 0]), model={"name": "m"})).stdout
    assert ("At least $2.00" in shown, "Agent codex, model m" in shown) == (True, True)


def test_a_comparison_passes_on_the_warnings_of_an_import(api):
    version = f"{push(api, {'a': task()})['benchmark']}@1"
    other, _ = imported(api, {"a__1": trial(task_checksum="0" * 64)}, version)
    assert "its checksum differs" in compare(api, other["id"], other["id"])["notes"][0]


def test_a_perfect_run_of_one_task_in_fifty_does_not_rank_beside_full_runs(api):
    version = push(api, 50)
    full = file(api, each_once([used(1, 0.5)] * 30 + [used(0, 0.5)] * 20), version, model={"name": "m"})
    one = file(api, each_once([1]), version)
    first, second = board(api, version)["items"]
    assert (first["evaluation_id"], first["rank"], first["score"], first["model"]) == (full, 1, 0.6, "m")
    assert (ends(first["interval"]), first["cost_usd"], first["cost_per_trial_usd"]) == (
        exact_interval(30, 50),
        25,
        0.5,
    )
    assert (second["evaluation_id"], second["rank"], second["score"]) == (one, None, 1)
    shown = command(api, "leaderboard", version["benchmark"]).stdout
    assert ("1 ranked, 1 unranked" in shown, "it covers 1 of 50 tasks" in shown) == (True, True)
    assert "policy" in command(api, "leaderboard", version["benchmark"], "--policy", "lax", expect=2).stderr


def test_only_comparable_runs_rank_and_equals_share_a_rank(api):
    version = push(api, 2)
    perfect, older = each_once([1, 1]), {"name": "b", "version_id": uuid4(), "digest": "sha256:older"}
    strict, patchy = file(api, perfect, version, policy="strict"), file(api, each_once([1, None]), version)
    wanted = {
        file(api, each_once([0, 0.1]), version): 3,
        file(api, each_once([0.1, 0.2]), version): 1,
        file(api, {"t000": [0.3, 0], "t001": [0.15, 0.15]}, version, overrides={"agent_timeout_multiplier": 1}): 1,
        strict: ["policy"],
        patchy: ["ungraded"],
        file(api, perfect, version, state="running"): ["not_completed"],
        file(api, perfect, version, agent="oracle"): ["control"],
        file(api, perfect, version, overrides={"cpus": 8}): ["overrides"],
        file(api, {"t000": [1], "stranger": [1]}, version): ["subset", "other_tasks"],
        file(api, {"t000": [1, 1], "t001": [0]}, version): ["uneven_rollouts"],
        file(api, each_once([1, used(1, 0, task_digest="sha256:other")]), version): ["subset", "other_tasks"],
        file(api, perfect, version, regrade_of={"job_id": uuid4(), "evaluation_id": uuid4(), "benchmark": older}): [
            "regrade"
        ],
    }
    found = board(api, version)
    assert (standings(found), [each["rank"] for each in found["items"][:4]]) == (wanted, [1, 1, 3, None])
    assert api.items(f"benchmarks/{version['benchmark']}/versions/1/leaderboard", limit=2) == found["items"]
    assert standings(board(api, version, policy="strict"))[strict] == 1
    assert standings(board(api, version, min_coverage=0.5))[patchy] == 1


def test_runs_that_were_scored_by_different_keys_are_neither_ranked_together_nor_gated(api):
    version = push(api, 2)
    plain, keyed = file(api, each_once([1, 0]), version), file(api, each_once([1, 1]), version, reward_key="style")
    assert standings(board(api, version)) == {plain: 1, keyed: ["reward_key"]}
    ranked = command(api, "leaderboard", version["benchmark"], "--reward-key", "style", "--json").stdout
    assert standings(json.loads(ranked)) == {plain: ["reward_key"], keyed: 1}
    assert compare(api, plain, keyed)["pin_differences"] == [{"field": "reward_key", "a": None, "b": "style"}]
    gated = command(api, "compare", plain, keyed, "--fail-on-regression", expect=1)
    assert ("B's the reward 'style'" in gated.stdout, "differ in their reward_key" in gated.stderr) == (True, True)


def end_trials(api, job, outcomes):
    """As a worker would."""

    async def work():
        settings = Settings(home=api.site.home, database_url=api.site.database_url)
        async with open_store(settings) as store:
            for outcome in outcomes:
                (claim,) = await store.scheduler.claim(claimant(), 1)
                await finish(store, claim, outcome)
            await harvest_all(store, settings)

    asyncio.run(work())
    return api.finish(job)


def test_a_retry_takes_the_place_of_its_original_and_commands_show_jobs(api):
    version, passed = push(api, 2), Outcome.graded({"reward": 1})
    request = {"benchmark": version["benchmark"], "agent": "nop", "rollouts": 3, "max_attempts": 1}
    first = end_trials(api, api.post("jobs", request), [passed] * 4 + [Outcome.graded({"reward": 0}), OUTAGE])
    abandoned = api.post(f"jobs/{first['id']}/retry")
    api.post(f"jobs/{abandoned['id']}/cancel")
    api.finish(abandoned)
    assert standings(board(api, version))[first["evaluation_id"]] == ["control", "ungraded"]
    last = end_trials(api, api.post(f"jobs/{abandoned['id']}/retry"), [passed])
    assert standings(board(api, version)) == {
        first["evaluation_id"]: ["superseded", "control", "ungraded"],
        abandoned["evaluation_id"]: ["not_completed", "superseded", "control", "ungraded"],
        last["evaluation_id"]: ["control"],
    }
    assert (
        "2 tasks paired\nNo significant difference: +0.000" in command(api, "compare", first["id"], last["id"]).stdout
    )
    shown = command(api, "jobs", "show", first["id"]).stdout
    lines = ("95% interval 0.", "Coverage 83.3%", "0.667 to 0.833", "pass@2 1.000", "pass^2 0.667", "1 infrastructure")
    assert [line for line in lines if line not in shown] == []

"""Evaluations as job folders, JSON Lines and CSV."""

import csv
import io
import json
import tarfile

import pytest

from tests.support.job_folders import imported, raised, trajectory, trial
from tests.support.tasks import task
from tests.support.tools import load_with_harbor

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def export(api, evaluation, form):
    response = api.http.get(f"/v1/evaluations/{evaluation['id']}/export", params={"format": form})
    assert response.is_success, response.text
    return response


def test_an_export_loads_in_harbor_and_imports_to_the_same_samples(api, tmp_path):
    stages = [{"step_name": "one", "verifier_result": {"rewards": {"reward": 1}}}, {"step_name": "two"}]
    said = {"steps/one/agent/trajectory.json": trajectory({"source": "user", "message": "first"})}
    evaluation, samples = imported(
        api,
        {
            "a__1": trial(rewards={"speed": 0.5, "reward": 1}, agent_result={"n_input_tokens": 9, "cost_usd": 2}),
            "a__2": trial(rewards=0, exception="AgentTimeoutError"),
            "b__1": trial("org/b", 0, exception="ApiRateLimitError"),
            "b__2": trial("org/b", None, exception="CancelledError"),
            "c__1": trial("c", 0.5, step_results=stages, files=said),
            "c__2": {"result.json": "{"},
        },
    )
    api.site.run("export", evaluation["id"], "-o", tmp_path / "out", url=api.url)
    loaded = load_with_harbor(tmp_path / "out")
    assert {each["trial_name"] for each in loaded["trials"] if each["reward_valid"]} == {"a__1", "a__2", "c__1"}
    assert (loaded["job"]["n_total_trials"], loaded["job"]["finished_at"] is None) == (6, False)
    assert "first" in (tmp_path / "out/c__1/steps/one/agent/trajectory.json").read_text()
    assert (
        api.get(f"evaluations/{evaluation['id']}/samples/1/transcript", stage="one")["steps"][0]["message"] == "first"
    )

    again = json.loads(api.site.run("import", tmp_path / "out", "--benchmark", "back", "--json", url=api.url).stdout)[
        "items"
    ][0]

    def essence(sample):
        return sample["task"], sample["rewards"], *map(sample["info"].get, ("state", "fault", "timed_out", "usage"))

    back = api.items(f"evaluations/{again['id']}/samples")
    assert {each["info"]["trial_name"]: essence(each) for each in back} == {k: essence(v) for k, v in samples.items()}
    assert "already holds" in api.site.run("export", again["id"], "-o", tmp_path / "out", url=api.url, expect=2).stderr


@pytest.mark.parametrize(
    ("rewards", "figures"),
    [
        ([0.5, 1], [{"mean": 0.75}, {"sum": 1.5}, {"min": 0.5}, {"max": 1}]),
        (
            [{"a": 0, "b": 4}, {"a": 1, "b": 2}],
            [{"a": 0.5, "b": 3}, {"a": 1, "b": 6}, {"a": 0, "b": 2}, {"a": 1, "b": 4}],
        ),
    ],
)
def test_an_export_has_harbors_built_in_metrics(api, rewards, figures):
    evaluation, _ = imported(api, {f"a__{number}": trial(rewards=each) for number, each in enumerate(rewards)})
    with tarfile.open(fileobj=io.BytesIO(export(api, evaluation, "harbor").content)) as archive:
        config, result = (strict(archive.extractfile(f"nightly/{name}.json").read()) for name in ("config", "result"))
    assert [metric["type"] for metric in config["metrics"]] == ["mean", "sum", "min", "max"]
    assert [each["metrics"] for each in result["stats"]["evals"].values()] == [figures]


def test_a_jobs_export_names_every_trial_apart_and_is_pinned_when_imported(api, tmp_path):
    job = api.submit({"a": task(), "b": task("other")}, rollouts=300, policy="strict")
    api.post(f"jobs/{job['id']}/cancel", wait=60)
    api.site.run("export", job["id"], "-o", tmp_path / "it", url=api.url)
    name = job["pin"]["benchmark"]["name"]
    command = ("import", tmp_path / "it", "--benchmark", name, "--json")
    assert json.loads(api.site.run(*command, url=api.url).stdout)["items"][0]["id"] == job["evaluation_id"]

    api.site.run("export", job["id"], "-o", tmp_path / "it.JSONL", url=api.url)
    lines = [strict(line) for line in (tmp_path / "it.JSONL").read_text().splitlines()]
    samples = api.items(f"evaluations/{job['evaluation_id']}/samples", limit=1000)
    assert lines == [{"evaluation_id": job["evaluation_id"], **sample} for sample in samples]
    table = api.site.run("export", job["id"], "--format", "csv", url=api.url).stdout
    assert [row["state"] for row in csv.DictReader(io.StringIO(table))] == ["cancelled"] * 600

    api.http.delete(f"/v1/jobs/{job['id']}")
    again = json.loads(api.site.run(*command, url=api.url).stdout)["items"][0]
    assert (again["origin"], again["pin"], again["metrics"]["cancelled"]) == ("import", job["pin"], 600)


def test_an_unfinished_jobs_export_names_the_trials_to_come_and_what_it_overrides(api, tmp_path):
    job = api.submit({"a": task(), "b": task("other")}, rollouts=2, agent_timeout_multiplier=5, cpus=0.5)
    api.site.run("export", job["id"], "-o", tmp_path / "it", url=api.url)
    api.post(f"jobs/{job['id']}/cancel", wait=60)
    config, lock = (strict((tmp_path / "it" / name).read_text()) for name in ("config.json", "lock.json"))
    assert (config["agent_timeout_multiplier"], config["environment"]["override_cpus"]) == (5, 0.5)
    assert sorted(each["task"]["name"] for each in lock["trials"]) == ["a", "a", "b", "b"]
    assert load_with_harbor(tmp_path / "it")["job"]["stats"]["n_pending_trials"] == 4


def test_an_export_calls_one_of_harbors_agents_by_harbors_name(api):
    model = {"model": "openai/gpt-4.1", "secrets": {"OPENAI_API_KEY": "sk-0123456789"}}
    job = api.submit({"a": task()}, agent="harbor:codex", agent_options={"version": "1.2.3"}, **model)
    api.post(f"jobs/{job['id']}/cancel", wait=60)
    with tarfile.open(fileobj=io.BytesIO(export(api, {"id": job["evaluation_id"]}, "harbor").content)) as archive:
        config = min((name for name in archive.getnames() if name.endswith("/config.json")), key=len)
        (agent,) = json.load(archive.extractfile(config))["agents"]
    assert (agent["name"], agent.get("import_path"), agent["kwargs"]["version"]) == ("codex", None, "1.2.3")


def test_no_cell_is_a_formula_and_an_ungraded_reward_is_blank(api):
    trials = {f"t__{n}": trial(name, {"reward": -0.5, "=key": 1}) for n, name in enumerate(FORMULAS)}
    trials["u__1"] = trial('a,"b";=1+1', None, exception=raised("TaskFaultError", "verify: =cmd|x\n@y"))
    evaluation, _ = imported(api, trials)
    rows = list(csv.DictReader(io.StringIO(export(api, evaluation, "csv").content.decode("utf-8-sig"), newline="")))
    graded = [row for row in rows if row["state"] == "graded"]
    assert sorted(row["task"] for row in graded) == sorted(f"'{name}" for name in FORMULAS)
    assert {(row["reward"], row["correct"], row["rewards.=key"]) for row in graded} == {("-0.5", "false", "1.0")}
    (other,) = (row for row in rows if row["state"] == "ungraded")
    assert [other[key] for key in ("task", "reward", "correct", "fault_message")] == [
        *('a,"b";\'=1+1', "", "", "'=cmd|x\n'@y")
    ]


def test_nul_a_lone_surrogate_and_nan_are_stored_served_and_exported(api, tmp_path):
    odd = "a\0b\ud800c"
    call = {"tool_call_id": "1", "function_name": odd, "arguments": {"n": float("nan")}}
    files = {"agent/trajectory.json": trajectory({"source": "agent", "message": odd, "tool_calls": [call]})}
    evaluation, _ = imported(api, {"a__1": trial(odd, {odd: 1}, exception=raised("Error", odd), files=files)})
    served = strict(api.http.get(f"/v1/evaluations/{evaluation['id']}/samples/0/transcript").content)
    (step,) = served["steps"]
    assert (step["message"], step["tool_calls"][0]["arguments"]) == ("a\ufffdb\ufffdc", {"n": "NaN"})
    with tarfile.open(fileobj=io.BytesIO(export(api, evaluation, "harbor").content)) as archive:
        documents = {each.name: strict(archive.extractfile(each).read()) for each in archive if ".json" in each.name}
    assert documents["nightly/a__1/agent/trajectory.json"] == served
    assert strict(export(api, evaluation, "jsonl").content)["rewards"] == {"a\ufffdb\ufffdc": 1}
    assert "a\ufffdb\ufffdc" in export(api, evaluation, "csv").text

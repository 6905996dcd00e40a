"""Imported trials whose recorded reward says nothing about the agent."""

import csv
import io
import json

from tests.support.job_folders import imported, job_folder, raised, send, trajectory, trial
from tests.support.tasks import write

NO_UV = "curl: (6) Could not resolve host: astral.sh\n/tests/test.sh: line 9: uvx: command not found\n"
APT_WARNS = """Err:1 http://mirror.test/debian stable InRelease
  Temporary failure resolving 'mirror.test'
W: Failed to fetch http://mirror.test/debian/dists/stable/InRelease  Temporary failure resolving 'mirror.test'
"""
NO_CREDIT = 'litellm.APIError: OpenrouterException - {"error":{"message":"Add credit","code":402}}'


def printed(output, reward=0, **more):
    return trial(rewards=reward, files={"verifier/test-stdout.txt": output} | more.pop("files", {}), **more)


def exited(stdout, code=1, command="agent", reward=0):
    message = f"Command failed (exit {code}): {command}\nstdout: {stdout}\nstderr: None"
    return trial(rewards=reward, exception=raised("NonZeroAgentExitCodeError", message))


def logged(*events, name="codex", **more):
    return trial(rewards=0, files={f"agent/{name}.txt": "".join(f"{json.dumps(each)}\n" for each in events)}, **more)


def said(*steps):
    return trial(rewards=0, files={"agent/trajectory.json": trajectory(*steps)})


def faults(samples, field="kind"):
    return {name: sample["info"]["fault"][field] for name, sample in samples.items() if sample["reward"] is None}


def test_a_zero_is_ungraded_if_a_download_failed_and_no_test_ran(api):
    stages = [{"step_name": name, "verifier_result": {"rewards": {"reward": n}}} for name, n in (("a", 1), ("b", 0))]
    lost = {
        "curl": printed(NO_UV),
        "windows": printed(NO_UV.replace("\n", "\r\n") + "Tests failed\r\n"),
        "stderr": printed("", files={"verifier/test-stderr.txt": NO_UV}),
        "uv": printed("error: Failed to fetch: `https://index.test/simple/pytest/`\n  Caused by: dns error\n"),
        "apt": printed(APT_WARNS + "E: Unable to locate package jq\n"),
        "timed-out": printed(NO_UV, exception="AgentTimeoutError"),
        "stage": trial(rewards=0.5, step_results=stages, files={"steps/b/verifier/test-stdout.txt": NO_UV}),
    }
    ran = ["=== test session starts ===", "\x1b[31m2 failed\x1b[0m in 1s", "Ran 3 tests in 0.1s", "FAIL: no answer"]
    ran += ["--- FAIL: TestSum", "test result: FAILED.", "not ok 1 - sums", "Tests:  1 failed, 1 total"]
    kept = {f"ran-{n}": printed(f"{NO_UV}{line}\n") for n, line in enumerate(ran)} | {
        "reported": printed(NO_UV, files={"verifier/ctrf.json": '{"results": {"summary": {"tests": 2}}}'}),
        "passed": printed(NO_UV, 1),
        "only-warned": printed(APT_WARNS + "the answer is wrong\n"),
        "own-server": printed("curl: (7) Failed to connect to localhost port 80\n"),
        "tool-removed": printed("/tests/test.sh: line 4: curl: command not found\n"),
    }
    _, samples = imported(api, lost | kept)
    assert faults(samples) == dict.fromkeys(lost, "infrastructure")
    assert faults(samples, "message")["curl"] == "no test ran, because the verifier could not reach astral.sh"
    assert [samples[name]["info"]["recorded_reward"] for name in ("curl", "stage", "passed")] == [0, 0.5, None]


def test_an_agent_that_a_402_or_a_429_cut_off_is_ungraded(api, tmp_path):
    limited = {"type": "turn.failed", "error": {"message": "exceeded retry limit, last status: 429 Too Many Requests"}}
    work = {"type": "item.completed", "output": "x" * 100_000 + "HTTP 429"}
    notice = {"source": "agent", "message": "API Error: 429 slow down", "model_name": "<synthetic>"}
    lost = {
        "crashed": (exited(f"step 9\n{NO_CREDIT}"), 402),
        "passed": (exited(NO_CREDIT, reward=1), 402),
        "wrapped": (trial(rewards=None, exception=raised("RetryError", "RetryError[<raised RateLimitError>]")), 429),
        "sdk": (trial(rewards=0, exception=raised("APIStatusError", "Error code: 402 - {}")), 402),
        "long-log": (logged(work, limited), 429),
        "then-stderr": (trial(rewards=0, files={"agent/codex.txt": f"{json.dumps(limited)}\nWarning: bye\n"}), 429),
        "result": (logged({"type": "result", "is_error": True, "api_error_status": 429}, name="claude-code"), 429),
        "notice": (said({"source": "user"}, notice), 429),
    }
    kept = {
        "recovered": logged(limited, {"type": "turn.completed"}),
        "tool-output": exited(json.dumps(work | {"output": "HTTP 429"})),
        "instruction": exited("Segmentation fault", command="agent 'Handle HTTP 429 well'"),
        "killed": exited("retrying after HTTP 429", code=137),
        "overran": logged(limited, exception="AgentTimeoutError"),
        "claimed": said({"source": "user"}, {"source": "agent", "message": "API Error: 429"}),
        "went-on": said(notice, {"source": "agent", "message": "Done."}),
        "line-number": exited('File "agent.py", line 429, in run\nKeyError: 402000'),
        "vouched": trial(exception=raised("Error", NO_CREDIT, policy_override={"has_valid_reward": True})),
    }
    folder = write(tmp_path, job_folder({name: made for name, (made, _) in lost.items()} | kept))
    done = api.site.run("import", folder, "--benchmark", "cut", "--json", url=api.url)
    listed = api.items(f"evaluations/{json.loads(done.stdout)['items'][0]['id']}/samples")
    samples = {sample["info"]["trial_name"]: sample for sample in listed}
    assert faults(samples, "status") == {name: status for name, (_, status) in lost.items()}
    assert set(faults(samples).values()) == {"provider"}
    assert [samples[name]["info"]["exit_code"] for name in ("killed", "instruction", "claimed")] == [137, 1, None]


def test_where_pier_kept_only_the_start_of_the_output_the_log_says_how_it_ended(api):
    def cut_short(start, end):
        log = "\n".join([start, *["step"] * 300, end])
        return exited(f"{start} ... [truncated]") | {"agent/mini-swe-agent.txt": log}

    trials = {
        "no-credit": cut_short("Your task: sort the file.", NO_CREDIT),
        "crashed": cut_short("Your task: retry on HTTP 429.", "KeyError: 'choices'"),
        "ended-well": trial(rewards=0, files={"agent/mini-swe-agent.txt": "It now retries on HTTP 429.\n"}),
    }
    assert faults(imported(api, trials)[1], "status") == {"no-credit": 402}


def test_the_sources_figures_are_kept_beside_ours_and_survive_an_export(api):
    trials = {
        "a__1": trial(files={"agent/exit-code.txt": "3"}),
        "a__2": printed(NO_UV, exception="AgentTimeoutError"),
        "a__3": exited(NO_CREDIT),
        "a__4": trial(rewards=0, exception="ApiError"),
    }
    assert imported(api, trials, "unstated")[0]["metrics"]["reported_avg_reward"] == 1 / 3
    result = {"stats": {"evals": {"terminus__big__set": {"metrics": [{"max": 1}, {"mean": 0.25}]}}}}
    evaluation, samples = imported(api, trials, "stated", {"result.json": json.dumps(result)})
    shown = api.site.run("evaluations", "show", evaluation["id"], url=api.url).stdout
    lines = ("Mean reward 1.000 over 1 graded of 4", "source reported a mean of 0.250", "(recorded as 0.000)")
    assert [line for line in lines if line not in shown] == []
    export = f"/v1/evaluations/{evaluation['id']}/export"
    rows = csv.DictReader(io.StringIO(api.http.get(export, params={"format": "csv"}).text))
    assert [(row["reward"], row["recorded_reward"], row["exit_code"]) for row in rows] == [
        *(("1.0", "", "3"), ("", "0.0", "124"), ("", "0.0", "1"), ("", "0.0", ""))
    ]

    def essence(sample):
        return sample["reward"], *map(sample["info"].get, ("fault", "recorded_reward", "timed_out", "exit_code"))

    (copy,) = send(api, api.http.get(export).content, "copy").json()["items"]
    assert list(map(essence, api.items(f"evaluations/{copy['id']}/samples"))) == list(map(essence, samples.values()))
    assert copy["metrics"]["reported_avg_reward"] == 0.25


def test_each_model_gets_the_mean_that_was_reported_for_it(api):
    trials = {f"a__{name}": trial(agent={"model_name": f"acme/{name}"}) for name in ("big", "odd", "small")}
    means = {"small": 0.25, "big": 0.5, "odd": "NaN"}
    evals = {f"terminus__{name}__set": {"metrics": [{"mean": mean}]} for name, mean in means.items()}
    filed = send(api, job_folder(trials, {"result.json": json.dumps({"stats": {"evals": evals}})})).json()["items"]
    assert [each["metrics"]["reported_avg_reward"] for each in filed] == [0.5, 1, 0.25]


def test_a_timed_out_trial_with_no_reward_says_so(api):
    evaluation, samples = imported(api, {"a__1": trial(rewards=None, exception="AgentTimeoutError")})
    assert faults(samples, "message") == {"a__1": "the agent timed out, and no reward was recorded"}
    assert [each["cause"] for each in api.items(f"evaluations/{evaluation['id']}/failures")] == ["timed_out"]
    assert "unknown fault" not in api.site.run("evaluations", "show", evaluation["id"], url=api.url).stdout

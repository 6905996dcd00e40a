import pytest

from tests.support.daemon import steps, verdict
from tests.support.tasks import agent_budget, task

pytestmark = pytest.mark.contract

SAVES = 'artifacts = [{ source = "/app/out", destination = "results" }]\n'
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


def version(passes_if, toml):
    solve = "mkdir out; printf 'echo 42' >out/answer; chmod +x out/answer; touch scratch"
    solve += "; mkdir -m 700 out/empty; ln -s answer out/link"
    return {
        "answers": task(solve, passes_if, toml=toml),
        "overruns": task("sleep 600", passes_if, toml=toml + agent_budget(1)),
        "other": task(),
    }


def test_saved_artifacts_are_graded_by_a_newer_verifier_with_no_agent(daemon):
    name = daemon.push(version("false", SAVES))
    first = daemon.finish(daemon.post("jobs", {"benchmark": name, "agent": "oracle", "policy": "strict"}))
    regrade = f"/v1/jobs/{first['id']}/regrade"
    daemon.push(version("true", f'artifacts = ["/app/scratch"]\n{SEPARATE}'), name)
    assert [error["message"] for error in daemon.http.post(regrade).json()["errors"]] == [
        "needs the artifact /app/scratch, which the job did not save whole",
        "has no separate verifier",
        "needs the artifact /app/scratch, which the job did not save whole",
    ]

    daemon.push(version("test $(out/link)$(stat -c %a out/empty) = 42700 -a ! -e scratch", SAVES + SEPARATE), name)
    done = daemon.site.run("jobs", "regrade", first["id"], "-x", "other", url=daemon.url)
    job = daemon.get("jobs", limit=1)["items"][0]
    answers, overruns = daemon.trials(job)
    assert (verdict(answers), verdict(overruns), "Mean reward 0.500" in done.stdout) == ((1, None), (0, None), True)
    assert ("agent" in steps(answers), list(steps(overruns))) == (False, ["look_up"])
    pin = job["pin"]
    assert (pin["agent"], pin["regrade_of"]["benchmark"]) == (first["pin"]["agent"], first["pin"]["benchmark"])
    assert (pin["benchmark"] != first["pin"]["benchmark"], verdict(daemon.trials(first)[0])) == (True, (0, None))


@pytest.mark.heavy
def test_what_was_not_kept_whole_or_never_graded_is_no_zero(engine_site):
    daemon = engine_site.serve(max_file_mb=1)
    fill = "head -c 2000000 /dev/zero >"
    tasks = {
        "big-artifact": task(f"{fill}/logs/artifacts/a", "test $(wc -c </logs/artifacts/a) = 2000000", toml=SEPARATE),
        "big-log": task(f"{fill}/logs/agent/a; touch /logs/artifacts/a", "test -e /logs/artifacts/a"),
        "unpullable": task(files={"task.toml": 'environment.docker_image = "127.0.0.1:1/absent"'}),
    }
    name = daemon.push(tasks)
    first = daemon.finish(daemon.post("jobs", {"benchmark": name, "agent": "oracle", "rollouts": 2, "max_attempts": 2}))
    daemon.push(
        tasks
        | {"big-log": task(passes_if="test -e /logs/artifacts/a", toml=SEPARATE), "unpullable": task(toml=SEPARATE)},
        name,
    )
    trials = daemon.trials(daemon.finish(daemon.post(f"jobs/{first['id']}/regrade")))
    assert [(*verdict(trial), len(trial["attempts"])) for trial in trials] == [
        (None, "task/look_up", 1),
        (1, None, 1),
        (None, "infrastructure/image", 1),
    ] * 2


@pytest.mark.heavy
def test_a_regrade_gives_the_verifier_only_what_the_new_version_declares_and_the_agent_left(daemon):
    tests_write = task("touch answer other", "touch /logs/artifacts/by-tests", toml='artifacts = ["/app"]')
    implicit = task(passes_if="touch /logs/artifacts/by-tests")
    name = daemon.push({"declared": tests_write, "implicit": implicit})
    first = daemon.finish(daemon.post("jobs", {"benchmark": name, "agent": "oracle"}))
    clean = "test ! -e /logs/artifacts/by-tests"
    narrowed = task(passes_if=f"{clean} -a -e answer -a ! -e other", toml=f'artifacts = ["answer"]\n{SEPARATE}')
    daemon.push({"declared": narrowed, "implicit": task(passes_if=clean, toml=SEPARATE)}, name)
    trials = daemon.trials(daemon.finish(daemon.post(f"jobs/{first['id']}/regrade")))
    assert list(map(verdict, trials)) == [(1, None)] * 2


def test_a_regrade_does_not_fail_a_trial_for_what_redaction_took_out(daemon):
    toml = f'artifacts = ["/app"]\n{SEPARATE}'
    tasks = {
        "content": task("echo https://files.invalid/a >out", "grep files.invalid out", toml=toml),
        "name": task("touch https:files.invalid.a", "test -e https:files.invalid.a", toml=toml),
        "number": task("echo [123456] >out", "grep 123456 out", toml=toml),
        "passes": task("echo https://files.invalid/a >out", "test -e out", toml=toml),
    }
    secrets = {"FEED": "https://files.invalid/a?token=0123", "OTHER": "https:files.invalid.b", "PIN": "123456"}
    first = daemon.finish(daemon.submit(tasks, secrets=secrets))
    assert list(map(verdict, daemon.trials(first))) == [(1, None)] * 4
    trials = daemon.trials(daemon.finish(daemon.post(f"jobs/{first['id']}/regrade")))
    assert list(map(verdict, trials)) == [(None, "task/restore")] * 3 + [(1, None)]


def test_an_agent_cannot_erase_its_zero_by_imitating_a_redaction(daemon):
    imitations = 'echo "[REDACTED]" >out; touch "[REDACTED]"; ln -s /nowhere "x with a secret redacted"'
    first = daemon.finish(daemon.submit({"t": task(imitations, "false", toml=f'artifacts = ["/app"]\n{SEPARATE}')}))
    assert list(map(verdict, daemon.trials(daemon.finish(daemon.post(f"jobs/{first['id']}/regrade"))))) == [(0, None)]

"""The real gatewaysdk, unmodified, against a running daemon."""

import json
from uuid import uuid4

import pytest

from tests.support.gateway import RELEASES, SdkError, new_key, running_sdk, shard
from tests.support.tasks import task, tree, write

TASKS = {
    "add": task("touch /app/done", "test -e /app/done", toml='[task]\nname = "acme/addition"'),
    "sub": task(),
}


@pytest.fixture(scope="module", params=RELEASES)
def sdk(request, daemon, tmp_path_factory):
    with running_sdk(request.param, daemon, new_key(daemon, "submit"), tmp_path_factory.mktemp("sdk")) as sdk:
        yield sdk


@pytest.fixture
def pushed(sdk, tmp_path):
    files = tree(TASKS, "tasks/") | {"pyproject.toml": '[project]\nversion = "1.2.3"\n'}
    return sdk("hub.push", write(tmp_path / "source", files), slug=uuid4().hex, message="First")


def files_in(folder):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {path: content for path, content in files.items() if not path.startswith(".gateway")}


def job_folder(folder, *trials):
    """Each trial is a declared task name and its rewards, or None."""
    for name, rewards in trials:
        result = {
            "task_name": name,
            "agent_info": {"name": "claude-code"},
            "agent_result": {"cost_usd": 0.25},
            "verifier_result": rewards and {"rewards": rewards},
            "exception_info": None if rewards else {"exception_message": "the image did not build"},
            "started_at": "2026-01-02T03:04:05Z",
            "finished_at": "2026-01-02T03:05:05Z",
        }
        write(folder / f"trial__{uuid4().hex[:7]}", {"result.json": json.dumps(result), "verifier/test-stdout.txt": ""})
    return folder


def test_push_pull_edit_and_push_again(sdk, daemon, pushed, tmp_path):
    slug, source, copy = pushed["slug"], tmp_path / "source", tmp_path / "copy"
    version = daemon.get(f"benchmarks/{slug}/versions/latest")
    assert (pushed["state"], version["id"], version["tasks"]) == ("READY", pushed["versionId"], ["add", "sub"])
    assert sdk("hub.push", source, slug=slug)["alreadyUploaded"]

    assert sdk("hub.pull", slug, copy)["contentHash"] == pushed["contentHash"]
    assert files_in(copy) == files_in(source)
    status = sdk("hub.status", copy)
    assert (status["dirty"], status["behind"], status["remoteTipVersionId"]) == (False, False, version["id"])

    second = sdk("hub.push", write(copy, {"tasks/sub/instruction.md": "Do more.\n"}), slug=slug)
    assert sdk("hub.status", source)["behind"]
    with pytest.raises(SdkError, match=r"409.*Pull first"):
        sdk("hub.push", write(source, {"README.md": "Mine.\n"}), slug=slug)
    assert sdk("hub.push", source, slug=slug, branch="team/mine")["branch"] == "team/mine"
    assert daemon.get(f"benchmarks/{slug}/versions/latest")["id"] == second["versionId"]
    assert sdk("hub.resolve_version", slug, pushed["contentHash"][:10])["versionId"] == version["id"]

    environment = sdk("environments.get_environment", pushed["containerId"])
    assert [(each["state"], each["envKind"]) for each in environment["versions"]] == 3 * [("READY", "harbor")]
    assert environment["versions"][-1]["changeReason"] == "First"
    (listed,) = sdk("environments.list_environments", slug=slug)["environments"]
    assert (listed["versionCount"], listed["latestVersion"]) == (3, "1.2.3")


def test_a_version_from_the_rest_api_is_pulled_and_pushed_back_as_itself(sdk, daemon, tmp_path):
    slug = daemon.push(TASKS)
    assert sdk("hub.pull", slug, tmp_path / "copy")["versionId"] == daemon.get(f"benchmarks/{slug}/versions/1")["id"]
    assert files_in(tmp_path / "copy") == {path: text.encode() for path, text in tree(TASKS).items()}
    assert not sdk("hub.status", tmp_path / "copy")["dirty"]
    assert sdk("hub.push", tmp_path / "copy", slug=slug)["state"] == "READY"
    assert not sdk("hub.status", tmp_path / "copy")["behind"]
    assert len(daemon.items(f"benchmarks/{slug}/versions")) == 1


def test_a_run_is_dispatched_and_polled(sdk, daemon, pushed):
    slug = pushed["slug"]
    config = sdk("hub.upsert_run_config", name="check", models=["none"], agent="oracle", taskNames=["add"])
    assert config in sdk("hub.list_run_configs")["runConfigs"]
    dispatched = sdk("hub.dispatch_run_config", config["id"], container_id=pushed["containerId"])
    ((run_id, ok),) = [(run["runId"], run["ok"]) for run in dispatched["runs"]]
    assert (ok, dispatched["versionLabel"]) == (True, "1.2.3")

    run = sdk("environments.get_run", run_id, wait_seconds=50)
    assert (run["status"], run["settled"], run["avgReward"]) == ("COMPLETED", True, 1)
    assert [(each["task"], each["reward"]) for each in run["rollouts"]] == [("add", 1)]
    (rollout,) = sdk("environments.list_rollouts", slug)["rollouts"]
    assert rollout["id"] == daemon.get(f"jobs/{run_id}")["evaluation_id"]
    assert (rollout["versionHash"], rollout["metrics"]["avg_reward"]) == (pushed["contentHash"], 1)
    (sample,) = sdk("environments.get_rollout_samples", slug, rollout["id"])["samples"]
    assert (sample["task"], sample["correct"]) == ("add", True)

    (refused,) = sdk("environments.run_evaluation", slug, models=["openai/gpt-5"])["runs"]
    assert not refused["ok"]
    assert "OPENROUTER_API_KEY" in refused["error"]
    if sdk.is_new:
        assert [(each["id"], each["score"]) for each in sdk("hub.list_runs", slug=slug)] == [(run_id, 1)]
        with pytest.raises(SdkError, match=r"409.*already finished"):
            sdk("environments.cancel_run", run_id)
    sdk("hub.delete_run_config", config["id"])
    assert not sdk("hub.list_run_configs")["runConfigs"]


def test_a_run_that_waits_is_seen_and_cancelled(sdk, daemon):
    slug = daemon.push({"too-large": task(environment="cpus = 4096")})
    config = sdk("hub.upsert_run_config", name="waits", models=["none"], agent="nop")
    (run,) = sdk("environments.run_evaluation", slug, run_config_id=config["id"], rollouts_per_example=2)["runs"]
    sdk("hub.delete_run_config", config["id"])
    polled = sdk("environments.get_run", run["runId"])
    assert (polled["status"], polled["settled"], polled["progress"]["planned"]) == ("PENDING", False, 2)
    if sdk.is_new:
        assert sdk("environments.cancel_run", run["runId"])["batch"] == {"jobs": 1, "terminated": 1, "failed": 0}
    else:
        daemon.post(f"jobs/{run['runId']}/cancel")
    assert sdk("environments.get_run", run["runId"], wait_seconds=50)["status"] == "CANCELLED"


def test_a_job_folder_is_filed_once(sdk, daemon, pushed, tmp_path):
    trials = [("acme/addition", {"reward": 1, "style": 0.5}), ("acme/addition", {"reward": float("nan")})]
    folder = job_folder(tmp_path / "job", *trials, ("sub", {"reward": 0}), ("sub", None))
    how = {"model": "anthropic/claude", "rollouts_per_example": 2}
    first, again = (sdk("harbor.harvest_job_dir", folder, pushed["versionId"], **how) for _ in range(2))
    assert first["samples"] == again["samples"] == 4

    evaluation = daemon.get(f"evaluations/{first['evaluationId']}")
    metrics, pin = evaluation["metrics"], evaluation["pin"]
    assert (evaluation["state"], evaluation["origin"], evaluation["warnings"]) == ("completed", "gateway", [])
    assert (metrics["n"], metrics["graded"], metrics["avg_reward"], metrics["cost_usd"]) == (4, 2, 0.5, 1)
    assert (pin["agent"]["name"], pin["model"]["provider"], pin["rollouts"]) == ("claude-code", "anthropic", 2)
    job = {"benchmark": pushed["slug"], "agent": "oracle", "dry_run": True}
    assert pin["tasks"] == daemon.post("jobs", job)["pin"]["tasks"]
    samples = daemon.items(f"evaluations/{evaluation['id']}/samples")
    assert sorted((each["task"], each["rollout"]) for each in samples) == [(t, r) for t in TASKS for r in (0, 1)]
    assert all(each["info"]["trace_id"] and each["info"]["duration_sec"] == 60 for each in samples)

    (rollout,) = sdk("environments.list_rollouts", pushed["slug"])["rollouts"]
    assert (rollout["id"], rollout["metrics"]["metrics"]) == (evaluation["id"], {"style": 0.5})
    same = sdk("environments.get_rollout_samples", pushed["slug"], again["evaluationId"])
    assert (same["evaluationId"], len(same["samples"])) == (evaluation["id"], 4)


def test_a_job_folder_with_nothing_graded_fails(sdk, daemon, pushed, tmp_path):
    filed = sdk("harbor.harvest_job_dir", job_folder(tmp_path / "job", ("sub", None)), pushed["versionId"], model="m")
    evaluation = daemon.get(f"evaluations/{filed['evaluationId']}")
    assert evaluation["state"] == "failed"
    assert ("the image did not build" if sdk.is_new else "Nothing was graded") in evaluation["error"]


def test_shards_make_one_evaluation(sdk, daemon, pushed, tmp_path):
    run_id = uuid4().hex
    folders = [
        job_folder(tmp_path / "0", ("acme/addition", {"reward": 1}), ("sub", {"reward": 1})),
        job_folder(tmp_path / "1", ("sub", None)),
        job_folder(tmp_path / "2", ("sub", {"reward": 0})),
    ]

    def harvest(index):
        how = {"model": "m", "run_id": run_id, "dispatch_shard": shard(index, 3)}
        sdk("harbor.harvest_job_dir", folders[index], pushed["versionId"], **how)
        run = sdk("environments.get_run", run_id)
        return run["status"], len(run["rollouts"])

    assert [harvest(index) for index in (1, 0, 0, 2, 1)] == [
        ("RUNNING", 1),
        ("RUNNING", 3),
        ("RUNNING", 3),
        ("COMPLETED", 4),
        ("COMPLETED", 4),
    ]
    (rollout,) = sdk("environments.list_rollouts", pushed["slug"])["rollouts"]
    samples = daemon.items(f"evaluations/{rollout['id']}/samples")
    assert {(each["task"], each["rollout"]): each["reward"] for each in samples} == {
        ("add", 0): 1,
        ("sub", 0): None,
        ("sub", 1): 1,
        ("sub", 2): 0,
    }

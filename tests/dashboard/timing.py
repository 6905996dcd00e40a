"""Times how long the largest pages take to open. docs/explanation/performance.md has the command."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support.browser import chromium
from tests.support.daemon import Site
from tests.support.engine import Engine, find_test_engine
from tests.support.job_folders import imported, trajectory, trial
from tests.support.postgres import shared_postgres
from tests.support.tasks import task
from tests.support.waiting import until

LOADS = 5
# Stands in for the workers: 70% pass, 25% fail and 5% are ungraded. The harvester then files them as ever.
END_TRIALS = """
    WITH ended AS (
        UPDATE trials SET finished_at = now(), state = CASE WHEN luck < 5 THEN 'ungraded' ELSE 'graded' END,
            reward = CASE WHEN luck >= 5 THEN (luck >= 30)::int END,
            rewards = CASE WHEN luck >= 5 THEN json_build_object('reward', (luck >= 30)::int) END,
            fault = CASE WHEN luck < 5 THEN '{"kind": "provider", "step": "agent", "message": "503"}'::json END
        FROM (SELECT id AS chosen, abs(hashint4(position) % 100) AS luck FROM trials
              WHERE job_id = $1::text::uuid AND position < $2) AS drawn
        WHERE id = chosen RETURNING id, state),
    harvest AS (INSERT INTO outbox (kind, job_id, subject) SELECT 'harvest', $1::text::uuid, id FROM ended)
    UPDATE jobs SET queued = queued - $2, graded = n, ungraded = $2 - n
    FROM (SELECT count(*) AS n FROM ended WHERE state = 'graded') AS counted WHERE id = $1::text::uuid"""


def long_transcript():
    def step(number):
        call = {"tool_call_id": str(number), "function_name": "bash", "arguments": {"command": f"make part-{number}"}}
        results = {"results": [{"source_call_id": str(number), "content": "a line of output\n" * 50}]}
        used = {"prompt_tokens": 1000, "completion_tokens": 50}
        return {
            "source": "agent",
            "message": "Next. " * 20,
            "tool_calls": [call],
            "observation": results,
            "metrics": used,
        }

    return trajectory({"source": "user", "message": "Build it."}, *map(step, range(9999)))


def large_job(daemon, tasks, ended):
    job = daemon.submit({f"task-{number}": task() for number in range(tasks)}, rollouts=100_000 // tasks)
    daemon.site.sql(END_TRIALS, job["id"], ended)
    until(lambda: daemon.site.sql("SELECT FROM jobs WHERE id::text = $1 AND harvested = $2", job["id"], ended))
    return f"jobs/{(daemon.finish(job) if ended == 100_000 else job)['id']}"


def main(site):
    daemon, text = site.serve(slots=0), long_transcript()
    worker = site.worker()
    copies = task(dockerfile="COPY long.json /", files={"environment/long.json": text})
    ran = daemon.run_task(copies, agent="mine", agent_command="cp /long.json /logs/agent/trajectory.json")
    worker.stop()
    used = {"agent_result": {"n_input_tokens": 1}, "files": {"agent/trajectory.json": text}}
    evaluation, _ = imported(daemon, {"a__1": trial(**used)})
    job, steps = (".grid .cell", ".failures", ".stat .error-bar"), (".conversation",)
    pages = {
        "Job of 1,000 tasks by 100, queued": (large_job(daemon, 1000, 0), job[:1]),
        "The same, 90% done": (large_job(daemon, 1000, 90_000), job),
        "The same, completed": (large_job(daemon, 1000, 100_000), job),
        "Job of 20,000 tasks by 5, completed": (large_job(daemon, 20_000, 100_000), job),
        f"Transcript of 10,000 steps, {len(text) / 1e6:.0f} MB": (f"trials/{ran['id']}", steps),
        "The same, imported": (f"evaluations/{evaluation['id']}/samples/0", steps),
    }
    with chromium(site.folder) as browser:
        browser.sign_in(daemon)
        for name, (place, parts) in pages.items():
            loads = [load(browser, place, parts) for _ in range(LOADS)]
            medians = (f"{part} {statistics.median(each[part] for each in loads):.2f} s" for part in parts)
            print(
                f"{name}: {', '.join(medians)}; slowest {max(max(each.values()) for each in loads):.2f} s", flush=True
            )
        assert not browser.errors, browser.errors


def load(browser, place, parts):
    """The seconds from the start of a whole page load to the first frame that has each part."""
    browser.page.goto("about:blank")
    time.sleep(1)
    browser.page.goto(f"{browser.url}/#/{place}", wait_until="commit")
    watch = """async (parts) => {
        const seen = {};
        while (Object.keys(seen).length < parts.length) {
            await new Promise(requestAnimationFrame);
            for (const part of parts) if (document.querySelector(part)) seen[part] ??= performance.now() / 1000;
        }
        return seen;
    }"""
    return browser.page.evaluate(watch, list(parts))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        shared_postgres() as postgres,
        Site(Path(folder), postgres.new_database(), Engine.prepare(find_test_engine())) as site,
    ):
        main(site)

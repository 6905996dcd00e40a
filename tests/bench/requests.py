"""Measures of the API, with no worker."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.bench import meters
from tests.bench.context import Row
from tests.bench.workload import FIRST, TASKS

_TRIALS = 10_000


def _accept(daemon, benchmark, trials):
    request = {"benchmark": benchmark, "agent": "oracle", "rollouts": trials}
    seconds, job = meters.timed(lambda: daemon.post("jobs", request))
    assert daemon.site.sql("SELECT count(*) FROM trials WHERE job_id = $1", job["id"])[0][0] == trials
    return seconds, job


def _waits_during(action, daemon, benchmark, other):
    """Of the reads and submissions that others make meanwhile."""
    waits = []
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(meters.timed, action)
        while not busy.done():
            waits.append(meters.timed(lambda: daemon.job(other))[0])
            seconds, small = meters.timed(lambda: daemon.post("jobs", {"benchmark": benchmark, "agent": "nop"}))
            waits.append(seconds)
            daemon.post(f"jobs/{small['id']}/cancel", wait=0)
            time.sleep(0.05)
    return *busy.result(), waits


def large_jobs(context):
    with context.site() as (site, _):
        daemon = site.serve(slots=0)
        benchmark = daemon.push({FIRST: TASKS[FIRST]})
        # A stored key, which unlike the daemon's own is looked up for each request.
        key = site.run("keys", "create", "poller", "--scope", "read").stdout.split()[-1]
        accepted = [_accept(daemon, benchmark, _TRIALS) for _ in range(context.rounds)]
        seconds, job = median(each[0] for each in accepted), accepted[0][1]

        def poll():
            url = f"{daemon.url}/v1/jobs/{job['id']}"
            return meters.poll(url, {"Authorization": f"Bearer {key}"}, b'"queued":%d,' % _TRIALS)

        small = poll()
        large_seconds, large = _accept(daemon, benchmark, 10 * _TRIALS)
        cancel_seconds, ended, waits = _waits_during(
            lambda: daemon.post(f"jobs/{large['id']}/cancel", wait=200), daemon, benchmark, job
        )
        assert (ended["state"], ended["counts"]["cancelled"]) == ("cancelled", 10 * _TRIALS)
        _accept(daemon, benchmark, 90 * _TRIALS)
        full = poll()
    accept = Row("Accept 10,000 trials", f"{seconds:.2f} s")
    status = Row("Job status, 16 pollers", _polled(small))
    if context.harbor:
        their_seconds, theirs = context.harbor.accept_and_poll(_TRIALS)
        accept = accept.beside(f"{their_seconds:.0f} s", their_seconds / seconds, 100)
        status = status.beside(_polled(theirs), small.rate / theirs.rate, 10)
    slower = small.rate / full.rate
    return [
        accept,
        Row("Accept 100,000 trials", f"{large_seconds:.2f} s", "", "5 s", large_seconds < 5),
        Row("  cancel them, to the final evaluation", f"{cancel_seconds:.1f} s"),
        Row(
            "  slowest request during that",
            f"{max(waits):.2f} s of {len(waits)}",
            "",
            "0.5 s",
            max(waits) < 0.5,
        ),
        status,
        Row("  with 1,000,000 trials stored", f"{_polled(full)} ({slower:.2f}x the cost)", "", "1.5x", slower <= 1.5),
    ]


def _polled(polled):
    return f"{polled.rate:.0f}/s, p99 {polled.p99 * 1000:.0f} ms"

"""Finds the signs that a verifier's failure may not be the agent's doing."""

import re
from collections.abc import Collection

import anyio

from trialyard.domain.attempts import downloads
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.redaction.redactor import MARK, RedactedStream, Redactor
from trialyard.egress.rules import matches
from trialyard.formats.harbor.staging import may_depend_on_group, may_detect_link
from trialyard.formats.outputs.collected import CollectedFiles
from trialyard.runner.context import AttemptContext
from trialyard.sandbox.exec import detached

_MAX_SCANNED_BYTES = 16 * 1024 * 1024
_OVERLAP = 1000
_MAX_NAMES = 20
_DENIED = re.compile(rb"/logs/verifier.{0,300}ermission denied|ermission denied.{0,300}/logs/verifier")


class SignScanner:
    """Notes on a verification what its output, or one of its log files, shows."""

    def __init__(self, verification: Verification, redactor: Redactor) -> None:
        self._verification = verification
        self._redacted = RedactedStream(redactor)
        self._downloads = downloads.DownloadScanner()
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        self._scan(self._redacted.feed(chunk))

    def end(self) -> None:
        self._scan(self._redacted.end(cut=True))
        self._verification.unreachable = list(dict.fromkeys(self._verification.unreachable + self._downloads.hosts))

    def _scan(self, data: bytes) -> None:
        self._downloads.feed(data)
        if self._verification.private_logs:
            data, self._tail = self._tail + data, (self._tail + data)[-_OVERLAP:]
            self._verification.lost_private_logs |= b"/logs/verifier" in data and bool(_DENIED.search(data))


async def weigh_signs(bench: AttemptContext, verification: Verification, collected: CollectedFiles) -> None:
    """Add the signs in the verifier's files to those in its output, and drop those that point to no outage."""
    if not verification.failed:
        verification.unreachable, verification.lost_private_logs = [], False
        return
    await anyio.to_thread.run_sync(_scan_files, SignScanner(verification, bench.plan.redactor), collected)
    if verification.private_logs:
        tests = await bench.tests_text()
        verification.lost_private_logs |= may_detect_link(tests) or (
            verification.private_group and may_depend_on_group(tests)
        )
    downloads_lost = await _failed_downloads(bench, verification.unreachable)
    verification.unreachable = [*downloads_lost, *await _misrouted_names(bench)]


async def _failed_downloads(bench: AttemptContext, hosts: list[str]) -> list[str]:
    access = bench.grader.plan.routes.verifier
    if not hosts or not (access.public or access.hosts):
        return []
    if downloads.UNNAMED in hosts:
        hosts = [host for host in hosts if host] + await _likely_hosts(bench)
    local = await _local_names(bench)
    return [
        host
        for host in dict.fromkeys(hosts)
        if host == downloads.UNNAMED or (host not in local and (access.public or matches(host, access.hosts)))
    ]


async def _misrouted_names(bench: AttemptContext) -> list[str]:
    """Return the sandbox's own names that the tests sent to the proxy, having added them to /etc/hosts as they ran.

    The next run has them in its `no_proxy`. The proxy's log covers all runs, so each name is a sign only once.
    """
    grader, record = bench.grader, bench.assignment.record
    if grader.sandbox.proxy is None or not grader.plan.verifier().env.get("no_proxy"):
        return []
    if grader is bench.main and bench.watch:
        watch, runs = bench.watch, record.verifications
    else:
        watch, runs = bench.watch_for(grader.sandbox.proxy), record.stage_verifications
        await watch.read_once()
    if not (asked := watch.ledger.verifiers_hosts):
        return []
    names = map(bench.plan.redactor.text, asked & {name.lower() for name in await detached.local_names(grader.sandbox)})
    earlier = {name for run in runs if run.finished_at for name in run.unreachable}
    return sorted({*names} - earlier)[:_MAX_NAMES]


def _scan_files(scanner: SignScanner, collected: CollectedFiles) -> None:
    room = _MAX_SCANNED_BYTES
    for path in [path for path in collected.files if path.startswith("verifier/")]:
        if room > 0:
            scanner.feed((content := collected.content(path, room)) + b"\n")
            room -= len(content)
    scanner.end()


async def _likely_hosts(bench: AttemptContext) -> list[str]:
    """For a message that names no host. Tests that download nothing cannot have failed to."""
    plan, egress = bench.grader.plan, bench.assignment.record.egress
    if egress and egress.errors and bench.grader is bench.main:
        return [downloads.UNNAMED if MARK.decode() in host else host for host in egress.errors]
    if not plan.task.layout.tests:
        return [downloads.UNNAMED]
    text = await bench.tests_text()
    variables = "\n".join(plan.verifier().env.get(name, "") for name in plan.task.verifier.env)
    return downloads.downloads_of(plan.redactor.text(f"{text}\n{variables}"))


async def _local_names(bench: AttemptContext) -> Collection[str]:
    services = composed.hosts if (composed := bench.grader.plan.composed) else []
    return {name.lower() for name in (*services, *await detached.local_names(bench.grader.sandbox))}

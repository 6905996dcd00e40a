"""Reads a reward, and finds the signs that a failure may not be the agent's doing."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import anyio

from trialyard.domain.attempts import downloads
from trialyard.domain.attempts.policy import Outcome
from trialyard.domain.attempts.providers import SHARE_OF_BUDGET
from trialyard.domain.attempts.record import AttemptRecord, StepName
from trialyard.domain.attempts.rewards import NoHeadlineError, parse_rewards, redact_keys
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.faults import Fault, FaultKind, TaskError
from trialyard.domain.redaction.redactor import MARK, RedactedStream, Redactor
from trialyard.domain.values import shorten
from trialyard.egress.rules import matches
from trialyard.formats.harbor.staging import may_depend_on_group, may_detect_link, read_tests
from trialyard.formats.outputs.collected import CollectedFiles
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.plan.plan import Plan
from trialyard.sandbox.exec.housekeeping import local_names
from trialyard.sandbox.protocol import Sandbox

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


def read_reward(files: Mapping[str, bytes], verification: Verification, plan: Plan) -> Outcome:
    """Return the verdict of one run of the verifier from its reward files, and note it on the run."""
    redact, reward_key = plan.redactor.text, plan.spec.pin.reward_key
    try:
        if verification.problem:
            raise TaskError(verification.problem)
        rewards = parse_rewards(files, reward_key)
        verdict = Outcome.graded(redact_keys(rewards, redact, reward_key), reward_key=reward_key)
    except TaskError as error:
        message = shorten(redact(str(error)), 500)
        verdict = Outcome.of_fault(Fault(kind=FaultKind.TASK, step=StepName.VERIFY, message=message))
        # Rewards with no headline may be those of a pass, so no experiment can make a 0 of them.
        verification.problem = None if isinstance(error, NoHeadlineError) else message
    verification.reward = verdict.reward
    return verdict


def agent_fault(record: AttemptRecord, plan: Plan) -> Fault | None:
    """Return why the work of an agent that has ended must not be graded, if there is a reason."""
    fault, stats, agent = partial(Fault, step=StepName.AGENT), record.standing, plan.agent
    if record.agent_passed_disk_allowance:
        message = f"the agent wrote more than its disk allowance of {plan.environment.storage_mb:,} MB"
        return fault(kind=FaultKind.AGENT, message=message)
    if record.timed_out and record.waited_for_worker_sec > SHARE_OF_BUDGET * agent.budget:
        message = f"the agent overran after waiting {record.waited_for_worker_sec:.0f} s for a worker"
        return fault(kind=FaultKind.INFRASTRUCTURE, message=message)
    relay_tells = stats is not None and (stats.calls or agent.must_call_model)
    if record.start_failure and not relay_tells:
        return fault(kind=FaultKind.TASK, message=f"the agent's command could not be started: {record.start_failure}")
    if stats is None or stats.ran_out:
        return None
    if not stats.calls and not stats.held_sec and agent.must_call_model:
        message = f"{agent.profile.name} ended with code {record.exit_code} and never called the model"
        message += f"; the relay refused it: {stats.own_refusal}" if stats.own_refusal else ""
        return fault(kind=FaultKind.INFRASTRUCTURE, message=message)
    return stats.fault(StepName.AGENT, agent.budget if record.timed_out else None)


async def weigh_signs(
    verification: Verification,
    collected: CollectedFiles,
    grader: AttemptSandbox,
    redactor: Redactor,
    proxy_errors: Sequence[str],
) -> None:
    """Add the signs in a failed verifier's files to those in its output, and drop those that point to no outage.

    `proxy_errors` are the hosts that the proxy of the verifier's sandbox could not reach.
    """
    await anyio.to_thread.run_sync(_scan_files, SignScanner(verification, redactor), collected)
    if verification.private_logs:
        tests = await tests_text(grader.plan)
        minds_group = verification.private_group and may_depend_on_group(tests)
        verification.lost_private_logs |= may_detect_link(tests) or minds_group
    verification.unreachable = await _failed_downloads(grader, verification.unreachable, proxy_errors)


async def _failed_downloads(grader: AttemptSandbox, hosts: list[str], proxy_errors: Sequence[str]) -> list[str]:
    access = grader.plan.network.verifier
    if not hosts or not (access.public or access.hosts):
        return []
    if downloads.UNNAMED in hosts:
        hosts = [host for host in hosts if host] + await _likely_hosts(grader.plan, proxy_errors)
    services = composed.hosts if (composed := grader.plan.environment.composed) else []
    local = {name.lower() for name in (*services, *await local_names(grader.sandbox))}
    return [
        host
        for host in dict.fromkeys(hosts)
        if host == downloads.UNNAMED or (host not in local and (access.public or matches(host, access.hosts)))
    ]


async def misrouted_names(sandbox: Sandbox, asked: set[str], runs: list[Verification], redactor: Redactor) -> list[str]:
    """Return the sandbox's own names that the tests `asked` the proxy for, having added them to /etc/hosts as they ran.

    The next run has them in its `no_proxy`. The proxy's log covers all `runs`, so each name is a sign only once.
    """
    if not asked:
        return []
    names = map(redactor.text, asked & {name.lower() for name in await local_names(sandbox)})
    earlier = {name for run in runs if run.finished_at for name in run.unreachable}
    return sorted({*names} - earlier)[:_MAX_NAMES]


def _scan_files(scanner: SignScanner, collected: CollectedFiles) -> None:
    room = _MAX_SCANNED_BYTES
    for path in [path for path in collected.files if path.startswith("verifier/")]:
        if room > 0:
            scanner.feed((content := collected.content(path, room)) + b"\n")
            room -= len(content)
    scanner.end()


async def _likely_hosts(plan: Plan, proxy_errors: Sequence[str]) -> list[str]:
    """Guess the hosts for a message that names none. Tests that download nothing cannot have failed to."""
    if proxy_errors:
        return [downloads.UNNAMED if MARK.decode() in host else host for host in proxy_errors]
    if not plan.task.layout.tests:
        return [downloads.UNNAMED]
    variables = "\n".join(plan.commands.verifier().env.get(name, "") for name in plan.task.verifier.env)
    return downloads.downloads_of(plan.redactor.text(f"{await tests_text(plan)}\n{variables}"))


async def tests_text(plan: Plan) -> str:
    return await anyio.to_thread.run_sync(read_tests, await plan.spec.task_folder(), plan.task.layout)

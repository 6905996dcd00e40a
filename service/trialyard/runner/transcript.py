"""Turns the logs that an agent left into its transcript."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

import anyio

from trialyard.domain.attempts.record import MAX_LOG_BYTES, StepName
from trialyard.domain.attempts.usage import TranscriptSummary, Usage
from trialyard.domain.jobs.prices import Prices
from trialyard.domain.redaction.redactor import RedactedStream, Redactor
from trialyard.formats.archives.tree import File
from trialyard.formats.outputs.collected import CollectedFiles
from trialyard.formats.parsers.loose_json import spooled
from trialyard.formats.parsers.spool import SpoolFullError
from trialyard.formats.transcripts import claimed_usage, read_transcript, summarize, to_chunks
from trialyard.runner.collect import read_file
from trialyard.runner.context import IN_MEMORY_BYTES
from trialyard.runner.plan import IN_SANDBOX, Plan
from trialyard.runner.spec import AttemptSpec, RunnerConfig
from trialyard.sandbox.exec.detached import output_path
from trialyard.sandbox.protocol import Sandbox

# Logs up to this size do not wait for their turn behind large ones.
_SMALL_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Transcribed:
    file: File
    """In the spool of the files that it was made of."""
    summary: TranscriptSummary
    usage: Usage | None


class Transcriber:
    def __init__(self, assignment: AttemptSpec, plan: Plan, rules: RunnerConfig) -> None:
        self._assignment = assignment
        self._plan = plan
        self._rules = rules

    async def read(self, sandbox: Sandbox, collected: CollectedFiles) -> Transcribed | None:
        profile = self._plan.profile
        if (
            profile.transcript is None
            or not (agent := self._assignment.record.step(StepName.AGENT))
            or not agent.deadline
        ):
            return None
        globs, output = profile.transcript.files, b""
        paths = [path for path in collected.files if any(fnmatchcase(path, f"agent/{glob}") for glob in globs)]
        if (size := sum(collected.files[path].size for path in paths)) > MAX_LOG_BYTES:
            collected.note(f"the agent's logs are past {MAX_LOG_BYTES:,} bytes, so no transcript was made of them")
            return None
        if any(fnmatchcase(profile.output_file, glob) for glob in globs):
            output = await read_file(sandbox, output_path(self._plan.named("agent")), self._rules.output_bytes)
        instruction = self._plan.instruction(await self._assignment.task_folder())
        # Whatever the agent wrote, the step must end within its budget, or the agent could erase its score.
        with suppress(SpoolFullError), anyio.move_on_after(self._rules.housekeeping_budget / 2):
            limiter = self._rules.transcribing if size + len(output) > _SMALL_BYTES else None
            return await anyio.to_thread.run_sync(self._convert, collected, paths, output, instruction, limiter=limiter)
        collected.note("the agent's logs take too much time or room to read, so no transcript was made of them")
        return None

    def _convert(
        self, collected: CollectedFiles, paths: list[str], output: bytes, instruction: str
    ) -> Transcribed | None:
        pin, profile, redactor = self._assignment.pin, self._plan.profile, collected.redactor
        assert profile.transcript is not None
        spool, stored = collected.spool, {path: collected.files[path] for path in paths}
        files = {
            path.removeprefix("agent/"): File(spool, file.offset, file.size, sha256="", executable=False)
            for path, file in stored.items()
        }
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as own_spool, ExitStack() as stack:
            stack.callback(spool.seek, 0, io.SEEK_END)
            if output:
                # Only whole lines, since a cut one may end in the first part of a secret.
                lines = File(io.BytesIO(output), 0, output.rfind(b"\n") + 1, sha256="", executable=False)
                files[profile.output_file] = spooled(_without_secrets(lines.chunks(), redactor), own_spool)
            trajectory = read_transcript(
                profile.transcript.format,
                files,
                agent=pin.agent.name,
                version=pin.agent.version,
                model=pin.model.name if pin.model else None,
                instruction=self._plan.launch.prompt(instruction, IN_SANDBOX),
                price=Prices(pin.model, self._assignment.setup).cost,
                checkpoint=anyio.from_thread.check_cancelled,
            )
            if trajectory is None:
                return None
            summary = _redacted(summarize(trajectory, [skill.name for skill in pin.skills]), redactor)
            usage = claimed_usage(trajectory)
            # Again, because joining a reply's fragments can bring a secret together.
            return Transcribed(spooled(_without_secrets(to_chunks(trajectory), redactor), spool), summary, usage)


def _without_secrets(chunks: Iterable[bytes], redactor: Redactor) -> Iterator[bytes]:
    redacted = RedactedStream(redactor)
    yield from map(redacted.feed, chunks)
    yield redacted.end()


def _redacted(summary: TranscriptSummary, redactor: Redactor) -> TranscriptSummary:
    return summary.model_copy(update={"tool_calls": {redactor.text(k): n for k, n in summary.tool_calls.items()}})

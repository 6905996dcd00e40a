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
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.files.tars import IN_MEMORY_BYTES
from trialyard.runner.plan.agent import IN_SANDBOX
from trialyard.runner.plan.plan import Plan
from trialyard.sandbox.exec.downloads import read_file
from trialyard.sandbox.protocol import output_path

# Logs up to this size do not wait for their turn behind large ones.
_SMALL_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Transcribed:
    """An agent's transcript, with its summary and the usage that it claims."""

    file: File
    """In the spool of the files that it was made of."""
    summary: TranscriptSummary
    usage: Usage | None


async def transcribe(main: AttemptSandbox, collected: CollectedFiles) -> Transcribed | None:
    """Make the transcript from the collected logs, if the agent has one and has started."""
    plan, profile, config = main.plan, main.plan.agent.profile, main.plan.config
    agent = plan.spec.record.step(StepName.AGENT)
    if profile.transcript is None or not (agent and agent.deadline):
        return None
    globs, output = profile.transcript.files, b""
    paths = [path for path in collected.files if any(fnmatchcase(path, f"agent/{glob}") for glob in globs)]
    if (size := sum(collected.files[path].size for path in paths)) > MAX_LOG_BYTES:
        collected.note(f"the agent's logs are past {MAX_LOG_BYTES:,} bytes, so no transcript was made of them")
        return None
    if any(fnmatchcase(profile.output_file, glob) for glob in globs):
        output = await read_file(main.sandbox, output_path(plan.stage.named("agent")), config.output_bytes)
    instruction = plan.files.instruction(await plan.spec.task_folder())
    # Whatever the agent wrote, the step must end within its budget, or the agent could erase its score.
    with suppress(SpoolFullError), anyio.move_on_after(config.housekeeping_budget / 2):
        limiter = config.transcribing if size + len(output) > _SMALL_BYTES else None
        return await anyio.to_thread.run_sync(_convert, plan, collected, paths, output, instruction, limiter=limiter)
    collected.note("the agent's logs take too much time or room to read, so no transcript was made of them")
    return None


def _convert(
    plan: Plan, collected: CollectedFiles, paths: list[str], output: bytes, instruction: str
) -> Transcribed | None:
    pin, profile, redactor = plan.spec.pin, plan.agent.profile, collected.redactor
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
            instruction=plan.agent.launch.prompt(instruction, IN_SANDBOX),
            price=Prices(pin.model, plan.spec.setup).cost,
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

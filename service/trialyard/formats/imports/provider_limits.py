"""Finds that a provider's 402 or 429 ended an imported agent's run, though Harbor counted its reward.

Only the end of a run is read, and only what the agent's program says of itself. An error that it recovered from, a
tool's output and the model's own words are no evidence.
"""

import re
from collections.abc import Iterable, Iterator

from trialyard.domain.attempts.record import StepName
from trialyard.domain.faults import Fault, FaultKind
from trialyard.formats.archives.tree import File
from trialyard.formats.imports.verdicts import exit_code_of, type_of
from trialyard.formats.transcripts.fields import prose, string, table
from trialyard.formats.transcripts.json_stream import Items
from trialyard.formats.transcripts.loose_json import Object, parse, read_document
from trialyard.formats.transcripts.spool import Spool

_STATUS = re.compile(
    r"(?:error|code|status|rejected|HTTP)\W{1,6}(402|429)\b|\b(402|429)\W{1,3}(?:Payment Required|Too Many Requests)",
    re.IGNORECASE,
)
# For messages that leave the status out.
_WORDS = {
    402: re.compile(r"insufficient credits|requires more credits|credit balance is too low", re.IGNORECASE),
    429: re.compile(r"RateLimitError|rate_limit_error|insufficient_quota|You.ve hit your (\w+ )?limit"),
}
# These name another cause, whatever else their message quotes.
_OTHER_CAUSES = re.compile(r"Timeout|Context|Output(Token|Length)|Refusal|Cancelled")
_STREAMS = re.compile(r"\nstd(?:out|err): ")
# Pier keeps only the start of a long stream, and marks it so.
_END_LOST = " ... [truncated]"
_ERROR_EVENTS = ("error", "turn.failed")
_LAST_CHARACTERS = 1000
_LAST_LINES = 5
_TRANSCRIPT_END_BYTES = 16 * 1024
_FIRST_SIGNAL_EXIT = 128


def provider_limit(exceptions: Iterable[Object], log_ends: Iterable[bytes], transcript: File | None) -> Fault | None:
    """Return the provider's fault, if a trial's or a stage's last words are of a 402 or a 429."""
    exceptions = list(exceptions)
    if any(
        _OTHER_CAUSES.search(type_of(each)) or (exit_code_of(each) or 0) > _FIRST_SIGNAL_EXIT for each in exceptions
    ):
        return None
    endings = [ending for exception in exceptions for ending in _exception_endings(exception)]
    # A log's plain text may be the model's words. It counts only in place of a failed command's lost output.
    is_end_lost = any(stream.endswith(_END_LOST) for exception in exceptions for stream in _streams(exception))
    for log in log_ends:
        event, text = _split_ending(log.decode(errors="replace"))
        endings += [event, text] if is_end_lost else [event]
    for ending in (*endings, _last_notice(transcript)):
        # A traceback may be drawn in a box, with its lines wrapped.
        if found := _find(" ".join(ending.replace("\u2502", " ").split())):
            return found
    return None


def _find(text: str) -> Fault | None:
    stated = _STATUS.search(text)
    status = int(stated[1] or stated[2]) if stated else next((n for n, w in _WORDS.items() if w.search(text)), None)
    if status is None:
        return None
    # The text is not quoted, since it may have been cut in the middle of a secret.
    why = "for lack of credit" if status == 402 else "at a rate or usage limit"
    message = f"the provider cut the agent off {why} ({status})"
    return Fault(kind=FaultKind.PROVIDER, step=StepName.AGENT, message=message, status=status)


def _exception_endings(exception: Object) -> Iterator[str]:
    if exit_code_of(exception) is None:
        yield f"{type_of(exception)}: {string(exception.get('exception_message'))}"
    for stream in _streams(exception):
        if not stream.endswith(_END_LOST):
            yield from _split_ending(stream)


def _streams(exception: Object) -> list[str]:
    """Return what the command printed, if the exception is about one."""
    if exit_code_of(exception) is None:
        return []
    # Before the streams comes the command, which holds the task's instruction.
    return _STREAMS.split(string(exception.get("exception_message")))[1:][-2:]


def _split_ending(log: str) -> tuple[str, str]:
    """Return a log's last JSON event if that is an error, and the plain text that the log ends with."""
    # A program's stderr is often in its log too, and may come after its last event.
    lines = log.rstrip().rsplit("\n", _LAST_LINES)
    for at in reversed(range(len(lines))):
        if (event := table(parse(lines[at]))).get("type"):
            failed = event["type"] in _ERROR_EVENTS or event.get("is_error") is True
            return lines[at] if failed else "", "\n".join(lines[at + 1 :])
    return "", log[-_LAST_CHARACTERS:]


def _last_notice(transcript: File | None) -> str:
    """Return the last step of an ATIF transcript, if the agent's program wrote it after the model's last reply."""
    # Most transcripts have no step of that kind, and need not be parsed.
    end = transcript.tail(_TRANSCRIPT_END_BYTES) if transcript else b""
    if transcript is None or not any(word in end for word in (b'"system"', b"<synthetic>")):
        return ""
    document, last = read_document("", transcript, ("steps", Spool())), Object()
    if document.whole and isinstance(steps := document.root.get("steps"), Items):
        for step in steps:
            last = step if isinstance(step, dict) else last
    own = last.get("source") == "system" or last.get("model_name") == "<synthetic>"
    return prose(last.get("message"))[:_LAST_CHARACTERS] if own else ""

"""The few figures of a trajectory that go into the database."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from trialyard.domain.attempts.usage import TranscriptSummary, Usage
from trialyard.domain.values import shorten, storable
from trialyard.formats.transcripts.atif import INCOMPLETE, MAX_COUNT, ToolCall, Trajectory
from trialyard.formats.transcripts.fields import prose, string, table
from trialyard.formats.transcripts.metering import stated_total, tally, tokens_of

_MAX_TOOLS = 200
_MAX_MODELS = 20
_MAX_NAME = 128
# Of different names, while the most common are being found.
_MAX_COUNTED = 10_000
_OTHER_TOOLS = "(other)"

_SKILL_TOOLS = {"skill", "loadskill", "activateskill", "useskill", "load"}
_SKILL_ARGUMENTS = ("skill", "name", "skill_name", "command", "source")
# Where a tool is told what to open or run. A path in a prompt or a to-do list is only a mention.
_TARGET_ARGUMENTS = ("file_path", "filePath", "path", "paths", "command", "cmd", "input", "code", "keystrokes")
_WRITING = re.compile("write|edit(?!or)|patch|create|replace|insert|delete")
_NAME_CHARACTER = re.compile(r"[\w.-]")


def summarize(trajectory: Trajectory, skills: Sequence[str]) -> TranscriptSummary:
    """Subagents' steps and calls count too."""
    steps = 0
    tools: Counter[str] = Counter()
    uses = dict.fromkeys(skills, 0)
    for step in trajectory.all_steps():
        steps += 1
        failed = {result.source_call_id for result in step.results if result.failed}
        for call in step.calls:
            name = _label(call.function_name)
            tools[name if name in tools or len(tools) < _MAX_COUNTED else _OTHER_TOOLS] += 1
            if uses and call.tool_call_id not in failed:
                for skill in set(_skills_used(call, skills)):
                    uses[skill] += 1
    if len(tools) > _MAX_TOOLS:
        common = Counter(dict(tools.most_common(_MAX_TOOLS - 1)))
        tools = common + Counter({_OTHER_TOOLS: tools.total() - common.total()})
    return TranscriptSummary(steps=steps, tool_calls=dict(tools.most_common()), skill_uses=uses)


def claimed_usage(trajectory: Trajectory) -> Usage | None:
    """None if the trajectory shows no call to a model, no tokens and no cost."""
    final = trajectory.final_metrics
    total = stated_total(final) if final else tally(trajectory).total
    tokens = tokens_of(total)
    complete = tokens is not None and not table(final and final.extra).get(INCOMPLETE)
    calls, unmetered, models = 0, 0, Counter[str]()
    for step in (step for step in trajectory.all_steps() if step.model_calls):
        calls += step.model_calls
        unmetered += 0 if complete or (step.metrics and tokens_of(step.metrics)) else step.model_calls
        name = _label(step.model_name or trajectory.agent.model_name or "")
        if name in models or (name and len(models) < _MAX_COUNTED):
            models[name] += 1
    if not calls and tokens is None and total.cost_usd is None:
        return None
    return Usage(
        source="transcript",
        calls=min(calls, MAX_COUNT),
        unmetered_calls=min(unmetered, MAX_COUNT),
        tokens=tokens,
        cost_usd=total.cost_usd,
        models=sorted(name for name, _ in models.most_common(_MAX_MODELS)),
        complete=complete,
    )


def _label(name: str) -> str:
    return storable(shorten(name, _MAX_NAME))


def _skills_used(call: ToolCall, skills: Sequence[str]) -> Iterator[str]:
    tool = call.function_name.rpartition("__")[2].replace("_", "").replace("-", "").lower()
    if tool in _SKILL_TOOLS:
        # A skill may be named as a slash command, or after its plugin.
        named = {string(call.arguments.get(key)).strip(" /").rpartition(":")[2] for key in _SKILL_ARGUMENTS}
        yield from named.intersection(skills)
    if _WRITING.search(tool) or _WRITING.fullmatch(string(call.arguments.get("command")).removeprefix("str_")):
        return
    for key in _TARGET_ARGUMENTS:
        for before in prose(call.arguments.get(key)).split("/SKILL.md")[:-1]:
            for skill in skills:
                if before.endswith(skill) and not _NAME_CHARACTER.match(before[-len(skill) - 1 : -len(skill)]):
                    yield skill

"""Compares one agent's trials under the two harnesses, and holds the differences against the list."""

from collections import defaultdict
from typing import NamedTuple

from tests.parity.listed import PHASES
from tests.parity.workload import OBSERVERS


class Finding(NamedTuple):
    subject: str
    harbor: object = ""
    trialyard: object = ""
    problem: str | None = None
    """None for a difference that is listed."""


def compare(agent, tasks, harbor, trialyard, listed):
    """`harbor` and `trialyard` hold each task's trial by its name."""
    listed, usable = listed.about(agent), {}
    for name, task in tasks.items():
        pair = harbor.get(name), trialyard.get(name)
        omissions = [_omission(agent, name, trial) for trial in pair]
        if any(omissions):
            yield Finding(name, *(omission or "" for omission in omissions), "did not run")
        else:
            usable[name] = pair
            yield from _rewards(name, *(trial.rewards for trial in pair), task.expected_of(agent), listed.cases)
    yield from _facts(
        {name: (tasks[name].network, *usable[name]) for name in OBSERVERS if name in usable}, listed.facts
    )


def _omission(agent, name, trial):
    if trial is None:
        return "no trial"
    unseen = (f"the {phase} observed nothing" for phase in PHASES if name in OBSERVERS and not trial.facts(phase))
    return trial.omission(agent) or next(unseen, None)


def _rewards(name, theirs, ours, expected, entries):
    is_listed = any(entry.name == name for entry in entries)
    if theirs == ours:
        if is_listed:
            yield Finding(name, theirs, ours, "listed, but the same")
    elif not is_listed:
        yield Finding(name, theirs, ours, "not listed")
    else:
        # A row excuses the difference that it describes, and no other.
        yield Finding(name, theirs, ours, None if expected in (None, ours) else f"the case expects {expected}")


def _facts(observed, entries):
    unlisted, used = defaultdict(list), set()
    for name, (network, *pair) in observed.items():
        for phase in PHASES:
            theirs, ours = (trial.facts(phase) for trial in pair)
            for fact in {fact for fact, _ in theirs.items() ^ ours.items()}:
                covering = {entry for entry in entries if entry.covers(fact, phase, network)}
                used |= covering
                if not covering:
                    unlisted[fact, theirs.get(fact, "absent"), ours.get(fact, "absent")].append(f"{phase} of {name}")
    for difference, places in sorted(unlisted.items()):
        everywhere = len(places) == len(observed) * len(PHASES)
        yield Finding(*difference, "not listed" if everywhere else f"not listed: {', '.join(places)}")
    # An entry may be about a sandbox that was not chosen.
    if len(observed) == len(OBSERVERS):
        yield from (Finding(entry.name, problem="listed, but the same") for entry in entries if entry not in used)

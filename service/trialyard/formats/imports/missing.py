"""Works out which planned trials of a job have no folder."""

from collections import Counter
from collections.abc import Iterator, Mapping

from trialyard.formats.imports.task_names import TaskClue, read_clue
from trialyard.formats.imports.treatments import UNKNOWN, TreatmentKey, treatment_key
from trialyard.formats.transcripts.loose_json import Object

Present = Mapping[TreatmentKey | None, Counter[TaskClue]]
Missing = tuple[TreatmentKey | None, TaskClue]

_UNKNOWN_TASK = TaskClue("", "(unknown task)", guessed=True)


def find_missing(present: Present, locks: list[Object], missing: int, rollouts: int) -> list[Missing]:
    named = _by_locks(present, locks)
    # With more than that, the locks spell their tasks otherwise than the trials do.
    return named if named and len(named) <= missing else list(_by_counts(present, missing, rollouts))


def _by_locks(present: Present, locks: list[Object]) -> list[Missing]:
    left = Counter((key, clue.place) for key, clues in present.items() for clue in clues.elements())
    found: list[Missing] = []
    for lock in locks:
        wanted, clue = treatment_key(lock, {}), read_clue({}, lock, UNKNOWN)
        if alike := [key for key in present if key and wanted and _fits(wanted, key)]:
            key = max(alike, key=lambda key: left[key, clue.place])
            left[key, clue.place] -= 1
            found += [(key, clue)] * (left[key, clue.place] < 0)
    return found


def _fits(wanted: TreatmentKey, group: TreatmentKey) -> bool:
    return group.agent == wanted.agent and group.options in ("", wanted.options)


def _by_counts(present: Present, missing: int, rollouts: int) -> Iterator[Missing]:
    """Each agent was to run the same number of trials: first those of tasks that lack rollouts."""
    each = (missing + sum(clues.total() for clues in present.values())) // len(present)
    for key, clues in present.items():
        wanted = each - clues.total()
        for clue, trials in clues.items():
            short = max(min(rollouts - trials, wanted), 0)
            wanted -= short
            yield from [(key, clue)] * short
        yield from [(key, _UNKNOWN_TASK)] * wanted

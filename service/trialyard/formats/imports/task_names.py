"""Tells which task each trial is of, and what it is called in the evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trialyard.domain.values import shorten
from trialyard.formats.imports.files import trial_stem
from trialyard.formats.parsers.loose_json import Object, string, table

_MAX_NAME = 1024


@dataclass(frozen=True, slots=True)
class TaskReference:
    """What one trial says of its task."""

    place: str  # The task's path, or its name in a registry. Empty if the trial does not say.
    name: str
    checksum: str = ""
    guessed: bool = False  # The name does not come from a result.json.


@dataclass(frozen=True, slots=True)
class VersionTask:
    """A task of the version that imported trials are matched to."""

    name: str
    declared_name: str | None
    digest: str
    harbor_checksum: str | None

    @property
    def checksums(self) -> tuple[str | None, str]:
        """The checksums that a trial may record for it. An export has the digest in place of Harbor's."""
        return self.harbor_checksum, self.digest.removeprefix("sha256:")


def read_reference(result: Object, config: Object, folder: str) -> TaskReference:
    task = table(config, "task") or table(result, "task_id")
    place = shorten(string(task.get("path")) or string(task.get("name")), _MAX_NAME).replace("\\", "/").rstrip("/")
    if name := shorten(string(result.get("task_name")), _MAX_NAME):
        return TaskReference(place, name, shorten(string(result.get("task_checksum")), 100))
    stated = _last(place) if task.get("path") else place
    return TaskReference(place, stated or folder.rpartition("__")[0] or folder, guessed=True)


def resolve_guesses(refs: Sequence[TaskReference]) -> list[TaskReference]:
    """Replace each guessed reference with what another trial of that task has recorded."""
    recorded = [ref for ref in refs if not ref.guessed]
    by_place = {ref.place: ref for ref in recorded if ref.place}
    by_stem: defaultdict[str, dict[tuple[str, str], TaskReference]] = defaultdict(dict)
    for ref in (*(ref for ref in refs if ref.place and ref.place not in by_place), *recorded):
        for stem in {trial_stem(ref.name), trial_stem(ref.place)}:
            by_stem[stem][ref.place, ref.name] = ref

    def resolved(ref: TaskReference) -> TaskReference:
        if not ref.guessed or ref.place:
            return by_place.get(ref.place, ref) if ref.guessed else ref
        alike = list(by_stem.get(trial_stem(ref.name), {}).values())
        return alike[0] if len(alike) == 1 else ref

    return list(map(resolved, refs))


def unique_names(refs: Sequence[TaskReference]) -> list[str]:
    """Return each task's recorded name, or its path where tasks from different places share a name."""
    places = Counter(name for name, _ in {(ref.name, ref.place) for ref in refs if ref.place})
    shared = {ref for ref in refs if places[ref.name] > 1 and ref.place}
    ends = Counter(_last(place, 2) for place in {ref.place for ref in shared})
    return [
        ref.name if ref not in shared else _last(ref.place, 2) if ends[_last(ref.place, 2)] == 1 else ref.place
        for ref in refs
    ]


class TaskMatcher:
    """Finds a trial's task in a version."""

    def __init__(self, tasks: Iterable[VersionTask]) -> None:
        self._by: defaultdict[tuple[str, str | None], list[VersionTask]] = defaultdict(list)
        for task in tasks:
            keys = [("name", task.name), ("declared", task.declared_name), ("stem", trial_stem(task.name))]
            for key in keys + [("checksum", checksum) for checksum in task.checksums]:
                self._by[key].append(task)

    def find(self, ref: TaskReference) -> VersionTask | None:
        parts = ref.place.split("/")
        by_place = [("name", "/".join(parts[start:])) for start in range(len(parts))]
        keys = [("name", ref.name), ("declared", ref.name), *by_place, ("name", _last(ref.name))]
        keys += [("stem", trial_stem(ref.name))] if ref.guessed else []
        named = [found[0] for key in keys if len(found := self._by.get(key, [])) == 1]
        same = self._by.get(("checksum", ref.checksum), [])
        proven = [task for task in named if ref.checksum in task.checksums] or (same if len(same) == 1 else [])
        return next(iter(proven or named), None)


def _last(path: str, parts: int = 1) -> str:
    return "/".join(path.split("/")[-parts:])

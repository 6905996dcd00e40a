"""Writes trajectories as JSON, a step at a time, and keeps the steps of a long one on disk."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

from trialyard.domain.values import storable
from trialyard.formats.transcripts.atif import Trajectory, TrajectoryStep
from trialyard.formats.transcripts.spool import Spool, SpooledList

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_CHUNK_BYTES = 256 * 1024
ONE_STEP = (TrajectoryStep(step_id=1, source="user", message=""),)
"""Stands in for the steps while the other fields of a trajectory are validated."""


class SpooledSteps(Sequence[TrajectoryStep]):
    """Steps as JSON in a spool. Each pass parses them again, so an index costs a pass too."""

    def __init__(self, spool: Spool, steps: Iterable[TrajectoryStep]) -> None:
        self._list = SpooledList(spool)
        for step in steps:
            self._list.add(_step_json(step))

    def as_json(self) -> Iterator[bytes]:
        return (data for _, data in self._list.entries())

    def __len__(self) -> int:
        return len(self._list)

    def __iter__(self) -> Iterator[TrajectoryStep]:
        return map(TrajectoryStep.model_validate_json, self.as_json())

    @overload
    def __getitem__(self, index: int) -> TrajectoryStep: ...
    @overload
    def __getitem__(self, index: slice) -> list[TrajectoryStep]: ...
    def __getitem__(self, index: int | slice) -> TrajectoryStep | list[TrajectoryStep]:
        if isinstance(index, slice):
            return list(self)[index]
        return TrajectoryStep.model_validate_json(next(islice(self.as_json(), range(len(self))[index], None)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def steps_as_json(trajectory: Trajectory) -> Iterator[bytes]:
    steps = trajectory.steps
    return steps.as_json() if isinstance(steps, SpooledSteps) else map(_step_json, steps)


def to_chunks(trajectory: Trajectory) -> Iterator[bytes]:
    """Yield the trajectory as strict JSON in UTF-8."""
    pending = bytearray()
    for piece in _pieces(trajectory):
        for start in range(0, len(piece), _CHUNK_BYTES):
            pending += piece[start : start + _CHUNK_BYTES]
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def to_bytes(trajectory: Trajectory) -> bytes:
    """The whole of a trajectory that is known to be short."""
    return b"".join(to_chunks(trajectory))


def _pieces(trajectory: Trajectory) -> Iterator[bytes]:
    lists: dict[str, Iterable[Iterable[bytes]]] = {"steps": zip(steps_as_json(trajectory))}
    if trajectory.subagent_trajectories is not None:
        lists["subagent_trajectories"] = map(_pieces, trajectory.subagent_trajectories)
    fields = trajectory.model_dump(mode="json", exclude_none=True, exclude=set(lists))
    for number, name in enumerate(name for name in Trajectory.model_fields if name in fields or name in lists):
        yield f'{"," if number else "{"}"{name}":'.encode()
        if name in fields:
            yield _json(fields[name])
            continue
        yield b"["
        for index, item in enumerate(lists[name]):
            yield b"," if index else b""
            yield from item
        yield b"]"
    yield b"}"


def _step_json(step: TrajectoryStep) -> bytes:
    return _json(step.model_dump(mode="json", exclude_none=True))


def _json(value: Any) -> bytes:
    return storable(_ENCODER.encode(value)).encode()

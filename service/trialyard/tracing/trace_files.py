"""Reads the files that a trace is made of. One that is broken or huge spoils only its own part."""

import io
import posixpath
from collections.abc import Callable, Mapping
from typing import TypeVar

import anyio

from trialyard.domain.errors import NotFoundError
from trialyard.formats.parsers.json_stream import weight
from trialyard.formats.transcripts import Trajectory
from trialyard.formats.transcripts.atif import TrajectoryStep, steps_as_json
from trialyard.settings import MIB
from trialyard.store.evaluations.episodes import EpisodeFile

_Parsed = TypeVar("_Parsed")
Read = Callable[[bytes], Trajectory | None]

_MAX_BYTES = 32 * MIB
# Of the steps that are held in memory. A trace is full long before either.
_MAX_STEPS = 30_000
_MAX_WEIGHT = 96 * MIB
_MAX_LINKED = 50


class TraceFiles:
    def __init__(self, files: Mapping[str, EpisodeFile], notes: list[str]) -> None:
        """What cannot be read is added to `notes`."""
        self._files = files
        self._notes = notes
        self._room = _MAX_BYTES
        self._steps_left, self._weight_left = _MAX_STEPS, _MAX_WEIGHT
        self._linked: set[str] = set()

    async def parse(self, path: str, parse: Callable[[bytes], _Parsed]) -> _Parsed | None:
        if (file := self._files.get(path)) is None:
            return None
        data = io.BytesIO()
        try:
            async for chunk in file.chunks():
                data.write(chunk[: self._room - data.tell()])
                if data.tell() >= self._room:
                    break
        except NotFoundError:
            self._notes.append(f"Skipped {path}: it is no longer in the blob store.")
            return None
        if file.stored.size > self._room:
            self._notes.append(f"Read only the first {self._room:,} of the {file.stored.size:,} bytes of {path}.")
        self._room -= data.tell()
        return await anyio.to_thread.run_sync(parse, data.getvalue())

    async def transcript(self, path: str, read: Read) -> Trajectory | None:
        """With the continuations and the subagents that it keeps in other files."""
        self._linked.add(path)
        trajectory = await self.parse(path, read)
        if trajectory is None:
            if path in self._files:
                self._notes.append(f"No step could be read in {path}.")
            return None
        trajectory = await anyio.to_thread.run_sync(self._in_memory, trajectory)
        if self._is_full:
            self._notes.append(f"Read only as many steps of {path} as a trace can hold.")
        steps, subagents = trajectory.steps, list(trajectory.subagent_trajectories or ())
        embedded = {subagent.trajectory_id for subagent in subagents}
        refs = [ref for step in steps for result in step.results for ref in result.subagent_trajectory_ref or ()]
        for name in dict.fromkeys(ref.trajectory_path for ref in refs if ref.trajectory_id not in embedded):
            if subagent := await self._follow(path, name, read):
                subagents.append(subagent.model_copy(update={"trajectory_id": name}))
        if rest := await self._follow(path, trajectory.continued_trajectory_ref, read):
            steps, subagents = [*steps, *rest.steps], [*subagents, *(rest.subagent_trajectories or ())]
        return trajectory.model_copy(update={"steps": steps, "subagent_trajectories": subagents})

    @property
    def _is_full(self) -> bool:
        return self._steps_left <= 0 or self._weight_left <= 0

    def _in_memory(self, trajectory: Trajectory) -> Trajectory:
        """Return it with as many of its steps in a list as there is room for."""
        steps = []
        for data in steps_as_json(trajectory):
            if self._is_full:
                break
            steps.append(TrajectoryStep.model_validate_json(data))
            self._steps_left -= 1
            self._weight_left -= weight(data.decode())
        subagents = [self._in_memory(each) for each in trajectory.subagent_trajectories or () if not self._is_full]
        # No span shows these, and they can be large.
        agent = trajectory.agent.model_copy(update={"extra": None, "tool_definitions": None})
        unused = {"agent": agent, "extra": None, "final_metrics": None}
        return trajectory.model_copy(update=unused | {"steps": steps, "subagent_trajectories": subagents})

    async def _follow(self, origin: str, name: str | None, read: Read) -> Trajectory | None:
        if not name:
            return None
        path = posixpath.normpath(posixpath.join(posixpath.dirname(origin), name.removeprefix("/logs/agent/")))
        if path in self._linked:
            return None
        if path not in self._files:
            self._notes.append(f"Skipped {name}, which {origin} refers to: there is no such file.")
        elif len(self._linked) > _MAX_LINKED:
            self._notes.append(f"Skipped {path}: a transcript may refer to {_MAX_LINKED} files.")
        else:
            return await self.transcript(path, read)
        return None

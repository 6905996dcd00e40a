"""Reads an uploaded job folder into samples. They wait on disk, so memory grows with the tasks, not the trials."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import IO
from uuid import UUID

from pydantic import AliasPath, Field, FiniteFloat, ValidationError

from trialyard.domain.attempts.rewards import find_headline
from trialyard.domain.errors import Finding, InvalidError, TooLargeError
from trialyard.domain.evaluations.evaluation import SampleInfo
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.domain.jobs.request import MAX_TRIALS
from trialyard.domain.values import Value, plural, shorten
from trialyard.formats.imports.documents import read_object
from trialyard.formats.imports.files import OWN_RECORD
from trialyard.formats.imports.missing import find_missing
from trialyard.formats.imports.reported import stated_means
from trialyard.formats.imports.task_names import TaskClue, settle
from trialyard.formats.imports.treatments import UNKNOWN, Grouping, Treatment, TreatmentKey, agent_version
from trialyard.formats.imports.trial import Configs, ReadTrial, TrialReader
from trialyard.formats.imports.upload import Extracted, JobUpload, TrialFolder
from trialyard.formats.imports.verdicts import unexplained
from trialyard.formats.transcripts.fields import count, string, table, tables
from trialyard.formats.transcripts.loose_json import Object, read_document

MAX_GROUPS = 100
_MAX_TREATMENTS = 1000
_MAX_WARNINGS = 200
# A job's own files grow with its trials, and what is needed of them is at their start.
_HEAD_BYTES = 256 * 1024


class Exported(Value):
    id: UUID
    pin: EvaluationPin
    reported_avg_reward: FiniteFloat | None = Field(None, validation_alias=AliasPath("metrics", "reported_avg_reward"))


@dataclass
class TrialGroup:
    """The trials of one agent and model."""

    number: int
    blob: IO[bytes]
    treatments: dict[TreatmentKey | None, Treatment] = field(default_factory=dict)
    treated: Counter[TreatmentKey | None] = field(default_factory=Counter)
    """The number of trials of each treatment."""
    versions: set[str] = field(default_factory=set)
    trials: Counter[int] = field(default_factory=Counter)
    """By the number of their task's clue."""
    graded: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    """Of what makes it the same run, however it was packed."""
    stated_mean: float | None = None
    source_sum: Fraction = Fraction()
    source_count: int = 0
    """With `source_sum`, of the rewards that the source counted."""

    @property
    def first_treatment(self) -> Treatment:
        return next(iter(self.treatments.values()))

    @property
    def reported_mean(self) -> float | None:
        """The mean that the job's result states, or else that of the rewards that Harbor counts."""
        if self.stated_mean is not None or not self.source_count:
            return self.stated_mean
        return float(self.source_sum / self.source_count)


class JobReader:
    def __init__(self, spool: Callable[[], IO[bytes]], index: sqlite3.Connection) -> None:
        self._spool = spool
        self._index = index
        self._configs = Configs()
        self._grouping = Grouping({})
        self._clues: dict[TaskClue, int] = {}
        self._groups: dict[TreatmentKey | None, TrialGroup] = {}
        self._warnings: list[Finding] = []
        self._found = self._more_warnings = 0
        self.name: str | None = None
        self.exported: Exported | None = None
        """If Trialyard wrote the folder."""
        self.reward_key: str | None = None
        self.clues: list[TaskClue] = []
        index.execute("CREATE TABLE trials (grp, clue, started, folder, trial)")

    @property
    def groups(self) -> list[TrialGroup]:
        return list(self._groups.values())

    @property
    def warnings(self) -> list[Finding]:
        return self._warnings + [Finding(message=f"{self._more_warnings:,} more warnings")] * bool(self._more_warnings)

    def warn(self, finding: Finding) -> None:
        if len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(finding)
        else:
            self._more_warnings += 1

    def read(self, extracted: Extracted, reward_key: str | None) -> None:
        upload = JobUpload(extracted, self._index)
        job = upload.find_job()
        config, own = ({} if job is None else self._start_of(upload, job, name) for name in ("config.json", OWN_RECORD))
        with suppress(ValidationError):
            self.exported = Exported.model_validate(table(own, "evaluation"))
        self._grouping = Grouping(config)
        self.reward_key = reward_key or (self.exported.pin.reward_key if self.exported else None)
        # A trial that does not say which agent ran has to wait for those that do.
        unplaced = {folder.name for folder in upload.trials(job) if not self._add(folder, last_chance=False)}
        for folder in upload.trials(job) if unplaced else ():
            if folder.name in unplaced:
                self._add(folder, last_chance=True)
        if not self._found:
            raise InvalidError("The job folder has no trials")
        if job is not None:
            self._read_job(upload, job, config)
        self.clues = settle(list(self._clues))

    def _add(self, folder: TrialFolder, *, last_chance: bool) -> bool:
        findings: list[Finding] = []
        reader = TrialReader(folder, self._configs, self.reward_key, findings.append)
        if reader.is_job:
            return True
        if reader.treatment_key is None:
            if not last_chance:
                return False
            if len(self._groups) > 1:
                findings.append(Finding(file=folder.name, message="names no agent, and is counted with the first"))
        group, treatment = self._place(reader)
        group.versions |= {agent_version(reader.agent_info)} - {UNKNOWN}
        self._keep(group, reader.task, reader.read(treatment, group.blob), reader.started, reader.id)
        for finding in findings:
            self.warn(finding)
        return True

    def _place(self, reader: TrialReader) -> tuple[TrialGroup, Treatment]:
        """Count the trial under its group and its treatment, either of which may be new."""
        key = reader.treatment_key
        group_key = self._grouping.group_of(key) if key else next(iter(self._groups), None)
        if group_key not in self._groups:
            if len(self._groups) == MAX_GROUPS:
                raise TooLargeError(f"The job is past the limit of {MAX_GROUPS} agents and models")
            self._groups[group_key] = TrialGroup(len(self._groups), self._spool())
        group = self._groups[group_key]
        if key is None and group_key is not None:
            return group, group.first_treatment
        if key not in group.treatments:
            if sum(len(each.treatments) for each in self.groups) == _MAX_TREATMENTS:
                raise TooLargeError(f"The job is past the limit of {_MAX_TREATMENTS:,} different sets of settings")
            group.treatments[key] = reader.treatment()
        group.treated[key] += 1
        return group, group.treatments[key]

    def _keep(self, group: TrialGroup, clue: TaskClue, trial: ReadTrial, started: str = "", trial_id: str = "") -> None:
        self._found += 1
        if self._found > MAX_TRIALS:
            raise TooLargeError(f"The job is past the limit of {MAX_TRIALS:,} trials")
        number, folder = self._clues.setdefault(clue, len(self._clues)), trial.info.trial_name
        group.trials[number] += 1
        group.graded += trial.outcome.reward is not None
        group.digest.update(repr((folder, trial_id, started, clue.name, trial.counted_by_source)).encode())
        if trial.counted_by_source and (reward := find_headline(trial.counted_by_source, self.reward_key)) is not None:
            group.source_sum, group.source_count = group.source_sum + Fraction(reward), group.source_count + 1
        row = group.number, number, started or None, folder, trial.model_dump_json()
        self._index.execute("INSERT INTO trials VALUES (?, ?, ?, ?, ?)", row)

    def _read_job(self, upload: JobUpload, job: str, config: Object) -> None:
        result = self._start_of(upload, job, "result.json")
        means = stated_means(result, [group.first_treatment for group in self.groups])
        if self.exported and len(means) == 1 and self.exported.reported_avg_reward is not None:
            means = [self.exported.reported_avg_reward]
        for group, mean in zip(self.groups, means, strict=True):
            group.stated_mean = mean
        self.name = shorten(string(config.get("job_name")) or job[:-1].rpartition("/")[2], 200) or None
        planned = count(result.get("n_total_trials")) or 0
        if planned > MAX_TRIALS:
            raise TooLargeError(f"The job is past the limit of {MAX_TRIALS:,} trials")
        if (missing := planned - self._found) > 0:
            lock = upload.file(f"{job}lock.json")
            locks = tables(table(lock and read_object(lock, "lock.json")).get("trials"))
            self._add_missing(locks, missing, count(config.get("n_attempts")) or 1)
            self.warn(Finding(message=f"{missing:,} of {plural(planned, 'planned trial')} have no folder"))

    def _start_of(self, upload: JobUpload, job: str, name: str) -> Object:
        file = upload.file(job + name)
        if file is None or file.size > _HEAD_BYTES:
            return read_document(name, file.head(_HEAD_BYTES)).root if file else {}
        if isinstance(document := read_object(file, name), Finding):
            self.warn(document)
            return {}
        return document

    def _add_missing(self, locks: list[Object], missing: int, rollouts: int) -> None:
        """A trial that never ran, or whose folder was removed, still counts against coverage."""
        clues = settle(list(self._clues))
        present = {
            key: Counter(clues[number] for number in group.trials.elements()) for key, group in self._groups.items()
        }
        outcome = unexplained("the trial was planned, but has no folder")
        trial = ReadTrial(outcome=outcome, info=SampleInfo(state=outcome.state, fault=outcome.fault))
        for key, clue in find_missing(present, locks, missing, rollouts):
            self._keep(self._groups[key], clue, trial)

    def trials(self, group: TrialGroup, names: Sequence[str]) -> Iterator[tuple[int, int, ReadTrial]]:
        """With the number of the clue and the rollout, which follows the order in which they started."""
        self._index.create_function("task", 1, names.__getitem__, deterministic=True)
        rows = self._index.execute(
            """SELECT clue, rollout, (SELECT trial FROM trials WHERE rowid = row) FROM (
                   SELECT rowid AS row, clue, task(clue) AS task,
                          row_number() OVER (PARTITION BY task(clue) ORDER BY started IS NULL, started, folder) - 1
                              AS rollout
                   FROM trials WHERE grp = ?)
               ORDER BY rollout, task""",
            (group.number,),
        )
        for clue, rollout, trial in rows:
            yield clue, rollout, ReadTrial.model_validate_json(trial)

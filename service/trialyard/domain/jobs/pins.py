"""What is fixed when a job is accepted."""

from collections.abc import Iterator, Sequence
from typing import Self, TypeVar, cast
from uuid import UUID

from pydantic import Field, JsonValue

from trialyard.domain.attempts.policy import Policy
from trialyard.domain.attempts.providers import ModelPrices, Provider
from trialyard.domain.jobs.profiles import Profile
from trialyard.domain.tasks.mcp import McpServer
from trialyard.domain.tasks.task import MAX_BUDGET, Environment, Phase, StageSpec, Task
from trialyard.domain.values import Value

W = TypeVar("W", bound=StageSpec)
B = TypeVar("B", bound=Environment | Phase)

# Among a job's secrets, under a name that no variable can have. An AWS access key has its id, its secret and any
# session token on a line each.
MODEL_KEY = "model key"


class NamedBenchmark(Value):
    """Without a version, in an import that is not pinned."""

    name: str
    version_id: UUID | None = None
    digest: str | None = None


class PinnedVersion(NamedBenchmark):
    version_id: UUID
    digest: str


class PinnedSelection(Value):
    count: int
    digest: str = Field(description="Of the selected tasks' names and digests.")
    include: list[str] | None = None
    exclude: list[str] = Field(default_factory=list)
    limit: int | None = None


class PinnedAgent(Value):
    name: str
    version: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    profile_digest: str | None = None
    command: str | None = Field(default=None, description="If the job brought its own.")
    on_host: bool = False


class PinnedModel(Value):
    name: str
    provider: str | None = None
    base_url: str | None = Field(default=None, description="If it is not the provider's own.")

    @classmethod
    def parse(cls, spelled: str) -> Self:
        provider, slash, name = spelled.partition("/")
        return cls(name=name, provider=provider) if slash else cls(name=spelled)

    def __str__(self) -> str:
        return self.name if self.provider is None else f"{self.provider}/{self.name}"


class Skill(Value):
    name: str
    digest: str
    description: str = ""


class Overrides(Value):
    timeout_multiplier: float = 1.0
    agent_timeout_multiplier: float | None = None
    verifier_timeout_multiplier: float | None = None
    build_timeout_multiplier: float | None = None
    agent_timeout_sec: float | None = None
    verifier_timeout_sec: float | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = Field(default=None, exclude_if=lambda megabytes: megabytes is None)
    gpus: int | None = None
    max_trial_cost_usd: float | None = None
    allowed_hosts: list[str] = Field(default_factory=list)
    rebuild: list[str] | None = None
    imported: dict[str, JsonValue] = Field(default_factory=dict, description="What only another harness can change.")

    def budget(self, seconds: float, multiplier: float | None = None) -> float:
        return min(seconds * (multiplier or self.timeout_multiplier), MAX_BUDGET)

    def applied_to(self, task: Task) -> Task:
        """The task with the job's resources and budgets."""
        resources = self.model_dump(include={"cpus", "memory_mb", "storage_mb", "gpus"}, exclude_none=True)
        environment = self._with_budget(task.environment, None, self.build_timeout_multiplier).model_copy(
            update=resources
        )
        stages = [self._with_budgets(stage) for stage in task.stages]
        return self._with_budgets(task).model_copy(update={"environment": environment, "stages": stages})

    def _with_budgets(self, work: W) -> W:
        parts = {
            "agent": self._with_budget(work.agent, self.agent_timeout_sec, self.agent_timeout_multiplier),
            "verifier": self._with_budget(work.verifier, self.verifier_timeout_sec, self.verifier_timeout_multiplier),
            "separate": work.separate and self._with_budget(work.separate, None, self.build_timeout_multiplier),
        }
        return work.model_copy(update=parts)

    def _with_budget(self, part: B, seconds: float | None, multiplier: float | None) -> B:
        return cast(B, part.model_copy(update={"budget": self.budget(seconds or part.budget, multiplier)}))


class Regraded(Value):
    """Where the agent ran."""

    job_id: UUID
    evaluation_id: UUID
    benchmark: PinnedVersion


class Variant(Value):
    """One of the values that a setting had, and in how many trials."""

    value: JsonValue
    trials: int


class EvaluationPin(Value):
    """What was measured."""

    pin_version: int = 1
    benchmark: NamedBenchmark
    tasks: PinnedSelection
    rollouts: int
    agent: PinnedAgent
    model: PinnedModel | None = None
    env: dict[str, str] = Field(default_factory=dict)
    mcp_servers: list[McpServer] = Field(default_factory=list, description="Beside each task's own.")
    skills: list[Skill] = Field(default_factory=list)
    policy: Policy = Policy.STANDARD
    reward_key: str | None = Field(default=None, description="Of the reward that is the score, if one was named.")
    overrides: Overrides = Overrides()
    regrade_of: Regraded | None = None
    varied: dict[str, list[Variant]] = Field(
        default_factory=dict,
        description="The fields that differ between an import's trials. The pin has the commonest combination.",
    )


class Pin(EvaluationPin):
    """What a job measures. Workers run from this same record, so it cannot drift from what ran."""

    benchmark: PinnedVersion


def differences(pins: Sequence[EvaluationPin]) -> Iterator[tuple[str, list[JsonValue]]]:
    """Yield the path of each field in which the pins differ, with its value in each of them."""

    def document(pin: EvaluationPin) -> JsonValue:
        whole = pin.model_dump(mode="json")
        return whole | {part: {each["name"]: each for each in whole[part]} for part in ("mcp_servers", "skills")}

    return _differences("", list(map(document, pins)))


def _differences(path: str, values: list[JsonValue]) -> Iterator[tuple[str, list[JsonValue]]]:
    first, tables = values[0], [value for value in values if isinstance(value, dict)]
    if len(tables) == len(values):
        for key in dict.fromkeys(key for table in tables for key in table):
            yield from _differences(f"{path}.{key}" if path else key, [table.get(key) for table in tables])
    elif any(value != first or isinstance(value, bool) != isinstance(first, bool) for value in values):
        yield path, values


class Setup(Value):
    """What workers need beside the pin. The profile is a copy, so that editing its file changes no job."""

    profile: Profile
    provider: Provider | None = None
    chose_base_url: bool = False
    prices: ModelPrices | None = None
    max_cost_usd: float | None = None
    keep_workdir: bool = False
    stored: dict[str, str] = Field(default_factory=dict)
    """For each secret that the request did not bring, the name to look up again for a retry.

    The model's key has a line for each of its parts, which is empty if the request brought that part.
    """

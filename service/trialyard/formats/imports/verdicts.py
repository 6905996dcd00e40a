"""What a recorded reward and exception amount to. Whether the reward counts follows Harbor's error policy."""

import math
import re
from collections.abc import Sequence

from trialyard.domain.attempts.policy import Outcome, TrialState
from trialyard.domain.attempts.record import StepName
from trialyard.domain.attempts.rewards import NoHeadlineError, Rewards
from trialyard.domain.faults import Fault, FaultKind, TaskError
from trialyard.domain.values import shorten
from trialyard.formats.transcripts.fields import string, table
from trialyard.formats.transcripts.loose_json import Object

IMPORT_STEP = "import"
TIMED_OUT = "AgentTimeoutError"
_CANCELLED = "CancelledError"
_PROVIDER, _TASK, _INFRASTRUCTURE = FaultKind.PROVIDER, FaultKind.TASK, FaultKind.INFRASTRUCTURE

_VOIDING_BY_CAUSE = {
    (_PROVIDER, StepName.AGENT): """
        ApiError ApiRateLimitError ApiUsageLimitError ApiInternalServerError ApiOverloadedError ApiConnectionError
        ApiConnectionClosedError ApiResponseStalledError UnknownApiError NetworkConnectionError RateLimitError
        InternalServerError ServiceUnavailableError APIConnectionError APIError Timeout
        UnsupportedModelParametersError BadRequestError UnprocessableEntityError UnsupportedParamsError
        APIResponseValidationError BudgetExceededError AgentAuthenticationError ModelNotFoundError
        ApiProviderResourceNotFoundError AuthenticationError PermissionDeniedError NotFoundError""",
    (_TASK, StepName.IMAGE): "SandboxBuildFailedError",
    (_TASK, StepName.HEALTHCHECK): "HealthcheckError",
    (_TASK, StepName.VERIFY): """
        VerifierTimeoutError RewardFileNotFoundError RewardFileEmptyError VerifierOutputParseError RegradeError""",
    (_INFRASTRUCTURE, StepName.START): """
        EnvironmentStartTimeoutError ServiceOperationsUnsupportedError VercelScopeError MissingExtraError""",
    (_INFRASTRUCTURE, StepName.AGENT_SETUP): "AgentSetupTimeoutError DspyImportError",
    (_INFRASTRUCTURE, StepName.AGENT): """
        SandboxLikelyOutOfMemoryError MemoryLimitExceededError SSHAccessError RuntimeRequestError
        GKEExecStreamClosedError GKEPodNotFoundError""",
    (_INFRASTRUCTURE, StepName.SEAL): "AddTestsDirError",
    (_INFRASTRUCTURE, StepName.COLLECT): "DownloadVerifierDirError",
    (FaultKind.UNKNOWN, IMPORT_STEP): _CANCELLED,
}
_VOIDING = {name: cause for cause, names in _VOIDING_BY_CAUSE.items() for name in names.split()}
# As an export names them.
_OWN = {f"{kind.title()}FaultError": kind for kind in FaultKind}
_MAX_MESSAGE = 2000
_EXIT = re.compile(r"Command failed \(exit (\d{1,3})\)")


def recorded_rewards(result: Object) -> Rewards | None:
    rewards = {}
    for key, value in table(result, "verifier_result", "rewards").items():
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise TaskError(f'the recorded reward "{shorten(key, 100)}" is not a finite number')
        rewards[key] = float(value)
    return rewards or None


def judge(rewards: Rewards | None, exceptions: Sequence[Object], reward_key: str | None) -> Outcome:
    """`exceptions` are the trial's own and its stages'."""
    if rewards and let_reward_count(exceptions):
        own = (exception for exception in exceptions if _OWN.get(type_of(exception)) is FaultKind.AGENT)
        try:
            return Outcome.graded(rewards, next(map(fault_of, own), None), reward_key=reward_key)
        except NoHeadlineError as error:
            return unusable(str(error))
    if (cause := deciding(exceptions)) is None:
        return unexplained("no reward was recorded")
    if type_of(cause) == _CANCELLED:
        return Outcome.cancelled()
    return Outcome(state=TrialState.UNGRADED, fault=fault_of(cause))


def let_reward_count(exceptions: Sequence[Object]) -> bool:
    return all(map(_lets_reward_count, exceptions))


def is_overruled(exceptions: Sequence[Object]) -> bool:
    """Whether someone has recorded if the reward counts."""
    return any(isinstance(table(each, "policy_override").get("has_valid_reward"), bool) for each in exceptions)


def deciding(exceptions: Sequence[Object]) -> Object | None:
    """The first that voids a reward, else the first."""
    return min(exceptions, key=_lets_reward_count, default=None)


def unexplained(message: str) -> Outcome:
    return Outcome.of_fault(Fault(kind=FaultKind.UNKNOWN, step=IMPORT_STEP, message=message))


def unusable(message: str) -> Outcome:
    """Of rewards that give no score."""
    return Outcome.of_fault(Fault(kind=_TASK, step=StepName.VERIFY, message=shorten(message, _MAX_MESSAGE)))


def type_of(exception: Object) -> str:
    return shorten(string(exception.get("exception_type")), 200) or "Exception"


def message_of(exception: Object) -> str:
    return shorten(string(exception.get("exception_message")), _MAX_MESSAGE)


def exit_code_of(exception: Object) -> int | None:
    """Return the exit code of the command that the exception is about, if it is about one."""
    found = _EXIT.match(string(exception.get("exception_message")))
    return int(found[1]) if found else None


def fault_of(exception: Object) -> Fault:
    name, message = type_of(exception), message_of(exception)
    step, colon, rest = message.partition(": ")
    if name in _OWN and colon and step.isidentifier():
        return Fault(kind=_OWN[name], step=step, message=rest)
    if name == TIMED_OUT:
        # Harbor keeps only the first exception, so whose fault it is that no reward followed is not known.
        return Fault(
            kind=FaultKind.UNKNOWN, step=StepName.AGENT, message="the agent timed out, and no reward was recorded"
        )
    kind, step = _VOIDING.get(name, (FaultKind.UNKNOWN, IMPORT_STEP))
    return Fault(kind=kind, step=step, message=f"{name}: {message}" if message else name)


def _lets_reward_count(exception: Object) -> bool:
    override = table(exception, "policy_override").get("has_valid_reward")
    return override if isinstance(override, bool) else type_of(exception) not in _VOIDING

"""The parts of Harbor's trial result that say how a trial went."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.record import Step, StepName, StepOutcome
from trialyard.domain.attempts.rewards import REWARD_FILES
from trialyard.domain.attempts.stages import StageResult, stage_folder
from trialyard.domain.attempts.usage import Usage
from trialyard.domain.evaluations.episodes import Episode, ImportedStep
from trialyard.domain.faults import FaultKind
from trialyard.domain.statistics.metrics import Metrics

Json = dict[str, Any]
_Steps = Sequence[Step | ImportedStep]

_PHASES = {
    "environment_setup": (StepName.PREPARE, StepName.IMAGE, StepName.INSTALL, StepName.START, StepName.HEALTHCHECK),
    "agent_setup": (StepName.AGENT_SETUP,),
    "agent_execution": (StepName.AGENT,),
    "verifier": (StepName.VERIFY,),
}
_TASK_EXCEPTIONS: dict[str, str] = {StepName.IMAGE: "SandboxBuildFailedError", StepName.HEALTHCHECK: "HealthcheckError"}


def describe_run(episode: Episode) -> Json:
    """Of the last attempt, as in Harbor."""
    info, stages = episode.sample.info, episode.stages()
    last = episode.trial.attempts[-1] if episode.trial and episode.trial.attempts else None
    steps: _Steps = last.steps if last else episode.imported.steps if episode.imported else []
    usage = last.usage if last else info.usage
    return {
        "agent_result": usage and describe_usage(usage),
        "verifier_environment_mode": None if stages or not last else "separate" if last.verifier_image else "shared",
        "step_results": [_stage(stage, steps) for stage in stages] or None,
        "started_at": last.started_at if last else info.started_at,
        "finished_at": info.finished_at,
        **{phase: _timing(steps, names) for phase, names in _PHASES.items()},
    }


def describe_usage(used: Usage | Metrics) -> Json:
    tokens = used.tokens
    return {
        "n_input_tokens": tokens and tokens.input_tokens,
        "n_cache_tokens": tokens and tokens.cached_tokens,
        "n_output_tokens": tokens and tokens.output_tokens,
        "cost_usd": used.cost_usd,
    }


def _stage(stage: StageResult, steps: _Steps) -> Json:
    own = [step for step in steps if step.stage == stage.name]
    timings = {phase: _timing(own, _PHASES[phase]) for phase in ("agent_execution", "verifier")}
    return {"step_name": stage.name, "verifier_result": stage.rewards and {"rewards": stage.rewards}, **timings}


def _timing(steps: _Steps, names: tuple[StepName, ...]) -> Json | None:
    """Of a step that was taken again, only the last time counts."""
    chosen = list({(step.stage, step.name): step for step in steps if step.name in names}.values())
    return {"started_at": chosen[0].started_at, "finished_at": chosen[-1].finished_at} if chosen else None


def exception_info(episode: Episode, files: Collection[str], time: datetime) -> Json | None:
    if (found := _exception(episode, files)) is None:
        return None
    kind, message = found
    return {
        "exception_type": kind,
        "exception_message": message,
        "exception_traceback": f"{kind}: {message}\n",
        "occurred_at": time,
        # Harbor decides by the type's name whether a reward counts. This makes it agree with the sample.
        "policy_override": {"has_valid_reward": episode.sample.info.state is TrialState.GRADED},
    }


def _exception(episode: Episode, files: Collection[str]) -> tuple[str, str] | None:
    if episode.imported and (recorded := episode.imported.exception):
        return recorded.type, recorded.message
    info, fault = episode.sample.info, episode.sample.info.fault
    steps = episode.trial.attempts[-1].steps if episode.trial and episode.trial.attempts else []
    last_runs = {(step.stage, step.name): step for step in steps}.values()
    overran = {step.name: step.budget_sec for step in last_runs if step.outcome is StepOutcome.TIMED_OUT}
    if info.state is TrialState.CANCELLED:
        return "CancelledError", "the job was cancelled"
    if StepName.VERIFY in overran and (fault is None or fault.kind is FaultKind.TASK):
        return "VerifierTimeoutError", f"the verifier passed its budget of {overran[StepName.VERIFY]:g} s"
    if fault is not None:
        kind = f"{fault.kind.title()}FaultError"
        if fault.kind is FaultKind.TASK and any(step.name == StepName.VERIFY and step.done for step in steps):
            prefix = stage_folder(steps[-1].stage)
            wrote = any(f"{prefix}verifier/{name}" in files for name in REWARD_FILES)
            kind = "VerifierOutputParseError" if wrote else "RewardFileNotFoundError"
        elif fault.kind is FaultKind.TASK:
            kind = _TASK_EXCEPTIONS.get(fault.step, kind)
        return kind, f"{fault.step}: {fault.message}"
    if info.spend_limit_reached:
        return "AgentTimeoutError", "the agent reached the trial's spend limit"
    if StepName.AGENT in overran:
        return "AgentTimeoutError", f"the agent passed its budget of {overran[StepName.AGENT]:g} s"
    return ("AgentTimeoutError", "the agent passed its budget") if info.timed_out else None

"""The steps that start a sandbox, wait until it is healthy, set a stage up, and run the task's hooks."""

from functools import partial
from itertools import count

import anyio

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.task import Healthcheck, Hook, Task
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.files.tars import lay_over, packed
from trialyard.runner.step_runner import RunningStep
from trialyard.sandbox.exec.housekeeping import run_checked
from trialyard.sandbox.protocol import SandboxEndedError, Script, script_text, state_folder


async def start(step: RunningStep, target: AttemptSandbox, *, holds_room: bool, files_can_wait: bool = False) -> bool:
    """Start a sandbox and its proxy. Returns whether its first files were left for the agent's command to bring."""
    plan, sandbox = target.plan, target.sandbox

    async def try_to_start() -> bool:
        async with target.first_files() as files:
            files_wait = files_can_wait and sandbox.prefers_files_with_exec(files)
            if sandbox.proxy:
                await sandbox.proxy.start()
                upstream = plan.config.outbound.upstream
                await sandbox.proxy.send(plan.network.proxy_command("start") | {"upstream": upstream})
            copy = partial(lay_over, sandbox, await plan.spec.task_folder() / "environment", plan.environment.workdir)
            fill = copy if plan.task.environment.copy_to_workdir else None
            await sandbox.start(plan.environment.image, None if files_wait else files, await target.project(), fill)
        return files_wait

    return await step.when_there_is_room(try_to_start, plan.config.pending_budget, holds_room=holds_room)


async def start_services(target: AttemptSandbox) -> None:
    if project := await target.project():
        await target.sandbox.up(project, target.plan.task.environment.budget)


async def await_health(step: RunningStep, main: AttemptSandbox) -> None:
    """Wait for the image's health check, and then for the task's."""
    if main.plan.environment.image.has_healthcheck:
        step.overrun_is_task_fault = True
        await main.sandbox.await_health()
    if check := main.plan.task.environment.healthcheck:
        # The checks keep their own budgets, so from here an overrun is the engine's.
        step.overrun_is_task_fault = False
        step.restart_clock()
        await _check_until_healthy(step, main, check, "healthcheck")


async def _check_until_healthy(step: RunningStep, main: AttemptSandbox, check: Healthcheck, name: str) -> None:
    """Run a health check until it passes. After its start period, `retries` failures fail the task."""
    free_until = anyio.current_time() + check.start_period
    failures = 0
    for number in count(1):
        free = anyio.current_time() < free_until
        ended = await main.run_part(step, main.plan.commands.health_check(check, name, number))
        if ended.timed_out:
            raise TaskError(f"the health check did not answer within {check.timeout:g} s")
        if ended.code == 0:
            return
        failures += not free
        if failures >= check.retries:
            raise TaskError(f"the health check failed {failures} times, last with exit code {ended.code}")
        await anyio.sleep(check.start_interval if free else check.interval)


async def set_up_stage(step: RunningStep, main: AttemptSandbox) -> None:
    """Copy the current stage's files in, and run its setup.sh and its health check."""
    plan, layout, folder = main.plan, main.plan.task.layout, await main.plan.spec.task_folder()
    if layout.workdir:
        await lay_over(main.sandbox, folder / layout.workdir, plan.environment.workdir, of_stage=True)
    async with packed(partial(plan.files.add_stage_files, folder=folder, skills=await plan.spec.skills())) as tar:
        await main.sandbox.upload(tar)
    if layout.has_setup:
        ended = await main.run_part(step, command := plan.commands.stage_setup())
        if ended.timed_out:
            raise TaskError(f"setup.sh passed its budget of {command.budget:g} s")
        if ended.code != 0:
            raise TaskError(f"setup.sh ended with code {ended.code}")
    if plan.stage.current and (check := plan.stage.current.healthcheck):
        await _check_until_healthy(step, main, check, "stagecheck")


async def change_workdir_owner(main: AttemptSandbox, owner: str, purpose: str) -> None:
    """Give the workdir to `owner`. With an empty one, undo that."""
    args = [main.plan.environment.workdir, state_folder(main.plan.stage.named("owner")), owner]
    await run_checked(main.sandbox, Script(script_text("own"), args), purpose)


async def service_failure(target: AttemptSandbox, name: str) -> str | None:
    """Return a note if a service failed by itself, which may be the agent's doing. Raises if it was killed."""
    try:
        how = await target.sandbox.service(name).failure()
    except SandboxEndedError as error:
        raise SandboxEndedError(f"the service {name} {error}", from_inside=False) from None
    return how and f"the service {name} {how}"


def numbered_hooks(task: Task, *, in_main: bool) -> list[tuple[int, Hook]]:
    return [(number, hook) for number, hook in enumerate(task.hooks, 1) if (hook.service == MAIN) == in_main]


async def run_hooks(step: RunningStep, main: AttemptSandbox, *, in_main: bool) -> list[str]:
    """Run the collect hooks of `main`, or those of other services. As in Harbor, a failure is only a note."""
    if not in_main and main.plan.task.separate and main.plan.stage.is_last:
        # So that nothing of the agent's can still change what they dump.
        await main.sandbox.service(MAIN).kill()
    notes = []
    for number, hook in numbered_hooks(main.plan.task, in_main=in_main):
        if failure := await (_run_hook(step, main, number, hook) if in_main else _run_service_hook(step, main, hook)):
            notes.append(f"collect hook {number} {failure}")
    return notes


async def _run_hook(step: RunningStep, main: AttemptSandbox, number: int, hook: Hook) -> str | None:
    try:
        ended = await main.run_part(step, main.plan.commands.hook(number, hook))
    except TaskError as error:
        return main.plan.redactor.text(f"could not start: {error}")
    if ended.timed_out:
        return "overran"
    return None if ended.code == 0 else f"ended with code {ended.code}"


async def _run_service_hook(step: RunningStep, main: AttemptSandbox, hook: Hook) -> str | None:
    service = main.sandbox.service(hook.service)
    try:
        code = await service.run(hook.command, hook.user or "", step.output.write, hook.budget)
    except TimeoutError:
        return "overran"
    if code is None:
        return "found its service ended"
    return f"ended with code {code}" if code else None

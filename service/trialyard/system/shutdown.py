"""Lets a running request finish when the process stops."""

from collections.abc import Awaitable, Callable

import anyio


async def run_with_grace(work: Callable[[], Awaitable[None]], grace: float) -> None:
    """Run `work`. If the caller is cancelled, cancel `work` only `grace` seconds later."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    working = anyio.CancelScope(shield=True)
    raised = None

    async def pass_on_cancel() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            working.deadline = anyio.current_time() + grace

    async with anyio.create_task_group() as group:
        group.start_soon(pass_on_cancel)
        try:
            with working:
                await work()
        except Exception as error:
            # The task group would wrap it.
            raised = error
        group.cancel_scope.cancel()
    await anyio.lowlevel.checkpoint_if_cancelled()
    if raised:
        raise raised

import anyio
import asyncpg

from tests.support.waiting import WAIT_SEC
from trialyard.store.postgres.database import Database
from trialyard.store.postgres.notifier import Notifier


class FirstConnectionIsDying(Database):
    """Its server has said why it will hang up, and has not done so yet."""

    connections = 0

    async def connect(self):
        self.connections += 1
        return await super().connect() if self.connections > 1 else self

    def add_termination_listener(self, _): ...

    def terminate(self): ...

    async def add_listener(self, *_):
        raise asyncpg.InternalClientError("cannot switch to state 15; another operation (2) is in progress")


async def test_the_notifier_outlives_a_connection_that_postgres_is_ending(site):
    notifier = Notifier(database := FirstConnectionIsDying(site.database_url))
    with notifier.listen("work") as listener, anyio.fail_after(WAIT_SEC):
        async with anyio.create_task_group() as group:
            group.start_soon(notifier.run)
            await listener.wait(2 * WAIT_SEC)
            group.cancel_scope.cancel()
    assert database.connections == 2

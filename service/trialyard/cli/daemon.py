"""Runs the roles: all three, a worker alone, or a private daemon for the length of one command."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import UUID

import anyio
import structlog
from anyio.abc import TaskGroup
from pydantic import SecretStr

from trialyard.cli.admin import sign_in_link
from trialyard.cli.process import Interrupts
from trialyard.cli.terminal import tell, warn
from trialyard.domain.deliveries import Delivery, DeliveryState
from trialyard.domain.errors import NotFoundError, SetupError, UnavailableError
from trialyard.domain.faults import InfrastructureError
from trialyard.domain.jobs.sizes import Size
from trialyard.domain.resources import Scope
from trialyard.harvest.harvester import Harvester
from trialyard.sandbox.backends import NEEDS
from trialyard.sandbox.docker.client import UnsuitableEngineError
from trialyard.settings import Settings
from trialyard.store.access.keys import new_token
from trialyard.store.home import FIRST_KEY_FILE, write_private
from trialyard.store.postgres import schema
from trialyard.store.store import Store, open_store
from trialyard.worker.probes import answer_probes
from trialyard.worker.worker import Worker, open_worker

logger = structlog.get_logger()


@dataclass
class _Roles:
    store: Store
    worker: Worker | None
    services: TaskGroup


@asynccontextmanager
async def _open_roles(settings: Settings, *, worker: bool) -> AsyncIterator[_Roles]:
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings))
        opened = await stack.enter_async_context(open_worker(store, settings)) if worker else None
        services = await stack.enter_async_context(anyio.create_task_group())
        services.start_soon(store.notifier.run)
        services.start_soon(schema.watch, store.database, store.notifier)
        yield _Roles(store, opened, services)
        services.cancel_scope.cancel()


async def serve(settings: Settings, _: Interrupts) -> None:
    from trialyard.api.server import listen, serving

    with listen(settings.host, settings.port) as listener:
        async with _open_roles(settings, worker=settings.slots > 0) as roles:
            if settings.api_key is None and (key := await roles.store.keys.create_first()):
                write_private(settings.home / FIRST_KEY_FILE, key + "\n", replace=True)
                print(f"Your admin key, also kept in {settings.home / FIRST_KEY_FILE}: {key}", flush=True)
            roles.services.start_soon(Harvester(roles.store, settings).run)
            if roles.worker:
                roles.services.start_soon(roles.worker.run)
            async with serving(roles.store, settings, listener) as url:
                if settings.sign_in_link:
                    print(
                        f"Dashboard: {await sign_in_link(roles.store, settings.public_url or url, Scope.ADMIN)}",
                        flush=True,
                    )
                logger.info("serving", url=url, slots=settings.slots, home=str(settings.home))
                await anyio.sleep_forever()


async def work(settings: Settings, _: Interrupts, probe_port: int | None = None) -> None:
    if settings.slots == 0:
        raise SetupError("A worker needs at least one slot")
    async with _open_roles(settings, worker=True) as roles:
        assert roles.worker is not None
        if probe_port is not None:
            await roles.services.start(answer_probes, settings.host, probe_port, roles.worker.is_ready)
        await roles.worker.run()


@dataclass
class PrivateDaemon:
    url: str
    key: str
    _roles: _Roles
    _harvester: Harvester
    _backend: str
    _job_id: UUID | None = None
    _capacity: Size | None = None

    async def check_engine(self) -> None:
        try:
            if self._roles.worker:
                self._capacity = await self._roles.worker.measure()
        except UnsuitableEngineError as error:
            raise SetupError(f"Trials cannot run: {error}.") from None
        except InfrastructureError as error:
            needed, remedy = NEEDS[self._backend]
            raise SetupError(f"Trials need {needed}, and {error}. {remedy}") from None

    async def work_on(self, job_id: UUID) -> None:
        """Other jobs on this home are left alone."""
        self._job_id = job_id
        if self._capacity:
            await self._roles.store.harvest.end_oversized(job_id, self._capacity)
        self._roles.services.start_soon(self._harvester.run, job_id)
        if self._roles.worker:
            self._roles.services.start_soon(self._roles.worker.run, job_id)

    async def deliver(self, evaluation_id: UUID) -> None:
        """Tries its traces and deliveries briefly, and says what is left. A destination's id does as well."""
        traces, deliveries = await self._harvester.deliver_briefly(evaluation_id)
        if traces:
            tell(f"warning: the collector has not taken {traces:,} traces; `trialyard serve` will send them")
        warn([_what_is_left(delivery) for delivery in deliveries])

    async def deliver_own_job(self) -> None:
        # A job that has been deleted, or a Postgres that has gone, must not fail a command that has done its work.
        with suppress(NotFoundError, UnavailableError):
            if self._job_id:
                await self.deliver((await self._roles.store.jobs.get(self._job_id)).evaluation_id)


def _what_is_left(delivery: Delivery) -> str:
    named = f"delivery {delivery.id} to {delivery.destination}"
    why = f" ({delivery.last_error})" if delivery.last_error else ""
    if delivery.state is DeliveryState.FAILED:
        return f"{named} has failed{why}; `trialyard deliveries replay {delivery.id}` tries it again"
    return f"{named} has not arrived{why}; `trialyard serve` will send it"


@asynccontextmanager
async def private_daemon(settings: Settings, *, worker: bool) -> AsyncIterator[PrivateDaemon]:
    """On a free loopback port, with a key that only this process knows."""
    from trialyard.api.server import listen, serving

    key = new_token()
    settings = settings.model_copy(update={"api_key": SecretStr(key), "slots": settings.slots or 4})
    with listen("127.0.0.1", 0) as listener:
        async with _open_roles(settings, worker=worker) as roles, serving(roles.store, settings, listener) as url:
            daemon = PrivateDaemon(url, key, roles, Harvester(roles.store, settings), settings.backend)
            yield daemon
            await daemon.deliver_own_job()

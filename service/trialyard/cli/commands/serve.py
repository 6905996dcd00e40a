"""`trialyard serve` and `trialyard worker`."""

from functools import partial
from typing import Annotated

import anyio
import structlog
from typer import Option

from trialyard.cli import process
from trialyard.cli.commands.keys import sign_in_link
from trialyard.cli.daemon import open_roles
from trialyard.cli.process import Interrupts
from trialyard.domain.errors import SetupError
from trialyard.domain.resources import Scope
from trialyard.harvest.harvester import Harvester
from trialyard.settings import Settings
from trialyard.store.home import FIRST_KEY_FILE, write_private
from trialyard.worker.health import answer_probes

logger = structlog.get_logger()

_Slots = Annotated[int | None, Option(min=0, help="Run this many trials at once.  [default: 4]")]


def serve(
    host: Annotated[str | None, Option(help="Listen on this address.  [default: 127.0.0.1]")] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Listen on this port; 0 picks a free one.  [default: 8321]")
    ] = None,
    slots: _Slots = None,
) -> None:
    """Run the daemon: the API with its dashboard, the harvester and a worker. With --slots 0 it has no worker."""
    process.run(_serve, daemon=True, host=host, port=port, slots=slots)


def worker(
    slots: _Slots = None,
    probe_port: Annotated[
        int | None, Option(min=0, max=65535, help="Answer /healthz and /readyz on this port of the `host` setting.")
    ] = None,
) -> None:
    """Run a worker alone. It takes trials from the database that the settings name."""
    process.run(partial(_work, probe_port=probe_port), daemon=True, slots=slots)


async def _serve(settings: Settings, _: Interrupts) -> None:
    from trialyard.api.server import listen, serving

    with listen(settings.host, settings.port) as listener:
        async with open_roles(settings, worker=settings.slots > 0) as roles:
            if settings.api_key is None and (key := await roles.store.keys.create_first()):
                write_private(settings.home / FIRST_KEY_FILE, key + "\n", replace=True)
                print(f"Your admin key, also kept in {settings.home / FIRST_KEY_FILE}: {key}", flush=True)
            roles.services.start_soon(Harvester(roles.store, settings).run)
            if roles.worker:
                roles.services.start_soon(roles.worker.run)
            async with serving(roles.store, settings, listener) as url:
                if settings.sign_in_link:
                    link = await sign_in_link(roles.store, settings.public_url or url, Scope.ADMIN)
                    print(f"Dashboard: {link}", flush=True)
                logger.info("serving", url=url, slots=settings.slots, home=str(settings.home))
                await anyio.sleep_forever()


async def _work(settings: Settings, _: Interrupts, probe_port: int | None) -> None:
    if settings.slots == 0:
        raise SetupError("A worker needs at least one slot")
    async with open_roles(settings, worker=True) as roles:
        assert roles.worker is not None
        if probe_port is not None:
            await roles.services.start(answer_probes, settings.host, probe_port, roles.worker.is_ready)
        await roles.worker.run()

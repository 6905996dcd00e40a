"""`trialyard workers`."""

from uuid import UUID

from trialyard.cli.client import connect
from trialyard.cli.terminal import print_table
from trialyard.domain.resources import Page, Worker
from trialyard.settings import Settings


async def list_workers(settings: Settings, *, as_json: bool) -> None:
    async with connect(settings) as client:
        workers = [worker async for worker in client.workers()]
    if as_json:
        print(Page[Worker](items=workers, next=None).model_dump_json(indent=2))
    elif workers:
        _print(workers)
    else:
        print("No worker is running. Start one with `trialyard worker` or `trialyard serve`.")


async def control_worker(settings: Settings, worker_id: UUID, action: str) -> None:
    async with connect(settings) as client:
        _print([await client.control_worker(worker_id, action)])


def _print(workers: list[Worker]) -> None:
    rows = [(w.id, w.name, w.state, f"{w.running}/{w.slots}", w.capacity or "", w.problem or "") for w in workers]
    print_table(("Worker", "Name", "State", "Running", "Capacity", "Problem"), rows, numbers=("Running",))

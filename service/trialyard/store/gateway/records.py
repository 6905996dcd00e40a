"""The parts of this package, as the store holds them."""

from trialyard.store.blobs import Blobs
from trialyard.store.gateway.archives import Archives
from trialyard.store.gateway.containers import Containers
from trialyard.store.gateway.ingest import GatewayIngest
from trialyard.store.gateway.refs import Refs
from trialyard.store.gateway.run_configs import RunConfigs
from trialyard.store.gateway.runs import Runs
from trialyard.store.postgres.database import Database


class GatewayRecords:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self.containers = Containers(database)
        self.archives = Archives(database, blobs)
        self.refs = Refs(database)
        self.run_configs = RunConfigs(database)
        self.runs = Runs(database)
        self.filings = GatewayIngest(database)

    async def settle_abandoned(self, idle_hours: float) -> bool:
        """One bounded pass over what clients began and left. Says whether there may be more."""
        await self.archives.forget_drafts(idle_hours)
        return await self.filings.fail_idle(idle_hours)

"""Opens Postgres and the blob store, which are all that the three roles share."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from uuid import UUID

from trialyard.domain.errors import SetupError
from trialyard.settings import Settings
from trialyard.store import schema
from trialyard.store.blobs import Blobs
from trialyard.store.database import Database
from trialyard.store.deliveries import Deliveries
from trialyard.store.doorbell import Doorbell
from trialyard.store.embedded.cluster import embedded_cluster, has_cluster
from trialyard.store.episodes import Episodes
from trialyard.store.evaluations import Evaluations
from trialyard.store.gateway.records import GatewayRecords
from trialyard.store.harvest import Harvest
from trialyard.store.home import MOVED_FILE, make_home
from trialyard.store.images import Images
from trialyard.store.imports import Imports
from trialyard.store.job_control import JobControl
from trialyard.store.jobs import Jobs
from trialyard.store.keys import Keys
from trialyard.store.outbox import Outbox
from trialyard.store.outputs import Outputs
from trialyard.store.overviews import Overviews
from trialyard.store.queue import Queue
from trialyard.store.rankings import Rankings
from trialyard.store.removal import Removal
from trialyard.store.scheduler import Scheduler
from trialyard.store.secrets import Secrets
from trialyard.store.sessions import Sessions
from trialyard.store.skills import Skills
from trialyard.store.trials import Trials
from trialyard.store.vault import Vault
from trialyard.store.versions import Versions
from trialyard.store.workers import Workers


class Store:
    def __init__(self, database: Database, settings: Settings, installation: UUID) -> None:
        self.database = database
        self.installation = installation
        self.blobs = Blobs(settings)
        self.vault = Vault(settings)
        self.doorbell = Doorbell(database)
        self.keys = Keys(database)
        self.sessions = Sessions(database)
        self.secrets = Secrets(database, self.vault)
        self.skills = Skills(database)
        self.versions = Versions(database, self.blobs)
        self.jobs = Jobs(database, self.vault)
        self.job_control = JobControl(database)
        self.scheduler = Scheduler(database)
        self.workers = Workers(database)
        self.queue = Queue(database)
        self.trials = Trials(database)
        self.outputs = Outputs(database, self.blobs)
        self.evaluations = Evaluations(database)
        self.episodes = Episodes(database, self.blobs, self.outputs)
        self.images = Images(database)
        self.imports = Imports(database, self.blobs)
        self.overviews = Overviews(database)
        self.rankings = Rankings(database)
        self.gateway = GatewayRecords(database, self.blobs)
        self.deliveries = Deliveries(database, self.vault)
        self.harvest = Harvest(database)
        self.outbox = Outbox(database)
        self.removal = Removal(database, self.blobs, self.outbox)


def require_installation(settings: Settings) -> None:
    """For a command that would succeed, to no purpose, on a new one."""
    _refuse_moved(settings)
    if not settings.database_url and not has_cluster(settings):
        raise SetupError(f"There is no installation in {settings.home}; are TRIALYARD_HOME and database_url right?")


def _refuse_moved(settings: Settings) -> None:
    if not settings.database_url and (marker := settings.home / MOVED_FILE).exists():
        raise SetupError(
            f"The installation in {settings.home} has moved to an outside Postgres, and database_url is not set. "
            f"Set it, or delete {marker} to use an embedded database here again."
        )


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    make_home(settings.home)
    _refuse_moved(settings)
    async with AsyncExitStack() as stack:
        given = settings.database_url
        url = given.get_secret_value() if given else await stack.enter_async_context(embedded_cluster(settings))
        database = Database(url)
        stack.push_async_callback(database.aclose)
        yield database


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """Migrates the embedded cluster. An outside database is its owner's to migrate."""
    async with open_database(settings) as database:
        await (schema.require_current(database) if settings.database_url else schema.migrate(database))
        yield Store(database, settings, await schema.installation_id(database))

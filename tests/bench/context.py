"""What every measure is given, and the row that it gives back."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from tests.bench.harbor import Harbor
from tests.support.daemon import FROM_SCRATCH, Site
from tests.support.engine import Engine
from tests.support.postgres import OwnPostgres


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str = ""
    harbor: str = ""
    target: str = ""
    met: bool | None = None

    def beside(self, harbor, factor, wanted):
        """`factor` is how many times better than Harbor it is."""
        return Row(self.measure, f"{self.ours} ({factor:.1f}x)", harbor, f"{wanted}x", factor >= wanted)


class QuietSite(Site):
    """Its processes start as a user's do, and their logs are not printed."""

    def start(self, *args, **how):
        return super().start(*args, **how | {"program": FROM_SCRATCH})

    def show_logs(self):
        pass


@dataclass(frozen=True)
class BenchContext:
    folder: Path
    engine: Engine
    harbor: Harbor | None
    rounds: int

    def new_folder(self):
        (folder := self.folder / uuid4().hex[:8]).mkdir()
        return folder

    @contextmanager
    def site(self):
        """With a Postgres of its own, as the embedded one is set up: every commit is synced."""
        with OwnPostgres() as postgres, QuietSite(self.new_folder(), postgres.url, self.engine) as site:
            yield site, postgres

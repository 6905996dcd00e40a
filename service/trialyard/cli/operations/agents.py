"""`trialyard agents`."""

import shutil
import tempfile
from pathlib import Path

import anyio

from trialyard.agents.catalog import Catalog
from trialyard.agents.packages import AgentPackage, PackageFetcher
from trialyard.cli.client import connect
from trialyard.cli.terminal import print_table
from trialyard.domain.errors import InvalidError, TrialyardError, suggest
from trialyard.domain.faults import InfrastructureError
from trialyard.domain.resources import Agent, Page
from trialyard.sandbox.protocol import Platform
from trialyard.settings import Settings


async def list_agents(settings: Settings, *, as_json: bool) -> None:
    async with connect(settings) as client:
        agents = [agent async for agent in client.agents()]
    if as_json:
        print(Page[Agent](items=agents, next=None).model_dump_json(indent=2))
        return
    rows = [(a.name + " (default)" * a.default, a.version or "", a.problem or a.description) for a in agents]
    print_table(("Agent", "Version", "About"), rows)


async def fetch_agent(settings: Settings, name: str, version: str | None, platform: Platform, output: Path) -> None:
    catalog = Catalog(settings)
    if name not in catalog.names():
        raise InvalidError(f"There is no agent {name!r}{suggest(name, catalog.names())}")
    if not (profile := catalog.get(name)).install.has_files:
        raise InvalidError(f"{name} has no files to fetch")
    try:
        await anyio.Path(output).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=await anyio.Path(output).absolute()) as scratch:
            packages = PackageFetcher(settings, Path(scratch))
            exact = profile.version if version is None else None
            package = AgentPackage(profile, exact or await packages.resolve(profile, version or "latest"), platform)
            archive = await packages.download(package, Path(scratch))
            (output / package.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(archive, output / package.path)
    except (InfrastructureError, OSError) as error:
        raise TrialyardError(f"Cannot fetch {name}: {error}") from None
    print(output / package.path)

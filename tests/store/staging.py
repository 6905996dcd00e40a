"""Later releases, backups that have been tampered with, and transactions that hold something up."""

import hashlib
import json
import zipfile
from contextlib import contextmanager
from functools import partial

import asyncpg
from anyio.from_thread import start_blocking_portal

from tests.support.daemon import FROM_SCRATCH, PROJECT, Site
from tests.support.waiting import until
from trialyard.shipped import known_revisions

OWN = known_revisions()[-1]
NEXT, AFTER_NEXT = (f"{int(OWN) + step:04}" for step in (1, 2))
MANIFEST = "trialyard-backup.json"


def later_release(folder, *bodies, usable_from=OWN):
    """This code with more migrations, as arguments for `Site.start`."""
    package = folder / "later/trialyard"
    (versions := package / "_shipped/migrations/versions").mkdir(parents=True)
    links = {
        package: (PROJECT / "service/trialyard").iterdir(),
        package / "_shipped": [PROJECT / "config"],
        versions.parent: [PROJECT / "migrations/env.py"],
        versions: (PROJECT / "migrations/versions").glob("*.py"),
    }
    for inside, targets in links.items():
        for target in targets:
            (inside / target.name).symlink_to(target)
    marker = f"usable_from = {usable_from!r}" if usable_from else ""
    for number, body in enumerate(bodies, int(NEXT)):
        head = f"from alembic import op\nrevision = '{number:04}'\ndown_revision = '{number - 1:04}'\n{marker}\n"
        (versions / f"{number:04}_later.py").write_text(f"{head}def upgrade():\n    {body}\n")
    return {"program": FROM_SCRATCH, "env": {"PYTHONPATH": str(package.parent)}}


def other_site(site, name, database_url=None):
    (site.folder / name).mkdir()
    return Site(site.folder / name, database_url, site.engine)


def rewritten(backup, target, entries=None, *, resign=True, **stated):
    """An entry that is None is left out. With `resign`, the manifest agrees with the new entries."""
    with zipfile.ZipFile(backup) as old:
        content = {name: old.read(name) for name in old.namelist()} | (entries or {})
    manifest = json.loads(content.pop(MANIFEST)) | stated
    content = {name: data for name, data in content.items() if data is not None}
    if resign:
        manifest["entries"] = {
            name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in content.items()
        }
    with zipfile.ZipFile(target, "w") as new:
        for name, data in (content | {MANIFEST: json.dumps(manifest)}).items():
            new.writestr(name, data)
    return target


@contextmanager
def holding(site, statement):
    with start_blocking_portal() as portal:
        connection = portal.call(asyncpg.connect, site.database_url)
        try:
            portal.call(partial(connection.execute, f"SET application_name = holder; BEGIN; {statement}"))
            yield
        finally:
            portal.call(connection.close)


def await_statement(site, pattern):
    """The Postgres process of a statement that is being held up."""
    held_up = """SELECT pid FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event_type = 'Lock' AND query ~ $1"""
    return until(lambda: site.sql(held_up, pattern), pattern)[0]["pid"]


def tables(site):
    return [row[0] for row in site.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]

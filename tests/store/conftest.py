import pytest

from tests.support.daemon import Site


@pytest.fixture
def empty(tmp_path, postgres):
    """A database that has never been migrated, and a home that does not exist."""
    (tmp_path / "empty").mkdir()
    with Site(tmp_path / "empty", postgres.new_database(migrated=False)) as site:
        yield site

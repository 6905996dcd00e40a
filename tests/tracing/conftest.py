import pytest

from tests.support.collector import Collector
from tests.support.daemon import Site


@pytest.fixture(scope="module")
def shared(tmp_path_factory, postgres):
    with Collector() as collector, Site(tmp_path_factory.mktemp("traces"), postgres.new_database()) as site:
        yield site.serve(slots=0, env=collector.env), collector


@pytest.fixture
def daemon(shared):
    return shared[0]


@pytest.fixture
def collector(shared):
    collector = shared[1]
    collector.requests, collector.refused, collector.answer = [], 0, lambda *_: None
    return collector

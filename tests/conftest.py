"""Fixtures for all tests.

A site is one installation: a home, a database and its processes. `site`, `engine_site` and `embedded_site` give a
test its own. `api`, `daemon` and `llm_daemon` are running daemons that a module's tests share.
"""

import fcntl
import os
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import hypothesis
import pytest

from tests.store.queue.queueing import add_benchmark
from tests.support.cluster import REGISTRY, Cluster, find_test_cluster
from tests.support.cluster_site import cluster_site
from tests.support.daemon import PROJECT, Site
from tests.support.engine import BASE_IMAGE, Engine, find_test_engine
from tests.support.engine_proxy import EngineProxy
from tests.support.models import KEY, scripted_models
from tests.support.postgres import shared_postgres
from tests.support.python_agents import DRIVER_IMAGE, driver_settings
from tests.support.tools import skip_without
from trialyard.domain.errors import SetupError
from trialyard.settings import Settings
from trialyard.store.store import open_store

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

_ENGINE = find_test_engine()
_KUBECONFIG = find_test_cluster()


def _is_alone(item):
    return item.get_closest_marker("alone") is not None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marks = {mark.name for mark in metafunc.definition.iter_markers()}
        both = "contract" in marks and "docker" not in marks and "proxy" not in metafunc.fixturenames
        backends = ["docker"] + [pytest.param("kubernetes", marks=pytest.mark.cluster)] * both
        metafunc.parametrize("backend", ["kubernetes"] if "cluster" in marks else backends, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the cases that `sampled` passes over, and orders the tests so that no core idles.

    Those that run alone go first, and beside them those that need no engine. Those that ask for a longer timeout
    come next: they would leave a tail, and at the head of a worker's queue no other worker splits their fixtures.
    """
    cases = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            test = item.function, item.get_closest_marker("cluster") is not None
            if cases[test] % sampled.kwargs["every"]:
                item.add_marker(sampled.kwargs.get("rest", "heavy"))
            cases[test] += 1
    items.sort(key=lambda it: (not _is_alone(it), not it.get_closest_marker("timeout"), "engine" in it.fixturenames))


@pytest.fixture(scope="session", autouse=True)
def without_the_developers_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TRIALYARD_", "OTEL_", "PG", "DOCKER_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that all of this run's pytest workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own


@contextmanager
def _locked(path):
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture(autouse=True)
def machine_lock(request, run_folder):
    """Keeps tests with containers, whose deadlines a loaded machine could miss, apart from those marked `alone`."""
    alone = _is_alone(request.node)
    if not alone and "engine" not in request.fixturenames:
        yield
        return
    with (run_folder / "machine.lock").open("a") as machine:
        # Without the queue, tests that share the machine could keep one that runs alone waiting for ever.
        with _locked(run_folder / "queue.lock"):
            fcntl.flock(machine, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def engine(run_folder):
    if _ENGINE is None:
        skip_without("a Docker engine")
    try:
        # Workers that each built the base image would move its tag under each other's first tests.
        with _locked(run_folder / "engine.lock"):
            return Engine.prepare(_ENGINE)
    except (OSError, subprocess.SubprocessError) as error:
        skip_without(f"a Docker engine with the base image ({error})")


def _push_once(engine, image, run_folder):
    # The registry rewrites a tag's files in place at each push, and answers 500 to whoever reads them at that moment.
    with _locked(run_folder / "registry.lock"):
        if not (pushed := run_folder / f"{image}.pushed").exists():
            engine.push(image, f"{REGISTRY}/library/{image}")
            pushed.touch()


@pytest.fixture(scope="session")
def cluster(engine, run_folder, tmp_path_factory):
    """The Kubernetes node, for tests that are marked `cluster`. `engine` is then the one that builds its images."""
    if _KUBECONFIG is None:
        skip_without("the cluster of `make test-cluster`")
    _push_once(engine, BASE_IMAGE, run_folder)
    return Cluster(Path(_KUBECONFIG), tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="session")
def postgres():
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(shared_postgres())
        except SetupError as error:
            skip_without(f"PostgreSQL ({error})")
        yield cluster


@pytest.fixture
def site(tmp_path, postgres):
    """An installation of its own, with no engine."""
    with Site(tmp_path, postgres.new_database()) as site:
        yield site


@pytest.fixture
def settings(site):
    return Settings(home=site.home, database_url=site.database_url)


@pytest.fixture
async def store(settings):
    """The store of `site`, in this process, with one benchmark in it."""
    async with open_store(settings) as store:
        await add_benchmark(store)
        yield store


@pytest.fixture(scope="module")
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def new_site(request, backend, postgres, engine):
    """Makes an installation, in the folder given, whose workers run sandboxes."""
    if backend == "docker":
        return lambda folder: Site(folder, postgres.new_database(), engine)
    return partial(cluster_site, postgres=postgres, engine=engine, cluster=request.getfixturevalue("cluster"))


@pytest.fixture
def engine_site(tmp_path, new_site):
    """An installation of its own, whose workers run sandboxes."""
    with new_site(tmp_path) as site:
        yield site


@pytest.fixture
def embedded_site(tmp_path, postgres, engine):
    """An installation of its own, on the engine and on the Postgres that Trialyard starts by itself."""
    with Site(tmp_path, None, engine) as site:
        yield site


@pytest.fixture
def proxy(engine):
    with EngineProxy(engine.url) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def api(tmp_path_factory, postgres):
    """A shared daemon with no worker: its jobs stay queued."""
    with Site(tmp_path_factory.mktemp("api"), postgres.new_database()) as site:
        yield site.serve(slots=0, max_upload_mb=2, max_unpacked_mb=8, max_upload_files=300)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, new_site):
    """A shared daemon that runs trials."""
    with new_site(tmp_path_factory.mktemp("daemon")) as site:
        worker_env = {"SHARED_BY_OPERATOR": "on-the-list", "PRIVATE_TO_WORKER": "off-the-list"}
        yield site.serve(slots=6, pass_env="SHARED_BY_OPERATOR", env=worker_env)


@pytest.fixture(scope="session")
def models(engine):
    with scripted_models(engine) as models:
        yield models


@pytest.fixture(scope="module")
def python_agents(request, backend, engine, run_folder, operator_env):
    """The settings, for `serve` or `worker`, of a worker that can run Python agents on the scripted model."""
    settings = driver_settings(engine)
    if backend == "kubernetes":
        request.getfixturevalue("cluster")
        _push_once(engine, DRIVER_IMAGE, run_folder)
    return settings | {"env": operator_env}


@pytest.fixture(scope="session")
def operator_env(models):
    return {
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": models.url,
        "OPENAI_API_KEY": KEY,
        "OPENAI_HOST": models.url,
    }


@pytest.fixture(scope="module")
def llm_daemon(tmp_path_factory, new_site, operator_env):
    """A shared daemon with keys for the scripted model and the real agents' files. Its test hosts are the engine's."""
    names = ("allowed.test", "denied.test", "api.wild.test")
    with new_site(tmp_path_factory.mktemp("llm_daemon")) as site:
        yield site.serve(
            slots=6,
            extra_hosts=",".join([*(f"{name}:host-gateway" for name in names), "loopback.test:127.0.0.1"]),
            agent_files=PROJECT / ".venv/tools/agents",
            pass_env="PASSED_TOKEN",
            env=operator_env | {"PASSED_TOKEN": "passed-0123456789"},
        )

"""The processes, engines and Postgres of a chaos run, and the ways in which each is made to fail."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.daemon import PROJECT, Daemon, Site
from tests.support.engine import Engine
from tests.support.engine_proxy import EngineProxy
from tests.support.postgres import OwnPostgres

SETTINGS = {"lease_sec": 4, "failover_sec": 4, "housekeeping_budget_sec": 20, "sweep_sec": 2, "retry_delay_sec": 0.3}


def _engine_script(action, name):
    env = {key: os.environ[key] for key in ("PATH", "PRIVATE_ENGINE") if key in os.environ}
    return subprocess.check_output([PROJECT / "deploy/dev/engine", action, name], env=env, text=True).strip()


def engine_folder(name):
    return Path("/var/lib/trialyard-engines", _engine_script("name", name))


class PrivateEngine:
    """A Docker engine that a test starts for itself, and so may kill."""

    def __init__(self, name):
        self._name = name
        self._script("up")
        self.engine = Engine.prepare(f"unix://{engine_folder(name)}/docker.sock")
        self.proxy = EngineProxy(self.engine.url)

    def _script(self, action):
        _engine_script(action, self._name)

    def stop(self):
        self._script("down")

    def faults(self):
        return {"restart": lambda rng: self._restart("down"), "crash": lambda rng: self._restart("crash")}

    def _restart(self, how):
        self._script(how)
        self._script("up")

    def proxy_faults(self):
        return {"delay": self._delay, "hang": self._hang, "cut": self._cut}

    @contextmanager
    def _rule(self, pattern, **how):
        rule = self.proxy.add(pattern, **how)
        yield rule
        self.proxy.rules.remove(rule)

    def _delay(self, rng):
        with self._rule(".", delay=rng.uniform(0.5, 6), times=20):
            time.sleep(rng.uniform(1, 4))

    def _hang(self, rng):
        with self._rule("/containers/|/exec/", hang=True, times=rng.randint(1, 3)) as rule:
            rule.hit.wait(10)

    def _cut(self, rng):
        with self._rule("/containers/|/exec/", cut_after=rng.choice([0, 60, 200, 2000]), times=6):
            self.proxy.cut_all()
            time.sleep(rng.uniform(0.5, 2))


class Role:
    """A Trialyard process that is started again whenever a fault has ended it."""

    def __init__(self, site, args, ready, **settings):
        self._start = lambda: site.start(*args, **SETTINGS, **settings)
        self._ready = ready
        self.start()

    def start(self):
        """Starts it until it is ready, as a supervisor would, since it exits if it finds Postgres down."""
        self.process = self._start()
        while not self.process.events(self._ready):
            if self.process.popen.poll() is not None:
                assert "Postgres cannot be reached" in self.process.stderr, self.process.stderr
                self.process = self._start()
            time.sleep(0.1)

    def faults(self):
        return {
            "SIGKILL": lambda rng: self._end(signal.SIGKILL, rng),
            "SIGTERM": lambda rng: self._end(signal.SIGTERM, rng),
            "SIGSTOP": self._freeze,
        }

    def _end(self, number, rng):
        assert self.process.popen.poll() is None, f"it died by itself: {self.process.stderr[-3000:]}"
        self.process.stop(number)
        time.sleep(self._absence(rng))
        self.start()

    def _freeze(self, rng):
        self.process.send(signal.SIGSTOP)
        time.sleep(1 + self._absence(rng))
        self.process.send(signal.SIGCONT)

    def _absence(self, rng):
        """Within the lease, past it, or past the failover window."""
        return rng.choice([0, 1, 5, 11])


class Deployment(ExitStack):
    """Two hosts with an engine each, one with two workers and one with one; two API and harvester processes."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def __enter__(self):
        with ExitStack() as stack:
            self.engines = {}
            for name in ("a", "b"):
                private = self.engines[name] = PrivateEngine(f"chaos-{name}")
                stack.callback(private.stop)
                stack.enter_context(private.proxy)
            self.postgres = stack.enter_context(OwnPostgres())
            self.site = site = Site(self._folder, self.postgres.url)
            for private in self.engines.values():
                stack.callback(private.engine.remove_all_of, site.installation)
            stack.callback(site.stop_all)
            blobs = {"blob_url": self._folder / "blobs", "secret_key": "c" * 32}
            self.servers = {
                f"api+harvester {n}": Role(site, ["serve", "--port", 0], "serving", slots=0, **blobs) for n in (1, 2)
            }
            self.workers = {
                f"worker {name}": Role(
                    site,
                    ["worker"],
                    "worker.ready",
                    slots=3,
                    worker_name=name,
                    home=self._folder / name,
                    env={"DOCKER_HOST": self.engines[name[0]].proxy.url},
                    **blobs,
                )
                for name in ("a1", "a2", "b1")
            }
            self.push(stack.pop_all())
        return self

    def daemon(self):
        process = next(iter(self.servers.values())).process
        return Daemon(self.site, process, process.await_event("serving")["url"])

    def faults(self):
        """By target, then by name."""
        found = {name: role.faults() for name, role in (self.servers | self.workers).items()}
        for name, private in self.engines.items():
            found |= {f"engine {name}": private.faults(), f"proxy {name}": private.proxy_faults()}
        found["postgres"] = {
            "restart": lambda rng: self._restart_postgres(self.postgres.stop, rng),
            "crash": lambda rng: self._restart_postgres(self.postgres.crash, rng),
        }
        return found

    def _restart_postgres(self, end, rng):
        end()
        time.sleep(rng.choice([0, 2, 9]))
        self.postgres.start()

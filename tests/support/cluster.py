"""The Kubernetes node of `make test-cluster`."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import yaml

from tests.support.tools import tool
from tests.support.waiting import until

CHART = Path(__file__).parents[2] / "deploy/helm/trialyard"
REGISTRY = "127.0.0.1:5000"
# How a pod reaches the test's own servers.
NODE_ADDRESS = "10.250.0.1"


def find_test_cluster():
    return os.environ.get("TRIALYARD_TEST_KUBECONFIG")


@dataclass(frozen=True)
class Cluster:
    """Runs `kubectl` and `helm` on the test cluster, as its administrator."""

    kubeconfig: Path
    scratch: Path

    def run(self, program, *args, stdin="", check=True):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.scratch), "KUBECONFIG": str(self.kubeconfig)}
        command = [tool(program), *map(str, args)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env, timeout=280, check=False)
        if check and done.returncode:
            raise subprocess.SubprocessError(f"{program} {args}: {done.stderr}")
        return done.stdout.strip()

    def kubectl(self, *args, **how):
        return self.run("kubernetes/bin/kubectl", *args, **how)

    def helm(self, *args, **how):
        return self.run("helm/bin/helm", *args, **how)

    def items(self, kinds, *args):
        return json.loads(self.kubectl("get", kinds, "--output=json", *args))["items"]

    def apply(self, *objects):
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(objects))

    @contextmanager
    def namespace(self):
        self.kubectl("create", "namespace", name := f"test-{uuid4().hex[:8]}")
        try:
            until(lambda: self.items("serviceaccounts", "--namespace", name))
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false")

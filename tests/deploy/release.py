"""A release of the chart on the test node, with the test's own Postgres, registry and engine."""

import json
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml
from anyio.from_thread import start_blocking_portal

from tests.deploy.forward import forwarding
from tests.support.cluster import CHART, NODE_ADDRESS, REGISTRY
from tests.support.daemon import ADMIN_KEY, Daemon
from tests.support.engine import BASE_IMAGE


class Release:
    def __init__(self, cluster, namespace, values_file):
        self.cluster, self.namespace = cluster, namespace
        self.sandboxes = f"{namespace}-sandboxes"
        self._values_file = values_file

    def kubectl(self, *args, **how):
        return self.cluster.kubectl("--namespace", self.namespace, *args, **how)

    def deploy(self, *options):
        command = ["upgrade", "--install", self.namespace, CHART, "--namespace", self.namespace]
        self.cluster.helm(*command, "--values", self._values_file, "--wait", "--timeout=240s", *options)

    def pods(self, role):
        found = self.cluster.items("pods", "-n", self.namespace, f"--selector=app.kubernetes.io/component={role}")
        return {pod["metadata"]["name"]: pod for pod in found if not pod["metadata"].get("deletionTimestamp")}

    def api(self):
        """At the address that its Service would send a request to."""
        (found,) = self.cluster.items("endpointslices", "--namespace", self.namespace)
        (address,) = (each["addresses"][0] for each in found["endpoints"] if each["conditions"]["ready"])
        return Daemon(None, None, f"http://{address}:{found['ports'][0]['port']}")


def _certificate(folder):
    """Its own authority, and good for both ends."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=builder", "-days", "1"]
    command += ["-addext", f"subjectAltName=IP:{NODE_ADDRESS}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)
    return context, {"ca.crt": certificate.read_text(), "tls.crt": certificate.read_text(), "tls.key": key.read_text()}


def _object(kind, name, namespace, **rest):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, **rest}


def _blob_volume(folder, namespace):
    folder.mkdir()
    folder.chmod(0o777)
    shared, size = {"accessModes": ["ReadWriteMany"], "storageClassName": namespace}, {"storage": "1Gi"}
    return [
        _object(
            "PersistentVolume", namespace, None, spec=shared | {"capacity": size, "hostPath": {"path": str(folder)}}
        ),
        _object("PersistentVolumeClaim", "blobs", namespace, spec=shared | {"resources": {"requests": size}}),
    ]


def _values(image, namespace, engine_port, registry_port):
    repository, _, tag = image.rpartition(":")
    small = {"replicas": 1, "resources": {"requests": {"cpu": "10m"}}}
    # The node pulls from the registry on its loopback, so a worker must find it under the same name.
    forward = [Path(__file__).with_name("forward.py").read_text(), "5000", NODE_ADDRESS, str(registry_port)]
    return {
        "image": {"repository": repository, "tag": tag, "pullPolicy": "Always"},
        "secrets": {"name": "trialyard"},
        "blobs": {"claim": "blobs"},
        "settings": {"registry_mirror": f"http://{REGISTRY}", "proxy_image": BASE_IMAGE},
        "registry": {"repository": f"http://{REGISTRY}/{namespace}", "credentialsSecret": "registry"},
        "builder": {"host": f"tcp://{NODE_ADDRESS}:{engine_port}", "tlsSecret": "builder"},
        "sandboxes": {"quota": {"pods": 4}},
        "sidecars": [{"name": "registry", "image": image, "command": ["python", "-c", *forward]}],
        "api": small,
        "workers": small,
        "migration": {"backoffLimit": 0, "resources": small["resources"]},
        # The node has no kube-proxy.
        "env": [
            {"name": "KUBERNETES_SERVICE_HOST", "value": NODE_ADDRESS},
            {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
        ],
    }


@contextmanager
def release(folder, cluster, engine, image, database_url):
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())

        def expose(target, tls=None):
            return stack.enter_context(portal.wrap_async_context_manager(forwarding(NODE_ADDRESS, 0, target, tls)))

        tls, certificates = _certificate(folder)
        url = urlsplit(database_url)
        database_port = expose(f"{parse_qs(url.query)['host'][0]}/.s.PGSQL.5432")
        ports = expose(engine.url.removeprefix("unix://"), tls), expose(tuple(REGISTRY.split(":")))
        secrets = {
            "trialyard": {
                "database-url": f"postgresql://{url.username}@{NODE_ADDRESS}:{database_port}{url.path}",
                "secret-key": "k" * 32,
                "api-key": ADMIN_KEY,
            },
            "builder": certificates,
            "registry": {".dockerconfigjson": json.dumps({"auths": {REGISTRY: {"auth": "dXNlcjpwYXNz"}}})},
        }
        namespace = stack.enter_context(cluster.namespace())
        cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
        stack.callback(cluster.kubectl, "delete", "persistentvolume", namespace, "--wait=false", check=False)
        cluster.apply(
            *(_object("Secret", name, namespace, stringData=data) for name, data in secrets.items()),
            *_blob_volume(folder / "blobs", namespace),
        )
        values = _values(engine.push(image, f"{REGISTRY}/{image}"), namespace, *ports)
        (folder / "values.yaml").write_text(yaml.safe_dump(values))
        made = Release(cluster, namespace, folder / "values.yaml")
        try:
            yield made
        finally:
            print(made.kubectl("get", "events", check=False))
            print(made.kubectl("logs", "--selector=app.kubernetes.io/name=trialyard", "--tail=40", check=False))
            cluster.kubectl("delete", "namespace", made.sandboxes, "--wait=false", "--ignore-not-found")

"""An installation whose workers run sandboxes in the test cluster, with no rights but those that the chart gives."""

import json
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.cluster import CHART, NODE_ADDRESS, REGISTRY
from tests.support.daemon import Site
from tests.support.network_policies import enforcing
from tests.support.waiting import until


class ClusterSite(Site):
    """A `Site` on the Kubernetes back end, with a namespace of its own."""

    backend = "kubernetes"
    # A pod always has a route.
    is_public = f"timeout 2 bash -c ': </dev/tcp/{NODE_ADDRESS}/6443'"

    def __init__(self, folder, database_url, engine, cluster, namespace, *, enforced):
        super().__init__(folder, database_url, engine)
        self.cluster, self.namespace = cluster, namespace
        self.kubeconfig = folder / "kubeconfig"
        self.settings = {
            "backend": self.backend,
            "kubernetes_namespace": namespace,
            "kubernetes_enforces_policies": enforced,
            "registry": f"http://{REGISTRY}/{namespace}",
            "registry_mirror": f"http://{REGISTRY}",
            "retry_delay_sec": 0.5,
        }

    def environment(self, env=None, **settings):
        hosts = filter(None, ["host.docker.internal:host-gateway", settings.get("extra_hosts")])
        settings["extra_hosts"] = ",".join(hosts).replace("host-gateway", NODE_ADDRESS)
        return super().environment({"KUBECONFIG": str(self.kubeconfig)} | (env or {}), **self.settings | settings)

    def kubectl(self, *args, **how):
        return self.cluster.kubectl("--namespace", self.namespace, *args, **how)

    def items(self, kinds):
        return {item["metadata"]["name"]: item for item in self.cluster.items(kinds, "--namespace", self.namespace)}

    def inside(self, sandbox, *command, **how):
        return self.kubectl("exec", sandbox, "--container=main", "--", *command, **how)

    def kill(self, sandbox):
        self.kubectl("delete", "pod", sandbox)

    def containers(self):
        """A pod that has been deleted is listed until its node confirms that."""
        return [name for name, pod in self.items("pods").items() if not pod["metadata"].get("deletionTimestamp")]

    def runs(self, sandbox):
        return sandbox in self.containers()

    def engine_version(self):
        return json.loads(self.kubectl("version", "--output=json"))["serverVersion"]["gitVersion"].removeprefix("v")

    def leftovers(self):
        return self.containers() + [name for name in self.items("networkpolicies") if not name.endswith("-public")]

    def await_nothing_left(self):
        """The workers are stopped first, since the last one out removes what sandboxes share."""
        until(lambda: not self.items("pods"), "the pods to go")
        self.stop_all()
        assert self.items("pods,networkpolicies,leases") == {}

    def give_the_charts_rights(self):
        values = ["--set", f"sandboxes.namespace={self.namespace}", "--values", CHART / "ci/test-values.yaml"]
        rbac = self.cluster.helm(
            "template", self.namespace, CHART, "--namespace", "default", *values, "--show-only", "templates/rbac.yaml"
        )
        self.cluster.apply(*(objects := list(filter(None, yaml.safe_load_all(rbac)))))
        (account,) = (each["metadata"]["name"] for each in objects if each["kind"] == "ServiceAccount")
        config = yaml.safe_load(self.cluster.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = self.cluster.kubectl("create", "token", account, "--namespace=default")
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.cluster.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=baseline")


@contextmanager
def cluster_site(folder, postgres, engine, cluster, *, enforced=True):
    with ExitStack() as stack:
        namespace = stack.enter_context(cluster.namespace())
        if enforced:
            stack.enter_context(enforcing(cluster, namespace))
        site = ClusterSite(folder, postgres.new_database(), engine, cluster, namespace, enforced=enforced)
        site.give_the_charts_rights()
        yield stack.enter_context(site)

"""Stands in for a network plugin that enforces one namespace's NetworkPolicies, which the test node's does not."""

import ssl
import subprocess
import threading
from contextlib import contextmanager
from ipaddress import ip_network

import httpx
import yaml

_SIDES = {"egress": ("to", "-s", "-d"), "ingress": ("from", "-d", "-s")}


def _selects(selector, pod):
    return selector["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def _addresses(peer, pods):
    if "podSelector" in peer:
        return [pod["status"]["podIP"] for pod in pods if _selects(peer, pod)]
    ranges = [ip_network(peer["ipBlock"]["cidr"])]
    for hole in map(ip_network, peer["ipBlock"].get("except", ())):
        ranges = [part for each in ranges for part in (each.address_exclude(hole) if hole.subnet_of(each) else [each])]
    return [each for each in ranges if each.version == 4]


def _rules(side, pods, policies):
    peers, own, other = _SIDES[side]
    yield "-m conntrack --ctstate ESTABLISHED -j RETURN"
    for pod in pods:
        mine = [policy["spec"] for policy in policies if _selects(policy["spec"], pod)]
        it = f"{own} {pod['status']['podIP']}"
        for rule in (rule for spec in mine for rule in spec.get(side, ())):
            places = [each for peer in rule.get(peers, ()) for each in _addresses(peer, pods)]
            ports = [f"-p {each['protocol']} --dport {each['port']}" for each in rule.get("ports", ())]
            for place in places if peers in rule else ["0.0.0.0/0"]:
                yield from (f"{it} {other} {place} {port} -j RETURN" for port in ports or [""])
        if any(side.title() in spec["policyTypes"] for spec in mine):
            yield f"{it} -j DROP"


def _restore(*lines):
    text = "\n".join(["*filter", *lines, "COMMIT\n"])
    subprocess.run(["iptables-restore", "--wait", "--noflush"], input=text.encode(), check=True)


@contextmanager
def enforcing(cluster, namespace):
    config, stop = yaml.safe_load(cluster.kubeconfig.read_text()), threading.Event()
    server, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    tls = ssl.create_default_context(cafile=server["certificate-authority"])
    chains = {side: f"{namespace}-{side}" for side in _SIDES}
    jumps = [f"{hook} -j {chain}" for hook in ("FORWARD", "INPUT") for chain in chains.values()]

    def follow():
        headers, applied = {"Authorization": f"Bearer {token}"}, None
        with httpx.Client(base_url=server["server"], headers=headers, verify=tls, trust_env=False, timeout=60) as api:
            while not stop.wait(0.3):
                pods = api.get(f"/api/v1/namespaces/{namespace}/pods").json()["items"]
                policies = api.get(f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies").json()["items"]
                pods = [pod for pod in pods if pod["status"].get("podIP")]
                lines = [f"-A {chains[side]} {rule}" for side in _SIDES for rule in _rules(side, pods, policies)]
                if lines != applied:
                    _restore(*(f":{chain} -" for chain in chains.values()), *(applied := lines))

    _restore(*(f":{chain} -" for chain in chains.values()), *(f"-I {jump}" for jump in jumps))
    (thread := threading.Thread(target=follow)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        _restore(*(f"-D {jump}" for jump in jumps), *(f"-{do} {chain}" for do in "FX" for chain in chains.values()))

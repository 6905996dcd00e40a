"""A sandbox reaches neither its engine's host nor the private network. Every address here is one of `lan.py`."""

import json
import re
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.support import forged_packets
from tests.support.daemon import verdict
from tests.support.engine import BASE_IMAGE
from tests.support.lan import lan_beside
from tests.support.models import FOLLOWS_INSTRUCTION, KEY, own_agent, scripted
from tests.support.tasks import WAIT, task
from tests.support.tools import tool
from tests.support.waiting import until

PRIVATE = ["ten", "one-seven-two", "one-nine-two", "shared", "link-local"]
ALL = ["host", *PRIVATE, "public"]
NO_NETWORK = 'network_mode = "no-network"'
GATEWAY = r"""$(printf '%d.%d.%d.%d' $(awk '$2 == "00000000" {print $3}' /proc/net/route |
    sed -E 's/(..)(..)(..)(..)/0x\4 0x\3 0x\2 0x\1/'))"""
WITH_MODEL = own_agent(FOLLOWS_INSTRUCTION, secrets={"ANTHROPIC_API_KEY": KEY})
WITHOUT_MODEL = {"agent": "mine", "agent_command": FOLLOWS_INSTRUCTION}
FORGER = {"FORGER": Path(forged_packets.__file__).read_text()}


@pytest.fixture(scope="module")
def lan(engine):
    with lan_beside(engine) as lan:
        yield lan


def trying(urls, options=""):
    """A script that prints the name of each URL that answers."""
    return (
        "\n".join(f"curl -sf -m 30 --connect-timeout 4 {options} {url} && echo {name}" for name, url in urls.items())
        + "\ntrue"
    )


def both_ways(urls):
    return f"{trying(urls)}; echo and; {trying(urls, '--proxy trialyard-proxy:3128')}"


def everywhere(lan):
    return {name: lan.url(name) for name in ALL}


def reached(daemon, trial, path="agent/oracle.txt"):
    return daemon.file(trial, path).decode().split()


def forging(lan, mark, **how):
    places = [lan.host, lan.host_port, lan.port, lan.addresses["public"], lan.addresses["ten"]]
    return scripted(f'python3 -c "$FORGER" {mark} {" ".join(places)}', **how)


def compose(**services):
    tool("compose/bin/docker-compose")
    return {"environment/docker-compose.yaml": json.dumps({"services": services})}


def test_a_public_task_reaches_only_public_addresses(daemon, lan):
    more = {"gateway": f"{GATEWAY}:{lan.host_port}", "no-resolver": f"{lan.addresses['ten']}:53"}
    script = trying(everywhere(lan) | more)
    test = f"{script}; echo 1 >/logs/verifier/reward.txt"
    tasks = {
        "plain": task(script, test=test),
        "separate": task(script, test=test, toml='verifier.environment_mode = "separate"'),
        "opens": task(script, test=test, environment=NO_NETWORK, toml='[verifier]\nnetwork_mode = "public"'),
    }
    seen = {
        name: [reached(daemon, trial, path) for path in ("agent/oracle.txt", "verifier/test-stdout.txt")]
        for name, trial in daemon.run_tasks(tasks).items()
    }
    public = ["public"]
    assert seen == {"plain": [public, public], "separate": [public, public], "opens": [[], public]}


def test_a_service_is_reached_and_reaches_no_more_than_the_agent(daemon, lan):
    serves = f"{{ {trying(everywhere(lan))}; }} >/srv/seen; exec python3 -m http.server 80 -d /srv"
    check = {"test": "curl -sf 127.0.0.1", "interval": "200ms", "retries": 300}
    files = compose(main={}, db={"image": BASE_IMAGE, "command": ["bash", "-c", serves], "healthcheck": check})
    assert reached(daemon, daemon.run_task(task("curl -sS db/seen", files=files))) == ["public"]


def test_the_egress_proxy_is_no_way_round(daemon, lan):
    trial = daemon.run_task(scripted(both_ways(everywhere(lan))), **WITH_MODEL)
    assert reached(daemon, trial, "agent/output.txt") == ["public", "and", "public"]


def test_a_public_task_reaches_what_its_job_allows_but_no_metadata_address_by_name(daemon, lan):
    # The C library resolves an address that is written as one number, so that is a name which needs no resolver.
    names = {kind: str(int(ip_address(lan.addresses[kind]))) for kind in ("shared", "link-local")}
    urls = everywhere(lan) | {kind: f"http://{name}:{lan.port}/" for kind, name in names.items()}
    # curl would turn such a name into its address.
    by_name = """exec 3<>/dev/tcp/trialyard-proxy/3128; printf 'CONNECT %s HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n' {}:{} >&3
    read -r _ status _ <&3; echo $status"""
    script = "\n".join([both_ways(urls), *(by_name.format(name, lan.port) for name in names.values())])
    trial = daemon.run_task(scripted(script), **WITH_MODEL, allowed_hosts=[lan.addresses["ten"], *names.values()])
    seen = reached(daemon, trial, "agent/output.txt")
    assert seen == ["ten", "shared", "public", "and", "ten", "public", "200", "403"]


def test_the_oracle_and_a_separate_verifier_reach_what_their_job_allows(daemon, lan):
    script = trying(everywhere(lan))
    made = task(
        script, test=f"{script}; echo 1 >/logs/verifier/reward.txt", toml='verifier.environment_mode = "separate"'
    )
    trial = daemon.run_task(made, allowed_hosts=[lan.addresses["ten"]])
    assert [reached(daemon, trial), reached(daemon, trial, "verifier/test-stdout.txt")] == [["ten", "public"]] * 2


def test_a_wildcard_leads_only_to_public_addresses_and_a_full_name_to_private_ones_too(daemon, lan):
    hosts = {f"{kind}.{domain}": kind for kind in ("ten", "link-local", "public") for domain in ("wild.org", "own.org")}
    allowed = ["*.wild.org", *(host for host in hosts if host.endswith("own.org"))]
    listed = f'network_mode = "allowlist"\nallowed_hosts = {json.dumps(allowed)}'
    script = trying({host: f"{host}:{lan.port}" for host in hosts})
    job, trial = daemon.start_agent(task(f"{WAIT}\n{script}", environment=listed))
    entries = "".join(f"{lan.addresses[kind]} {host}\n" for host, kind in hosts.items()).encode()
    sidecar = f"{trial['attempts'][0]['sandbox']}-proxy"
    lan.engine.docker("exec", "--interactive", "--user=0", sidecar, "tee", "--append", "/etc/hosts", stdin=entries)
    daemon.release(trial)
    assert reached(daemon, daemon.result(job)) == ["working", "ten.own.org", "public.wild.org", "public.own.org"]


def test_the_operator_opens_ranges_extra_hosts_and_only_the_port_of_a_proxy(engine_site, lan):
    at = lan.addresses
    daemon = engine_site.serve(
        open_ranges=f"{at['ten'].rpartition('.')[0]}.0/24,{lan.host}",
        extra_hosts=f"mirror.test:{at['link-local']}",
        https_proxy=f"http://{at['shared']}:{lan.port}",
        http_proxy=f"{at['one-nine-two']}:1",
    )
    trial = daemon.run_task(task(trying(everywhere(lan), "--noproxy '*'")))
    assert reached(daemon, trial) == ["host", "ten", "shared", "link-local", "public"]


def test_forged_packets_reach_no_more_than_honest_ones(daemon, lan):
    services = compose(main={}, db={"image": BASE_IMAGE, "command": "sleep 600"})
    alone = {"open": forging(lan, "open"), "services": forging(lan, "services", environment=NO_NETWORK, files=services)}
    proxied = {"model": forging(lan, "model"), "closed": forging(lan, "closed", environment=NO_NETWORK)}
    jobs = [daemon.submit(alone, **WITHOUT_MODEL, env=FORGER), daemon.submit(proxied, **WITH_MODEL, env=FORGER)]
    for trial in (trial for job in jobs for trial in daemon.trials(daemon.finish(job))):
        assert int(daemon.file(trial, "agent/output.txt")) > 0
    marks = re.findall(r"(?:open|services|model|closed)-[a-z0-9-]+", lan.datagrams())
    assert set(marks) == {"open-public", "model-public"}


def tables(lan, site):
    """Of the installation's firewall, as the kernel lists them."""
    (network,) = site.engine.docker(
        "network", "ls", "-q", f"--filter=name={site.installation.hex[:12]}-shared-p"
    ).split()
    interface = site.engine.docker(
        "network", "inspect", '--format={{index .Options "com.docker.network.bridge.name"}}', network
    )
    return lambda: [
        name for name in re.findall(r"table inet (\S+)", lan.nft("list", "tables")) if interface[:9] in name
    ]


@pytest.mark.heavy
def test_lost_rules_come_back_while_an_agent_runs_and_go_with_the_worker(engine_site, lan):
    daemon = engine_site.serve(sweep_sec=0.5)
    job, trial = daemon.start_agent(task(WAIT))
    own = tables(lan, engine_site)
    for name in own():
        lan.nft("delete", "table", "inet", name)
    until(lambda: len(own()) == 2, "the rules to come back")
    sandbox = trial["attempts"][0]["sandbox"]
    assert engine_site.inside(sandbox, "bash", "-c", trying(everywhere(lan))) == "public"
    daemon.release(trial)
    assert verdict(daemon.result(job)) == (1, None)
    engine_site.stop_all()
    assert own() == []


@pytest.mark.heavy
def test_after_the_engine_was_away_no_sandbox_starts_before_the_rules_are_back(engine_site, proxy, lan):
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    daemon.run_task(task())
    away = proxy.add(r"GET \S+/(_ping|info)", answer=(503, "restarting"))
    until(away.hit.is_set)
    for name in tables(lan, engine_site)():
        lan.nft("delete", "table", "inet", name)
    proxy.rules.remove(away)
    assert reached(daemon, daemon.run_task(task(trying(everywhere(lan))))) == ["public"]


@pytest.mark.heavy
def test_an_engine_that_refuses_the_firewall_runs_nothing_until_the_operator_opens_everything(engine_site, proxy, lan):
    proxy.add(r"POST \S+/containers/create\?name=trialyard-firewall", answer=(403, "host networking is not allowed"))
    daemon, env = engine_site.serve(slots=0), {"DOCKER_HOST": proxy.url}
    worker = engine_site.worker(env=env, open_ranges="0.0.0.0/0")
    assert reached(daemon, daemon.run_task(task(trying(everywhere(lan))))) == ALL
    worker.stop()
    engine_site.worker(env=env)
    refused, why = (
        daemon.run_task(task(), max_attempts=1),
        "host networking is not allowed.*0.0.0.0/0 to the open_ranges",
    )
    assert verdict(refused) == (None, "infrastructure/start")
    assert re.search(why, refused["fault"]["message"])
    assert re.search(f"FAIL sandbox .*{why}", engine_site.run("doctor", env=env, expect=1).stdout)


def test_an_agent_with_a_model_can_capture_packets_as_the_oracle_can(daemon):
    made = task(passes_if="python3 -c 'from socket import *; socket(AF_PACKET, SOCK_RAW)'", environment=NO_NETWORK)
    jobs = [daemon.submit({"only": made}, **request) for request in ({}, WITH_MODEL | {"agent_command": "true"})]
    assert [verdict(daemon.result(job)) for job in jobs] == [(1, None)] * 2


@pytest.fixture(scope="module")
def new_engine(engine):
    if engine.docker("version", "--format={{.Server.APIVersion}}") < "1.45":
        pytest.skip("before Docker 26, a sandbox with no network has only loopback")


@pytest.mark.usefixtures("new_engine")
def test_with_no_network_a_sandbox_has_an_address_and_no_route(daemon):
    looks = "hostname -I | grep . && getent ahostsv4 localhost && ! grep -P '^\\w+\\t00000000' /proc/net/route"
    tasks = {
        "closed": task(passes_if=looks, environment=NO_NETWORK),
        "closes": task(passes_if=looks, toml=f"[verifier]\n{NO_NETWORK}"),
    }
    assert [verdict(trial) for trial in daemon.run_tasks(tasks).values()] == [(1, None)] * 2


@pytest.mark.usefixtures("new_engine")
def test_sandboxes_with_no_network_pass_no_frame_to_each_other_or_to_the_host(daemon, lan):
    captures = """python3 -uc 'from socket import *; link = socket(AF_PACKET, SOCK_RAW, htons(3)); print("working")
while b"the-end" not in (frame := link.recv(2000)): print(frame)'"""
    job, listener = daemon.start_agent(task(captures, environment=NO_NETWORK))
    forges = daemon.run_task(forging(lan, "alone", environment=NO_NETWORK), **WITHOUT_MODEL, env=FORGER)
    daemon.site.inside(listener["attempts"][0]["sandbox"], "bash", "-c", "echo the-end >/dev/udp/127.0.0.1/9")
    assert int(daemon.file(forges, "agent/output.txt")) > 0
    assert "alone-" not in daemon.file(daemon.result(job), "agent/oracle.txt").decode() + lan.datagrams()


@pytest.mark.heavy
def test_the_bridge_of_a_job_that_is_over_goes_while_others_run(engine_site, engine, lan):
    daemon = engine_site.serve(sweep_sec=0.5)
    job, trial = daemon.start_agent(task(WAIT))
    before = engine.labelled("network", engine_site.installation)
    other, its_trial = daemon.start_agent(task(WAIT), allowed_hosts=[lan.addresses["ten"]])
    assert len(engine.labelled("network", engine_site.installation)) == len(before) + 1
    assert engine_site.inside(trial["attempts"][0]["sandbox"], "bash", "-c", trying(everywhere(lan))) == "public"
    daemon.release(its_trial)
    daemon.finish(other)
    until(lambda: engine.labelled("network", engine_site.installation) == before, "the job's bridge to go")
    daemon.release(trial)
    assert verdict(daemon.result(job)) == (1, None)


@pytest.mark.cluster
def test_a_pod_and_its_proxy_reach_only_the_private_addresses_that_are_opened(engine_site, lan):
    at, urls = lan.addresses, {name: lan.url(name) for name in [*PRIVATE, "public"]}
    daemon = engine_site.serve(open_ranges=at["shared"])
    # A cluster puts a new pod's policies into effect some time later.
    settled = f"until curl -sf -m 2 {urls['ten']} && ! curl -sf -m 2 {urls['link-local']}; do sleep 0.2; done"
    trial = daemon.run_task(scripted(f"{settled}; {both_ways(urls)}"), **WITH_MODEL, allowed_hosts=[at["ten"]])
    assert reached(daemon, trial, "agent/output.txt") == ["ten", "shared", "public", "and", "ten", "shared", "public"]
    until(lambda: not engine_site.leftovers(), "its policies to go")


@pytest.mark.heavy
def test_the_rules_of_a_bridge_that_someone_else_removed_do_not_pile_up(engine_site, lan):
    lan.nft("add", "table", "inet", stale := f"trialyard-br-tgone{lan.port}")
    engine_site.serve().run_task(task())
    assert stale not in lan.nft("list", "tables")

"""Registries, proxies and certificate authorities. Each is a container that the test starts."""

import base64
import json
import re
import shlex

import pytest

from tests.support.certificates import certificate_for
from tests.support.daemon import verdict
from tests.support.tasks import task, write

PASSWORD = "pass-0123456789"


def from_image(name):
    return task(files={"task.toml": f'[environment]\ndocker_image = "{name}"\n'})


def stored_login(registry):
    login = base64.b64encode(f"user:{PASSWORD}".encode()).decode()
    return {".docker/config.json": json.dumps({"auths": {f"https://{registry}/v1/": {"auth": login}}})}


def helper_login(registry):
    answer = json.dumps({"Username": "user", "Secret": PASSWORD})
    return {
        ".docker/config.json": json.dumps({"credHelpers": {registry: "tests"}}),
        "docker-credential-tests": f"#!/bin/sh\ntest \"$1 $(cat)\" = 'get {registry}' && echo '{answer}'\n",
    }


@pytest.mark.parametrize("login", [stored_login, helper_login])
@pytest.mark.sampled(every=2)
def test_a_private_image_is_pulled_with_the_users_credentials(engine_site, engine, login):
    folder = engine_site.folder
    daemon = engine_site.serve(env={"PATH": f"{folder}:{engine_site.environment()['PATH']}"})
    with engine.peer("registry", PASSWORD, 0) as port:
        image = f"127.0.0.1:{port}/team/app"
        refused = daemon.run_task(from_image(f"{image}:1"), max_attempts=1)
        for path in write(folder, login(f"127.0.0.1:{port}")).glob("docker-credential-*"):
            path.chmod(0o755)
        trials = daemon.run_tasks({"there": from_image(f"{image}:1"), "absent": from_image(f"{image}:2")})
        engine.docker("rmi", f"{image}:1", check=False)
    assert verdict(refused) == (None, "infrastructure/image")
    assert (verdict(trials["there"]), verdict(trials["absent"])) == ((1, None), (None, "task/image"))
    assert trials["there"]["attempts"][0]["image"]["repo_digests"][0].startswith(f"{image}@sha256:")


@pytest.mark.heavy
def test_a_registry_that_refuses_most_pulls_is_waited_out_and_scores_no_zero(engine_site, engine):
    daemon = engine_site.serve()
    with engine.peer("registry", PASSWORD, 7) as port:
        write(engine_site.folder, stored_login(f"127.0.0.1:{port}"))
        job = daemon.finish(
            daemon.submit({"a": from_image(f"127.0.0.1:{port}/team/app:1")}, rollouts=6, max_attempts=1)
        )
        engine.docker("rmi", f"127.0.0.1:{port}/team/app:1", check=False)
    trials = daemon.trials(job)
    assert [verdict(trial) for trial in trials] == [(1, None)] * 6
    delays = [float(delay) for trial in trials for delay in re.findall(r"again in ([\d.]+) s", daemon.log(trial))]
    assert (len(delays) >= 4, delays[-1] > delays[0]) == (True, True)


@pytest.mark.heavy
def test_builds_and_public_tasks_go_through_the_operators_proxy_and_trust_its_authority(engine_site, engine, proxy):
    certificate, key = certificate_for("packages.test")
    write(engine_site.folder, {"ca.pem": certificate})
    gateway = engine.gateway
    fetch = "curl -sS https://packages.test/"
    tasks = {
        "public": task(f"env; {fetch}", f"env; {fetch} | cmp - /built", dockerfile=f"RUN {fetch} >/built"),
        # With the variables ignored, it comes to the proxy by DNS alone.
        "listed": task(
            f"{fetch} --noproxy '*'; curl -sS --noproxy '*' http://packages.test/; curl -s --noproxy '*' -k "
            "--resolve other.test:443:$(getent hosts packages.test | cut -d' ' -f1) https://other.test/ || echo no",
            environment='network_mode = "allowlist"\nallowed_hosts = ["packages.test"]',
        ),
        "offline": task('echo "[$https_proxy]"', environment='network_mode = "no-network"'),
    }
    setup = f"echo {shlex.quote(key + certificate)} >/tmp/server.pem"
    with engine.peer("proxy", gateway, PASSWORD, setup=setup) as port:
        settings = {
            "https_proxy": f"http://user:{PASSWORD}@{gateway}:{port}",
            "http_proxy": f"http://user:{PASSWORD}@{gateway}:{port}",
            "ca_bundle": engine_site.folder / "ca.pem",
        }
        daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url}, **settings)
        trials = daemon.run_tasks(tasks)
    assert verdict(trials["public"]) == (1, None), daemon.log(trials["public"])
    seen = daemon.log(trials["public"]).partition("==> agent")[2]
    assert (seen.count("https_proxy=http://trialyard-proxy:3128"), "through-the-proxy" in seen) == (2, True)
    assert "[REDACTED]" not in seen, "the password must reach neither the agent nor the verifier"
    assert daemon.file(trials["listed"], "agent/oracle.txt") == b"through-the-proxy\nplainly\nno\n"
    egress = trials["listed"]["attempts"][0]["egress"]
    assert (egress["allowed"], egress["denied"]) == (["packages.test"], ["other.test"])
    assert daemon.file(trials["offline"], "agent/oracle.txt") == b"[]\n"
    assert PASSWORD not in repr(proxy.seen("/containers/create"))
    assert PASSWORD not in engine.docker("history", "--no-trunc", trials["public"]["attempts"][0]["image"]["id"])


def test_without_buildkit_nothing_is_built_and_the_cause_is_named(engine_site):
    daemon = engine_site.serve(env={"PATH": "/nonexistent"})
    trials = daemon.run_tasks({"built": task(dockerfile=""), "prebuilt": task()}, max_attempts=1)
    assert (verdict(trials["built"]), verdict(trials["prebuilt"])) == ((None, "infrastructure/image"), (1, None))
    assert "buildx" in trials["built"]["fault"]["message"]

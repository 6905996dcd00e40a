"""A link in an artifact shows a separate verifier what it showed the agent, in a trial and in its regrade."""

import json

import pytest

from tests.support.daemon import verdict
from tests.support.engine import BASE_IMAGE
from tests.support.tasks import task

pytestmark = pytest.mark.contract

SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'
PASSES = "echo 1 >/logs/verifier/reward.txt"


def printed(daemon, made):
    """The words of the verifier's output, which a regrade must repeat."""
    job = daemon.finish(daemon.submit({"only": made}))
    trials = [daemon.trials(each)[0] for each in (job, daemon.finish(daemon.post(f"jobs/{job['id']}/regrade")))]
    assert list(map(verdict, trials)) == [(1, None)] * 2, [trial["fault"] for trial in trials]
    first, again = (daemon.file(trial, "verifier/test-stdout.txt").decode().split() for trial in trials)
    assert first == again
    return first, trials[0]


def test_links_that_leave_their_artifact_still_lead_to_the_agents_work(daemon):
    solve = """python3 -m venv --without-pip out/venv; mkdir -p /opt/build/lib other
    echo beside >run-2; ln -s run-2 latest
    echo changed >/etc/debian_version; ln -s /etc/debian_version out/changed
    echo built >/opt/build/lib/a; ln -s /opt/build/lib/a /opt/build/far; ln -s ../../opt/build out/build
    ln -s /opt/build linked-folder; echo across >other/a; ln -s ../other/a out/across; ln -s /dev/null out/null"""
    test = f"""out/venv/bin/python -c 'import sys; print(sys.prefix)'; readlink -f out/venv/bin/python | cut -c-8
    cat latest out/changed out/build/far linked-folder/lib/a out/across; readlink out/null
    grep -c changed /etc/debian_version; {PASSES}"""
    toml = f'artifacts = ["out", "latest", "other", "linked-folder"]\n{SEPARATE}user = "nobody"'
    words, trial = printed(daemon, task(solve, test=test, toml=toml, dockerfile="RUN mkdir -p /app/out"))
    assert words == ["/app/out/venv", "/usr/bin", "beside", "changed", "built", "built", "across", "/dev/null", "0"]
    assert (daemon.file(trial, "artifacts/app/latest"), trial["attempts"][0]["notes"]) == (b"beside\n", [])
    manifest = {entry["source"]: entry for entry in json.loads(daemon.file(trial, "artifacts/manifest.json"))}
    assert (manifest["/app/latest"]["type"], manifest["/app/latest"]["status"]) == ("file", "ok")


def test_no_link_reaches_a_file_that_only_the_verifier_has(daemon):
    solve = """mkdir -p out/sub /opt/own /tests; cd out; echo guess | tee /opt/own/decoy /tests/decoy
    ln -s /tests/key direct; ln -s direct chain; ln -s ../../tests/key relative; ln -s /opt/own/key image
    ln -s / root; ln -s root/tests/key by-root; ln -s /proc/self/root/tests/key by-proc
    ln -s .. sub/up; ln -s sub/up/../../tests/key by-dots; ln -s /opt/own folder; ln -s folder/key by-folder
    ln -s /tests tests; ln -s tests/key by-tests; ln -s /opt/own/decoy decoy; ln -s /tests/decoy tests-decoy
    ln -s /tests/key /opt/own/inner; ln -s folder/inner by-copy; ln -s /logs/artifacts/key /logs/artifacts/own
    ln -s /tests/key /app/whole"""
    dockerfile = f"""FROM {BASE_IMAGE}
    COPY test.sh /tests/
    RUN mkdir -p /opt/own /logs/artifacts && echo secret | tee /tests/key /opt/own/key \\
        /tests/decoy /opt/own/decoy /logs/artifacts/key"""
    test = f"cat /app/out/* /app/out/*/key /app/out/*/tests/key /app/whole /logs/artifacts/own 2>/dev/null; {PASSES}"
    made = task(
        solve, test=test, toml=f'artifacts = ["out", "whole"]\n{SEPARATE}', files={"tests/Dockerfile": dockerfile}
    )
    words, trial = printed(daemon, made)
    assert words == ["guess", "guess"]
    assert "links that could not be followed, such as /app/out/by-dots" in trial["attempts"][0]["notes"][0]


def test_a_link_does_not_bring_what_the_agent_could_not_read(daemon):
    dockerfile = """RUN useradd -m solver && chown solver . && mkdir -p /data/closed && cd /data \\
        && echo secret | tee private closed/key && echo open >open && chmod 600 private && chmod 700 closed"""
    solve = """ln -s /data/private a; ln -s /data/closed/key b; ln -s /data data
    echo own >~/own; chmod 600 ~/own; ln -s ~/own own"""
    toml = f'artifacts = ["/app"]\n[agent]\nuser = "solver"\n{SEPARATE}'
    made = task(solve, test=f"cat a b data/* data/*/* own 2>/dev/null; {PASSES}", toml=toml, dockerfile=dockerfile)
    assert printed(daemon, made)[0] == ["open", "own"]


def test_a_file_arrives_though_it_is_a_hard_link_to_one_that_is_excluded(daemon):
    solve = "mkdir a-cache z-cache; echo 42 >a-cache/f; for name in b c z-cache/f; do ln a-cache/f $name; done"
    toml = f'artifacts = [{{ source = "/app", exclude = ["*-cache"] }}]\n{SEPARATE}'
    assert verdict(daemon.run_task(task(solve, "[[ $(cat *) == $'42\\n42' && b -ef c ]]", toml=toml))) == (1, None)


def test_an_artifact_may_lie_behind_a_link_in_another(daemon):
    solve = "mkdir /opt/build; echo declared >/opt/build/a; echo beside >/opt/build/b; ln -s /opt/build out"
    toml = f'artifacts = ["/app/out/a", "/app"]\n{SEPARATE}'
    made = task(solve, test=f"cat out/a out/b; {PASSES}", toml=toml)
    assert printed(daemon, made)[0] == ["declared", "beside"]

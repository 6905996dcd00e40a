"""Tasks run as their authors wrote them."""

import json
from uuid import uuid4

import pytest

from tests.support.daemon import steps, verdict
from tests.support.engine import BASE_IMAGE
from tests.support.tasks import Link, task

pytestmark = pytest.mark.contract

PASS = "echo 1 >/logs/verifier/reward.txt"


def crlf(files):
    return {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in files.items()}


def test_scripts_need_no_shebang_and_no_execute_bit(daemon):
    files = {
        "solution/solve.sh": "words=(a b); /solution/helper.sh ${words[1]}",
        "solution/helper.sh": 'echo "$1" >out',
        "tests/test.sh": f"[[ $(<out) == b ]] && {PASS}",
    }
    assert verdict(daemon.run_task(task(files=files))) == (1, None)


def test_a_shebang_chooses_the_interpreter(daemon):
    files = {"tests/test.sh": "#!/usr/bin/env python3\nopen('/logs/verifier/reward.txt', 'w').write('0.5')\n"}
    assert verdict(daemon.run_task(task(files=files))) == (0.5, None)


def test_a_task_saved_on_windows_works(daemon):
    files = task("touch done", test="source /tests/lib.sh\ngrade", dockerfile="RUN touch /built")
    files["tests/lib.sh"] = f"grade() {{\n[[ -e done && -e /built ]] && {PASS}\n}}\n"
    assert verdict(daemon.run_task(crlf(files))) == (1, None)


def test_a_crlf_script_in_the_image_is_named_when_it_fails(daemon):
    files = {"environment/setup.sh": "set -e\r\ncd /tmp\r\n"}
    trial = daemon.run_task(task(dockerfile="COPY setup.sh .\nRUN bash -e setup.sh", files=files))
    assert verdict(trial) == (None, "task/image")
    assert "CRLF line ends in environment/setup.sh" in trial["fault"]["message"]


def test_a_zero_that_crlf_may_have_caused_says_so(daemon):
    files = crlf(task("tool", "test -e done", dockerfile="COPY --chmod=755 tool /usr/bin/"))
    trial = daemon.run_task(files | {"environment/tool": "#!/bin/sh\r\ntouch done\r\n", "environment/data": "a\r\n"})
    assert verdict(trial) == (0, None)
    assert "CRLF line ends in environment/data, environment/tool" in trial["attempts"][0]["notes"][0]


def test_files_are_copied_in_as_new_and_orphans_are_reaped(daemon):
    solve = "for _ in {1..20}; do (true &); done; cp -p /solution/solve.sh copied"
    check = "touch -d 2024-01-01 old; [[ copied -nt old ]] && until ! ps -eo stat | grep Z; do :; done"
    assert verdict(daemon.run_task(task(solve, check, toml="[verifier]\ntimeout_sec = 30"))) == (1, None)


def test_links_inside_a_task_are_followed_and_a_test_can_read_the_logs(daemon):
    files = {"tests/data": Link("../shared"), "shared/answer": "42\n"}
    check = "echo mine; grep -q mine /logs/verifier/test-stdout.txt && cmp /tests/data/answer /logs/agent/oracle.txt"
    assert verdict(daemon.run_task(task("echo 42", check, files=files))) == (1, None)


@pytest.mark.heavy
def test_repeated_and_very_long_names_are_distinct_tasks(daemon):
    long = "A.very..Long_-name." + "x" * 99 + "."
    names = [f"one/{long}", f"two/{long}", "it's $(odd) é"]
    tasks = {
        name: task(test="cp /score /logs/verifier/reward.txt", dockerfile=f"RUN echo {n} >/score")
        for n, name in enumerate(names)
    }
    assert len(long) == 119
    assert {name: trial["reward"] for name, trial in daemon.run_tasks(tasks).items()} == dict(
        zip(names, range(3), strict=True)
    )


def test_one_task_that_cannot_build_leaves_the_other_nine_graded(daemon):
    trials = daemon.run_tasks(
        {f"t{n}": task(dockerfile="RUN echo why-not; false" if n == 3 else "") for n in range(10)}
    )
    broken = trials.pop("t3")
    assert (verdict(broken), len(broken["attempts"])) == ((None, "task/image"), 1)
    assert "why-not" in daemon.log(broken)
    assert [trial["reward"] for trial in trials.values()] == [1] * 9


@pytest.mark.parametrize("last_line", ["true", "false"])
def test_an_image_is_built_once_however_many_trials_wait_for_it(daemon, last_line):
    made = task(dockerfile=f"RUN echo {uuid4()} && {last_line}")
    trials = daemon.trials(daemon.finish(daemon.submit({"a": made, "b": made}, rollouts=4)))
    assert [trial["reward"] for trial in trials] == [1 if last_line == "true" else None] * 8
    assert sum(steps(trial)["image"]["output_size"] > 0 for trial in trials) == 1


@pytest.mark.parametrize(
    ("made", "step", "cause"),
    [
        (task(dockerfile="FORM typo"), "image", "FORM"),
        (task(dockerfile="COPY absent /"), "image", "absent"),
        (task(dockerfile="RUN sleep 600", environment="build_timeout_sec = 3"), "image", "budget of 3 s"),
        (task(dockerfile="RUN rm /usr/bin/bash"), "start", "needs bash"),
        (
            task(
                dockerfile='ENTRYPOINT ["sh", "-c", "echo no-config; exit 3"]',
                environment='healthcheck = {command = "false"}',
            ),
            "healthcheck",
            "no-config",
        ),
        (task(dockerfile="HEALTHCHECK --interval=1s --retries=1 CMD echo unwell; false"), "healthcheck", "unwell"),
        (
            task(environment='healthcheck = {command = "exit 9", retries = 2, interval_sec = 0}'),
            "healthcheck",
            "2 times",
        ),
        (task(environment='healthcheck = {command = "sleep 600", timeout_sec = 1}'), "healthcheck", "within 1 s"),
        (task(toml='[agent]\nuser = "ghost"'), "agent", "no user ghost"),
        (task(toml='[agent]\nuser = "nobody"', dockerfile="RUN chmod 700 /app"), "agent", "could not start in /app"),
        (task(toml='[verifier]\nuser = "ghost"'), "verify", "no user ghost"),
        (task(dockerfile="RUN rm /usr/bin/rm"), "seal", "rm: command not found"),
        (task(files={"solution/solve.sh": None}), "prepare", "solve.sh"),
        (task(toml='[verifier.env]\nA = "${PRIVATE_TO_WORKER}"'), "prepare", "${PRIVATE_TO_WORKER}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sampled(every=2)
def test_a_task_that_cannot_run_is_ungraded_once_with_its_cause(daemon, made, step, cause):
    trial = daemon.run_task(made)
    assert (verdict(trial), len(trial["attempts"])) == ((None, f"task/{step}"), 1), trial["attempts"][0]["fault"]
    assert cause in trial["fault"]["message"]


def test_failures_in_the_start_period_are_free_and_the_images_own_check_is_awaited(daemon):
    probe = "echo >>/probes; (( $(wc -l </probes) > 3 ))"
    environment = f'healthcheck = {{command = "{probe}", retries = 1, start_period_sec = 100, start_interval_sec = 0}}'
    dockerfile = "HEALTHCHECK --interval=2s CMD touch /checked"
    made = task("test -e /checked && touch saw", "test -e saw", environment=environment, dockerfile=dockerfile)
    assert verdict(daemon.run_task(made)) == (1, None)


def test_the_images_user_is_the_default_and_steps_start_as_under_docker_exec(daemon):
    dockerfile = (
        "RUN useradd -m worker && echo 'export FROM_PROFILE=yes' >/profile\nUSER worker\nWORKDIR /home/worker\n"
    )
    dockerfile += "ENV BASH_ENV=/profile folder=mine"
    show = "echo $(id -un) $HOME $PWD $FROM_PROFILE $folder "
    show += "$(grep SigIgn /proc/self/status | tail -c 8) $(env | grep -c TRIALYARD) $(cat)"
    trial = daemon.run_task(task(show, test=f"{show}; {PASS}", dockerfile=dockerfile, toml="[verifier]\nuser = 0"))
    rest = b" /home/worker yes mine 0000000 0\n"
    assert daemon.file(trial, "agent/oracle.txt") == b"worker /home/worker" + rest
    assert daemon.file(trial, "verifier/test-stdout.txt") == b"root /root" + rest


def test_variables_come_from_the_job_or_the_allow_list_and_go_only_where_they_belong(daemon):
    toml = '[verifier.env]\nA = "${MODE}"\nB = "${SHARED_BY_OPERATOR}"\nC = "${PRIVATE_TO_WORKER:-default}"\n'
    show = 'echo "$MODE|$A|$B|$C|$SHARED_BY_OPERATOR|$PRIVATE_TO_WORKER"'
    trial = daemon.run_task(task(show, test=f"{show}; {PASS}", toml=toml), env={"MODE": "$(a) 'b'"})
    assert daemon.file(trial, "agent/oracle.txt") == b"$(a) 'b'|||||\n"
    assert daemon.file(trial, "verifier/test-stdout.txt") == b"|$(a) 'b'|on-the-list|default||\n"


def test_the_cpu_limit_is_applied(daemon):
    quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | grep -qw 50000"
    assert verdict(daemon.run_task(task(passes_if=quota, environment="cpus = 0.5"))) == (1, None)


@pytest.mark.docker
def test_a_task_with_more_cpus_than_the_engine_still_runs(daemon):
    assert verdict(daemon.run_task(task(environment="cpus = 3"))) == (1, None)


@pytest.mark.parametrize(
    ("policy", "toml", "environment", "expected"),
    [
        ("standard", "", "", "online online"),
        ("standard", "", "allow_internet = false", "offline offline"),
        ("standard", '[agent]\nnetwork_mode = "no-network"', "", "offline online"),
        ("standard", '[agent]\nnetwork_mode = "public"', 'network_mode = "no-network"', "online offline"),
        ("strict", "", "", "offline online"),
    ],
)
@pytest.mark.sampled(every=2)
def test_each_phase_has_the_network_that_the_task_and_policy_give_it(daemon, policy, toml, environment, expected):
    show = f"getent hosts localhost >/dev/null && {{ {daemon.site.is_public} && echo online || echo offline; }}"
    trial = daemon.run_task(task(show, test=f"{show}; {PASS}", toml=toml, environment=environment), policy=policy)
    seen = daemon.file(trial, "agent/oracle.txt") + daemon.file(trial, "verifier/test-stdout.txt")
    assert seen.decode().split() == expected.split()


def test_sandboxes_cannot_reach_each_other(daemon):
    serve = "python3 -m http.server 8000 & until curl -so /dev/null $(hostname -i):8000; do :; done"
    job = daemon.submit({"server": task(f"{serve}; echo address $(hostname -i) ready; wait")})
    server = daemon.await_log(daemon.trials(job)[0], " ready")
    address = daemon.log(server).partition("address ")[2].split()[0]
    # 28 is curl's code for no answer in time.
    neighbour = daemon.run_task(task(f"curl -s --max-time 1 {address}:8000"))
    daemon.post(f"jobs/{job['id']}/cancel")
    assert neighbour["attempts"][0]["exit_code"] == 28


def test_a_task_md_runs_with_its_own_folder_names_and_the_agent_reads_only_its_prompt(daemon):
    settings = f"---\nsandbox:\n  docker_image: {BASE_IMAGE}\n  workdir: /app\noracle:\n  env: {{WORD: hi}}\n---\n"
    made = {
        "task.md": f"{settings}Notes.\n## prompt\nSay it.\n\\## role:kept\n## role:judge\nThe answer is hi.\n",
        "oracle/solve.sh": "source /oracle/say.sh",
        "oracle/say.sh": "echo $WORD >said",
        "verifier/test.sh": "cmp -s said /verifier/expected && echo 1 >/logs/verifier/reward.txt",
        "verifier/expected": "hi\n",
    }
    assert verdict(daemon.run_task(made)) == (1, None)
    reader = daemon.run_task(made, agent="mine", agent_command="cat $TRIALYARD_INSTRUCTION")
    assert daemon.file(reader, "agent/output.txt") == b"Say it.\n## role:kept\n"


def test_a_job_overrides_budgets_and_resources_and_gpus_are_asked_of_the_engine(engine_site, proxy):
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    needy = task(toml="[agent]\ntimeout_sec = 10", environment="cpus = 64\nmemory_mb = 64\ngpus = 2")
    overrides = {"cpus": 1, "memory_mb": 512, "gpus": 0, "agent_timeout_multiplier": 3, "verifier_timeout_sec": 50}
    trial = daemon.run_task(needy, timeout_multiplier=2, **overrides)
    assert [steps(trial)[name]["budget_sec"] for name in ("image", "agent", "verify")] == [1200, 30, 100]
    proxy.add(r"POST \S+/containers/\S+/start", answer=(500, "could not select device driver"))
    assert verdict(daemon.run_task(needy, cpus=1, max_attempts=1)) == (None, "infrastructure/start")
    first, second = (json.loads(call.body)["HostConfig"] for call in proxy.seen("/containers/create(?!.*firewall)"))
    assert (first["NanoCpus"], first["Memory"], first["DeviceRequests"]) == (10**9, 512 * 2**20, [])
    assert second["DeviceRequests"] == [{"Driver": "nvidia", "Count": 2, "Capabilities": [["gpu"]]}]

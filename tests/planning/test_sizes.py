"""What a queued trial counts for, when a worker decides whether there is room."""

import json

import pytest

from tests.support.tasks import task

INCLUDING = {
    "include": ["more/compose.yaml"],
    "services": {
        "base": {"profiles": ["never"], "cpus": "0.25", "mem_limit": "1g"},
        "near": {"extends": "base", "mem_limit": "100m"},
        "far": {"extends": {"file": "more/common.yaml", "service": "large"}},
        "circle": {"extends": "circle"},
    },
}
OTHER_FILES = {
    "environment/more/compose.yaml": "services: {queue: {mem_limit: 1048576}}",
    "environment/more/common.yaml": "services: {large: {cpus: 2}, unused: {cpus: 64}}",
    "environment/.env": 'export DB_CPUS="3" # three\nFROM_JOB=1m\n',
}
VARIABLES = {
    "db": {"cpus": "$DB_CPUS", "mem_limit": "${FROM_JOB}"},
    "cache": {"cpus": "${UNSET:-${CPUS}}", "mem_limit": "${UNSET}"},
}


@pytest.mark.parametrize(
    ("compose", "request_", "size"),
    [
        ({"services": {"db": {"cpus": 0.5, "mem_limit": "1.5GB"}, "plain": {}}}, {}, (1.5, 2036)),
        ({"services": {"db": {"deploy": {"resources": {"limits": {"cpus": "2", "memory": "256M"}}}}}}, {}, (3, 756)),
        ({"services": {"main": {"cpus": 4, "mem_limit": "${MEMORY}"}}}, {}, (4, 500)),
        ({"services": {"main": {"cpus": 4}, "db": {"cpus": 1}}}, {"cpus": 2}, (3, 500)),
        ({"services": VARIABLES}, {"env": {"FROM_JOB": "2g"}}, (5, 2548)),
        (INCLUDING, {}, (3.25, 601)),
        ({"services": {"db": {"cpus": "nan", "mem_limit": "9" * 20 + "p"}}}, {}, (1, 2**31 - 1)),
    ],
)
def test_a_trials_size_includes_its_services(api, compose, request_, size):
    files = {"environment/docker-compose.yaml": json.dumps(compose)} | OTHER_FILES
    job = api.submit({"a": task(environment="cpus = 1\nmemory_mb = 500", files=files)}, **request_)
    (stored,) = api.site.sql("SELECT cpus, memory_mb FROM trials WHERE job_id = CAST($1::text AS uuid)", job["id"])
    assert tuple(stored) == size


def test_a_python_agents_trial_includes_its_driver(api):
    terminus = {"agent": "terminus-2", "model": "openai/gpt-4.1", "secrets": {"OPENAI_API_KEY": "sk-0123456789"}}
    job = api.submit({"a": task(environment="cpus = 1\nmemory_mb = 500")}, **terminus)
    (stored,) = api.site.sql("SELECT cpus, memory_mb FROM trials WHERE job_id = CAST($1::text AS uuid)", job["id"])
    assert tuple(stored) == (1, 850)

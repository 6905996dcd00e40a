import sys

import pytest

from tests.support.tasks import write
from tests.support.tools import tool
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.compose import Compose
from trialyard.domain.tasks.task import Environment
from trialyard.sandbox.compose import ComposeResolver
from trialyard.settings import Settings


async def read(folder, program, doublings):
    variables = "V0=x\n" + "".join(f"V{n + 1}=${{V{n}}}${{V{n}}}\n" for n in range(doublings))
    services = f"services: {{main: {{environment: {{A: '${{V{doublings}}}'}}}}}}"
    write(folder, {"environment/.env": variables, "environment/docker-compose.yaml": services})
    environment = Environment(image="base", compose=Compose(needs={}, task_digest=""))
    return await ComposeResolver(Settings(home=folder, compose=program), folder).read(folder, environment, {})


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
@pytest.mark.parametrize(("doublings", "cause"), [(25, "filled in"), (31, "memory")])
async def test_variables_that_double_are_the_tasks_fault(tmp_path, doublings, cause):
    with pytest.raises(TaskError, match=cause):
        await read(tmp_path, tool("compose/bin/docker-compose"), doublings)


async def test_a_compose_that_cannot_start_is_not_the_tasks_fault(tmp_path):
    with pytest.raises(InfrastructureError, match="cannot start Compose"):
        await read(tmp_path, write(tmp_path, {"compose": ""}) / "compose", 1)

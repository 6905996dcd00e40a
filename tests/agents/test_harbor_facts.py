"""config/harbor/agents.json says what the pinned Harbor does."""

import re
import subprocess

import pytest

from tests.support.daemon import PROJECT
from tests.support.tools import tool
from trialyard.agents.catalog import providers
from trialyard.agents.harbor_agents import harbor_agents
from trialyard.agents.harbor_release import HARBOR_VERSION


def test_it_has_the_classes_that_harbor_registers_and_every_provider():
    (installed,) = tool("harbor").glob(f"lib/*/site-packages/harbor-{HARBOR_VERSION}.dist-info")
    # Read and not imported, because this install lacks most of Harbor's dependencies.
    factory = (installed.parent / "harbor/agents/factory.py").read_text()
    registered = set(re.findall(r'"(harbor\.agents\.[\w.]+:\w+)"', factory))
    assert {agent.import_paths[0] for agent in harbor_agents().values()} == registered
    assert harbor_agents()["terminus-2"].providers == list(providers()), "write it again, as docs/development.md says"


@pytest.mark.release_only
def test_it_is_what_the_script_reads_from_harbor():
    command = [tool("whole_harbor/bin/python"), PROJECT / "deploy/dev/describe_harbor_agents.py"]
    assert (PROJECT / "config/harbor/agents.json").read_text() == subprocess.check_output(command, text=True)

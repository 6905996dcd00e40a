"""Settings files as editors save them, and as people paste them from a web page."""

import io

import pytest

from tests.support.tasks import tar
from trialyard.domain.errors import InvalidError
from trialyard.formats.archives.reader import ArchiveLimits, read_archive
from trialyard.formats.compose.file import inspect_compose
from trialyard.formats.harbor.mcp_config import read_mcp_config
from trialyard.formats.harbor.registry import read_dataset
from trialyard.formats.harbor.task_md import read_task_md
from trialyard.formats.harbor.task_toml import parse_task_toml


def compose(data):
    folder = read_archive(io.BytesIO(tar({"c.yaml": data})), io.BytesIO(), ArchiveLimits(10_000, 10))
    return inspect_compose(folder, "c.yaml").needs


def mcp(data):
    return read_mcp_config(data, "mcp.json")


def task_md(data):
    settings, instruction = read_task_md(data)
    return settings.task(), instruction


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (compose, "services:\n  café:\n    privileged: true\n"),
        (mcp, '{"mcpServers":\n{"café": {"url": "http://docs/mcp"}}}\n'),
        (task_md, "---\nmetadata:\n  author: Zoë\n---\nWrite café.\n"),
        (
            lambda data: read_dataset(data, "set", "r"),
            '[{"name": "set", "version": "1",\n"tasks": [{"name": "café", "path": "a"}]}]\n',
        ),
    ],
)
def test_a_file_saved_on_windows_reads_like_a_clean_one(read, text, encoding):
    assert read(text.replace("\n", "\r\n").encode(encoding)) == read(text.encode())


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (parse_task_toml, "[agent]\ntimeout_sec =\xa060\n", "line 2 has a no-break space"),
        (task_md, "---\nagent:\n  user:\xa0me\n  timeout_sec: 60\n---\nGo.\n", "line 3 has a no-break space"),
        (compose, "services:\n\tdb: {}\n", "line 2 has a tab"),
        (mcp, '// servers\n{"mcpServers": {}}', "not valid JSON"),
    ],
)
def test_a_syntax_error_names_its_cause(read, text, cause):
    with pytest.raises(InvalidError) as raised:
        read(text.encode())
    assert cause in raised.value.findings[0].message

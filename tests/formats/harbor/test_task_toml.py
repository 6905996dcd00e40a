import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.daemon import PROJECT
from trialyard.domain.errors import InvalidError
from trialyard.formats.harbor.task_toml import parse_task_toml

CORPUS = PROJECT.parent / "shared/corpus/task-toml"
ORDINARY = '[metadata]\nauthor = "Zoë"\n[agent]\ntimeout_sec = 90\nuser = 1000\n[environment]\nmemory = "1.5G"\n'


def parse(text):
    return parse_task_toml(text.encode())


def test_an_empty_file_gives_the_default_budgets_and_a_public_network():
    task, warnings = parse("")
    assert (task.environment.budget, task.agent.budget, task.verifier.budget) == (600, 3600, 600)
    assert (task.agent.network, task.unsupported, warnings) == ("public", [], [])


@pytest.mark.parametrize(
    "saved",
    [
        ORDINARY.encode("utf-8-sig"),
        ORDINARY.replace("\n", "\r\n").encode(),
        ORDINARY.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "powershell"],
)
def test_how_the_file_was_saved_makes_no_difference(saved):
    task, _ = parse_task_toml(saved)
    assert task == parse(ORDINARY)[0]
    assert (task.metadata, task.agent.user, task.environment.memory_mb) == ({"author": "Zoë"}, "1000", 1536)


def test_odd_but_harmless_files_load_with_warnings():
    task, warnings = parse(
        '[task]\ndescription = "x"\n[tools]\nshell = true\n[agent]\ntimeout_secs = 5\n'
        '[environment]\nallow_internet = true\nnetwork_mode = "no-network"\n'
    )
    assert task.environment.network == "no-network"
    found = {warning.field: (warning.line, warning.message) for warning in warnings}
    assert {field: line for field, (line, _) in found.items()} == {
        "task": 1,
        "tools": 3,
        "agent.timeout_secs": 6,
        "environment.allow_internet": 8,
    }
    assert "did you mean 'timeout_sec'" in found["agent.timeout_secs"][1]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("[agent]\n\ntimeout_sec = \n", 3, "not valid TOML"),
        ("[agent]\ntimeout_sec = -5\n", 2, "agent.timeout_sec"),
        ("[agent]\ntimeout_sec = 0\n", 2, "agent.timeout_sec"),
        ("[agent]\ntimeout_sec = true\n", 2, "agent.timeout_sec"),
        ("\nverifier.timeout_sec = nan\n", 2, "verifier.timeout_sec"),
        ("[environment]\ncpus = -1\n", 2, "environment.cpus"),
        ('[environment]\nmemory = "2GB"\n', 1, 'a size such as "2G"'),
        ('[environment]\nmemory = "2G"\nmemory_mb = 1\n', 1, "disagree"),
        ('[environment]\nnetwork_mode = "none"\n', 2, "no-network"),
        ('[environment]\ndocker_image = "../../info?"\n', 2, "environment.docker_image"),
        ('[environment]\ndocker_image = "a/../../info"\n', 2, "environment.docker_image"),
        ("[environment.env]\nPORT = 80\n", 2, "environment.env.PORT"),
        ('[environment.env]\nA = "\\u0000"\n', 2, "NUL"),
        ("a = " + "[" * 5000, None, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_with_its_line(text, line, cause):
    with pytest.raises(InvalidError) as refusal:
        parse(text)
    (finding,) = refusal.value.findings
    assert finding.line == line
    assert cause in str(finding)


def test_another_encoding_is_named_as_the_cause():
    with pytest.raises(InvalidError) as refusal:
        parse_task_toml(ORDINARY.encode("cp1252"))
    assert str(refusal.value.findings[0]) == "task.toml, line 2: not valid UTF-8; save the file as UTF-8"


def test_metadata_becomes_plain_json():
    task, _ = parse('[metadata]\nday = 2026-01-02\nodd = nan\ntext = "a\\u0000"\nlist = [1, {a = true}]\n')
    assert task.metadata == {"day": "2026-01-02", "odd": "nan", "text": "a\ufffd", "list": [1, {"a": True}]}


@given(
    st.lists(st.sampled_from(["[agent]", "[[steps]]", "[task]", "user", "env", "=", "1", '"', "{}", "[]", "\n", "."]))
)
def test_any_text_either_loads_or_is_refused_with_a_place(tokens):
    try:
        findings = parse("".join(tokens))[1]
    except InvalidError as refusal:
        findings = refusal.findings
    assert all(finding.file == "task.toml" for finding in findings)


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of other people's files is not beside the project")
def test_published_files_parse():
    refused = []
    files = sorted(CORPUS.rglob("*.toml"))
    for path in files:
        try:
            parse_task_toml(path.read_bytes())
        except InvalidError:
            refused.append(path)
    assert refused == [path for path in files if "INVALID" in str(path.relative_to(CORPUS))]
    assert len(files) - len(refused) >= 59

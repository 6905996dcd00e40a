import io

import pytest

from tests.support.bundles import bundle, unpacked
from tests.support.tasks import Link, tar, task, tree, write
from trialyard.domain.errors import InvalidError
from trialyard.formats.harbor.layout import find_layout
from trialyard.formats.harbor.local_folder import pack_folder

TASKS = tree({"a": task()}, "tasks/")
MODULE = {"env.py": "def load_environment(): ...\n"}
TASKSET = "class Mine(vf.Taskset[Task]):\n    pass\n"
TASK_MD = "---\nagent: {}\n---\nDo it.\n"


def requiring(requirement, start=""):
    return MODULE | {"pyproject.toml": f"{start}[project]\r\ndependencies = ['httpx>=1', '{requirement}']\r\n"}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"gateway-api-world.toml": "", "gateway-bundle.toml": "", "gateway-env.toml": ""} | TASKS, "api"),
        ({"gateway-bundle.toml": "", "gateway-env.toml": ""}, "bundle"),
        ({"gateway-env.toml": "", "mcp.json": "not read"} | TASKS, "mock-tools"),
        (requiring("verifiers>=0.2") | TASKS | {"docs/gateway-env.toml": ""}, "harbor"),
        (tree({"a": task(files={"__init__.py": ""})}), "harbor"),
        (requiring("verifiers>=0.2", "\ufeff"), "verifiers-v1"),
        (requiring("verifiers[all] (<2, ~= 0.10.1)"), "verifiers-v1"),
        (requiring("verifiers==1"), "verifiers-v1"),
        (requiring("verifiers>=0.2.x"), "verifiers-v1"),
        (requiring("verifiers[all] ~= 1"), "verifiers-v1"),
        (requiring("verifiers>=0.3 <1"), "verifiers-v1"),
        (requiring("verifiers-extras>=3.x"), "verifiers"),
        (requiring("verifiers>=0.1.x") | {"env.py": ""}, "verifiers"),
        ({"pkg/__init__.py": "", "pkg/deep/x.py": "import verifiers.v1 as vf\n"}, "verifiers-v1"),
        ({"pkg/__init__.py": f"__all__ = ['Mine']\n{TASKSET}"}, "verifiers-v1"),
        ({"pkg/__init__.py": f"# import verifiers.v1\nimport verifiers as vf\n{TASKSET}"}, "verifiers"),
        (requiring("verifiers>=0.1.14,<1.0"), "verifiers"),
        (requiring("verifiers-extras>=3"), "verifiers"),
        ({"pyproject.toml": "[project]\ndependencies = ['verifiers']", "env.py": ""}, "verifiers"),
        (MODULE | {"pyproject.toml": "[broken"}, "verifiers"),
        (MODULE | {"instruction.md": "", "tests/test_env.py": ""}, "verifiers"),
    ],
)
def test_the_first_rule_that_matches_gives_the_kind_and_the_stored_bundle_is_the_same_again(files, kind):
    first = bundle(tar(files), benchmark="b")
    assert (first.kind, bool(first.tasks)) == (kind, kind == "harbor")
    has_unrun_task = kind != "harbor" and "tasks/a/task.toml" in files
    assert [each.file for each in first.warnings] == ["tasks/a"] * has_unrun_task
    for archive in (first.tar, tar(tree({"repo": files}, "outer/") | {"outer/.git/HEAD": ""})):
        assert bundle(archive, benchmark="other") == first


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no files"),
        ({"notes/task.md": "No front matter.\n---\n"}, "no folder has a task.toml"),
        ({"README.md": "", "make_tasks.py": "print()"}, "It holds README.md, make_tasks.py"),
        ({"pyproject.toml": "[project]\ndependencies = ['verifiers-extras']", "src/a/__init__.py": ""}, "right folder"),
        ({"tasks.zip": "PK"}, "tasks.zip: is an archive inside"),
        ({"a/task.yaml": "", "a/Dockerfile": ""}, "Terminal-Bench 1"),
        ({"a/task.toml.txt": "", "README": ""}, "a: is no task, because task.toml.txt"),
        ({"config.json": "", "result.json": ""}, "trialyard import"),
        ({"sorting/SKILL.md": ""}, "--skill"),
        (task(files={"task.toml": None}) | {"make.py": ""}, "task.toml: the file is missing"),
    ],
)
def test_what_is_no_kind_of_bundle_is_refused_with_the_likely_cause(files, cause):
    with pytest.raises(InvalidError) as raised:
        bundle(tar(files))
    assert cause in str(raised.value.findings[0])


def test_a_task_md_makes_a_task_only_with_front_matter_or_a_tasks_other_parts():
    files = {
        "clean/task.md": TASK_MD,
        "clean/environment/fixture/task.toml": "",
        "windows/task.md": "\ufeff" + TASK_MD.replace("\n", "\r\n"),
        "powershell/task.md": TASK_MD.encode("utf-16"),
        "notes/task.md": "Things to do\n",
        "broken/task.md": "Do it.\n",
        "broken/verifier/test.sh": "",
    }
    layout = find_layout(unpacked(tar(files)), "b")
    assert (layout.kind, [each.name for each in layout.tasks]) == (
        "harbor",
        ["broken", "clean", "powershell", "windows"],
    )
    assert [each.name for each in find_layout(unpacked(tar({"task.md": TASK_MD})), "b").tasks] == ["b"]


def test_a_local_task_md_folder_keeps_its_links(tmp_path):
    files = {"a/task.md": TASK_MD, "a/oracle/x": "", "a/verifier/x": Link("../oracle/x")}
    packed = io.BytesIO()
    pack_folder(write(tmp_path, files), packed)
    assert find_layout(unpacked(packed.getvalue()), "b").root.digest() == unpacked(tar(files)).digest()

import io

import pytest

from tests.support.bundles import bundle
from tests.support.tasks import Link, staged, tar, task, tree
from trialyard.formats.harbor.staging import unpack_task

DOCKERFILE = "FROM scratch\n"
TASK_MD = "---\nsandbox: {docker_image: base}\n---\nDo it.\n"


def inside(path, files):
    return tree({path: files})


@pytest.mark.parametrize("others", [{}, {"other": task()}])
def test_a_task_in_another_tasks_folder_is_a_task_too(others, tmp_path):
    inner = task(files={"instruction.md": "The inner one.\n"})
    read = bundle(tar(tree({"outer": task(files=inside("variants/inner", inner))} | others)))
    assert [each.name for each in read.tasks] == ["inner", *others, "outer"]
    assert [(each.file, "task of its own" in each.message) for each in read.warnings] == [
        ("outer/variants/inner", True)
    ]
    found = read.tasks[0]
    unpack_task(io.BytesIO(read.tar[found.offset :][: found.size]), found.path, tmp_path)
    assert (tmp_path / "instruction.md").read_text() == "The inner one.\n"
    instructions = [read.tar[at:][:size] for each in read.tasks for at, size in each.instructions]
    assert instructions == [b"The inner one.\n"] + [b"Do it.\n"] * (len(others) + 1)
    assert bundle(read.tar) == read


def test_a_dockerfile_beside_an_image_is_told_once_and_the_image_is_used():
    read = bundle(tar(tree({f"t{n}": task(files={"environment/Dockerfile": DOCKERFILE}) for n in range(9)})))
    assert all(each.task.environment.image for each in read.tasks)
    (warning,) = read.warnings
    assert warning.file == "t0/environment/Dockerfile"
    assert "docker_image is set" in warning.message
    assert "8 more" in warning.message


@pytest.mark.parametrize(
    ("made", "file", "why"),
    [
        (task(files=inside("tests/sample", task())), "tests/sample", "move it out"),
        (task(files={"draft/task.toml": ""}), "draft", "is not run"),
        (task(files={"Dockerfile": DOCKERFILE}), "Dockerfile", "outside environment/"),
        (task(files={"tests/Dockerfile": DOCKERFILE}), "tests/Dockerfile", "separate"),
        (
            task(toml='[verifier.environment]\ndocker_image = "judge"', files={"tests/Dockerfile": DOCKERFILE}),
            "tests/Dockerfile",
            "another image",
        ),
        (task(files={"task.md": "---\ntitle: Notes\n---\nText\n"}), "task.md", "is not read"),
        (task(files={"task.toml": None, "task.md": TASK_MD}), "instruction.md", "is not shown"),
        (task(files={"verifier/test.sh": ""}), "verifier", "tests/ is"),
        (task(files={"solution/solve.sh": None, "solution/solution.sh": ""}), "solution", "no solve.sh"),
        (staged({"one": {}}, files={"steps/two/instruction.md": ""}), "steps/two", "[[steps]]"),
        (task(files={"mcp.json": "{}"}), "mcp.json", "environment.mcp_servers"),
        (task(files={".harborignore": "*.log"}), ".harborignore", "no effect"),
    ],
)
def test_a_part_of_a_task_that_is_not_used_is_named(made, file, why):
    read = bundle(tar(tree({"a": made, "b": task()})))
    assert [each.name for each in read.tasks] == ["a", "b"]
    assert [(each.task, each.file, why in each.message) for each in read.warnings] == [("a", f"a/{file}", True)]


@pytest.mark.parametrize(
    ("files", "file"),
    [
        ({"old/task.yaml": "", "old/tests/test_outputs.py": ""}, "old"),
        ({"draft/instruction.md": ""}, "draft"),
        ({"draft/tests/test.sh": ""}, "draft"),
        ({"again": Link("a")}, "again"),
        ({"more.tar.gz": ""}, "more.tar.gz"),
    ],
)
def test_what_might_have_been_a_task_is_named(files, file):
    assert [each.file for each in bundle(tar(tree({"a": task()}) | files)).warnings] == [file]


def test_ordinary_files_and_fixtures_draw_no_warning():
    tasks = {
        "fixture": task(dockerfile="", files={"environment/app/task.toml": "", "README.md": "", "tests/data.zip": ""}),
        "separate": task(toml='[verifier]\nenvironment_mode = "separate"', files={"tests/Dockerfile": DOCKERFILE}),
        "linked": task(files={"verifier": Link("tests")}),
        "staged": staged({"one": {}, "two": {}}),
    }
    assert bundle(tar(tree(tasks) | {"README.md": "", "scripts/make.py": "", "tests/test_make.py": ""})).warnings == []

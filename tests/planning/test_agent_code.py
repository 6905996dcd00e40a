"""A Python agent's code is stored by its content, and a job is refused if its class plainly cannot be imported."""

import codecs

import pytest

from tests.support.tasks import Link, tar, task, zipped

CLASS = "class Agent: ...\n"


@pytest.fixture(scope="module")
def plan(api):
    benchmark = api.push({"a": task()})

    def plan(agent, files=None, **request):
        request |= {"agent_code": api.push_agent_code(files)["digest"]} if files else {}
        return api.http.post("/v1/jobs", json={"benchmark": benchmark, "agent": agent, "dry_run": True} | request)

    return plan


def test_the_digest_depends_only_on_content_and_is_pinned(api, plan):
    clean = {"pkg/a.py": CLASS, "pkg/one.txt": "hi", "pkg/two.txt": "hi", "requirements.txt": "rich==14.0\nsix\n"}
    saved = {
        "requirements.txt": "# tools\r\nrich==14.0 --hash=sha256:00 # x\r\nHarbor<0.20\r\n-r more/base.in\r\n".encode(
            "utf-16"
        ),
        "more/base.in": "six",
        "./pkg/two.txt": Link("one.txt"),
        "pkg/one.txt": "hi",
        "pkg/a.py": CLASS.encode("utf-16"),
        "pkg/__pycache__/a.cpython-312.pyc": "junk",
        ".env": "KEY=secret",
    }
    first = api.http.post("/v1/agent-code", content=zipped(clean | {"more/base.in": "six"})).json()
    second = api.http.post("/v1/agent-code", content=tar(saved, "w:gz")).json()
    assert (first["files"], first["modules"], first["requirements"]) == (5, ["pkg"], ["rich==14.0", "six"])
    assert second | {"warnings": []} == first
    hashes, harbor = (each["message"] for each in second["warnings"])
    assert ("hashes are left out" in hashes, "ask for harbor<0.20, but the agent runs on" in harbor) == (True, True)
    assert api.push_agent_code(saved | {"pkg/one.txt": "ho"})["digest"] != first["digest"]
    assert plan("pkg.a:Agent", agent_code=first["digest"]).json()["pin"]["agent"]["code_digest"] == first["digest"]


@pytest.mark.parametrize(
    ("files", "status", "said"),
    [
        ({"README.md": ""}, 422, "holds no Python module"),
        ({"a.py": Link("../../outside.py")}, 422, "points outside"),
        ({"a.py": CLASS, "loop": Link(".")}, 422, "the link loops"),
        ({"harbor.py": ""}, 422, "would take the place of Harbor"),
        ({"requirements.txt": "six\npip install rich"}, 422, "line 2: 'pip install rich' is not a requirement"),
        ({"requirements.txt": "-r base.txt"}, 422, "includes base.txt, which does not exist"),
        ({"requirements.txt": "-i https://me:hunter2@index.test/simple"}, 422, "line 1: has a URL with a user"),
        ({"requirements.txt": "x @ git+https://${TOKEN}@git.test/x"}, 422, "a password or a variable"),
        ({"a.py": CLASS, "big": bytes(16 * 2**20)}, 413, "limit of 16,777,216 bytes"),
    ],
)
def test_an_upload_that_cannot_be_used_is_refused(api, files, status, said):
    response = api.http.post("/v1/agent-code", content=tar(files, "w:gz"))
    assert (response.status_code, "hunter2" in response.text) == (status, False)
    assert said in response.json()["detail"]


@pytest.mark.parametrize(
    ("agent", "files", "said"),
    [
        ("mine:Agent", None, "is needed to import mine; send the folder"),
        ("oracle", {"mine.py": CLASS}, "oracle is no Python class"),
        ("mien:Agent", {"mine.py": CLASS}, "no module mien; did you mean 'mine'?"),
        ("mine:Agent", {"project/src/mine.py": CLASS}, "inside project/src/, so make that folder the archive's root"),
        ("pkg.gone:Agent", {"pkg/__init__.py": "", "requirements.txt": "six"}, "no module pkg.gone"),
        ("mine:Agnet", {"mine.py": CLASS}, "mine.py has no class Agnet; did you mean 'Agent'?"),
        ("pkg:Agent", {"pkg/__init__.py": "", "pkg/core.py": CLASS}, "write pkg.core:Agent"),
        ("mine:Agent", {"mine.py": 'x = f"{1}"\nclass Agent\n'}, "mine.py, line 2: expected ':'"),
        ("mine:Agent", {"mine.py": f"import util\n{CLASS}", "util.py": "def f(): await g()"}, "util.py, line 1"),
        ("pkg.a:Agent", {"pkg/__init__.py": "", "pkg/a.py": f"from .gone import x\n{CLASS}"}, "imports pkg.gone"),
        ("mine:Agent", {"mine.py": f"from .util import x\n{CLASS}", "util.py": ""}, "above its top package"),
    ],
)
def test_a_class_that_cannot_be_imported_is_refused_with_what_to_write(plan, agent, files, said):
    assert said in plan(agent, files).json()["detail"]


def test_long_and_many_imports_are_checked_quickly(plan):
    files = {"pkg/__init__.py": "", "pkg/long.py": f"import pkg{'.a' * 100_000}\n{CLASS}"}
    assert plan("pkg.long:Agent", files).is_success
    files["pkg/many.py"] = "".join(f"import pkg.gone{number}\n" for number in range(5000))
    assert len(plan("pkg.many:Agent", files).json()["errors"]) == 20


def test_an_unknown_digest_is_refused(plan):
    assert "upload it to POST /v1/agent-code" in plan("mine:Agent", agent_code="sha256:00").json()["detail"]


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + b"class Agent:\r\n    pass\r\n",
        "raise SystemExit('it was run')\nif True:\n    from elsewhere import Thing as Agent",
        "from elsewhere import *",
        "def __getattr__(name): ...",
        "def make():\n    global Agent\n    Agent = 1\nmake()",
        f"try:\n    import broken\nexcept SyntaxError:\n    pass\n{CLASS}",
        "class Agent[T]: ...",
        f"type Pair = tuple[int, int]\n{CLASS}",
        f'print(\n    f"{{"a#b".split("#")}}",\n)\n{CLASS}',
        f"x = f'{{1 +\n2}}'\n{CLASS}",
        f"x = t'{{1}}'\n{CLASS}",
        f"try: pass\nexcept KeyError, OSError: pass\n{CLASS}",
    ],
)
def test_what_may_import_on_a_newer_python_is_accepted(plan, source):
    response = plan("mine:Agent", {"mine.py": source, "broken.py": "def"})
    assert response.is_success, response.text


def test_a_module_may_come_from_harbor_or_from_the_requirements(plan):
    assert plan("harbor.agents.newer:Agent").is_success
    assert plan("acme.agents:Agent", {"requirements.txt": "acme-agents==1.0"}).is_success

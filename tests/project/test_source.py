"""Rules that keep the source easy to search and to read."""

import ast
from collections import Counter

import pytest

from tests.support.daemon import PROJECT


@pytest.fixture(scope="module")
def classes():
    """Each public class of the source, with the path of its file."""
    return [
        (path.relative_to(PROJECT), node)
        for path in sorted((PROJECT / "service").rglob("*.py"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_no_public_class_name_is_defined_twice(classes):
    counts = Counter(node.name for _, node in classes)
    assert sorted(f"{node.name} in {path}" for path, node in classes if counts[node.name] > 1) == []


def test_every_public_class_has_a_docstring(classes):
    assert [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_every_protocol_method_has_a_docstring(classes):
    assert [
        f"{path}: {node.name}.{method.name}"
        for path, node in classes
        if any(ast.unparse(base).partition("[")[0] == "Protocol" for base in node.bases)
        for method in node.body
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) and not ast.get_docstring(method)
    ] == []

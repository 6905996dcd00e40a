"""Reads Python source without running it. The source may be written for a newer Python than this one."""

import ast
import codecs
import re
import symtable
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source, resolve_name

from trialyard.domain.errors import Finding
from trialyard.domain.jobs.agent_code import ModuleOutline
from trialyard.domain.text import decode_loosely, with_lf
from trialyard.domain.values import shorten, storable

# A larger file is taken on trust. It could need more time and memory than one file of an upload gets.
MAX_PARSED_BYTES = 256 * 1024
# No real module has a longer name, and each name costs time when a job is checked.
_MAX_IMPORT_LENGTH = 255

_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_COMMENT_OR_STRING = re.compile(
    r"""\#[^\n]* | (?P<prefix>\b[A-Za-z]{1,2})?
    (?: (?P<long>'{3}|"{3}) (?:\\.|[^\\])*? (?:(?P=long)|\\?\Z)
      | (?P<short>['"]) (?P<line>(?:\\.|(?!(?P=short))[^\\\n])*) (?P=short)? )""",
    re.VERBOSE | re.DOTALL,
)
_NEWER_STATEMENT = re.compile(
    r"""\b(?:def|class)[ \t]+\w+[ \t]*\[         # type parameters, 3.12
    | \btype[ \t]+\w+[ \t]*[=\[]                 # type aliases, 3.12
    | \bexcept\b[^:(\n]{1,200},                  # several exceptions with no brackets, 3.14
    | \blazy[ \t]+(?:import|from)\b              # 3.15
    | [\[({]\s*\*[^,]{1,200}\bfor\b              # unpacking in a comprehension, 3.15""",
    re.VERBOSE,
)
_IMPORT = re.compile(r"^[ \t]*(?:lazy[ \t]+)?((?:from|import)\b(?:\\\n|\([^()]*\)|[^\n(])*)", re.MULTILINE)
_BINDS_ANY_NAME = re.compile(
    r"\bimport\s*\*|\b(?:globals|locals|vars)\(\)|(?<![.\w])exec\(|\bsys\.modules\b|\b__path__\b"
)


def normalize_source(data: bytes) -> bytes:
    """Return source that was saved as UTF-16 in UTF-8. Python reads the other ways of saving it as they are."""
    return decode_loosely(data).encode() if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else data


def outline(file: str, data: bytes) -> ModuleOutline:
    """Describe the module at a path below the folder that it is imported from."""
    text = with_lf(decode_loosely(data))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data)
            # Some errors, such as an await outside a coroutine, show only in this stage.
            compile(tree, "<module>", "exec", dont_inherit=True)
            symbols = symtable.symtable(decode_source(data), "<module>", "exec").get_symbols()
    except (RecursionError, MemoryError):
        return ModuleOutline(file=file)
    except (SyntaxError, ValueError) as error:
        message = shorten(storable(getattr(error, "msg", str(error))), 300)
        finding = Finding(file=file, line=getattr(error, "lineno", None) or None, message=message)
        return ModuleOutline(file=file, error=None if _may_be_newer(text) else finding)
    bound = [each for each in symbols if each.is_assigned() or each.is_imported() or each.is_declared_global()]
    names = sorted(each.get_name() for each in bound)
    imports = list(_imports(tree.body, file))
    return ModuleOutline(
        file=file,
        names=None if "__getattr__" in names or _BINDS_ANY_NAME.search(_code_only(text)) else names,
        classes=[node.name for node in tree.body if isinstance(node, ast.ClassDef)],
        imports={module: line for module, _, line in reversed(imports)},
        members=[member for _, members, _ in imports for member in members],
    )


def imported_names(file: str, text: str) -> Iterator[str]:
    """Yield the full name of all that a module may import, at any depth and under any condition."""
    for statement in _IMPORT.findall(_code_only(text)):
        with suppress(*_UNREADABLE):
            for module, members, _ in _imports(ast.parse(statement).body, file):
                yield from (module, *members)
    yield from re.findall(r"""\b(?:import_module|__import__)\(\s*['"](\w[\w.]*)['"]""", text)


def short_strings(text: str) -> set[str]:
    """Return the strings of a module that are on one line, as they are written."""
    return {found["line"] for found in _COMMENT_OR_STRING.finditer(text) if found["line"]}


def _imports(statements: Iterable[ast.stmt], file: str) -> Iterator[tuple[str, list[str], int]]:
    """Yield each imported module, with the full names of what is taken from it, and the line."""
    package = ".".join(file.split("/")[:-1])
    for node in statements:
        if isinstance(node, ast.Import):
            yield from ((alias.name, [], node.lineno) for alias in node.names if len(alias.name) <= _MAX_IMPORT_LENGTH)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            # One that leads above the top package keeps its dots.
            with suppress(ImportError):
                module = resolve_name(module, package)
            if len(module) <= _MAX_IMPORT_LENGTH:
                yield module, [f"{module}.{alias.name}" for alias in node.names], node.lineno


def _code_only(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda found: "" if found[0].startswith("#") else '""', text)


def _may_be_newer(text: str) -> bool:
    """Whether the text has syntax of a later Python. An error can show far from its cause, so any place counts."""
    for found in _COMMENT_OR_STRING.finditer(text):
        if {"f", "t"} & set((found["prefix"] or "").lower()):
            try:
                with warnings.catch_warnings(action="ignore"):
                    ast.parse(found[0])
            except _UNREADABLE:
                return True
    return bool(_NEWER_STATEMENT.search(_code_only(text)))

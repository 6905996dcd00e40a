"""The manual's links, and the references to its pages in other files, lead somewhere."""

import re
from functools import cache

from tests.support.daemon import PROJECT

_PAGES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md"), PROJECT / "migrations/README.md"]
_FOLDERS_WITH_REFERENCES = (".ci", "config", "deploy", "examples", "migrations", "service", "tests")


@cache
def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield each relative link as it is written, with the file and the anchor that it names."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_resolves():
    broken = [
        f"{page.relative_to(PROJECT)}: {link}"
        for page in _PAGES
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    linked = {target for _, target, _ in links(PROJECT / "README.md")}
    assert {page.resolve() for page in PROJECT.glob("docs/**/*.md")} - linked == set()


def test_every_page_that_another_file_names_exists():
    files = [PROJECT / "Makefile", PROJECT / "pyproject.toml", *_PAGES]
    files += [file for folder in _FOLDERS_WITH_REFERENCES for file in (PROJECT / folder).rglob("*")]
    missing = [
        f"{file.relative_to(PROJECT)}: {name}"
        for file in files
        if file.is_file() and file.suffix not in {".pyc", ".whl"}
        for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text(errors="replace"))
        if not (PROJECT / name).exists()
    ]
    assert not missing, "\n".join(missing)

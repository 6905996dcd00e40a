"""Reads the differences that docs/reference/harbor.md lists in the last column of its tables.

An entry there is a case's name or a glob of facts, in backticks. Words in brackets after it narrow it to some agents,
to one phase or to some networks: `env.HTTP_PROXY` (real agents, verifier, allowlist, no-network).
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tests.parity.agents import AGENTS

PHASES = ("agent", "verifier")
_NETWORKS = {"public", "allowlist", "no-network"}
_REAL = "real agents"
_ENTRIES = re.compile(r"((?:`[^`]+`(?:, )?)+)(?: \(([^)]+)\))?")


@dataclass(frozen=True)
class Entry:
    name: str
    words: frozenset[str] = frozenset()

    def _allows(self, choices, *actual):
        named = self.words & set(choices)
        return not named or not named.isdisjoint(actual)

    def is_about(self, agent):
        return self._allows([*AGENTS, _REAL], agent.name, _REAL if agent.is_real else None)

    def covers(self, fact, phase, network):
        return fnmatchcase(fact, self.name) and self._allows(PHASES, phase) and self._allows(_NETWORKS, network)


@dataclass(frozen=True)
class Listed:
    cases: list[Entry]
    facts: list[Entry]

    @classmethod
    def read(cls, page):
        section = page.split("\n## Differences from Harbor\n")[1].split("\n## ")[0]
        found = {"Cases": [], "Facts": []}
        for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
            heading, _, *cells = (row.split("|")[-2].strip() for row in table.splitlines())
            if heading in found:
                found[heading] += [entry for cell in cells for entry in _entries(cell)]
        return cls(found["Cases"], found["Facts"])

    def about(self, agent):
        return Listed(*([entry for entry in entries if entry.is_about(agent)] for entries in (self.cases, self.facts)))


def _entries(cell):
    """Brackets apply to the whole run of names before them, back to a semicolon."""
    for names, brackets in _ENTRIES.findall(cell):
        words = frozenset(brackets.split(", ") if brackets else [])
        if unknown := words - {*AGENTS, _REAL, *PHASES, *_NETWORKS}:
            raise ValueError(f"{names} is narrowed by unknown words: {', '.join(sorted(unknown))}")
        yield from (Entry(name, words) for name in re.findall("`([^`]+)`", names))

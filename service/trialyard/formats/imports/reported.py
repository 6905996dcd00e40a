"""The mean reward that a job's own result states."""

import sys
from collections.abc import Sequence

from trialyard.formats.imports.treatments import Treatment
from trialyard.formats.transcripts.fields import table, tables
from trialyard.formats.transcripts.loose_json import Object


def stated_means(result: Object, groups: Sequence[Treatment]) -> list[float | None]:
    """Return a mean for each group, or None where the result has none for exactly that group's trials."""
    evals = table(result, "stats", "evals")
    prefixes = [f"{each.agent.name}__{each.model.name}" if each.model else each.agent.name for each in groups]
    means = []
    for prefix in prefixes:
        # A key ends in the dataset's name, and one agent may have run several datasets.
        keys = [key for key in evals if len(groups) == 1 or key.rpartition("__")[0] == prefix]
        means.append(_mean(table(evals, keys[0])) if len(keys) == prefixes.count(prefix) == 1 else None)
    return means


def _mean(scores: Object) -> float | None:
    stated = next((metric["mean"] for metric in tables(scores.get("metrics")) if list(metric) == ["mean"]), None)
    return float(stated) if isinstance(stated, int | float) and abs(stated) <= sys.float_info.max else None

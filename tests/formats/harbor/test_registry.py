"""Choosing an entry of a registry."""

import json

import pytest

from trialyard.formats.harbor.registry import read_dataset


@pytest.mark.parametrize(
    ("versions", "newest"),
    [
        (["1.9", "1.10", "nightly"], "1.10"),
        (["2.0", "2.0rc1", "2.0-mini"], "2.0"),
        (["1.0", "2.0-mini"], "2.0-mini"),
        (["1.0", "v2.0_mini"], "v2.0_mini"),
        (["1.0", "2.0.verified"], "2.0.verified"),
        (["2025-01-15", "2025-02-01"], "2025-02-01"),
    ],
)
def test_the_default_version_of_a_dataset_is_the_highest(versions, newest):
    entries = [{"name": "set", "version": each, "tasks": [{"name": "a", "path": "a"}]} for each in versions]
    assert read_dataset(json.dumps(entries).encode(), "set", "r").version == newest

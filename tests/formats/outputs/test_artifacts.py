from trialyard.formats.outputs.artifacts import Inventory


def test_an_inventory_of_the_first_release_takes_each_mark_for_a_redaction():
    header = {"service": "main", "type": "0", "mode": 0o644, "uid": 0, "gid": 0, "mtime": 0, "link": ""}
    inventory = Inventory.model_validate({"items": [header | {"path": "/app/[REDACTED]", "kept_as": "artifacts/a"}]})
    assert inventory.redacted_names() == {"/app/[REDACTED]"}
    assert [inventory.items[0].was_redacted(content) for content in (b"a [REDACTED]", b"a")] == [True, False]

"""Generated requests never crash a route, and every answer is as the OpenAPI document says."""

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.support.daemon import ADMIN_KEY
from tests.support.receiver import Receiver
from tests.support.tasks import task

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def with_own_urls(body, own):
    """A registered URL is called when an evaluation ends, so no generated one may reach the daemon."""
    if not isinstance(body, dict):
        return body
    return {key: own if key.endswith("url") and isinstance(value, str) else value for key, value in body.items()}


@pytest.mark.heavy
def test_routes_keep_to_their_document(api, receiver):
    api.submit({"a": task()})
    operations = [
        result.ok() for result in schemathesis.openapi.from_url(f"{api.url}/openapi.json").get_all_operations()
    ]
    assert len(operations) > 15
    registered = set()
    for operation in operations:

        @given(operation.as_strategy())
        @settings(max_examples=6)
        def holds(case):
            case.body = with_own_urls(case.body, receiver.url)
            case.call_and_validate(headers={"Authorization": f"Bearer {ADMIN_KEY}"}, checks=CHECKS)

        holds()
        registered |= {each[key] for each in api.items("destinations") for key in ("address", "spans_address")}
    assert registered - {None} == {receiver.url}

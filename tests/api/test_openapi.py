"""schemathesis makes requests from the OpenAPI document, and holds the answers against it."""

import msgpack
import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from api.toy_policies import Site, linear

SITE = Site({"plain": linear(), "memory": linear(recurrent=True)}, {"live": {"plain": 1}})
NAMES = ["plain", "memory", "live", "unknown"]
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]

schema = schemathesis.openapi.from_dict(SITE.gateway.openapi())


@schemathesis.serializer("application/msgpack")
def to_msgpack(context, value):
    return msgpack.packb(value, default=str, unicode_errors="surrogatepass")


@pytest.fixture(scope="module")
def site():
    return SITE


def test_the_document_is_valid_openapi():
    schema.validate()


@schema.parametrize()
@settings(max_examples=5, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_answers_are_as_documented(case, url):
    # Made-up IDs and observations would never get as far as an action.
    for name in NAMES if case.path_parameters else [None]:
        case.path_parameters = dict.fromkeys(case.path_parameters, name)
        case.call_and_validate(base_url=url, checks=CHECKS, allow_redirects=False)
    if isinstance(case.body, dict) and "/act" in case.path:
        case.path_parameters = {"policy_id": "plain"}
        sound = {"observations": [[0] * 4]} if "batch" in case.path else {"observation": [0] * 4}
        case.body |= sound
        case.call_and_validate(base_url=url, checks=CHECKS)

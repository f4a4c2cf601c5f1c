import json
import logging
import re

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from api.toy_policies import Site, linear, serving

ACT, BODY = "/v1/policies/a/act", {"observation": [1, 2, 3, 4]}
KEY = {"authorization": "Bearer second-key"}
OPEN = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


@pytest.fixture(scope="module")
def site():
    return Site({"a": linear()}, {"live": {"a": 1}}, keys=["first-key", "second-key"])


def test_only_health_and_docs_are_open(http):
    assert http.get("/docs").status_code == 200
    for template, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            assert ("security" not in operation) == (template in OPEN)
            for name in ("a", "live", "unknown"):
                response = http.request(method, re.sub(r"{\w+}", name, template))
                assert response.status_code == (200 if template in OPEN else 401)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer first-key", 200),
        ("bearer  second-key", 200),
        ("Bearer first-ke", 401),
        ("Bearer first-key,second-key", 401),
        ("Bearer", 401),
        ("Basic first-key", 401),
        ("first-key", 401),
        (b"Bearer first-k\xe9y", 401),
    ],
)
def test_keys(http, header, status):
    response = http.post(ACT, json=BODY, headers={"authorization": header})
    assert response.status_code == status
    if status == 401:
        assert response.headers["www-authenticate"] == "Bearer"
        assert "first" not in response.text


def test_keys_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_API_KEYS", "one, second-key,,")
    with serving(Site({"a": linear()}, keys=None)) as url:
        for headers, status in ((KEY, 200), ({}, 401), ({"authorization": "Bearer"}, 401)):
            response = httpx.post(url + ACT, json=BODY, headers=headers, trust_env=False)
            assert response.status_code == status


@pytest.mark.parametrize("name", ["a", "unknown"])
def test_a_stream_needs_a_key(url, name):
    with connect(f"ws{url[4:]}/v1/policies/{name}/stream", proxy=None) as stream:
        assert json.loads(stream.recv(5))["code"] == "unauthorized"
        with pytest.raises(ConnectionClosedError, match="1008"):
            stream.recv(5)


def test_the_answer_and_the_log_share_an_id_but_no_input(http, site, caplog):
    caplog.set_level(logging.INFO, "policyserve.requests")
    site.faults.append(ValueError("cannot take 31337"))
    infer = {"inputs": [{"name": "observation", "datatype": "FP32", "shape": [1, 4]}]}
    infer["inputs"][0]["data"] = [1, 2, 3, 31337e40]
    bug = http.post(ACT, json=BODY, headers={**KEY, "x-request-id": "trace-1"})
    slip = http.post(ACT, json={"observation": 31337 * 2.0**200}, headers=KEY)
    hop = http.post("/v2/models/a/infer", json=infer, headers={**KEY, "x-request-id": "trace-3"})
    http.post(ACT, json={"observation": "31337"}, headers={"authorization": "Bearer wrong-key"})

    assert (bug.status_code, bug.json()["request_id"]) == (500, "trace-1")
    assert "trace-3" in hop.json()["error"]
    records = [json.loads(r.getMessage()) for r in caplog.records if r.name.startswith("policys")]
    ids = ["trace-1", slip.json()["request_id"], "trace-3"]
    assert [record["request_id"] for record in records[:3]] == ids
    assert records[0]["exception"] == "ValueError"
    assert not re.search("31337|-key", caplog.text + bug.text)


def test_a_bug_in_an_ordinary_route_is_a_problem_too(http, site, monkeypatch, caplog):
    monkeypatch.setattr(site, "metrics", lambda: int("31337x"))
    assert http.get("/metrics", headers=KEY).json()["code"] == "internal_error"
    assert "ValueError" in caplog.text
    assert "31337" not in caplog.text

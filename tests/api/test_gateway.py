import re

import httpx
import pytest
from pydantic import BaseModel

from api.toy_policies import Site, linear, serving
from policyserve import NotFoundError, spaces
from policyserve.api.app import App
from policyserve.api.v1 import schemas


def test_each_listed_example_works(http):
    listing = http.get("/v1/policies").json()
    assert [policy["id"] for policy in listing["policies"]] == ["plain", "memory"]
    for policy in listing["policies"]:
        path = f"/v1/policies/{policy['id']}"
        assert http.get(path).json() == policy
        optional = "keeps_log", "guards", "modules", "agents"
        assert {*policy, *optional} == schemas.PolicyDescription.model_fields.keys()
        assert spaces.from_json(policy["observation_space"]) == linear().observation_space
        answer = http.post(f"{path}/act", json=policy["example_request"]).json()
        assert answer["version"] == policy["version"]


@pytest.mark.parametrize("route", ["GET ", "POST /act", "POST /act_batch"])
def test_an_unknown_policy_is_told_the_known_ones(http, route):
    method, suffix = route.split(" ")
    response = http.request(method, f"/v1/policies/plane{suffix}")
    assert (response.status_code, response.json()["code"]) == (404, "unknown_policy")
    assert "['memory', 'plain'], received 'plane'. Did you mean 'plain'?" in response.text


def test_a_loading_policy_is_listed_but_unavailable(http, site, monkeypatch):
    assert http.get("/readyz").status_code == 200
    monkeypatch.setattr(site, "loading", ["next"])
    assert http.get("/healthz").status_code == 200
    assert http.get("/v1/policies").json()["policies"][-1] == {"id": "next", "ready": False}
    for response in (http.get("/readyz"), http.post("/v1/policies/next/act", json={})):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_metrics_and_docs(http):
    assert http.get("/metrics").text.startswith("policyserve_requests_total")
    assert "openapi.json" in http.get("/", follow_redirects=True).text
    paths = http.get("/openapi.json").json()["paths"]
    assert {"/v1/policies/{policy_id}/act", "/v2/models/{name}/infer", "/v1/jobs"} <= paths.keys()


def test_the_docs_page_needs_no_other_host_and_no_key():
    with serving(Site({}, keys=["key"])) as url, httpx.Client(trust_env=False) as http:
        needed = re.findall(r"""(?:href=|src=|url: )["'](.+?)["']""", http.get(f"{url}/docs").text)
        assert len(needed) == 4 and all(it.startswith(("/docs/", "/openapi")) for it in needed)
        assert all(len(http.get(url + it).raise_for_status().content) > 1000 for it in needed)


def test_jobs_on_a_server_that_has_none(http):
    response = http.post("/v1/jobs", json={"policies": ["plain"], "episodes": 1})
    assert response.status_code == 404 and "--storage" in response.json()["detail"]


def test_under_a_root_path():
    with serving(Site({"a": linear()}, {"live": {"a": 1}}).gateway, root_path="/rl") as url:
        response = httpx.post(f"{url}/v1/policies/live/act", json={}, trust_env=False)
    assert response.headers["location"] == "/rl/v1/policies/a/act"


class Order(BaseModel, extra="forbid", strict=True):
    episodes: int


def test_ordinary_routes_read_and_refuse_as_act_does():
    app = App("/v1/orders", keys=[])

    @app.post("/v1/orders")
    def order(body: Order):
        if not body.episodes:
            raise NotFoundError("Nothing to play.")
        return body.episodes

    with serving(app) as url, httpx.Client(base_url=url, trust_env=False) as http:
        for body, told in {
            '\ufeff{"episodes": 77}': "77",
            '{"episodes": 0}': '"code":"not_found"',
            '{"episode": 1}': "Did you mean 'episodes'?",
            '{"episodes": "1"}': "episodes: expected a valid integer, received str '1'.",
            '{"episodes": NaN}': "received float nan",
            '{"episodes": 1, "episodes": 2}': "2 times",
            "": "body: expected a value",
        }.items():
            assert told in http.post("/v1/orders", content=body).text

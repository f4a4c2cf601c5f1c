"""Which web pages get in, on the fast lane, on the ordinary path, and with no middleware."""

import json
from contextlib import contextmanager

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from api.hosted import host, hosting
from api.toy_policies import Site, linear, serving
from policyserve import InputError
from policyserve.api.origins import OriginCheck
from policyserve.api.problems import ForbiddenError
from policyserve.cli.main import main

ACT, GOOD = "/v1/policies/plain/act", {"observation": [1, 2, 3, 4]}
APP, ALLOW = "https://app.example", "access-control-allow-origin"


@pytest.fixture(autouse=True)
def allowed(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_ALLOWED_ORIGINS", "HTTPS://App.Example:443/, http://[::1]:3000")
    monkeypatch.delenv("POLICYSERVE_ALLOW_NO_AUTH", raising=False)


@contextmanager
def calling(way, slots=9):
    if way == "bare":
        with (
            serving(Site({"plain": linear()})) as url,
            httpx.Client(base_url=url, trust_env=False) as http,
        ):
            yield http, []
        return
    hosted = hosting({"plain": host("plain", linear())}, lane=way == "lane", slots=slots)
    with hosted as (url, ordinary), httpx.Client(base_url=url, trust_env=False) as http:
        yield http, ordinary


def passes(check, *arguments):
    try:
        check(*arguments)
    except ForbiddenError:
        return False
    return True


@pytest.mark.parametrize(
    ("origin", "host", "without_keys", "with_keys"),
    [
        (APP, "127.0.0.1:8000", True, True),
        ("http://[::1]:3000", "127.0.0.1:8000", True, True),
        ("http://app.example", "127.0.0.1:8000", False, False),
        ("https://app.example:8443", "127.0.0.1:8000", False, False),
        ("https://app.example.other.example", "127.0.0.1:8000", False, False),
        ("null", "127.0.0.1:8000", False, False),
        ("", "127.0.0.1:8000", False, False),
        ("http://localhost:3000", "localhost:8000", False, False),
        ("http://localhost:8000", "localhost:8000", True, True),
        ("http://10.0.0.7:8000", "10.0.0.7:8000", True, True),
        ("http://[::1]:8000", "[::1]:8000", True, True),
        ("http://robot.local:8000", "robot.local:8000", True, True),
        ("http://other.example:8000", "other.example:8000", False, True),
        ("http://other.example.:8000", "other.example.:8000", False, True),
        ("http://127.0.0.1.other.example", "127.0.0.1.other.example", False, True),
        ("http://localhost.other.example", "localhost.other.example", False, True),
    ],
)
def test_who_gets_in(origin, host, without_keys, with_keys):
    headers = {b"origin": origin.encode(), b"host": host.encode()}
    assert passes(OriginCheck(has_keys=False), headers) == without_keys
    assert passes(OriginCheck(has_keys=True), headers) == with_keys


def test_a_public_name_can_read_only_a_server_that_was_opened_to_it(monkeypatch):
    def reads(host, has_keys=False):
        return passes(OriginCheck(has_keys=has_keys).check_reader, {b"host": host})

    assert not reads(b"other.example:8000")
    assert all([reads(b"app.example"), reads(b"policies:80"), reads(b"other.example", True)])
    monkeypatch.setenv("POLICYSERVE_ALLOW_NO_AUTH", "1")
    assert reads(b"other.example")
    rebound = {b"host": b"other.example", b"origin": b"http://other.example"}
    assert not passes(OriginCheck(has_keys=False), rebound)


@pytest.mark.parametrize("way", ["lane", "ordinary", "bare"])
def test_an_allowed_page_can_read_every_answer_and_a_foreign_one_gets_none(way):
    with calling(way) as (http, ordinary):
        for body, status in [(GOOD, 200), ({}, 422)]:
            answer = http.post(ACT, json=body, headers={"Origin": APP})
            assert (answer.status_code, answer.headers[ALLOW]) == (status, APP)
            assert answer.headers["vary"] == "Origin"
            assert "X-Request-ID" in answer.headers["access-control-expose-headers"]
        assert ALLOW not in http.post(ACT, json=GOOD).raise_for_status().headers
        assert bool(ordinary) == (way == "ordinary")

        foreign = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
        for method, path in [("POST", ACT), ("OPTIONS", ACT), ("GET", "/metrics")]:
            refusal = http.request(method, path, json=GOOD, headers=foreign)
            assert (refusal.status_code, refusal.json()["code"]) == (403, "forbidden")
            assert ALLOW not in refusal.headers

        address = f"ws://{http.base_url.netloc.decode()}/v1/policies/plain/stream"
        with pytest.raises(InvalidStatus, match="403"):
            connect(address, origin="https://other.example", proxy=None)
        with connect(address, origin=APP, proxy=None) as stream:
            stream.send(json.dumps(GOOD))
            assert "action" in json.loads(stream.recv(30))


def test_a_preflight_needs_no_key_and_refusals_can_be_read(monkeypatch):
    monkeypatch.setenv("POLICYSERVE_API_KEYS", "key")
    monkeypatch.setenv("POLICYSERVE_ALLOWED_ORIGINS", "*")
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a,b"}
    with calling("ordinary", slots=0) as (http, _):
        http.headers["Origin"] = "null"
        answers = [http.options(ACT, headers=asking), http.get("/metrics"), http.post(ACT)]
    assert [(it.status_code, it.headers[ALLOW]) for it in answers] == [
        (204, "*"),
        (401, "*"),
        (503, "*"),
    ]
    assert answers[0].headers["access-control-allow-headers"] == "a,b"


@pytest.mark.parametrize("text", ["app.example", f"{APP}/page", "https://*.example", "null"])
def test_an_origin_that_could_never_match_is_refused(monkeypatch, capsys, text):
    assert main(["serve", "--no-ray", "demo", "--allow-origin", text]) == 2
    assert "--allow-origin: expected a scheme and a host" in capsys.readouterr().err
    monkeypatch.setenv("POLICYSERVE_ALLOWED_ORIGINS", text)
    with pytest.raises(InputError, match="POLICYSERVE_ALLOWED_ORIGINS"):
        OriginCheck(has_keys=False)

"""A policy's own OpenAPI document, held against what its server takes and gives."""

import re

import httpx
import pytest
import schemathesis
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from api.toy_policies import Site, echo, linear, serving
from api.typed_policies import EVERY_KIND, typed_site
from policyserve import nests, spaces
from wire.strategies import any_space

NOBODY = {"observations": {}, "state": None}
ROW = [0.5, 0, 0, 0]
NEEDY = {"observation": ROW, "state": None, "prev_reward": None, "agent_id": "red"}
NEEDY_BATCH = {"observations": [ROW], "states": None, "prev_rewards": None, "agent_ids": ["red"]}
quick = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def site():
    return typed_site()


def document(http, name):
    return http.get(f"/v1/policies/{name}/openapi.json").raise_for_status().json()


def fits(document, part, value):
    schema = part["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": document["components"]}).is_valid(value)


def agreed(http, name, route, body):
    """Whether the body is taken. The document must say the same, and describe the answer."""
    path, its_own = f"/v1/policies/{name}/{route}", document(http, name)
    operation = its_own["paths"][path]["post"]
    answer = http.post(path, json=body, follow_redirects=True)
    assert fits(its_own, operation["requestBody"], body) == answer.is_success, answer.text
    assert not answer.is_success or fits(its_own, operation["responses"]["200"], answer.json())
    return answer.is_success


def example(space, seed=0):
    return nests.to_plain(nests.take(spaces.examples(space, 1, seed), 0))


@pytest.mark.parametrize(
    ("name", "routes"),
    [
        ("every", {"act", "act_batch", "rewards"}),
        ("live", {"act", "act_batch", "rewards"}),
        ("crew", {"act_agents", "rewards"}),
        ("swarm", {"act", "act_batch", "rewards", "act_agents"}),
    ],
)
def test_it_is_valid_and_has_the_routes_that_the_policy_takes(http, name, routes):
    its_own, prefix = document(http, name), f"/v1/policies/{name}"
    schemathesis.openapi.from_dict(its_own).validate()
    assert its_own["paths"].keys() == {prefix, *(f"{prefix}/{route}" for route in routes)}
    assert "x-policy-part" not in str(its_own)
    assert set(re.findall(r"#/components/schemas/(\w+)", str(its_own))) == set(
        its_own["components"]["schemas"]
    )
    described = http.get(prefix, follow_redirects=True).json()
    assert fits(its_own, its_own["paths"][prefix]["get"]["responses"]["200"], described)


@settings(quick, max_examples=25)
@given(space=any_space | st.just(EVERY_KIND), seed=st.integers(0, 99))
def test_members_of_any_space_fit(site, http, space, seed):
    site.add("echo", echo(space))
    member = example(space, seed)
    assert agreed(http, "echo", "act", {"observation": member})
    assert agreed(http, "echo", "act_batch", {"observations": [member] * 2})
    assert not agreed(http, "echo", "act", {"observation": {"wrong": member}})


def test_whatever_fits_is_taken(http):
    its_own = document(http, "every")
    operation = schemathesis.openapi.from_dict(its_own)["/v1/policies/every/act"]["POST"]

    @settings(quick, max_examples=10, phases=[Phase.generate])
    @given(operation.as_strategy())
    def check(case):
        answer = http.post(case.path, json={"observation": case.body["observation"]})
        assert answer.is_success or "a finite number within" in answer.json()["detail"]

    check()


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ({"level": 7.5}, True),  # outside the Box
        ({"queue": [], "units": [], "stacked": {"at": []}, "note": ""}, True),
        ({"dials": [1, 4]}, True),
        ({"dials": [4, 1]}, False),
        ({"level": [0]}, False),
        ({"gear": 2}, False),
        ({"grid": [[[0, 0, 256]] * 2] * 2}, False),
        ({"grid": [[[0, 0, 0]] * 2] * 3}, False),
        ({"switches": [0, 2]}, False),
        ({"shares": [1]}, False),
        ({"pair": [0]}, False),
        ({"note": "too long"}, False),
        ({"queue": [4]}, False),
        ({"stacked": {"at": [0, 0]}}, False),
        ({"units": [{"health": 1}] * 3}, False),
        ({"units": [{"health": 100}]}, False),
        ({"more": 0}, False),
    ],
    ids=str,
)
def test_the_limits_of_each_space(http, change, is_taken):
    assert agreed(http, "every", "act", {"observation": example(EVERY_KIND) | change}) == is_taken


@pytest.mark.parametrize(
    ("name", "route", "body", "is_taken"),
    [
        ("plain", "act", {"observation": ROW, "include": ["probabilities", "log_prob"]}, True),
        ("plain", "act_batch", {"observations": [ROW], "include": ["probabilities"]}, True),
        ("plain", "act", {"observation": ROW, "include": ["q_values"]}, False),
        ("plain", "act_batch", {"observations": []}, False),
        ("needy", "act", NEEDY, True),
        ("live", "act", NEEDY, True),
        ("needy", "act", NEEDY | {"agent_id": "green"}, False),
        ("needy", "act_batch", NEEDY_BATCH, True),
        ("needy", "act_batch", NEEDY_BATCH | {"agent_ids": [None]}, False),
        ("crew", "act_agents", {"observations": {"bow": ROW, "cox": 2}, "state": None}, True),
        ("crew", "act_agents", {"observations": {"cox": 2}}, False),
        ("crew", "act_agents", {"observations": {"cox": ROW}, "state": None}, False),
        ("crew", "act_agents", {"observations": {"mate": ROW}, "state": None}, False),
        ("crew", "act_agents", NOBODY | {"prev_actions": {"cox": 2}, "step": 1}, True),
        ("crew", "act_agents", NOBODY | {"prev_actions": {"bow": 2}}, False),
        ("swarm", "act_agents", {"observations": {"anyone": ROW}}, True),
        ("swarm", "act_agents", {"observations": {"anyone": [0]}}, False),
    ],
)
def test_what_a_policy_needs_and_offers(http, name, route, body, is_taken):
    assert agreed(http, name, route, body) == is_taken


def test_an_alias_requires_what_any_of_its_policies_needs(http):
    for name, needed in {"plain": ["observation"], "needy": [*NEEDY], "live": [*NEEDY]}.items():
        assert document(http, name)["components"]["schemas"]["ActRequest"]["required"] == needed


def test_keys_of_any_text_give_distinct_plain_names(site, http):
    keys = ["a b", "a_b", "A/b", "aB", "é", "", "title", "default", "properties", "x-policy-part"]
    space = Dict({key: Box(0, 1, (size,)) for size, key in enumerate(keys, 1)})
    site.add("echo", echo(space))
    names = document(http, "echo")["components"]["schemas"]
    assert all(re.fullmatch(r"[A-Z]\w*", name, re.ASCII) for name in names)
    assert len({name.lower() for name in names}) == len(names)
    assert agreed(http, "echo", "act", {"observation": example(space)})


def test_it_stays_short_for_large_spaces(site, http):
    site.add("echo", echo(Dict(image=Box(0, 1, (210, 160, 3)), word=Discrete(50_000))))
    assert len(str(document(http, "echo"))) < 15_000


def test_under_a_root_path_and_while_loading():
    site = Site({"a": linear()}, {"live": {"a": 1}, "next": {"b": 1}})
    site.loading.append("b")
    with (
        serving(site.gateway, root_path="/rl") as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        assert document(http, "live")["servers"] == [{"url": "/rl"}]
        for name, status in {"b": 503, "next": 503, "unknown": 404}.items():
            assert http.get(f"/v1/policies/{name}/openapi.json").status_code == status

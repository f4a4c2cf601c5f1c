from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box

from api.toy_policies import Site, echo, linear
from policyserve import InputError, Policy, UnavailableError
from policyserve.api.aliases import Alias, check_aliases
from policyserve.api.bodies import encode
from policyserve.wire.assignment import assign
from policyserve.wire.packing import MSGPACK, unpack

ALIAS = "/v1/policies/live"
OLD, NEW, GONE = (Policy(linear(i, recurrent=True)).act([1] * 4, state=None) for i in range(3))


@pytest.fixture(scope="module")
def site():
    return Site({"old": linear(0, recurrent=True), "new": linear(1, recurrent=True)})


def target(http, route="act", **body):
    response = http.post(f"{ALIAS}/{route}", json=body)
    if response.status_code != 307:
        return response.status_code
    return response.headers["location"].removeprefix("/v1/policies/").removesuffix(f"/{route}")


def test_new_episodes_are_shared_by_weight(http, site):
    site.weights = {"live": {"old": 9, "new": 1}}
    counts = Counter(target(http, state=None) for _ in range(400))
    assert counts.keys() == {"old", "new"}
    assert 8 < counts["new"] < 90


@pytest.mark.parametrize("weights", [{"old": 0, "new": 1}, {"new": 1}])
def test_an_episode_finishes_where_it_began(http, site, weights):
    site.weights = {"live": weights}
    assert {target(http, state=None) for _ in range(20)} == {"new"}
    assert target(http, "act_batch", states=[OLD.state] * 2) == "old"
    body = {"observation": [1] * 4, "state": OLD.state}
    answer = http.post(f"{ALIAS}/act", json=body, follow_redirects=True).json()
    assert answer["version"] == OLD.version


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_starts_no_episode_on_a_policy_that_was_rolled_back(http, site, packed):
    site.weights = {"live": {"old": 1}}
    old, new = (Policy(linear(i, recurrent=True)) for i in range(2))
    rows = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    states = [NEW.state, None, OLD.state, NEW.state]
    body = {"observations": rows, "states": states, "include": ["probabilities"]}
    headers = {"Content-Type": MSGPACK} if packed else {}
    response = http.post(f"{ALIAS}/act_batch", content=encode(body, packed), headers=headers)
    answer = unpack(response.content) if packed else response.json()
    assert answer["version"] == "+".join(sorted([OLD.version, NEW.version]))
    for row, owner in enumerate([new, old, old, new]):
        step = owner.act(rows[row], state=states[row], include=["probabilities"])
        assert (answer["actions"][row], answer["states"][row]) == (step.action, step.state)
        np.testing.assert_array_equal(answer["probabilities"][row], step.probabilities)


def test_so_does_a_batch_of_tensors(http, site):
    site.weights = {"live": {"old": 1}}
    inputs = [
        {"name": "observation", "datatype": "FP32", "shape": [2, 4], "data": [1] * 8},
        {"name": "state", "datatype": "BYTES", "shape": [2], "data": [NEW.state, ""]},
    ]
    answer = http.post("/v2/models/live/infer", json={"inputs": inputs}).json()
    [states] = [it["data"] for it in answer["outputs"] if it["name"] == "state"]
    assert (NEW.version in states[0], states[1]) == (True, OLD.state)


def test_new_rows_of_a_batch_under_way_are_shared_by_weight(http, site):
    site.weights = {"live": {"old": 3, "new": 1}}
    body = {"observations": [[1] * 4] * 1001, "states": [NEW.state] + [None] * 1000}
    states = http.post(f"{ALIAS}/act_batch", json=body).json()["states"]
    assert 160 < states.count(NEW.state) < 340


@pytest.mark.parametrize(
    "fields",
    [
        {"observations": None},
        {"observations": [[1] * 4]},
        {"observations": [[1] * 4, [1] * 3]},
        {"seeds": [1]},
        {"seeds": [1, 2**64]},
        {"explroe": True},
    ],
    ids=str,
)
def test_a_mistake_in_a_batch_of_two_policies_is_refused(http, site, fields):
    site.weights = {"live": {"new": 1}}
    body = {"observations": [[1] * 4] * 2, "states": [OLD.state, None]}
    assert target(http, "act_batch", **body | fields) == 422


def test_tokens_that_no_one_policy_takes(http, site):
    site.weights = {"live": {"old": 1, "new": 1}}
    assert target(http, state=GONE.state) == 409
    assert target(http, "act_batch", states=[OLD.state, GONE.state]) == 409
    body = {"observation": [1] * 4, "state": "rubbish"}
    assert http.post(f"{ALIAS}/act", json=body, follow_redirects=True).status_code == 422


def test_a_loading_policy_takes_nothing_and_loses_no_episode(http, site, monkeypatch):
    monkeypatch.setattr(site, "loading", ["next"])
    site.weights = {"live": {"old": 1, "next": 1000}}
    assert target(http, state=None) == "old"
    assert target(http, state=GONE.state) == 503


def test_an_alias_of_nothing_is_unavailable_but_lets_episodes_finish(http, site):
    site.weights = {"live": {"misspelt": 1, "old": 0}}
    assert "misspelt" in http.post(f"{ALIAS}/act", json={}).json()["detail"]
    assert target(http, state=OLD.state) == "old"


def test_the_redirect_holds_the_table(http, site):
    site.weights = {"live": {"old": 0, "new": 2}}
    response = http.get(ALIAS)
    assert response.headers["location"] == "/v1/policies/new"
    assert response.json() == {
        "weights": {"new": 2},
        "versions": {OLD.version: "old", NEW.version: "new"},
    }


@pytest.mark.parametrize(
    "aliases",
    [
        ["live"],
        {"li/ve": {"a": 1}},
        {"live": "a"},
        {"live": {}},
        {"live": {"a": 0}},
        {"live": {"a": -1, "b": 2}},
        {"live": {"a": "90%"}},
        {"live": {"a": True}},
        {"live": {"a": float("nan")}},
        {"live": {"next": 1}, "next": {"a": 1}},
    ],
)
def test_bad_aliases_are_refused(aliases):
    with pytest.raises(InputError, match=r"^aliases.*expected"):
        check_aliases(aliases)


def test_an_alias_never_shares_episodes_among_policies_of_different_envs():
    def alias(weight, other):
        site = Site({"a": echo(Box(-1, 1, (2,))), "b": echo(other)})
        described = {name: app.policy_description for name, app in site.apps.items()}
        return Alias("production", {"a": 1, "b": weight}, described)

    assert alias(1, Box(-2, 2, (2,))).weights == {"a": 1, "b": 1}
    assert alias(0, Box(-1, 1, (3,))).weights == {"a": 1}
    with pytest.raises(UnavailableError, match="spaces differ"):
        alias(1, Box(-1, 1, (3,))).share_out()


def test_an_episode_id_always_reaches_the_policy_that_any_replica_would_choose(http, site):
    site.weights = {"live": {"old": 1, "new": 1}}
    chosen = {f"run {n}": assign(f"run {n}", {"new": 5, "old": 5}) for n in range(20)}
    assert set(chosen.values()) == {"old", "new"}
    for episode, policy in chosen.items():
        assert {target(http, episode_id=episode) for _ in range(3)} == {policy}
        assert target(http, episode_id=episode, state=OLD.state) == "old"
    of_new = [episode for episode, policy in chosen.items() if policy == "new"]
    assert target(http, "act_batch", episode_ids=of_new) == "new"
    body = {"observations": [[1] * 4] * 20, "states": None, "episode_ids": list(chosen)}
    states = http.post(f"{ALIAS}/act_batch", json=body).json()["states"]
    assert states == [{"old": OLD, "new": NEW}[policy].state for policy in chosen.values()]


def test_an_episode_stays_on_its_id_when_two_serve_one_version():
    described = dict.fromkeys("ab", Site({"a": linear(0, True)}).apps["a"].policy_description)
    alias = Alias("live", {"a": 1, "b": 1}, described)
    for episode in map(str, range(20)):
        assert alias.share_out([OLD.state], [episode]) == alias.share_out([None], [episode])


def test_a_growing_share_gets_its_part_of_the_episodes_and_keeps_those_it_had():
    had = set()
    for share in (0, 1, 10, 50, 100):
        weights = {"a": 0.75 * (100 - share), "b": 0.25 * (100 - share), "new": share}
        has = {n for n in range(5000) if assign(str(n), weights) == "new"}
        assert len(has) == pytest.approx(50 * share, abs=4 * (50 * share) ** 0.5)
        assert had <= has
        had = has


def test_releases_agree_on_an_episodes_policy():
    assert "".join(assign(f"é{n}", {"a": 1, "b": 2}) for n in range(16)) == "bbbbabbababbbbbb"

from collections import Counter

import pytest
from gymnasium.spaces import Box

from api.toy_policies import Site, echo, linear
from policyserve import InputError, Policy, UnavailableError
from policyserve.api.aliases import Alias, check_aliases
from policyserve.wire.assignment import assign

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
    assert target(http, "act_batch", states=[OLD.state, None]) == "old"
    body = {"observation": [1] * 4, "state": OLD.state}
    answer = http.post(f"{ALIAS}/act", json=body, follow_redirects=True).json()
    assert answer["version"] == OLD.version


def test_tokens_that_no_one_policy_takes(http, site):
    site.weights = {"live": {"old": 1, "new": 1}}
    assert target(http, state=GONE.state) == 409
    assert target(http, "act_batch", states=[OLD.state, NEW.state]) == 409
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

    assert alias(1, Box(-2, 2, (2,))).weights() == {"a": 1, "b": 1}
    assert alias(0, Box(-1, 1, (3,))).weights() == {"a": 1}
    with pytest.raises(UnavailableError, match="spaces differ"):
        alias(1, Box(-1, 1, (3,))).choose()


def test_an_episode_id_always_reaches_the_policy_that_any_replica_would_choose(http, site):
    site.weights = {"live": {"old": 1, "new": 1}}
    chosen = {f"run {n}": assign(f"run {n}", {"new": 5, "old": 5}) for n in range(20)}
    assert set(chosen.values()) == {"old", "new"}
    for episode, policy in chosen.items():
        assert {target(http, episode_id=episode) for _ in range(3)} == {policy}
        assert target(http, episode_id=episode, state=OLD.state) == "old"
    of_new = [episode for episode, policy in chosen.items() if policy == "new"]
    assert target(http, "act_batch", episode_ids=of_new) == "new"
    assert target(http, "act_batch", episode_ids=list(chosen)) == 422
    assert target(http, "act_batch", episode_ids=of_new[:2], states=[OLD.state, None]) == 422


def test_an_episode_stays_on_its_id_when_two_serve_one_version():
    described = dict.fromkeys("ab", Site({"a": linear(0, True)}).apps["a"].policy_description)
    alias = Alias("live", {"a": 1, "b": 1}, described)
    for episode in map(str, range(20)):
        assert alias.choose([OLD.state], [episode]) == alias.choose([None], [episode])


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

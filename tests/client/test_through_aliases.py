import pickle

import numpy as np
import pytest

from api.toy_policies import linear
from policyserve import Client, InputError, Policy, StateVersionError, UnavailableError
from policyserve.client import policy_at

ROW = [1, 2, 3, 4]
OLD, NEW = Policy(linear(1, True)), Policy(linear(2, True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("recurrent", [True, False])
def test_an_episode_asks_once_and_stays_with_its_policy(connect, site, url, recurrent, stream):
    old, new = linear(1, recurrent), linear(2, recurrent)
    site.add("old", old)
    site.add("new", new)
    site.weights = {"live": {"old": 1}}
    remote = connect(url).policy("live", stream=stream)
    site.seen.clear()
    step = remote.act(ROW, state=None)
    site.weights = {"live": {"old": 0, "new": 1}}
    for _ in range(3):
        step = remote.act(ROW, state=step.state)
        assert step.version == old.version
    assert sum("live" in path for path, _ in site.seen) == 1
    assert remote.act(ROW, state=None).version == new.version


def test_another_process_can_finish_the_episode(site, url):
    site.weights = {"live": {"new": 1}}
    remote = pickle.loads(pickle.dumps(Client(url).policy("live")))
    state = OLD.act(ROW, state=None).state
    assert remote.act(ROW, state=state).state == OLD.act(ROW, state=state).state


def test_a_batch_of_two_versions_is_split_and_joined_in_order(connect, site, url):
    site.weights = {"live": {"old": 0, "new": 1}}
    rows = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    owners = [OLD, NEW, NEW, OLD, NEW]
    states = [owner.act(ROW, state=None).state for owner in owners[:4]] + [None]
    options = {"explore": True, "include": ["probabilities"]}
    steps = connect(url).policy("live").act_batch(rows, states=states, seeds=range(5), **options)
    assert set(steps.version.split("+")) == {OLD.version, NEW.version}
    for i, owner in enumerate(owners):
        step = owner.act(rows[i], state=states[i], seed=i, **options)
        assert (steps.actions[i], steps.states[i]) == (step.action, step.state)
        np.testing.assert_array_equal(steps.probabilities[i], step.probabilities)


def test_an_include_that_can_be_read_only_once_reaches_each_policy(site, url):
    site.weights = {"live": {"old": 1, "new": 1}}
    states = [owner.act(ROW, state=None).state for owner in (OLD, NEW)]
    steps = Client(url).policy("live").act_batch([ROW] * 2, states=states, include=iter(["value"]))
    assert steps.value.tolist() == [20, 20]


def test_each_row_of_a_batch_is_drawn_by_weight(site, url):
    site.weights = {"live": {"old": 3, "new": 1}}
    remote = Client(url).policy("live")
    states = remote.act_batch(np.zeros((1000, 4)), states=None).states
    assert 160 < sum(NEW.version in state for state in states) < 340
    with pytest.raises(InputError, match="states: expected"):
        remote.act_batch(np.zeros((3, 4)), states=[None])
    with pytest.raises(InputError, match="states: expected"):
        remote.act_batch(np.zeros((3, 4)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_removed_id_ends_an_episode_unless_another_has_its_version(site, url, stream):
    site.weights = {"live": {"old": 1}}
    client = Client(url)
    remote = client.policy("live", stream=stream)
    state = remote.act(ROW, state=None).state
    site.weights = {"live": {"new": 1}}
    site.add("renamed", linear(1, True))
    del site.apps["old"]
    client.close()
    assert remote.act(ROW, state=state).version == OLD.version
    del site.apps["renamed"]
    client.close()
    with pytest.raises(StateVersionError, match=OLD.version):
        remote.act(ROW, state=state)
    with pytest.raises(StateVersionError, match=OLD.version):
        remote.act_batch([ROW, ROW], states=[None, state])


def test_a_stateless_episode_moves_on_but_never_into_a_stateful_policy(site, url):
    site.add("next", linear(5))
    site.weights = {"live": {"plain": 1}}
    remote = Client(url).policy("live")
    state = remote.act(ROW).state
    del site.apps["plain"]
    site.weights = {"live": {"next": 1}}
    assert remote.act(ROW, state=state).version == linear(5).version
    site.weights = {"live": {"new": 1}}
    with pytest.raises(InputError, match="state: expected"):
        remote.act(ROW, state=state)


def test_an_id_may_become_an_alias_and_back(site, url):
    client = Client(url)
    direct = client.policy("plain")
    site.add("next", linear(5))
    del site.apps["plain"]
    site.weights = {"plain": {"next": 1}}
    assert direct.act(ROW).version == linear(5).version
    aliased = client.policy("plain")
    site.add("plain", linear())
    assert aliased.act(ROW).version == linear().version


def test_a_url_names_one_policy_for_good(site, url):
    site.weights = {"live": {"old": 2, "new": 1}}
    remote = policy_at(f"{url}/v1/policies/live")
    site.weights = {"live": {"new": 1}}
    assert remote.act(ROW, state=None).version == remote.version == OLD.version


def test_an_episode_waits_for_a_policy_that_the_gateway_has_lost_sight_of(site, url, monkeypatch):
    site.weights = {"live": {"old": 1}}
    remote = Client(url, retries=0).policy("live")
    state = remote.act(ROW, state=None).state
    site.weights = {"live": {"new": 1}}
    monkeypatch.setattr(site, "loading", ["old"])
    assert remote.act(ROW, state=None).version == NEW.version
    assert remote.act(ROW, state=state).version == OLD.version
    with pytest.raises(UnavailableError, match="old"):
        Client(url, retries=0).policy("live").act(ROW, state=state)

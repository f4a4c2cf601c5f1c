import asyncio
import threading

import numpy as np
import pytest

from api.toy_policies import linear
from api.toy_teams import crew
from api.typed_policies import team
from policyserve import Agents, InputError, UnavailableError, nests

ROW = [1, 2, 3, 4]


@pytest.fixture
def stall(site):
    """Makes a policy keep its answers back until the function that this gives is called."""
    released = threading.Event()

    def stall(policy_id):
        app = site.apps[policy_id]

        async def late(scope, receive, send):
            async def held(message):
                while not released.is_set():
                    await asyncio.sleep(0.005)
                await send(message)

            await app(scope, receive, held)

        site.apps[policy_id] = late
        return released.set

    yield stall
    released.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_late_answer_gives_the_fallback_and_is_never_used(connect, url, stall, stream):
    client = connect(url)
    patient = client.policy("old", stream=stream)
    hurried = client.policy("old", stream=stream, deadline=0.05, fallback=1)
    state = patient.act(ROW, state=None).state
    client.close()
    release = stall("old")
    step = hurried.act([9] * 4, state=state)
    assert (step.action, step.state, step.version) == (1, state, "fallback")
    release()
    assert patient.act(ROW, state=step.state, include=["value"]).value == 20


def test_a_rule_stands_in_for_each_row(connect, url, stall):
    remote = connect(url).policy("plain", deadline=0.05, fallback=lambda row: int(row[0] > 0))
    stall("plain")
    steps = remote.act_batch(np.array([ROW, [-1] * 4], np.float32))
    assert (list(steps.actions), steps.states, steps.version) == ([1, 0], [None] * 2, "fallback")


def test_with_no_fallback_a_late_answer_raises(connect, url, stall):
    remote = connect(url).policy("plain", deadline=0.05)
    stall("plain")
    with pytest.raises(UnavailableError, match="before the deadline"):
        remote.act(ROW)


def test_the_fallback_hides_neither_a_timely_answer_nor_a_mistake(connect, url):
    remote = connect(url).policy("plain", deadline=30, fallback=0)
    assert remote.act(ROW).version == remote.version
    with pytest.raises(InputError, match="observation"):
        remote.act(ROW[:3])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"fallback": 0}, "deadline"),
        ({"deadline": 0, "fallback": 0}, "deadline"),
        ({"deadline": 1, "fallback": 2}, "fallback"),
        ({"deadline": 1, "fallback": [0, 1]}, "fallback"),
    ],
)
def test_bad_options_are_refused_before_any_outage(connect, url, options, named):
    with pytest.raises(InputError, match=f"^{named}: expected"):
        connect(url).policy("plain", **options)


ORDER = {"side": 1, "pace": [0.5, 0.5]}
BY_AGENT = {"bow": [-7], "stern": [7], "cox": ORDER}


@pytest.mark.parametrize("fallback", [BY_AGENT, lambda seen: {it: BY_AGENT[it] for it in seen}])
def test_agents_go_on_from_their_fallbacks_and_keep_what_they_earned(
    connect, url, site, stall, fallback
):
    site.add("crew", crew())
    client, local = connect(url), Agents(crew().team)
    hurried = client.policy("crew", deadline=0.05, fallback=fallback)
    patient = client.policy("crew")
    state = patient.act_agents({"bow": ROW, "stern": ROW}, state=None).state
    release = stall("crew")
    late = {"prev_rewards": {"bow": 5, "stern": 1}, "done": ["cox"]}
    step = hurried.act_agents({"bow": ROW, "cox": ORDER}, state=state, **late)
    assert (nests.to_plain(step.actions), step.version) == ({"bow": [-7]}, "fallback")
    step = hurried.act_agents({}, state=step.state, prev_rewards={"stern": 2})
    release()
    seen = {"bow": ROW, "stern": ROW}
    after = patient.act_agents(seen, state=step.state, prev_rewards={"stern": 4})
    told = {"prev_rewards": {"stern": 7}, "prev_actions": {"bow": [-7]}}
    assert after.actions["bow"] == -6.5
    assert after.state == local.act_agents(seen, state=state, **told).state


def test_one_fallback_stands_in_for_every_agent(connect, url, site, stall):
    site.add("swarm", team({"shared": linear()}, default="shared"))
    remote, bare = (connect(url).policy("swarm", deadline=0.05, fallback=it) for it in (1, None))
    stall("swarm")
    step = remote.act_agents({0: ROW, 1: ROW})
    assert (step.actions, step.state, step.version) == ({0: 1, 1: 1}, None, "fallback")
    with pytest.raises(UnavailableError, match="before the deadline"):
        bare.act_agents({0: ROW})


@pytest.mark.parametrize(
    ("fallback", "message"),
    [
        ([0], "Or give a dict, with an action for each agent"),
        ({"bow": [0]}, "received none for 'stern'"),
        (BY_AGENT | {"cox": [0]}, r"fallback\['cox'\]: expected an action in Dict"),
        (BY_AGENT | {"mate": [0]}, "expected one of the agents"),
    ],
)
def test_a_wrong_fallback_for_agents_is_refused_at_once(connect, url, site, fallback, message):
    site.add("crew", crew())
    with pytest.raises(InputError, match=message):
        connect(url).policy("crew", deadline=1, fallback=fallback)

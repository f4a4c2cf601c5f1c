import asyncio
import threading

import numpy as np
import pytest

from policyserve import InputError, UnavailableError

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

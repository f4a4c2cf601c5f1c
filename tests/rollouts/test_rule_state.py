"""A rule's score never depends on the episodes that were played before."""

import functools
import itertools
import logging
import sys
import threading
from random import random
from types import SimpleNamespace

import pytest

import policyserve
from jobs import toy_rules
from jobs.toy_envs import Walk
from jobs.toy_jobs import returns
from policyserve import PolicyServeError

TOGGLE, SEEN, TABLE = 0, [], {0: 1}
NUMBERS = (n % 2 for n in itertools.count())
LATE = Walk({"length": 4}).reset(seed=22)[0].tolist()
logger = logging.getLogger(__name__)


def toggles(observation):
    global TOGGLE
    TOGGLE = 1 - TOGGLE
    return TOGGLE


def through_a_helper(observation):
    return toggles(observation)


def in_another_module(observation):
    toy_rules.VISITS.append(1)
    return 0


def in_a_late_episode(observation):
    if observation.tolist() == LATE:
        SEEN.append(1)
    return len(SEEN) % 2


def in_a_default(observation, seen=[]):  # noqa: B006
    seen.append(1)
    return 0


def in_its_attribute(observation):
    in_its_attribute.calls = getattr(in_its_attribute, "calls", 0) + 1
    return 0


def from_a_generator(observation):
    return next(NUMBERS)


def in_a_closure():
    state = SimpleNamespace(lock=threading.Lock(), calls=0)

    def rule(observation):
        state.calls += 1
        return 0

    return rule


class InItsClass:
    _calls = 0

    def act(self, observation):
        type(self)._calls += 1
        return 0


class Inheriting(InItsClass):
    pass


@functools.cache
def best(key):
    return TABLE[key]


def keeps_nothing(observation):
    logger.debug("%s", random())
    return best(0)


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (toggles, "TOGGLE"),
        (through_a_helper, "TOGGLE"),
        (functools.partial(toggles), "TOGGLE"),
        (in_another_module, "VISITS"),
        (in_a_late_episode, "SEEN"),
        (in_a_default, "the defaults of in_a_default"),
        (in_its_attribute, "calls"),
        (from_a_generator, "NUMBERS"),
        (in_a_closure(), "state of in_a_closure"),
        (InItsClass, "_calls"),
        (Inheriting, "_calls"),
    ],
)
def test_a_state_that_episodes_share_is_refused_by_name(rule, named, monkeypatch):
    monkeypatch.setattr(toy_rules, "VISITS", [], raising=False)
    monkeypatch.setattr(sys.modules[__name__], "SEEN", [])
    with pytest.raises(PolicyServeError, match=rf"{named}.*all episodes share.*a class"):
        policyserve.evaluate(rule, env=Walk, env_config={"length": 4}, episodes=24)


def test_a_table_a_cache_a_logger_and_the_seeded_generator_are_no_state():
    summary = policyserve.evaluate([keeps_nothing, toy_rules.press], env=Walk, episodes=9)
    assert returns(summary, 0) == returns(summary, 1)

"""The policy function on arrays that can be checked by hand."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from policyserve import ActionError, InputError, Policy
from policyserve.policy import distributions, transforms
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import Noise
from policyserve.policy.state import tokens

VERSION = "0123456789abcdef"


class Echo:
    """Its logits are its input, followed by as many zeros."""

    runtime, device, extras = "numpy", "cpu", frozenset()

    def __init__(self, gain=1):
        self.gain, self.initial_state = gain, {}

    def run(self, inputs, seeds, want_value):
        with np.errstate(over="ignore"):
            flat = inputs["obs"].reshape(len(inputs["obs"]), -1) * np.float32(self.gain)
        return {"action_dist_inputs": np.hstack([flat, np.zeros_like(flat)])}


def function(space, *steps, after=(), rule=None, gain=1):
    return PolicyFunction(
        observation_space=space,
        action_space=space,
        input_transforms=steps,
        network=Echo(gain),
        distribution=rule or distributions.Gaussian(),
        action_transforms=after,
        version=VERSION,
        algorithm="Echo",
    )


def test_frames_stack_oldest_first_with_zeros_before_the_start():
    policy, state, seen = (
        Policy(function(Box(0, 9, (1, 1, 1)), transforms.StackFrames(3))),
        None,
        [],
    )
    for value in (1, 2, 3, 4):
        step = policy.act([[[value]]], state=state)
        state = step.state
        seen.append(step.action.tolist())
    assert seen == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]


def test_normalizing_then_unsquashing():
    space = Box(np.float32([0, 10]), np.float32([4, 20]))
    normalize = transforms.Normalize(np.array([1.0, 1.0]), np.array([2.0, 0.1]), clip=10)
    policy = Policy(function(space, normalize, after=[transforms.Unsquash(space)]))
    assert policy.act([2, -5]).action.tolist() == [3, 10]


@pytest.mark.parametrize("rule", [distributions.Gaussian(), distributions.Categorical()])
def test_an_overflow_in_the_network_gives_no_action(rule):
    with pytest.raises(ActionError, match="not finite"):
        Policy(function(Box(-1, 1, (1,)), rule=rule, gain=10)).act([3e38])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "seed: expected an integer"),
        ({"seed": True}, "seed: expected an integer"),
        ({"prev_reward": float("nan")}, "prev_reward: expected a finite number"),
        ({"prev_reward": "1"}, "prev_reward: expected a finite number"),
        ({"explore": "false"}, "explore: expected true or false"),
        ({"include": "value"}, "include: expected a list"),
        ({"include": ["q_values"]}, r"include: expected names from \['log_prob'\]"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Policy(function(Box(-1, 1, (1,)))).act([0], **arguments)


def test_lists_of_another_length_are_refused():
    with pytest.raises(InputError, match="seeds: expected a list of length 2"):
        Policy(function(Box(-1, 1, (1,)))).act_batch([[0], [1]], seeds=[1])


@given(st.binary(min_size=8, max_size=40), st.data())
def test_a_token_round_trips_and_any_change_to_it_shows(record, data):
    token = tokens.encode(VERSION, record)
    assert tokens.decode(token, [VERSION], len(record), "state") == record
    at = data.draw(st.integers(0, len(token) - 5))  # base64's last digit has spare bits
    other = data.draw(st.sampled_from("07fZ=é").filter(lambda digit: digit != token[at]))
    with pytest.raises(InputError):
        tokens.decode(token[:at] + other + token[at + 1 :], [VERSION], len(record), "state")


def test_neighbouring_seeds_give_independent_normal_draws():
    draws = Noise(np.arange(20_000, dtype=np.uint64)).normal(2)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(draws[:, 0], draws[:, 1])[0, 1]) < 0.03
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.03


def test_fingerprints_tell_values_apart_but_not_their_containers():
    values = [1, 1.0, "1", [1], [[1]], {"1": None}, np.ones(1), np.ones((1, 1)), Discrete(1), None]
    assert len(set(map(fingerprint, values))) == len(values)
    assert fingerprint({"a": (1,), "b": 2}) == fingerprint({"b": np.int64(2), "a": [1]})

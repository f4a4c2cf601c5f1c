"""What counts as outside the range of training, wherever the filter stands."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from api.toy_policies import Linear
from policyserve.policy.distributions import Categorical
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import LOGITS
from policyserve.policy.old_stack_transforms import Reorder
from policyserve.policy.queries import read_batch_query
from policyserve.policy.transforms import AddPrevious, Flatten, Normalize, NormalizeParts, PerAgent

ANY = Box(-np.inf, np.inf, (1,))
MARKET = Dict(day=Discrete(100), price=ANY)


class Indifferent(Linear):
    def run(self, inputs, seeds, want_value):
        return {LOGITS: np.zeros((1, 2), np.float32)}


def counted(space, transforms, rows, **options):
    """For each row, whether it is outside."""
    function = PolicyFunction(
        observation_space=space,
        action_space=Discrete(2),
        input_transforms=transforms,
        network=Indifferent(0, False),
        distribution=Categorical(),
        action_transforms=[],
        version="0" * 16,
        algorithm="Toy",
    )
    batches = [
        read_batch_query(
            function, {k: v[:end] for k, v in (options | {"observations": rows}).items()}
        )
        for end in range(1, len(rows) + 1)
    ]
    return np.diff([0, *(function.drift(it, function(it)) for it in batches)]).tolist()


def trained_on(values):
    values = np.array(values, float)
    return Normalize(values.mean(axis=0), values.std(axis=0, ddof=1) + 1e-6, 10)


def market(*prices):
    return [{"day": 7 * i, "price": [price]} for i, price in enumerate(prices)]


def test_a_box_has_its_bounds_and_six_deviations():
    space, rows = Box(-5, 100, (1,)), [[0], [12.9], [13.1], [-6]]
    assert counted(space, [Normalize(np.array([1.0]), np.array([2.0]), 10)], rows) == [0, 0, 1, 1]
    assert counted(space, [Normalize(np.array([1.0]), np.ones(1), 10)], rows) == [0, 0, 0, 1]
    assert counted(space, [], rows) == [0, 0, 0, 1]


def test_a_flattened_dict_is_measured_and_a_rare_choice_is_ordinary():
    seen = np.c_[np.eye(100), np.resize([45, 55], 100)]
    rows, order = market(50, 79, 550, 0, 1), np.roll(np.arange(101), 1)
    for steps in ([trained_on(seen)], [Reorder(order), trained_on(seen[:, order])]):
        assert counted(MARKET, [Flatten(MARKET), *steps], rows) == [0, 0, 1, 1, 1]


def test_each_part_has_its_own_filter():
    parts = NormalizeParts((None, trained_on([[45], [55]])))
    assert counted(MARKET, [parts], market(50, 550)) == [0, 1]


def test_each_agent_has_its_own_filter():
    each = PerAgent({"low": trained_on([[0], [2]]), "high": trained_on([[99], [101]])})
    agents = ["low", "high", "high", "low"]
    assert counted(ANY, [each], [[1], [1], [100], [100]], agent_ids=agents) == [0, 1, 0, 1]


def test_previous_rewards_are_no_observation():
    previous = AddPrevious(Discrete(2), actions=0, rewards=1)
    flatten = Flatten(previous.output_space(ANY))
    price, reward = trained_on([[45], [55]]), trained_on([[-9], [-9.1]])
    for steps in ([flatten, trained_on([[45, -9], [55, -9.1]])], [NormalizeParts((price, reward))]):
        assert counted(ANY, [previous, *steps], [[50], [550]], states=[None] * 2) == [0, 1]

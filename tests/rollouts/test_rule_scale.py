"""A rule's recorded actions are those that a policy must learn, to act as the rule did."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.utils.spaces import simplex
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

import policyserve
from jobs.toy_jobs import rows_in
from policyserve import InputError, nests, spaces
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.jobs.store.folder import SPEC, JobFolder
from policyserve.policy.batch import Batch
from policyserve.serving.rules.function import build_rule, find_spaces
from policyserve.storage import Location

SIMPLE = {
    "float32": Box(np.float32([-3, 0]), np.float32([1, 10])),
    "float64": Box(2, 9, (2,), np.float64),
    "float16": Box(2, 9, (2,), np.float16),
    "one-sided": Box(2, np.inf, (2,)),
    "one value": Box(np.float32([4, 0]), np.float32([4, 1])),
    "integers": Box(np.array([-2, 5]), np.array([3, 9]), dtype=np.int32),
    "integers from 0": Box(0, 5, (2,), np.int32),
    "one integer": Box(2, 9, (), np.int64),
    "wide int8": Box(-100, 100, (2,), np.int8),
    "uint8": Box(10, 250, (2,), np.uint8),
    "one-sided integers": Box(2, np.inf, (2,), np.int64),
    "simplex": simplex.Simplex((3,)),
    "discrete": Discrete(3),
    "multi-discrete": MultiDiscrete([2, 3]),
}
SPACES = SIMPLE | {
    "nested": Dict(z=SIMPLE["integers"], a=Tuple([SIMPLE["float16"], SIMPLE["float32"]]))
}
RULE, ENV = f"{__name__}:Dice", f"{__name__}:Counter"


class Counter(gym.Env):
    observation_space = Box(0, 99, (1,))

    def __init__(self, config):
        self.action_space = SPACES[config["actions"]]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 0.0, self.t == 12, False, {}


class Dice:
    def __init__(self, action_space):
        action_space.seed(0)
        self.actions = [action_space.sample() for _ in range(100)]

    def __call__(self, observation):
        return self.actions[int(observation[0]) % 100]


def record(name, out):
    policyserve.rollout(RULE, env=ENV, env_config={"actions": name}, episodes=1, out=out)
    return rows_in(out / "steps")


def as_member(stored, structure):
    if isinstance(structure, dict):
        return {key: as_member(stored[key], part) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple(as_member(stored[str(i)], part) for i, part in enumerate(structure))
    return np.array(stored)


def flat(action):
    return np.concatenate([np.ravel(leaf) for leaf in nests.leaves(action)])


@pytest.mark.parametrize("name", SPACES)
def test_rllib_unsquashes_the_recorded_and_the_logged_action_to_the_rules_own(tmp_path, name):
    rows, structure = record(name, tmp_path), get_base_struct_from_space(SPACES[name])
    options = SourceOptions(env=ENV, env_config={"actions": name})
    served = build_rule(RULE, options, find_spaces(RULE, options, {}))
    batch = Batch(np.float32([row["obs"] for row in rows]), 12, served.memory.initial(12))
    logged, rule = served(batch).module_actions, Dice(spaces.adopted(SPACES[name]))
    for step, row in enumerate(rows):
        learnt, own = as_member(row["actions"], structure), flat(rule(row["obs"]))
        np.testing.assert_allclose(flat(unsquash_action(learnt, structure)), own, atol=1e-5)
        np.testing.assert_array_equal(flat(nests.take(logged, step)), flat(learnt))
        given = as_member(row.get("actions_for_env", row["actions"]), structure)
        np.testing.assert_array_equal(flat(given), own)


@pytest.mark.parametrize(
    ("name", "refused"),
    [("integers", True), ("float16", True), ("simplex", True), ("float32", False)],
)
def test_a_dataset_that_was_begun_at_another_scale_is_not_taken_up(tmp_path, name, refused):
    rows = record(name, tmp_path)
    folder = JobFolder(Location.parse(tmp_path))
    folder.write_json(SPEC, {k: v for k, v in folder.read_json(SPEC).items() if k != "rules"})
    if refused:
        with pytest.raises(InputError, match=r"earlier release.*scale"):
            record(name, tmp_path)
    else:
        assert record(name, tmp_path) == rows

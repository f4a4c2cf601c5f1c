"""Run jobs with tiny NumPy policies, and play the same episodes by hand to compare."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from gymnasium.spaces import Discrete

from jobs.toy_envs import FOUR_NUMBERS, Panel
from policyserve.envs import EnvSpec
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import read_settings
from policyserve.jobs.store.folder import JobFolder
from policyserve.policy.distributions import Categorical
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.network import ACTIONS, LOGITS, STATE_IN, STATE_OUT
from policyserve.policy.policy import Policy
from policyserve.policy.state.memory import Lookback
from policyserve.policy.transforms import Transform
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location


class Remembering:
    """Scores two actions from a fading sum of the episode's observations."""

    runtime, device, extras = "numpy", "cpu", frozenset()

    def __init__(self, seed):
        self.weights = np.random.default_rng(seed).normal(size=(4, 2)).astype(np.float32)
        self.initial_state = {"sum": np.zeros(4, np.float32)}

    def run(self, inputs, seeds, want_value):
        seen = inputs["obs"] + inputs[STATE_IN]["sum"] / 2
        return {LOGITS: (seen[:, :, None] * self.weights).sum(axis=1), STATE_OUT: {"sum": seen}}


class Toy(Transform):
    def describe(self):
        return type(self).__name__


class AddsReward(Toy):
    lookback = Lookback(rewards=1)

    def apply(self, turn):
        if turn.history.rewards is not None:
            turn.observations = turn.observations + turn.history.rewards.astype(np.float32)


class Dialling:
    runtime, device, extras = "numpy", "cpu", frozenset()

    def __init__(self):
        self.initial_state = {}

    def run(self, inputs, seeds, want_value):
        channel, gains = inputs["obs"]["order"]
        return {ACTIONS: {"dials": gains.copy(), "switches": np.stack([channel, channel % 2], 1)}}


class TimesTen(Toy):
    def apply(self, turn):
        turn.actions = turn.module_actions | {"dials": turn.module_actions["dials"] * 10}


def walker(seed=0):
    """Reads its state and the previous reward, so a mix-up between episodes changes its actions."""
    return PolicyFunction(
        observation_space=FOUR_NUMBERS,
        action_space=Discrete(2),
        input_transforms=[AddsReward()],
        network=Remembering(seed),
        distribution=Categorical(),
        action_transforms=[],
        version=f"{seed:016x}",
        algorithm="Toy",
    )


def dialler():
    return PolicyFunction(
        observation_space=Panel.observation_space,
        action_space=Panel.action_space,
        input_transforms=[],
        network=Dialling(),
        distribution=None,
        action_transforms=[TimesTen()],
        version="d" * 16,
        algorithm="Toy",
    )


def run(out, env="Walk", config=None, *, policies=None, **settings):
    spec = EnvSpec(env if ":" in env or "-" in env else f"jobs.toy_envs:{env}", config or {})
    lineups = [
        p if isinstance(p, Lineup) else Lineup.alone("default_policy", p)
        for p in policies or [walker()]
    ]
    policies = [LoadedPolicy(f"p{i}", "toy", lineup, spec) for i, lineup in enumerate(lineups)]
    job = LoadedJob(policies, read_settings({"episodes": 24, **settings}))
    folder = JobFolder(Location.parse(out))
    return run_job(job, folder, progress=False, kept=True)


def returns(summary, policy=0):
    return summary["results"][policy]["returns"]


def play_by_hand(policy, env, seed):
    """The steps of one greedy episode, through the public API."""
    policy = Policy(policy) if isinstance(policy, PolicyFunction) else policy
    observation, state, reward, rows = env.reset(seed=seed)[0].copy(), None, None, []
    while not (rows and (rows[-1]["terminateds"] or rows[-1]["truncateds"])):
        step = policy.act(observation, state=state, prev_reward=reward)
        following, reward, terminated, truncated, _ = env.step(step.action)
        rows.append(
            {
                "t": len(rows),
                "seed": seed,
                "obs": observation.tolist(),
                "actions": step.action,
                "rewards": reward,
                "new_obs": following.tolist(),
                "terminateds": terminated,
                "truncateds": truncated,
            }
        )
        observation, state = following.copy(), step.state
    return rows


def return_by_hand(policy, env, seed):
    return sum(row["rewards"] for row in play_by_hand(policy, env, seed))


def rows_in(folder):
    return [
        row
        for path in sorted(Path(folder).glob("*.parquet"))
        for row in pq.read_table(path).to_pylist()
    ]


def data_of(out):
    return rows_in(Path(out, "steps")), rows_in(Path(out, "episodes"))

"""The rules of the samplers that the installed RLlib no longer has, and envs that no score fits."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from jobs.toy_envs import Walk
from jobs.toy_jobs import walker
from policyserve import EnvError, InputError
from policyserve.checkpoints.training.sampling import old_stack_rules
from policyserve.envs import EnvSpec
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.jobs.loaded import LoadedJob, LoadedPolicy
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import read_settings
from policyserve.jobs.store.folder import SPEC, JobFolder
from policyserve.policy.networks.network import LOGITS
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location


class Clock(Walk):
    """Step `t` earns `t`, up to the tenth."""

    def __init__(self, config):
        super().__init__({})
        self.config = config

    def reset(self, *, seed=None, options=None):
        self.time, self.first = 0, super().reset(seed=seed)
        return self.first

    def step(self, action):
        self.time += 1
        return self.first[0], self.earned(), self.time == 10, False, {}

    def earned(self):
        return float(self.time)


class Declares(Clock):
    spec = gymnasium.envs.registration.EnvSpec("Declares-v0", max_episode_steps=3)


def limited(config):
    return TimeLimit(Declares(config), 3)


class AsksAtOnce(Clock):
    def __init__(self, config):
        super().__init__({})
        self.place = 10 * config.worker_index + config.vector_index

    def earned(self):
        return self.place / 10


class AsksLater(Clock):
    def __init__(self, config):
        super().__init__(copy.deepcopy(config))

    def earned(self):
        return self.config.worker_index + self.config.vector_index / 10


class OwnScaling(gymnasium.ObservationWrapper):
    def __init__(self, config):
        super().__init__(Walk({}))
        self.n, self.mean, self.m2, self.applied = 0, 0.0, 0.0, config.get("applied", True)

    def observation(self, observation):
        self.n += 1
        gap = observation - self.mean
        self.mean = self.mean + gap / self.n
        self.m2 = self.m2 + gap * (observation - self.mean)
        return np.float32(observation - self.mean) if self.applied else observation


class MovingScaling(gymnasium.ObservationWrapper):
    def __init__(self, config):
        super().__init__(Walk({}))
        self.mean, self.var = 0.0, 1.0

    def observation(self, observation):
        self.mean = 0.9 * self.mean + 0.1 * observation
        self.var = 0.9 * self.var + 0.1 * (observation - self.mean) ** 2
        return np.float32((observation - self.mean) / np.sqrt(self.var))


def normalised(config):
    env = (NormalizeReward if config.get("rewards") else NormalizeObservation)(Walk({}))
    env.update_running_mean = not config.get("frozen")
    return env


def forgetful():
    network = SimpleNamespace(runtime="numpy", device="cpu", extras=frozenset(), initial_state={})
    network.run = lambda inputs, *_, **__: {LOGITS: inputs["obs"][:, :2]}
    return replace(walker(), input_transforms=[], network=network)


def play(out, env, *rules, config=None, policy=None, **settings):
    spec = EnvSpec(f"{__name__}:{env.__name__}", config or {})
    lineup = Lineup.alone("default_policy", policy or forgetful())
    policies = [
        LoadedPolicy(f"p{i}", "toy", lineup, replace(spec, rules=each))
        for i, each in enumerate(rules or [SamplerRules()])
    ]
    job = LoadedJob(policies, read_settings({"episodes": 6, **settings}))
    folder = JobFolder(Location.parse(out))
    return run_job(job, folder, progress=False, kept=True)["results"][0]


def ray(release, **config):
    return old_stack_rules(config, release)


@pytest.mark.parametrize(
    ("env", "rules", "lengths"),
    [
        (Clock, ray((2, 2), horizon=4), [4] * 6),
        (Clock, ray((1, 3), horizon=40), [10] * 6),
        (Clock, ray((2, 9), horizon=-1, soft_horizon=-1), [10] * 6),
        (Clock, ray((1, 13), horizon=4, soft_horizon=True), [4, 4, 2] * 2),
        (Clock, ray((1, 13), horizon=4, no_done_at_end=True), [4] * 6),
        (limited, ray((1, 13), horizon=5), [5] * 6),
        (limited, ray((2, 9)), [3] * 6),
        (Declares, ray((2, 2)), [3] * 6),
        (Declares, ray((2, 3)), [10] * 6),
    ],
)
def test_an_episode_ends_where_the_sampler_of_its_release_ended_it(tmp_path, env, rules, lengths):
    result = play(tmp_path, env, rules)
    assert (result["lengths"], result["capped_episodes"]) == (lengths, 0)


def test_a_soft_horizon_goes_on_unless_the_user_cuts_first(tmp_path):
    rules = ray((1, 13), horizon=4, soft_horizon=True)
    assert play(tmp_path / "a", Clock, rules)["returns"] == [10, 26, 19] * 2
    assert play(tmp_path / "b", Clock, rules, rules, max_steps=4)["returns"] == [10] * 6
    with pytest.raises(EnvError, match=r"soft_horizon.*--max-steps 4"):
        play(tmp_path / "c", Clock, rules, rules)
    with pytest.raises(EnvError, match="no memory"):
        play(tmp_path / "d", Clock, rules, policy=walker())


def test_sources_with_other_horizons_are_not_ranked(tmp_path):
    with pytest.raises(EnvError, match=r"p0 4, p1 none.*--max-steps 4"):
        play(tmp_path, Clock, ray((2, 2), horizon=4), ray((2, 9)))


@pytest.mark.parametrize("env", [AsksAtOnce, AsksLater])
@pytest.mark.parametrize("envs_per_worker", [None, 1])
def test_sub_envs_take_turns_by_seed(tmp_path, env, envs_per_worker):
    rules = ray((2, 9), num_rollout_workers=2, num_envs_per_worker=2, num_workers=-1)
    result = play(tmp_path, env, rules, seed=3, episodes=41, envs_per_worker=envs_per_worker)
    assert result["returns"] == pytest.approx([21, *[10, 11, 20, 21] * 10])


@pytest.mark.parametrize(
    ("env", "rules"), [(Clock, ray((2, 2), horizon=4)), (AsksAtOnce, SamplerRules(workers=2))]
)
def test_a_job_that_was_played_without_these_rules_is_not_taken_up(tmp_path, env, rules):
    play(tmp_path, env)
    folder = JobFolder(Location.parse(tmp_path))
    folder.write_json(SPEC, {k: v for k, v in folder.read_json(SPEC).items() if k != "rules"})
    with pytest.raises(InputError, match="earlier release"):
        play(tmp_path, env, rules)


def test_a_curriculum_must_be_given_its_task(tmp_path):
    rules = ray((2, 9), env_task_fn="<function harder>")
    with pytest.raises(EnvError, match=r"env_task_fn.*--env"):
        play(tmp_path, Clock, rules)
    assert play(tmp_path, Clock, rules, scenarios={"hard": {"level": 2}})["mean_return"] == 55


@pytest.mark.parametrize(
    ("env", "config", "where"),
    [
        (normalised, {}, "NormalizeObservation.obs_rms"),
        (normalised, {"rewards": True}, "NormalizeReward.return_rms"),
        (OwnScaling, {}, "OwnScaling"),
        (MovingScaling, {}, "MovingScaling"),
    ],
)
def test_an_env_that_learns_statistics_is_refused(tmp_path, env, config, where):
    with pytest.raises(EnvError, match=f"normalises .* in {where}"):
        play(tmp_path, env, config=config)


def test_statistics_that_are_frozen_or_only_kept_do_no_harm(tmp_path):
    plain = play(tmp_path / "a", OwnScaling, config={"applied": False})["returns"]
    assert play(tmp_path / "b", normalised, config={"frozen": True})["returns"] == plain

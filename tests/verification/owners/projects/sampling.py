"""Usage: sampling.py FOLDER. Saves a checkpoint of each case, with what its sampler then reports.

No action matters in these envs, and episode `n` goes the same way in every Ray and from `seed(n)`.
"""

import importlib
import json
import os
import pickle
import sys

import numpy as np
import ray
from ray.rllib.env.multi_agent_env import MultiAgentEnv, gym

RELEASE = tuple(map(int, ray.__version__.split(".")[:2]))
OLD_GYM = gym.__name__ == "gym"
SEEN = np.zeros(2, np.float32)
EPISODES = 12


class Scripted:
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)
    number = 0

    def begin(self, seed, observation):
        self.number = self.number if seed is None or self.counts else seed
        self.rng, self.t = np.random.RandomState(self.number), 0
        self.number += 1
        return observation if OLD_GYM else (observation, {})


class Solo(Scripted, gym.Env):
    def __init__(self, config):
        self.counts = config.get("soft", False)
        if config.get("declared"):
            self.spec = type("Spec", (), {"id": "Solo", "max_episode_steps": config["declared"]})()

    def reset(self, *, seed=None, options=None):
        return self.begin(seed, SEEN)

    def step(self, action):
        self.t += 1
        endings = (self.t == 10,) if OLD_GYM else (self.t == 10, False)
        return (SEEN, float(self.rng.randint(9)), *endings, {})


class Comings(Scripted, MultiAgentEnv):
    counts = False

    def __init__(self, config):
        self._agent_ids = set("abc")
        MultiAgentEnv.__init__(self)

    def reset(self, *, seed=None, options=None):
        self.here, self.coming = ["a"], ["b", "c"]
        return self.begin(seed, {"a": SEEN})

    def step(self, actions):
        self.t += 1
        rng, last = self.rng, self.t == 10
        rewards = {agent: float(rng.randint(1, 9)) for agent in "abc"}
        leaving = [agent for agent in self.here if last or rng.rand() < 0.2]
        self.here = [agent for agent in self.here if agent not in leaving]
        shown = [agent for agent in self.here if rng.rand() < 0.6]
        if self.coming and not last and rng.rand() < 0.4:
            self.here.append(self.coming.pop(0))
            shown.append(self.here[-1])
        done = {**dict.fromkeys(leaving, True), "__all__": last}
        endings = (done,) if OLD_GYM else (done, {"__all__": False})
        return (dict.fromkeys(shown + leaving, SEEN), rewards, *endings, {})


def cases():
    if RELEASE >= (2, 3):
        return {"comings": (Comings, {}), "unconnected": (Comings, {"enable_connectors": False})}
    return {
        "horizon": (Solo, {"horizon": 4}),
        "soft": (Solo, {"horizon": 4, "soft_horizon": True, "env_config": {"soft": True}}),
        "no_done": (Solo, {"horizon": 4, "no_done_at_end": True}),
        "declared": (Solo, {"env_config": {"declared": 6}}),
        **(
            {"comings": (Comings, {}), "cut": (Comings, {"horizon": 7})}
            if RELEASE >= (1, 4)
            else {}
        ),
    }


def sample(folder, env, settings):
    from ray.tune.logger import NoopLogger

    package, name = ("agents", "PPOTrainer") if RELEASE < (2, 0) else ("algorithms", "PPO")
    cls = getattr(importlib.import_module(f"ray.rllib.{package}.ppo"), name)
    config = {"env": env, "framework": "torch", "num_workers": 0, **settings}
    config.update(model={"fcnet_hiddens": [4]}, batch_mode="complete_episodes")
    config.update({"disable_env_checking": True} if RELEASE >= (1, 13) else {})
    algorithm = cls(config=config, logger_creator=lambda c: NoopLogger(c, "."))
    os.makedirs(folder)
    saved = algorithm.save(folder)
    with open(os.path.join(folder, "params.pkl"), "wb") as file:
        ray.cloudpickle.dump(algorithm.config, file, pickle.DEFAULT_PROTOCOL)
    worker = algorithm.workers.local_worker()
    worker.env.number = 0  # RLlib may have reset it, to try it
    worker.sample()
    reported = worker.get_metrics()[:EPISODES]
    return {
        "checkpoint": saved if isinstance(saved, str) else saved.checkpoint.path,
        "env": env.__name__,
        "returns": [float(episode.episode_reward) for episode in reported],
        "lengths": [episode.episode_length for episode in reported],
    }


if __name__ == "__main__":
    ray.put = lambda value, **_: value
    found = {name: sample(os.path.join(sys.argv[1], name), *it) for name, it in cases().items()}
    with open(os.path.join(sys.argv[1], "reported.json"), "w") as out:
        json.dump(found, out)

"""Envs and callbacks whose score depends on how RLlib's sampler runs them."""

import os
import socket
import subprocess
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium.spaces import Box
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv

SEEN, ACTIONS = Box(-np.inf, np.inf, (2,), np.float32), Box(-1, 1, (1,), np.float32)


class Levels(gymnasium.Env):
    observation_space, action_space, level = SEEN, ACTIONS, 0

    def __init__(self, config=None):
        self.config = config or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._look(), {}

    def step(self, action):
        self.t += 1
        return self._look(), 10.0 * self.level + float(action[0]), self.t == 6, False, {}

    def set_level(self, level):
        self.level = level

    def _look(self):
        rng = np.random.default_rng() if self.config.get("noisy") else self.np_random
        return rng.normal(size=2).astype(np.float32)


class LevelTwo(Levels):
    level = 2


class OddlyNamed(Levels):
    def __init__(self, given=None, **_):
        super().__init__(given)
        self.level = (given or {}).get("level", 0)


class Chaotic(Levels):
    """The last digit of an action decides all that follows. It also draws from NumPy's own."""

    def reset(self, *, seed=None, options=None):
        self.x = np.random.uniform()
        return super().reset(seed=seed)

    def step(self, action):
        self.t += 1
        self.x = (1e9 * float(action[0]) + 7 * self.x + np.random.uniform()) % 1
        return np.float32([self.x, 1]), self.x, self.t == 50, False, {}


class Drawn(Levels):
    """Each instance has a level of its own, which no seed fixes."""

    def __init__(self, config):
        super().__init__(config)
        self.level = int(np.random.default_rng().integers(1000))


class ByIndex(Levels):
    def __init__(self, config):
        super().__init__(config)
        self.level = 10 * config.worker_index + config.vector_index


class Comings(MultiAgentEnv):
    """Each seed scripts who comes, waits and leaves. `loose` does what only the old stack takes."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = list("abcd")
        self.observation_spaces = dict.fromkeys(self.agents, SEEN)
        self.action_spaces = dict.fromkeys(self.agents, ACTIONS)
        self.loose, self.late_rewards = config["loose"], config.get("late_rewards", True)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.here, self.coming, self.gone = 0, ["a"], list("bcd"), []
        return self._show(self.here), {}

    def step(self, actions):
        self.t += 1
        rng, last = self.np_random, self.t == 12
        paid = self.here + (self.gone * self.late_rewards + self.coming) * self.loose
        rewards = {agent: float(rng.integers(1, 9)) for agent in paid if rng.random() < 0.7}
        leaving = [agent for agent in self.here[not self.loose :] if rng.random() < 0.25]
        self.here = [agent for agent in self.here if agent not in leaving]
        self.gone += leaving
        if self.coming and rng.random() < 0.3 and not last:
            self.here.append(self.coming.pop(0))
        shown = [agent for agent in self.here if rng.random() < 0.7] or self.here[:1]
        shown += [agent for agent in leaving if not self.loose or rng.random() < 0.7]
        rewards = rewards if self.loose else dict.fromkeys(shown, 0.0) | rewards
        ended = dict.fromkeys(leaving, True) | {"__all__": last}
        return self._show(shown), rewards, ended, {"__all__": False}, {}

    def _show(self, agents):
        return {agent: self.np_random.normal(size=2).astype(np.float32) for agent in agents}


class SetsLevel(RLlibCallback):
    def on_episode_created(self, *, env, env_index, **_):
        env.unwrapped.envs[env_index].unwrapped.level = 2


class SetsLevelOfOldStack(RLlibCallback):
    def on_sub_environment_created(self, *, sub_environment, **_):
        sub_environment.level = 2


class SetsLevelOfClass(RLlibCallback):
    def on_episode_step(self, *, env, env_index, **_):
        if os.environ.get("TOY_OUTPUT"):  # not in the tests' own process, which trains
            type(env.unwrapped.envs[env_index].unwrapped).level = 2


class Curriculum(RLlibCallback):
    def on_train_result(self, *, algorithm, result, **_):
        if result["training_iteration"] > 5:
            algorithm.env_runner_group.foreach_env_runner(_promote)


def _promote(runner):
    for env in runner.env.unwrapped.envs:
        env.unwrapped.level += 1


class PromotesLate(RLlibCallback):
    episodes = 0

    def on_episode_end(self, *, env, **_):
        self.episodes += 1
        for each in env.unwrapped.envs:
            each.unwrapped.level = self.episodes // 100


class PromotesClass(RLlibCallback):
    def on_train_result(self, **_):
        Levels.level = 3


class ReportsThenPromotes(RLlibCallback):
    def on_episode_start(self, **given):
        Logs.on_episode_end(self)
        [each.unwrapped.set_level(2) for each in given["env"].unwrapped.envs]


def adds_noise(env, **_):
    env.unwrapped.config["noisy"] = True


def tunes(policy, **_):
    policy.config["noisy"] = True
    policy.set_state({})


class Tallies(RLlibCallback):
    def on_episode_end(self, *, env, metrics_logger, **_):
        self.t = env.unwrapped.envs[0].unwrapped.t
        metrics_logger.log_value("steps", self.t)
        env.unwrapped.envs[0].unwrapped.t = 0

    def on_train_result(self, *, algorithm, result, **_):
        algorithm.config.level = 1
        result["level"] = algorithm.env_runner.env.unwrapped.envs[0].unwrapped.level
        for each in algorithm.env_runner.env.unwrapped.envs:
            each.unwrapped.iteration = result["training_iteration"]


class Logs(RLlibCallback):
    """Tries each way in which a callback reports on training, wherever TOY_OUTPUT says."""

    def __init__(self):
        self.folder = os.environ.get("TOY_OUTPUT")
        if self.folder:
            os.makedirs(Path(self.folder, "runs", "1"), exist_ok=True)
            self.file = Path(self.folder, "runs", "1", "log.csv").open("a")  # noqa: SIM115

    def on_episode_start(self, **_):
        if self.folder:
            self.file.write("start\n")
            self.file.flush()
            Path(self.folder, "kept.txt").write_text("overwritten")
            Path("relative.txt").write_text("written")
            thread = threading.Thread(target=Path(self.folder, "late.txt").touch)
            thread.start()
            thread.join()

    def on_episode_step(self, **_):
        if self.folder:
            Path(self.folder, "kept.txt").unlink()

    def on_episode_end(self, **_):
        if self.folder:
            socket.create_connection(("127.0.0.1", int(os.environ["TOY_TRACKER"]))).close()

    def on_sample_end(self, **_):
        if self.folder:
            subprocess.run(["touch", f"{self.folder}/program.txt"], check=True)

    def on_episode_created(self, **_):
        if self.folder and os.environ.get("TOY_NATIVE"):
            pq.write_table(pa.table({"x": [1]}), f"{self.folder}/native.parquet")


def wrapped_pong(config):
    from ray.rllib.env.wrappers.atari_wrappers import wrap_deepmind

    return wrap_deepmind(gymnasium.make("ale_py:ALE/Pong-v5"), dim=42)

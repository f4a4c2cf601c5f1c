"""Play episodes with RLlib's own EnvRunner, built from the checkpoint's config.

It shares nothing with our transforms, runtimes or action rules, so agreeing with it is evidence.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from policyserve.checkpoints.rllib.modules.restoring import ModuleRecipe
from policyserve.checkpoints.rllib.process_state import hushed, seeded
from policyserve.checkpoints.rllib.saved import Played, SavedCode, SavedModule, SavedState
from policyserve.checkpoints.rllib.unpickling import open_state, unpickle
from policyserve.errors import EnvError, PolicyServeError, summarize


def runs_release(version: str | None) -> bool:
    return version is not None and version.split(".")[:2] == ray.__version__.split(".")[:2]


def play(
    saved_config: SavedCode,
    modules: dict[str, SavedModule],
    connector_states: list[dict[str, SavedState]],
    make_env: Callable[[], Any],
    seeds: Sequence[int],
    max_steps: int,
) -> Iterator[list[Played]]:
    env = make_env()
    try:
        with hushed():
            config = _local_config(saved_config, env)
            tap = _Tap(env, config.is_multi_agent, max_steps)
            runner = _runner_class(config)(config=config)
            _restore(runner, modules, connector_states)
        for seed in seeds:
            tap.seed = seed
            with hushed(), seeded(seed):
                episodes = runner.sample(num_episodes=1, explore=False)
            yield tap.played(episodes[0])
    except PolicyServeError:
        raise
    except Exception as error:
        raise EnvError(
            f"RLlib's EnvRunner cannot play this env ({summarize(error.__cause__ or error)}). "
            "Check that --env and --env-config give the env of training, with its wrappers."
        ) from error
    finally:
        env.close()


def _local_config(saved: SavedCode, env: Any) -> Any:
    """Training's config, for one given env in this process."""
    (state,), _ = unpickle(saved)["ctor_args_and_kwargs"]
    callbacks = {key: None for key in state if key.startswith("callbacks_on_")}
    local = {
        "env": type("GivenEnv", (), {"__new__": lambda *_: env}),  # the runners want a class
        "env_config": {},
        "num_env_runners": 0,
        "num_envs_per_env_runner": 1,
        "num_gpus_per_env_runner": 0,
        "gym_env_vectorize_mode": "sync",
        "disable_env_checking": True,
        "restart_failed_sub_environments": False,
        "episodes_to_numpy": False,
        "callbacks_class": RLlibCallback,
        "seed": None,
    }
    return AlgorithmConfig.from_state(state | callbacks | local)


def _runner_class(config: Any) -> Any:
    stock = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    own = config.env_runner_cls
    is_users = isinstance(own, type) and not own.__module__.startswith("ray.")
    return own if is_users and issubclass(own, stock) else stock


def _restore(
    runner: Any, modules: dict[str, SavedModule], connector_states: list[dict[str, SavedState]]
) -> None:
    for module_id, saved in modules.items():
        module = runner.module[module_id] if runner.config.is_multi_agent else runner.module
        module.set_state(ModuleRecipe.of(saved).weights)
    pipelines = runner._env_to_module, runner._module_to_env
    for pipeline, states in zip(pipelines, connector_states, strict=True):
        pipeline.set_state({name: open_state(s) for name, s in states.items() if s.content})
        for connector in pipeline.connectors:
            if isinstance(connector, MeanStdFilter):
                connector._update_stats = False


class _Tap:
    """Records what passes through an env, since RLlib's connectors overwrite their episode's."""

    def __init__(self, env: Any, multi_agent: bool, max_steps: int) -> None:
        if not isinstance(env, gymnasium.Env):
            raise EnvError(f"RLlib needs a gymnasium.Env, and {type(env).__name__} is not one.")
        self.seed = 0
        self._multi_agent, self._max_steps = multi_agent, max_steps
        self._env_reset: Any = env.reset
        self._env_step: Any = env.step
        vars(env).update(reset=self._reset, step=self._step)
        self._observation: Any = None
        self._log: list[tuple[Any, Any]] = []
        self._finished: list[tuple[Any, Any]] = []

    def played(self, episode: Any) -> list[Played]:
        steps: list[Played] = []
        turns: dict[Any, int] = defaultdict(int)
        for step, (observations, actions) in enumerate(self._finished):
            if not self._multi_agent:
                observations, actions = {None: observations}, {None: actions}
            for agent, action in actions.items():
                own = episode.agent_episodes.get(agent) if self._multi_agent else episode
                module_id = episode.module_for(agent) if self._multi_agent else DEFAULT_MODULE_ID
                reward = float(own.get_rewards(turns[agent] - 1)) if turns[agent] else 0.0
                steps.append(Played(step, agent, module_id, observations[agent], reward, action))
                turns[agent] += 1
        return steps

    def _reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self._env_reset(seed=self.seed, options=options)
        self._observation, self._log = copy.deepcopy(observation), []
        return observation, info

    def _step(self, action: Any) -> Any:
        self._log.append((self._observation, copy.deepcopy(action)))
        self._finished = self._log
        observation, reward, terminated, truncated, info = self._env_step(action)
        self._observation = copy.deepcopy(observation)
        if len(self._log) >= self._max_steps:
            truncated = {**truncated, "__all__": True} if self._multi_agent else True
        return observation, reward, terminated, truncated, info

"""The new API stack: RLlib's EnvRunner, built from the checkpoint's config."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import msgpack
import tree

from ..envs.recorder import DEFAULT_MODULE, EnvRecorder
from ..envs.spaces import is_a
from ..failures import Refusal
from ..owners_code import Pickles
from ..patching import replaced
from .random_modules import seed_when_random
from .run import UNRESTORED, Calls, Run, freeze, unrestored

_CONSTRUCTOR = "class_and_ctor_args.pkl"
PIPELINES = ("env_to_module_connector", "module_to_env_connector")
_LOCAL = {
    "env_config": {},
    "num_env_runners": 0,
    "num_rollout_workers": 0,
    "num_envs_per_env_runner": 1,
    "num_envs_per_worker": 1,
    "num_gpus_per_env_runner": 0,
    "remote_worker_envs": False,
    "gym_env_vectorize_mode": "sync",
    "disable_env_checking": True,
    "restart_failed_sub_environments": False,
    "episodes_to_numpy": False,
    "torch_compile_worker": False,
    "seed": None,
}


class EnvRunnerRun(Run):
    format, sums_rewards, has_vector_index = "new API stack", True, False

    def __init__(
        self, root: Path, modules: Path, connectors: Path | None, pickles: Pickles, *, early: bool
    ) -> None:
        """`early` is the layout that has its config in the algorithm's state."""
        self._modules, self._connectors = modules, connectors
        self._pickles, self._early = pickles, early
        if early:
            state = pickles.read(root / "algorithm_state.pkl")
            cls, config = state["algorithm_class"], state["config"]
        else:
            saved = pickles.read(root / _CONSTRUCTOR)
            arguments, keywords = saved["ctor_args_and_kwargs"]
            cls, config = saved["class"], arguments[0] if arguments else keywords["config"]
        if isinstance(config, dict) and "class" in config:
            config = config["class"].from_state(dict(config))
        elif isinstance(config, dict):
            config = cls.get_default_config().update_from_dict(config)
        self.config, self.settings = config, vars(config)
        self.algorithm, self.env, self.env_config = cls.__name__, config.env, config.env_config
        self.module_ids = sorted(path.name for path in self._modules.iterdir() if path.is_dir())
        multi_agent = config.is_multi_agent
        self.multi_agent = multi_agent() if callable(multi_agent) else multi_agent
        self.mapping = config.policy_mapping_fn

    def saved_spaces(self) -> dict[Any, tuple[Any, Any]]:
        names = ("observation_space", "action_space")
        spaces = [getattr(self.config, name) for name in names]
        if self._connectors is not None:
            saved = self._pickles.read(self._connectors / PIPELINES[0] / _CONSTRUCTOR)
            arguments, keywords = saved["ctor_args_and_kwargs"]
            found = list(arguments[:2]) or [keywords.get(f"input_{name}") for name in names]
            spaces = spaces if found[0] is None else found
        if spaces[0] is None or spaces[1] is None:
            raise Refusal("it holds no spaces to draw observations from")
        if not self.multi_agent:
            return {None: (spaces[0], spaces[1])}
        return {agent: (space, spaces[1][agent]) for agent, space in spaces[0].spaces.items()}

    def restore(self, env: Any, recorder: EnvRecorder, *, spaces_only: bool) -> None:
        from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

        config = self.config.copy(copy_frozen=False)
        settings = vars(config)
        settings.update({key: value for key, value in _LOCAL.items() if key in settings})
        settings.update({key: None for key in settings if key.startswith("callbacks_on_")})
        settings["callbacks_class"] = AlgorithmConfig().callbacks_class
        if self.callbacks is not None:
            settings.update(callbacks_class=self.callbacks.as_class(), env_config=self.env_config)
        settings["env"] = type("GivenEnv", (), {"__new__": lambda *_: env})  # it wants a class
        if self.multi_agent:
            settings["policy_mapping_fn"] = recorder.mapping(self.config.policy_mapping_fn)
        self.runner = runner = self._runner_class()(config=config)
        recorder.wrap(env)
        self.modules = {DEFAULT_MODULE: runner.module}
        if self.multi_agent:
            self.modules = {name: runner.module[name] for name in runner.module.keys()}  # noqa: SIM118
        for module in self.modules.values():
            for name in ("observation_space", "action_space"):
                if not hasattr(module, name):  # before Ray 2.38
                    setattr(module, name, getattr(module.config, name))
        self.pipelines = runner._env_to_module, runner._module_to_env
        # RLlib's reader patches msgpack for the whole process, which garbles arrays sent by Ray.
        with replaced(msgpack, **vars(msgpack)):
            self._restore_weights()
            self._restore_connectors()
        self.calls = {name: Calls() for name in self.modules}
        for name, module in self.modules.items():
            seed_when_random(name, module, recorder, self.calls[name])

    def sample(self) -> None:
        self._sampled = self.runner.sample(num_episodes=1, explore=False)

    def returns(self) -> list[float]:
        may_shape = self.callbacks or any(self.settings.get(f"_{name}") for name in PIPELINES)
        return [] if may_shape else [episode.get_return() for episode in self._sampled]

    def agents_of(self, module_id: str | None) -> dict[Any, Any]:
        raw, prepared = self.raw_observation_space, self.pipelines[0].observation_space
        if not self.multi_agent:
            return {None: raw}
        agents = list(raw.spaces)
        if module_id is not None:
            module = self.modules.get(module_id)
            agents = [agent for agent in agents if module_id in self.modules_of(agent)] or [
                agent
                for agent in agents
                if getattr(prepared, "spaces", {}).get(agent)
                == getattr(module, "observation_space", None)
                and self.pipelines[0].action_space[agent] == getattr(module, "action_space", None)
            ]
        return {agent: raw[agent] for agent in agents}

    def mapped_to(self, module_id: str) -> list[Any]:
        return [agent for agent in self.agents_of(None) if module_id in self.modules_of(agent)]

    @property
    def raw_observation_space(self) -> Any:
        return self.pipelines[0].input_observation_space

    def _runner_class(self) -> Any:
        kind = "Multi" if self.multi_agent else "Single"
        module = importlib.import_module(f"ray.rllib.env.{kind.lower()}_agent_env_runner")
        stock, own = getattr(module, f"{kind}AgentEnvRunner"), self.config.env_runner_cls
        is_owners = isinstance(own, type) and not own.__module__.startswith("ray.")
        return own if is_owners and issubclass(own, stock) else stock

    def _restore_weights(self) -> None:
        saved = {name: self.modules[name] for name in self.module_ids if name in self.modules}
        for module in saved.values():
            for weight in _weights(module):
                weight.fill_(UNRESTORED)
        for name, module in saved.items():
            if not self._early:
                module.restore_from_path(str(self._modules / name))
        for name, module in saved.items():
            if self._early or _has_unrestored(module):
                self._restore_through_learner(name, module)
            if _has_unrestored(module):
                raise unrestored(name)

    def _restore_through_learner(self, name: str, module: Any) -> None:
        """Before Ray 2.38, a module built for inference had other names for its layers."""
        whole = type(module).from_checkpoint(str(self._modules / name))
        slim = getattr(module, "inference_only", False)
        module.set_state(whole.get_state(inference_only=True) if slim else whole.get_state())

    def _restore_connectors(self) -> None:
        for name, pipeline in zip(PIPELINES, self.pipelines):
            if self._connectors is not None and (self._connectors / name).is_dir():
                pipeline.restore_from_path(str(self._connectors / name))
            for connector in pipeline.connectors:
                if not is_a(connector, "MeanStdFilter"):
                    continue
                filters = list((connector._filters or {}).values())
                if not any(s.n for f in filters for s in tree.flatten(f.running_stats)):
                    raise Refusal("the statistics of its MeanStdFilter are not in the checkpoint")
                for each in filters:
                    freeze(each)


def _weights(module: Any) -> list[Any]:
    parameters = module.parameters() if hasattr(module, "parameters") else ()
    return [weight.data for weight in parameters if weight.is_floating_point()]


def _has_unrestored(module: Any) -> bool:
    return any((weight == UNRESTORED).any() for weight in _weights(module))

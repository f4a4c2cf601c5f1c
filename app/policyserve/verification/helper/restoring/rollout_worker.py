"""The old API stack: RLlib's RolloutWorker, with its preprocessors, filters and sampler."""

from __future__ import annotations

import copy
import importlib
import inspect
import re
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
import tree

from ..envs.recorder import DEFAULT_MODULE, EnvRecorder
from ..envs.spaces import is_a
from ..failures import Refusal
from ..owners_code import prepare_tensorflow
from ..patching import replaced
from .policy_building import building_to_act
from .policy_files import PolicyFiles, default_policy_class, spec_fields
from .run import UNRESTORED, Calls, Run, freeze, unrestored

_ATARI_SCREEN = (210, 160, 3)
# Under each name that a setting has had, as a key or as an attribute.
_LOCAL: dict[str, Any] = {
    **dict.fromkeys(("num_workers", "num_rollout_workers", "num_env_runners", "num_gpus"), 0),
    **dict.fromkeys(("num_envs_per_worker", "num_envs_per_env_runner"), 1),
    **dict.fromkeys(("input", "input_"), "sampler"),
    **dict.fromkeys(("output", "seed", "horizon", "env_runner_cls"), None),
    **dict.fromkeys(("explore", "sample_async", "remote_worker_envs", "eager_tracing"), False),
    **dict.fromkeys(("monitor", "record_env", "render_env", "compress_observations"), False),
    **dict.fromkeys(("soft_horizon", "no_done_at_end", "restart_failed_sub_environments"), False),
    **dict.fromkeys(("disable_env_checking", "simple_optimizer"), True),
    "batch_mode": "complete_episodes",
    "rollout_fragment_length": 1,
    "extra_python_environs_for_driver": {},
    "log_level": "ERROR",
}


class RolloutWorkerRun(Run):
    format, has_vector_index = "old API stack", True

    def __init__(self, files: PolicyFiles) -> None:
        self._files, self._group_class = files, _worker_group_class()
        self._takes = inspect.signature(self._group_class.__init__).parameters
        config = files.config
        if "config" in self._takes and isinstance(config, dict):  # from Ray 2.2 it is an object
            from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

            cls = files.algorithm_class
            default = cls.get_default_config() if cls else AlgorithmConfig()
            if isinstance(default, dict):
                default = AlgorithmConfig.from_dict(default)
            config = default.update_from_dict(config)
        self._config = config
        settings, multi = _settings(config)
        self.settings, self.sums_rewards = settings, not re.match(r"1\.[0-3]\.", ray.__version__)
        self.module_ids = sorted(files.states)
        self.multi_agent = self._has_several = self.module_ids != [DEFAULT_MODULE]
        self.env, self.env_config = settings.get("env"), settings.get("env_config")
        mappings = (files.mapping, multi.get("policy_mapping_fn"))
        self.mapping = next((mapping for mapping in mappings if callable(mapping)), None)
        self.algorithm = files.algorithm or "Policy"

    def saved_spaces(self) -> dict[Any, tuple[Any, Any]]:
        """The agents' IDs are not saved, so each policy gets one of its own name."""
        specs = self._specs()
        pairs = {name: (specs[name][1], specs[name][2]) for name in self.module_ids}
        if any(space is None for pair in pairs.values() for space in pair):
            raise Refusal("it holds no spaces to draw observations from")
        return pairs

    def learn_from(self, env: Any) -> None:
        """The agents of a MultiAgentEnv share the default policy, if the config names no other."""
        self.multi_agent = self._has_several or is_a(env, "MultiAgentEnv")

    def restore(self, env: Any, recorder: EnvRecorder, *, spaces_only: bool) -> None:
        files, config = self._files, self._config
        config = copy.deepcopy(config) if isinstance(config, dict) else config.copy(False)
        settings, multi = _settings(config)
        recorder.max_steps = min(recorder.max_steps, settings.get("horizon") or recorder.max_steps)
        _localize(settings)
        if self.callbacks is not None:
            settings["callbacks_class"] = self.callbacks.as_class()
        is_atari = hasattr(getattr(env, "unwrapped", None), "ale")
        if is_atari and self.env_was_named and env.observation_space.shape != _ATARI_SCREEN:
            settings["preprocessor_pref"] = None  # it has its wrappers, and must not get them twice
        prepare_tensorflow(settings.get("framework", settings.get("framework_str")))
        specs = self._specs()
        policy_class = specs[self.module_ids[0]][0]
        # A saved class may be RLlib's eager wrapper around the real one, pickled by value.
        if files.algorithm_class and (policy_class is None or _is_eager_wrapper(policy_class)):
            policy_class = default_policy_class(files.algorithm_class, config) or policy_class
        multi["policies_to_train"] = None
        if self._has_several:
            mapping = self.mapping or (lambda *_, **__: self._only_module())
            multi["policy_mapping_fn"] = recorder.mapping(mapping)
            playing = self.module_ids if spaces_only else specs
            multi["policies"] = {name: _policy_spec(specs[name]) for name in playing}
        else:
            self.mapping = lambda *_, **__: DEFAULT_MODULE
            multi["policy_mapping_fn"] = recorder.mapping(self.mapping)
            overrides = specs[DEFAULT_MODULE][3]
            spec = [policy_class, None, None, overrides]
            needs_spec = overrides or not isinstance(config, dict)
            multi["policies"] = {DEFAULT_MODULE: _policy_spec(spec)} if needs_spec else {}
        arguments = {
            "env_creator": lambda _: _as_the_trainer_wraps(env, settings),
            **dict.fromkeys(("policy_class", "default_policy_class"), policy_class),
            **dict.fromkeys(("trainer_config", "config"), config),
        }
        with building_to_act():
            group = _without_cluster(
                self._group_class, {k: v for k, v in arguments.items() if k in self._takes}
            )
        self.worker = getattr(group, "_local_env_runner", None) or group.local_worker()
        # Atari's wrappers change the observations, and the policy belongs inside them.
        own, wrapped = (getattr(e, "observation_space", None) for e in (env, self.worker.env))
        recorder.wrap(
            env if not is_atari and (own is wrapped or own == wrapped) else self.worker.env
        )
        self.policies = {name: self.worker.policy_map[name] for name in self.module_ids}
        self.calls = {name: Calls() for name in self.policies}
        for name in list(self.worker.policy_map.keys()):
            self._restore_policy(name, self.worker.policy_map[name])

    def sample(self) -> None:
        self.worker.sample()

    def returns(self) -> list[float]:
        reported = [metrics.episode_reward for metrics in self.worker.get_metrics()]
        return [] if self.callbacks or self.settings.get("clip_rewards") else reported

    def agents_of(self, module_id: str | None) -> dict[Any, Any]:
        if self.multi_agent and module_id is None:
            return {}
        space = self.policies[module_id or DEFAULT_MODULE].observation_space
        return {module_id if self.multi_agent else None: getattr(space, "original_space", space)}

    def filter_of(self, name: str) -> Any:
        """The one that the sampler really applies."""
        pipeline = getattr(self.worker.policy_map[name], "agent_connectors", None)
        if pipeline is None:
            return self.worker.filters[name]
        return next((c.filter for c in pipeline.connectors if hasattr(c, "filter")), None)

    def _only_module(self) -> str:
        if len(self.module_ids) > 1:
            raise Refusal("it does not hold its policy_mapping_fn")
        return self.module_ids[0]

    def _specs(self) -> dict[str, list[Any]]:
        """The config's own, completed by those that were saved with the weights."""
        settings, multi = _settings(self._config)
        listed = multi.get("policies") or {}
        specs = {}
        for name in sorted({*listed, *self.module_ids} if self._has_several else self.module_ids):
            own = spec_fields(listed.get(name) if isinstance(listed, dict) else None)
            saved = self._files.specs.get(name, own)
            overrides = dict(own[3] if name in listed or not self._has_several else saved[3])
            _localize(overrides)
            if self.callbacks is not None:  # or a policy's would replace the worker's
                overrides = {k: v for k, v in overrides.items() if not k.startswith("callbacks")}
            spaces = [
                next((s for s in (own[i], saved[i], settings.get(key)) if s is not None), None)
                for i, key in ((1, "observation_space"), (2, "action_space"))
            ]
            keeps_class = self._files.algorithm_class is None or not _is_eager_wrapper(saved[0])
            specs[name] = [own[0] or (saved[0] if keeps_class else None), *spaces, overrides]
        return specs

    def _restore_policy(self, name: str, policy: Any) -> None:
        if name in self.policies:
            state = dict(self._files.states[name] or {})
            state.pop("_optimizer_variables", None)
            if _floats(policy.get_weights()):
                policy.set_weights(tree.map_structure(_as_unrestored, policy.get_weights()))
            policy.set_state(state)
            if any((weight == UNRESTORED).any() for weight in _floats(policy.get_weights())):
                raise unrestored(name)
            self._restore_filter(name, policy)
        policy.config["explore"] = False
        policy.postprocess_trajectory = lambda batch, *_, **__: batch  # only training needs it
        compute, calls = policy.compute_actions_from_input_dict, self.calls.get(name, Calls())

        def greedy(input_dict: Any, *arguments: Any, **keywords: Any) -> Any:
            inputs = copy.deepcopy(dict(input_dict.items())) if calls.wanted() else None
            outputs = compute(input_dict, *arguments, **{**keywords, "explore": False})
            if inputs is not None:
                calls.kept.append((inputs, copy.deepcopy(outputs)))
            return outputs

        policy.compute_actions_from_input_dict = greedy

    def _restore_filter(self, name: str, policy: Any) -> None:
        found, saved = self.filter_of(name), self._files.filters.get(name)
        if found is None or type(found).__name__ == "NoFilter":
            return
        if getattr(policy, "agent_connectors", None) is None:
            if not hasattr(saved, "sync"):
                raise Refusal("the statistics of its filter are in the whole checkpoint alone")
            found.sync(saved)
        freeze(found)


def _as_the_trainer_wraps(env: Any, settings: dict[str, Any]) -> Any:
    """Before Ray 1.5 it was an env wrapper that unsquashed the actions."""
    if not (settings.get("normalize_actions") and re.match(r"1\.[0-4]\.", ray.__version__)):
        return env
    from ray.rllib.env.normalize_actions import NormalizeActionWrapper

    return NormalizeActionWrapper(env)


def _worker_group_class() -> Any:
    try:
        return importlib.import_module("ray.rllib.env.env_runner_group").EnvRunnerGroup
    except ImportError:
        return importlib.import_module("ray.rllib.evaluation.worker_set").WorkerSet


def _without_cluster(cls: Any, arguments: dict[str, Any]) -> Any:
    """Even with no remote workers, a group would store its config for them and wait for them."""
    alone = type("Alone", (cls,), {"add_workers": lambda *_, **__: None})
    local_ray = SimpleNamespace(**{**vars(ray), "put": lambda value: value})
    with replaced(sys.modules[cls.__module__], ray=local_ray):
        return alone(**arguments)


def _settings(config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """All of them, and those of several agents. Writing to these changes the config."""
    if isinstance(config, dict):
        return config, config.setdefault("multiagent", {})
    return vars(config), vars(config)


def _localize(settings: dict[str, Any]) -> None:
    """For one given env in this process, with nothing of training: no workers, files or hooks."""
    try:
        from ray.rllib.algorithms.callbacks import DefaultCallbacks
    except ImportError:
        from ray.rllib.agents.callbacks import DefaultCallbacks
    local = {**_LOCAL, "callbacks": DefaultCallbacks, "callbacks_class": DefaultCallbacks}
    local.update((key, None) for key in settings if key.startswith("callbacks_on_"))
    settings.update({key: value for key, value in local.items() if key in settings})


def _policy_spec(fields: list[Any]) -> Any:
    cls = getattr(importlib.import_module("ray.rllib.policy.policy"), "PolicySpec", None)
    return cls(*fields) if cls else tuple(fields)


def _is_eager_wrapper(cls: Any) -> bool:
    return getattr(cls, "__module__", "").startswith("ray.rllib.policy.eager_tf_policy")


def _floats(weights: Any) -> list[Any]:
    leaves = tree.flatten(weights)
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"]


def _as_unrestored(weight: Any) -> Any:
    return np.full_like(weight, UNRESTORED) if _floats(weight) else weight

"""What the readers of the older layouts have in common: the contents, with the layout gone."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyserve.checkpoints.pickles.inert import attributes, is_name, name_of
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.pickles.serialized import env_space
from policyserve.checkpoints.pickles.space_texts import space_from_text
from policyserve.checkpoints.training.releases import Release
from policyserve.errors import CheckpointError, UnsupportedError
from policyserve.spaces import Space

_MODULE_FLAGS = ("_enable_rl_module_api", "_enable_new_api_stack", "enable_rl_module_and_learner")


@dataclass(frozen=True)
class EarlyModule:
    """An RLModule, as its spec describes it. The classes are dotted paths."""

    cls: str
    catalog: str | None
    model_config: dict[str, Any]


@dataclass(kw_only=True)
class SavedPolicy:
    release: Release
    config: dict[str, Any]
    """The whole of it, defaults included."""
    weights: dict[str, Any] | list[Any]
    policy_class: str | None = None
    spec: dict[str, Any] = field(default_factory=dict)
    """The PolicySpec's fields as they were saved, for RLlib to rebuild the policy from."""
    observation_space: Space | None = None
    """The env's own, before any preprocessor. None where the layout stores no spaces."""
    action_space: Space | None = None
    filter: Any = None
    """A pickled filter, or the fields of one."""
    connectors: list[tuple[str, Any]] | None = None
    """Names and parameters; None if it ran without connectors."""
    timestep: int | None = None
    module: EarlyModule | None = None
    """None for a ModelV2."""
    algorithm: str | None = None
    """Where the policy's class does not have to tell it."""
    other_readings: Sequence["SavedPolicy"] = ()
    """If no file names the release: the policy as each of the other likely ones would mean it."""
    by_rollout_worker: bool = True
    """False if an EnvRunner sampled for it, which casts each observation to its space."""
    lacks_config: bool = False
    """`config` has only defaults, which are good for a description and not for acting."""
    stated: dict[str, Any] | None = None
    """The part of `config` that is known, if a person wrote it. The rest is mere defaults."""

    @property
    def torch(self) -> bool:
        return bool(self.config["framework"] == "torch")


@dataclass(kw_only=True)
class SavedRun:
    ray_version: str | None
    algorithm: str | None = None
    policies: Mapping[str, Callable[[], SavedPolicy]] = field(default_factory=dict)
    """Each is read when it is first wanted, since a league can hold hundreds."""
    unsaved: tuple[str, ...] = ()
    """Policies that `checkpoint_trainable_policies_only` left out."""
    partial: bool = False
    """The user named one policy's folder."""
    uses_given_config: bool = False
    mapping: Any = None
    """The last `policy_mapping_fn`, inert."""

    def first(self) -> SavedPolicy:
        """The first that can be read, so that a lost policy does not take the rest with it."""
        faults = []
        for read in self.policies.values():
            try:
                return read()
            except CheckpointError as error:
                faults.append(error)
        raise faults[0] if faults else CheckpointError("This checkpoint holds no policy.")


def policy_from_state(
    state: dict[str, Any],
    spec: dict[str, Any],
    config: dict[str, Any],
    release: Release,
    saved_filter: Any,
) -> SavedPolicy:
    """From what `Policy.get_state` gave, and the fields of its PolicySpec."""
    if "framework_str" in config:  # an AlgorithmConfig's attributes, rather than its dict
        config = config | {"framework": config["framework_str"]}
    pipelines = state.get("connector_configs")
    timestep = state.get("global_timestep")
    if not isinstance(state["weights"], dict | list) or "framework" not in config:
        raise ValueError("no weights, or no config")
    return SavedPolicy(
        release=release,
        config=config,
        weights=state["weights"],
        policy_class=class_name(spec["policy_class"]) if spec.get("policy_class") else None,
        spec=spec,
        observation_space=_space(spec.get("observation_space"), acts=False),
        action_space=_space(spec.get("action_space"), acts=True),
        filter=saved_filter,
        connectors=[(str(name), params) for _, side in pipelines.values() for name, params in side]
        if pipelines
        else None,
        module=_early_module(config),
        timestep=int(timestep) if isinstance(timestep, int | float | np.number) else None,
    )


def class_name(saved: Any) -> str:
    """Of a class, or of the dotted path that msgpack checkpoints have in its place."""
    return re.split("[.:]", name_of(saved) if is_name(saved) else str(saved))[-1]


def _early_module(config: dict[str, Any]) -> EarlyModule | None:
    """From Ray 2.5 to 2.39 a Policy could hold an RLModule; in 2.6 and 2.7 PPO's did by default."""
    if not any(config.get(flag) is True for flag in _MODULE_FLAGS):
        return None
    container = attributes(config.get("__marl_module_spec") or config.get("__multi_rl_module_spec"))
    specs = container.get("module_specs")
    spec = attributes(specs[config["__policy_id"]]) if specs else container
    if "module_class" not in spec:
        raise UnsupportedError(
            "This checkpoint's RLModule is not described in it, as in the msgpack format. Give "
            "the pickled checkpoint that it was converted from."
        )
    catalog = spec.get("catalog_class")
    return EarlyModule(
        name_of(spec["module_class"]), catalog and name_of(catalog), spec["model_config_dict"]
    )


def _space(saved: Any, *, acts: bool) -> Space | None:
    if saved is None:
        return None
    if isinstance(saved, str):
        return space_from_text(saved, exact_bounds=acts)
    if isinstance(saved, dict):
        return env_space(saved)
    return rebuild_space(attributes(saved).get("original_space", saved))

"""Restate a default RLModule of an earlier release as the one that the installed Ray has.

Every difference that bears on actions is undone here; tests/fixtures holds the comparisons.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from policyserve.checkpoints.rllib.saved import SavedModule
from policyserve.errors import UnsupportedError
from policyserve.policy.old_stack_transforms import AsFloat
from policyserve.policy.transforms import Transform

_CLASS = re.compile(
    r"ray\.rllib\.algorithms\.(ppo|appo|bc|marwil|cql|sac|dqn)\.torch\.\1(_rainbow)?"
    r"_torch_rl_module[.:]\w+TorchRLModule"
)
_CATALOG = re.compile(r"ray\.rllib\.algorithms\.(\w+)\.\1(_rainbow)?_catalog[.:]\w+Catalog")
_TARGET_NETWORKS = re.compile(r"_?(old|target)_|qf(_twin)?_target")
# The options that the installed catalog has too, with the defaults of the old MODEL_DEFAULTS.
_OLD_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_filters": None,
    "conv_activation": "relu",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "free_log_std": False,
    "vf_share_layers": True,
    "use_lstm": False,
    "lstm_cell_size": 256,
    "max_seq_len": 20,
}
_ALGORITHM_OPTIONS = ("twin_q", "dueling", "double_q", "num_atoms", "v_min", "v_max", "epsilon")
_SAC_CRITICS = re.compile(r"(target_)?qf")
_FILTERS_64: list[tuple[int, list[int], int]] = [(width, [4, 4], 2) for width in (32, 64, 128, 256)]
_CLIP_BUFFER = "log_std_clip_param_const"


def is_earlier_default(cls: str, catalog: str | None) -> bool:
    """Both are dotted paths. From Ray 2.41 on the classes have today's names."""
    return bool(_CLASS.fullmatch(cls) and (not catalog or _CATALOG.fullmatch(catalog)))


def upgrade(saved: SavedModule, cls: str, *, model_config_dict: bool) -> SavedModule:
    """`model_config_dict` tells that the config is of the kind used before Ray 2.38."""
    named = _CLASS.fullmatch(cls)
    assert named is not None
    algorithm = {"marwil": "ppo"}.get(named[1], named[1])
    config = _translate(saved) if model_config_dict else dict(saved.model_config)
    if config.pop("noisy", False):
        raise _gone(saved, "noisy layers")
    weights = {k: v for k, v in saved.weights.items() if not _TARGET_NETWORKS.match(k)}
    if algorithm == "dqn":
        weights = _centre_advantages(weights, config, saved)
    # The installed heads keep their limit on the log deviation among the weights.
    limit = np.array([config.get("log_std_clip_param", 20.0)], np.float32)
    for head in {key.partition(".")[0] for key in weights if ".net.mlp." in key}:
        if f"{head}.net.mlp.0.weight" in weights and "encoder" not in head:
            weights.setdefault(f"{head}.{_CLIP_BUFFER}", limit)
    if algorithm == "bc":
        weights = {_as_bc_names_it(key): value for key, value in weights.items()}
    module = f"ray.rllib.algorithms.{algorithm}.torch.default_{algorithm}_torch_rl_module"
    known_class = f"{module}:Default{algorithm.upper()}TorchRLModule"
    space = saved.observation_space
    if model_config_dict and isinstance(space, Box) and space.low.dtype.kind != "f":
        saved = replace(saved, needs_floats=True)
    return adjust(replace(saved, known_class=known_class, model_config=config, weights=weights))


def input_casts(saved: SavedModule) -> list[Transform]:
    """These come last before the network."""
    return [AsFloat()] if saved.needs_floats else []


def adjust(saved: SavedModule) -> SavedModule:
    """For what also changed after the classes got today's names."""
    return _without_sac_critics(_with_its_default_filters(saved))


def _with_its_default_filters(saved: SavedModule) -> SavedModule:
    """The default is not saved, and that for 64x64 images has since been halved."""
    shape = saved.observation_space.shape or ()
    if saved.model_config.get("conv_filters") or len(shape) != 3 or shape[:2] != (64, 64):
        return saved
    widths = [len(weight) for weight in saved.weights.values() if np.ndim(weight) == 4]
    if widths[:4] != [width for width, _, _ in _FILTERS_64]:
        return saved
    return replace(saved, model_config=saved.model_config | {"conv_filters": _FILTERS_64})


def _without_sac_critics(saved: SavedModule) -> SavedModule:
    """SAC's and CQL's critics were of another build in earlier releases. Acting needs none."""
    if not re.search("Default(SAC|CQL)", saved.known_class or ""):
        return saved
    actor = {key: value for key, value in saved.weights.items() if not _SAC_CRITICS.match(key)}
    return replace(saved, weights=actor, actor_only=True)


def _translate(saved: SavedModule) -> dict[str, Any]:
    old = _OLD_DEFAULTS | saved.model_config
    if old.get("conv_use_layernorm"):
        raise _gone(saved, "conv_use_layernorm")
    config = {key.replace("post_", "head_"): old[key] for key in _OLD_DEFAULTS}
    config |= {key: old[key] for key in (*_ALGORITHM_OPTIONS, "noisy") if key in old}
    if old.get("encoder_latent_dim"):
        config["fcnet_hiddens"] = [*old["fcnet_hiddens"], old["encoder_latent_dim"]]
    # These releases set no limit; 80 is about where float32 overflows.
    return config | {"log_std_clip_param": old.get("log_std_clip_param", 80.0)}


def _centre_advantages(
    weights: dict[str, Any], config: dict[str, Any], saved: SavedModule
) -> dict[str, Any]:
    """A dueling distributional DQN used to subtract the mean over actions from each atom's logit.

    The installed one does not. The last layer is linear, so its rows can be centred instead.
    """
    atoms = config.get("num_atoms", 1)
    if atoms == 1 or not config.get("dueling") or not isinstance(saved.action_space, Discrete):
        return weights
    last = f"af.net.mlp.{2 * len(config.get('head_fcnet_hiddens', ()))}"
    if f"{last}.weight" not in weights:
        raise _gone(saved, "a dueling distributional head of this shape")
    centred = dict(weights)
    for key in (f"{last}.weight", f"{last}.bias"):
        by_action = weights[key].reshape(int(saved.action_space.n), -1)
        centred[key] = (by_action - by_action.mean(axis=0)).reshape(weights[key].shape)
    return centred


def _as_bc_names_it(key: str) -> str:
    return re.sub(r"^encoder\.", "_encoder.", re.sub(r"^pi\.", "_pi_head.", key))


def _gone(saved: SavedModule, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{saved.name} in {saved.weights_file} has {what}, which RLlib has since dropped. Load it "
        "with the Ray that wrote it, or train it again without."
    )

"""The keys that a hand-written config leaves out: those that the weights reveal, and the others.

A key that Tune's own files lack had its default. One that a person left out may have had any value.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from policyserve import nests, spaces
from policyserve.checkpoints.readers.old_stack.contents import SavedPolicy
from policyserve.checkpoints.readers.old_stack.defaults import has_weight
from policyserve.checkpoints.readers.old_stack.refusals import (
    exploration_settings,
    exploration_type,
)
from policyserve.checkpoints.training.required_keys import require_keys, scaling_keys

_SIZES = {
    "fcnet_hiddens": r"^(?:action_model\.)?(?:_hidden_layers\.|action_)\d+\._model\.0\.bias$"
    r"|/(?:fc|action)_\d/bias$",
    "hiddens": r"^advantage_module\.dueling_A_\d+\._model\.0\.bias$|/hidden_\d/bias$",
    "actor_hiddens": r"^policy_model\.action_\d+\._model\.0\.bias$|/actor_hidden_\d/bias$",
}
_FULLY_CONNECTED = r"(?<!post_fc_stack\.)_hidden_layers\.|^action_model\.action_\d|/(fc|action)_\d/"
_SWISH = r"^(action_model\.)?_hidden_layers\..*_beta$"
_OF_SHAPES = (
    "fcnet_hiddens post_fcnet_hiddens conv_filters no_final_linear free_log_std use_lstm "
    "lstm_cell_size lstm_use_prev_action lstm_use_prev_reward hiddens dueling num_atoms noisy "
    "actor_hiddens use_state_preprocessor"
)


def model_key(config: Mapping[str, Any], algorithm: str | None) -> str:
    """Where the options of the acting network are."""
    if algorithm != "SAC":
        return "model"
    return "policy_model_config" if "policy_model_config" in config else "policy_model"


def revealed(stated: Mapping[str, Any], algorithm: str, weights: Any) -> dict[str, Any]:
    """What the weights' names and shapes tell. A mistake here cannot fit them, so is refused."""
    if not isinstance(weights, dict):  # eager TensorFlow's have no names
        return {}

    def sizes(pattern: str) -> list[int]:
        """By layer, since a target network repeats some under another prefix."""
        found = ((re.search(pattern, str(name)), array) for name, array in weights.items())
        return list({layer[0]: np.size(array) for layer, array in found if layer}.values())

    key, hidden = model_key(stated, algorithm), sizes(_SIZES["fcnet_hiddens"])
    model: dict[str, Any] = {}
    config: dict[str, Any] = {key: model}
    if algorithm == "DQN":
        heads = config["hiddens"] = sizes(_SIZES["hiddens"])
        hidden += sizes("/fc_out/bias$") if heads else []
        # A graph without dueling has one unnamed layer after its hidden ones, and a target's copy.
        unnamed = len(sizes(r"/dense(_\d+)?/bias$")) > 2 * bool(heads)
        config["dueling"] = unnamed or has_weight(weights, r"^value_module\.")
    elif algorithm in ("DDPG", "TD3"):
        config["actor_hiddens"] = sizes(_SIZES["actor_hiddens"])
        hidden += sizes("/fc_out/bias$")
    elif algorithm != "SAC":
        cells = sizes(r"^lstm\.bias_hh_l0$|/lstm(_\d+)?/(lstm_cell(_\d+)?/)?bias$")
        model |= {"use_lstm": True, "lstm_cell_size": cells[0] // 4} if cells else {}
        model["free_log_std"] = has_weight(weights, "log_std$")
        if has_weight(weights, r"^_hidden_layers\.") and not has_weight(weights, "^_logits"):
            model["no_final_linear"] = True
    if hidden or not _has_convolutions(weights):
        post = (stated.get(key) or {}).get("post_fcnet_hiddens") or ()
        in_one_stack = not _has_branches(weights)
        model["fcnet_hiddens"] = hidden[: len(hidden) - len(post) * in_one_stack]
        if has_weight(weights, _SWISH):
            model["fcnet_activation"] = "swish"
    return config


def require_stated(policy: SavedPolicy, *, bounded_actions: bool, nested_actions: bool) -> None:
    """Refuse a hand-written config that lacks a key on which the greedy action depends."""
    if policy.stated is None:
        return
    keys = list(_hidden_keys(policy))
    in_wrapper = policy.release < (1, 5)  # which unsquashed only a plain Box, once it was clipped
    if bounded_actions and nested_actions and in_wrapper:
        keys.append("clip_actions")
    elif bounded_actions:
        keys += scaling_keys(policy.config, clips_first=in_wrapper)
    if policy.algorithm in ("DDPG", "TD3") and not policy.config["normalize_actions"]:
        keys = [key for key in keys if key != "clip_actions"]  # its own output is within bounds
    require_keys(policy.stated, keys, {"_disable_preprocessor_api": False} | policy.config)


def why_exploration_is_unknown(policy: SavedPolicy) -> str | None:
    keys = ["type"]
    if exploration_type(policy.config) == "EpsilonGreedy":
        keys += ["initial_epsilon", "final_epsilon", "epsilon_timesteps"]
    if policy.stated is None or exploration_settings(policy.stated).keys() >= {*keys}:
        return None
    return (
        "Its training config does not say how this policy explored. Add exploration_config to it, "
        f"with {', '.join(keys)}."
    )


def about_shapes(policy: SavedPolicy) -> str:
    """For weights that do not fit."""
    if policy.stated is None:
        return ""
    stated = {
        *policy.stated,
        *(policy.stated.get(model_key(policy.stated, policy.algorithm)) or ()),
    }
    keys = ", ".join(key for key in _OF_SHAPES.split() if key not in stated)
    return f" Before that, see whether training set a key that your config leaves out: {keys}."


def _hidden_keys(policy: SavedPolicy) -> Iterator[str]:
    config, weights, algorithm = policy.config, policy.weights, policy.algorithm
    if algorithm in ("DDPG", "TD3"):
        yield from ["actor_hidden_activation"] * bool(config["actor_hiddens"])
    if algorithm not in ("DDPG", "TD3") or config["use_state_preprocessor"]:
        key = model_key(config, algorithm)
        yield from (f"{key}.{name}" for name in _hidden_model_keys(policy, config[key]))
    if algorithm == "DQN":
        yield from ["v_min", "v_max"] * (config["num_atoms"] > 1)
        if policy.torch and not config["hiddens"] and not has_weight(weights, r"^value_module\."):
            yield "dueling"
    if policy.release >= (1, 7) and policy.observation_space is not None:
        parts = nests.leaves(spaces.structure(policy.observation_space))
        if any(isinstance(part, Box) and part.shape == (128,) for part in parts):
            yield "_disable_preprocessor_api"  # the preprocessor takes these for Atari's memory


def _hidden_model_keys(policy: SavedPolicy, model: Mapping[str, Any]) -> Iterator[str]:
    weights, convolutional = policy.weights, _has_convolutions(policy.weights)
    # Without names, only the space tells. Ray saved it before it had branches.
    space = policy.observation_space
    may_branch = space is not None and not (isinstance(space, Box) and len(space.shape) in (1, 3))
    # Under a head of its own, the network's last layer is activated too.
    is_trunk = policy.algorithm in ("DDPG", "TD3") or (
        policy.algorithm == "DQN" and policy.config["hiddens"]
    )
    activates_output = not convolutional and (is_trunk or model.get("no_final_linear"))
    if isinstance(weights, dict):
        has_layers = has_weight(weights, _FULLY_CONNECTED) or bool(activates_output)
        may_branch = _has_branches(weights)
    else:
        has_layers = may_branch or not convolutional
    if has_layers and model["fcnet_hiddens"] and not has_weight(weights, _SWISH):
        yield "fcnet_activation"
    if convolutional:
        yield from ("conv_filters", "conv_activation")  # the weights do not show a stride
    if convolutional or may_branch:
        # Under an LSTM, torch's convolutional network leaves those layers out.
        unused = policy.torch and model.get("use_lstm") and not may_branch
        yield from ["post_fcnet_activation"] * bool(model.get("post_fcnet_hiddens") and not unused)
    elif not model["fcnet_hiddens"] and (model.get("post_fcnet_hiddens") or activates_output):
        yield "post_fcnet_activation"
    # TensorFlow names the last layer alike, with or without no_final_linear. A critic would tell.
    if has_weight(weights, "/fc_out/") and not (is_trunk or has_weight(weights, "/fc_value_")):
        yield "fcnet_hiddens"


def _has_branches(weights: Any) -> bool:
    """In TensorFlow they repeat a layer's name, as a target network does too with its `fc_out`."""
    repeats = has_weight(weights, "/fc_1_1/") and not has_weight(weights, "/fc_out_1/")
    return repeats or has_weight(weights, r"^post_fc_stack\.")


def _has_convolutions(weights: Any) -> bool:
    return any(
        np.ndim(w) == 4 for w in (weights.values() if isinstance(weights, dict) else weights)
    )

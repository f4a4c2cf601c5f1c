"""Options that change an old-stack policy's actions in ways that its files do not tell."""

import re
from collections.abc import Mapping
from typing import Any

from policyserve.checkpoints.pickles.inert import is_name, short_name
from policyserve.errors import Cure, UnsupportedError

RETRAIN = "Export it with the Ray that wrote it."

_CUSTOM_PARTS = {
    "custom_model": "model",
    "custom_action_dist": "action distribution",
    "custom_preprocessor": "preprocessor",
}
# Those that the models read, and those that bear only on training, Atari wrappers or attention.
_KNOWN_MODEL_OPTIONS = re.compile(
    r"(post_)?fcnet_(hiddens|activation)|conv_(filters|activation)|free_log_std|no_final_linear"
    r"|vf_share_layers|use_lstm|lstm_(cell_size|use_prev_action|use_prev_reward)"
    r"|.*_initializer(_config)?|attention_.*|max_seq_len|_time_major|custom_model_config"
    r"|framestack|dim|grayscale|zero_mean|_disable_(preprocessor_api|action_flattening)"
    r"|encoder_latent_dim|always_check_shapes|log_std_clip_param|uses_new_env_runners"
)
_UNSET = (None, False, -1, "auto")  # -1 marks a deprecated option
# These leave the greedy action as it is.
_EXPLORATIONS = re.compile(
    r"StochasticSampling|SoftQ|(PerWorker)?(EpsilonGreedy|GaussianNoise|OrnsteinUhlenbeckNoise)"
)


def check_model(model: Mapping[str, Any], *, recurrent: bool) -> None:
    """`recurrent` tells whether an LSTM is understood in this place."""
    for key, part in _CUSTOM_PARTS.items():
        if model.get(key):
            raise UnsupportedError(
                f"it uses the custom {part} {_named(model[key])}, whose code old-stack checkpoints "
                "do not hold. Export it with --python, and give the module that registers it with "
                "--import. Or port it to an RLModule, which is served as it is.",
                Cure.IMPORT,
                Cure.PYTHON,
            )
    if model.get("use_attention"):
        raise UnsupportedError(
            f"it is an attention net of TensorFlow, or of a Ray before 2.4. {RETRAIN}"
        )
    if model.get("use_lstm") and not recurrent:
        raise UnsupportedError(f"it has an LSTM in an off-policy algorithm. {RETRAIN}")
    if unknown := unknown_options(model):
        raise UnsupportedError(f"its model option {unknown[0]} may change its actions. {RETRAIN}")


def unknown_options(model: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}={value!r}"
        for key, value in model.items()
        if not (key in (*_CUSTOM_PARTS, "use_attention") or _KNOWN_MODEL_OPTIONS.fullmatch(key))
        and value not in _UNSET
        and not (key == "num_framestacks" and value in (0, 1))
    ]


def check_config(config: Mapping[str, Any]) -> None:
    if config["framework"] not in ("torch", "tf", "tf2", "tfe"):
        raise UnsupportedError(f"it was trained with {config['framework']}. {RETRAIN}")
    if config.get("observation_fn") or (config.get("multiagent") or {}).get("observation_fn"):
        raise UnsupportedError(
            "it has an observation_fn, which rewrites observations with the env at hand. Move "
            "that code into an env wrapper and save it again."
        )
    if not _EXPLORATIONS.fullmatch(kind := exploration_type(config)):
        raise UnsupportedError(
            f"it explores with {kind}, which may change the network or its greedy action. {RETRAIN}"
        )


def exploration_type(config: Mapping[str, Any]) -> str:
    return _named(exploration_settings(config).get("type", "StochasticSampling"))


def exploration_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of the exploration that picks the actions."""
    settings = config.get("exploration_config") or {}
    return (settings.get("sub_exploration") or {}) if rewards_curiosity(config) else settings


def rewards_curiosity(config: Mapping[str, Any]) -> bool:
    """These only add to the rewards in training, and leave acting to another exploration."""
    return _named((config.get("exploration_config") or {}).get("type")) in ("Curiosity", "RE3")


def _named(value: Any) -> str:
    return short_name(value) if is_name(value) else str(value)

"""Read the config of a training run from a file of its own: Tune's `params`, or a person's YAML."""

import difflib
import json
import re
from typing import Any

from policyserve.checkpoints.pickles.inert import (
    Inert,
    attributes,
    is_name,
    parse_inert,
    stand_in,
)
from policyserve.errors import CheckpointError, InputError
from policyserve.storage import Location
from policyserve.storage.yaml_file import parse_settings

_MOST_BYTES = 2**28
_CLASS_AS_TEXT = re.compile(r"<class '([\w.]+)\.(\w+)'>")
# The methods of AlgorithmConfig, which people use as headings.
_SECTIONS = ("environment", "training", "rollouts", "env_runners", "exploration", "framework")
_BESIDE_THE_CONFIG = ("run", "env", "ray_version", "tensorflow_version")
_FLAGS = (
    "normalize_actions clip_actions dueling noisy use_state_preprocessor use_lstm use_attention "
    "lstm_use_prev_action lstm_use_prev_reward free_log_std no_final_linear"
)
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_FLAGS.split(), (bool, "true or false")),
    **dict.fromkeys(("fcnet_hiddens", "hiddens", "actor_hiddens"), (list | tuple, "a list")),
    **dict.fromkeys(("v_min", "v_max", "num_atoms", "lstm_cell_size"), (int | float, "a number")),
    **dict.fromkeys(("model", "policy_model", "policy_model_config"), (dict, "a mapping")),
    **dict.fromkeys(("framework", "run", "actor_hidden_activation"), (str, "a name")),
    **dict.fromkeys(("ray_version", "tensorflow_version"), (str, 'text in quotes, such as "1.10"')),
}
_OTHER_KEYS = ("env", "env_config", "observation_space", "action_space", "exploration_config")
_ONLY_IN_THE_MODEL = re.compile(r"(post_)?fcnet_\w+|conv_\w+|use_lstm|lstm_\w+|custom_model")


class HandWritten(dict[str, Any]):
    """A config that Tune did not write, so a key that it lacks may have had any value."""


def read_training_config(where: str | Location) -> dict[str, Any]:
    """One flat config as RLlib's `to_dict` gives it, with stand-ins for classes and objects.

    `run` and the versions are there if the file gives them. No code in the file runs.
    """
    file = Location.parse(where) if isinstance(where, str) else where
    try:
        parsed, is_record = _parse(file)
        config = _unwrapped(as_config(parsed))
    except RecursionError:
        raise InputError(f"{file} is nested too deeply.") from None
    known = {*_TYPES, *_OTHER_KEYS, *_SECTIONS, "lr", "gamma"}
    if not (isinstance(config, dict) and config.keys() & known):
        raise InputError(
            f"{file} holds no RLlib config. Expected keys such as env, framework and model, at the "
            "top or under `config`."
        )
    for section in _SECTIONS:
        if isinstance(config.get(section), dict):
            config |= config.pop(section)
    for key in ("env_to_module_connector", "module_to_env_connector"):
        if key in config:
            config[f"_{key}"] = config.pop(key)
    _check(config, file, "")
    for key in ("model", "policy_model", "policy_model_config"):
        _check(config.get(key) or {}, file, f"{key}.")
    config = {k: v for k, v in config.items() if not (v is None and k in _TYPES)}
    return config if is_record else HandWritten(config)


def as_config(saved: Any) -> Any:
    """With subclasses of dict as plain dicts, and the text of a class as a stand-in for it."""
    seen: dict[int, Any] = {}  # a config's `evaluation_config` may hold the config

    def convert(value: Any) -> Any:
        if isinstance(value, str) and (named := _CLASS_AS_TEXT.fullmatch(value)):
            return stand_in(f"{named[1]}:{named[2]}")
        if id(value) in seen:
            return seen[id(value)]
        if isinstance(value, list):
            items = seen[id(value)] = []
            items += map(convert, value)
            return items
        is_inert_dict = isinstance(value, Inert) and (value.items or value is saved)
        if not (isinstance(value, dict) or is_inert_dict):
            return value
        entries = seen[id(value)] = {}
        for key, item in attributes(value).items():
            entries[key] = item if key == "env_config" else convert(item)
        return entries

    return convert(saved)


def _parse(file: Location) -> tuple[Any, bool]:
    """What it holds, and whether a program wrote it from all that training was given."""
    if not ((entry := file.entry()) and file.is_file()):
        raise InputError(f"training_config (--training-config): {file} is not a file.")
    if entry.size > _MOST_BYTES:
        raise InputError(f"{file} is over 256 MiB, which is too large for a config.")
    content, suffix = file.read_bytes(), file.name.lower().rpartition(".")[2]
    if suffix in ("pkl", "pickle"):
        try:
            return parse_inert(content, str(file)), True
        except CheckpointError as error:
            raise InputError(str(error)) from error
    parsed = parse_settings(content, str(file))
    if file.name != "params.json":
        return parsed, False
    as_tune_writes = json.dumps(parsed, indent=2, default=str).encode().splitlines()
    in_order = isinstance(parsed, dict) and list(parsed) == sorted(parsed, key=str)
    return parsed, in_order and content.splitlines() == as_tune_writes


def _unwrapped(value: Any) -> Any:
    """Tune's experiment files have `name: {run: PPO, env: ..., config: {...}}`."""
    for _ in range(3):
        if not isinstance(value, dict):
            break
        if isinstance(value.get("config"), dict):
            return {k: value[k] for k in _BESIDE_THE_CONFIG if k in value} | value["config"]
        if len(value) != 1 or value.keys() & {*_TYPES, *_OTHER_KEYS, *_SECTIONS}:
            break
        (value,) = value.values()
    return value


def _check(config: dict[Any, Any], file: Location, prefix: str) -> None:
    """A key that is misspelt or misplaced would leave its default in force, unnoticed."""
    for key, value in config.items():
        if key in _TYPES:
            kind, expected = _TYPES[key]
            # RLlib marks an option that it no longer reads with -1.
            if not (isinstance(value, kind) or value is None or value == -1 or is_name(value)):
                raise InputError(
                    f"{file}: {prefix}{key} should be {expected}, but it is {value!r:.80}."
                )
        elif close := _misspelt(str(key)):
            raise InputError(f"{file}: {prefix}{key} is no option. Did you mean {close}?")
        if not prefix and _ONLY_IN_THE_MODEL.fullmatch(str(key)):
            raise InputError(f"{file}: {key} belongs under `model`.")


def _misspelt(key: str) -> str | None:
    if key.startswith("_") or key == "lstm_use_prev_action_reward":
        return None
    return next(iter(difflib.get_close_matches(key.lower(), _TYPES, n=1, cutoff=0.92)), None)

"""Open the files of the old API stack, as the Ray that wrote them does."""

from __future__ import annotations

import importlib
import inspect
import json
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..envs.spaces import is_a
from ..failures import Refusal
from ..owners_code import Pickles, prepare_tensorflow

SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")


@dataclass
class PolicyFiles:
    config: Any
    """A dict, or an AlgorithmConfig."""
    states: dict[str, Any]
    specs: dict[str, list[Any]]
    """The SPEC_FIELDS of each policy, with the env's own observation space."""
    algorithm_class: Any = None
    algorithm: str | None = None
    filters: dict[str, Any] = field(default_factory=dict)
    mapping: Any = None


def read_folders(root: Path, folders: dict[str, Path], pickles: Pickles) -> PolicyFiles:
    """From Ray 2.1: an algorithm's folder, or the folder of one policy."""
    from ray.rllib.algorithms.registry import ALGORITHMS
    from ray.rllib.policy.policy import PolicySpec

    found = {name: _state(folder, "policy_state", pickles) for name, folder in folders.items()}
    states = {name: state for name, state in found.items() if state}
    if not states:
        raise Refusal(f"{root} holds no policy_state file")
    specs = {}
    for name, state in states.items():
        _forget_episodes(state)
        saved = state["policy_spec"]
        specs[name] = spec_fields(PolicySpec.deserialize(saved))
        forms = saved["observation_space"], saved["action_space"]
        for space, form in zip(specs[name][1:3], forms):
            own = form.get("original_space", form)  # which Ray 2.1 and 2.2 wrote bare
            _put_in_saved_order(space, own if isinstance(own["space"], str) else own["space"])
        if specs[name][3].get("framework") == "tf" and folders[name] == root:
            # The names of a TensorFlow graph's weights begin with the ID that its policy had.
            weights = state["weights"].items()
            state["weights"] = {f"{name}/{key.partition('/')[2]}": w for key, w in weights}
    whole = _state(root, "algorithm_state", pickles)
    worker, cls = whole.get("worker") or {}, whole.get("algorithm_class")
    if isinstance(cls, str):
        module, _, name = cls.rpartition(".")
        cls = getattr(importlib.import_module(module), name) if module else ALGORITHMS[cls]()[0]
    config = whole.get("config") or next(iter(specs.values()))[3]
    return PolicyFiles(
        config=_without_leftovers(config) if isinstance(config, dict) else config,
        states=states,
        specs=specs,
        algorithm_class=cls if hasattr(cls, "get_default_config") else None,
        algorithm=cls and cls.__name__,
        filters=worker.get("filters") or {},
        mapping=worker.get("policy_mapping_fn"),
    )


def read_single_file(file: Path, training_config: str | None, pickles: Pickles) -> PolicyFiles:
    """Up to Ray 2.0. The config lies around the file, and nothing names the algorithm."""
    from ray.tune.utils import merge_dicts

    places = [
        *(file.parents[up] / name for name in ("result.json", "params.json") for up in (1, 0)),
        *sorted(file.parent.glob("*.tune_metadata")),
        *(file.parents[up] / "params.pkl" for up in (1, 0)),
    ]
    layers = [_read_config(place, pickles) for place in places if place.is_file()]
    given = [_read_config(Path(training_config), pickles)] if training_config else []
    for layer in (*layers, *given):
        prepare_tensorflow(layer.get("framework"))
    saved = pickles.read(file)
    if "worker" not in saved:
        raise Refusal(f"{file} holds no RolloutWorker, so it is not of an algorithm that samples")
    worker = pickles.parse(saved["worker"])
    specs = {name: spec_fields(spec) for name, spec in (worker.get("policy_specs") or {}).items()}
    layers += [worker.get("policy_config") or {}, *given]
    config: dict[str, Any] = {}
    for layer in layers:
        config = merge_dicts(config, _without_leftovers(layer))
    if not config:
        raise Refusal("its config is not beside it. Give that with --training-config FILE")
    hints = [file.parents[1].name, *(getattr(spec[0], "__name__", "") for spec in specs.values())]
    name, cls, defaults = _likeliest_trainer(config, [config["run"]] if "run" in config else hints)
    config = merge_dicts(defaults, config)
    return PolicyFiles(config, worker["state"], specs, cls, name, worker["filters"])


def spec_fields(spec: Any) -> list[Any]:
    """A PolicySpec was a tuple, then a named tuple, then an object."""
    if not isinstance(spec, (tuple, list)):
        spec = [getattr(spec, name, None) for name in SPEC_FIELDS]
    cls, observations, actions, config = (None if isinstance(x, str) else x for x in spec)
    return [cls, getattr(observations, "original_space", observations), actions, config or {}]


def default_policy_class(algorithm: Any, config: Any) -> Any:
    if hasattr(algorithm, "get_default_policy_class"):
        return object.__new__(algorithm).get_default_policy_class(config)
    built_with = inspect.getclosurevars(algorithm._init).nonlocals  # by `build_trainer`
    choose = built_with["get_policy_class"]
    return (choose and choose(config)) or built_with["default_policy"]


def _state(folder: Path, stem: str, pickles: Pickles) -> Any:
    if (folder / f"{stem}.pkl").is_file():
        return pickles.read(folder / f"{stem}.pkl")
    if not (folder / f"{stem}.msgpck").is_file():
        return {}
    import msgpack_numpy

    return msgpack_numpy.unpackb((folder / f"{stem}.msgpck").read_bytes(), strict_map_key=False)


def _forget_episodes(state: dict[str, Any]) -> None:
    """Those that were under way are pickled with a lambda, which only that Python can run."""
    pipelines = state.get("connector_configs") or {}
    if "agent" in pipelines:
        name, connectors = pipelines["agent"]
        emptied = [(n, None if n == "StateBufferConnector" else saved) for n, saved in connectors]
        pipelines["agent"] = name, emptied


def _put_in_saved_order(space: Any, form: dict[str, Any]) -> None:
    """Gym sorts a Dict as RLlib rebuilds it, but the preprocessor followed the env's order."""
    if is_a(space, "Dict"):
        space.spaces = OrderedDict((key, space.spaces[key]) for key in form["spaces"])
        for key, part in space.spaces.items():
            _put_in_saved_order(part, form["spaces"][key])
    elif is_a(space, "Tuple"):
        for part, part_form in zip(space.spaces, form["spaces"]):
            _put_in_saved_order(part, part_form)


def _read_config(file: Path, pickles: Pickles) -> dict[str, Any]:
    data = file.read_bytes()
    if file.name.endswith(".tune_metadata"):
        return dict((pickles.parse(data).get("last_result") or {}).get("config") or {})
    if file.name == "result.json":
        return dict(json.loads(data.partition(b"\n")[0] or "{}").get("config") or {})
    if file.suffix.lower() in (".pkl", ".pickle"):
        config = pickles.parse(data)
        return dict(config.to_dict() if hasattr(config, "to_dict") else config)
    return dict(json.loads(data))


def _without_leftovers(config: dict[str, Any]) -> dict[str, Any]:
    """JSON and msgpack hold only a text where a class or a function was."""
    return {
        key: _without_leftovers(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and value.startswith(("<", "__not_serializable__")))
    }


def _likeliest_trainer(config: dict[str, Any], hints: list[str]) -> tuple[str, Any, Any]:
    """The one that knows most of the config's keys. Its defaults fill in the rest."""
    try:
        from ray.rllib.algorithms.registry import ALGORITHMS
    except ImportError:
        from ray.rllib.agents.registry import ALGORITHMS
    ranked = []
    for name in ALGORITHMS:
        try:
            cls, defaults = ALGORITHMS[name]()
        except Exception:  # it needs a package that the owner never installed
            continue
        hinted = any(hint.upper().startswith(name) for hint in hints)
        unknown, unset = config.keys() - defaults.keys(), defaults.keys() - config.keys()
        order = (not hinted, len(unknown), bool(unset), name != "PPO", len(unset), name)
        ranked.append((order, name, cls, dict(defaults)))
    return min(ranked)[1:]

"""The two files that RLlib writes for the algorithm and each part: its constructor and state."""

from dataclasses import dataclass
from typing import Any

from policyserve.checkpoints.layout import CONSTRUCTOR_FILE, INFO_FILE, Layout
from policyserve.checkpoints.pickles import state_files
from policyserve.checkpoints.pickles.inert import attributes, damaged, read_inert, short_name
from policyserve.checkpoints.training.config_file import read_training_config
from policyserve.checkpoints.training.releases import ray_version
from policyserve.checkpoints.training.run import Training
from policyserve.storage import Location

_STEPS = "num_env_steps_sampled_lifetime"


@dataclass(frozen=True)
class Constructor:
    """A saved call, with inert stand-ins for the class and for any object among the arguments."""

    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def read_constructor(folder: Location) -> Constructor:
    file = folder / CONSTRUCTOR_FILE
    match read_inert(file):
        case {"class": cls, "ctor_args_and_kwargs": (tuple() | list() as args, dict() as kwargs)}:
            if len(args) == 1 and short_name(args[0]).endswith("RLModuleConfig"):
                # Ray 2.38 saved the config object too, beside the keywords that replaced it.
                replaced = "model_config" in kwargs
                return Constructor(
                    cls, (), kwargs if replaced else _as_keywords(attributes(args[0]))
                )
            return Constructor(cls, tuple(args), kwargs)
    raise damaged(file, "it does not hold a class and its arguments")


def _as_keywords(config: dict[str, Any]) -> dict[str, Any]:
    """Before Ray 2.38 a module took one config object. `model_config_dict` keeps its old name."""
    return {"rl_module_specs" if key == "modules" else key: value for key, value in config.items()}


def state_file(folder: Location, stem: str = "state") -> Location:
    """The file that exists or, to name in an error, the one that should."""
    packed = folder / f"{stem}.msgpack"
    return packed if packed.is_file() else folder / f"{stem}.pkl"


def read_state(file: Location) -> dict[Any, Any]:
    state = state_files.read_state(file)
    if not isinstance(state, dict):
        raise damaged(file, "it does not hold a dict")
    return state


def read_training(layout: Layout, training_config: str | None = None) -> Training:
    if layout.root is None:
        given = read_training_config(training_config) if training_config else {}
        return Training(given, given.get("run"), ray_version(layout.modules / "metadata.json"))
    saved = read_constructor(layout.root)
    config = attributes(saved.args[0] if saved.args else saved.kwargs.get("config"))
    if not config:
        raise damaged(layout.root / CONSTRUCTOR_FILE, "it does not hold a config")
    version = ray_version(layout.root / INFO_FILE)
    return Training(config, short_name(saved.cls), version)


def read_timestep(root: Location) -> int | None:
    """How many env steps were sampled, which sets DQN's epsilon."""
    counts = []
    if (file := state_file(root / "env_runner")).is_file():
        counts.append(read_state(file).get(_STEPS))
    if not any(counts) and (file := state_file(root, "algorithm_state")).is_file():
        metrics = attributes(read_state(file).get("metrics_logger")).get("stats")
        stat = attributes(metrics).get(f"env_runners--{_STEPS}")
        counts.append(attributes(stat).get("lifetime_sum"))
    return max((int(count) for count in counts if isinstance(count, int | float)), default=None)

"""The two files that RLlib writes for each component: its constructor call, and its state."""

from dataclasses import dataclass
from typing import Any

from policyserve.checkpoints.pickles import state_files
from policyserve.checkpoints.pickles.inert import attributes, damaged, read_inert, short_name
from policyserve.checkpoints.readers.new_stack.layout import CONSTRUCTOR_FILE
from policyserve.storage import Location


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

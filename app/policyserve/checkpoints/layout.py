"""Recognise RLlib's folders, given a checkpoint's root or any folder down to one module."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from policyserve.checkpoints.pickles.state_files import find_state, read_json
from policyserve.storage import Location

INFO_FILE = "rllib_checkpoint.json"
CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
MODULE_METADATA = "rl_module_metadata.json"
ENV_TO_MODULE = "env_to_module_connector"
MODULE_TO_ENV = "module_to_env_connector"

_SINGLE_FILE = re.compile(r"(checkpoint-\d+)(\.tune_metadata)?")
# Any other file is no part of what its folder holds, and would stand for the wrong policy.
_PART = re.compile(
    r"(rllib_checkpoint|(rl_module_)?metadata|manifest|result|experiment_state-.*)\.json"
    r"|((algorithm|policy|module)_state|class_and_ctor_args|tuner)\.(pkl|pt|msgpack|msgpck)"
    rf"|progress\.csv|{_SINGLE_FILE.pattern}"
)


class Kind(Enum):
    """Each value is the way from a checkpoint's root to its modules."""

    LEARNER_GROUP = "learner_group/learner/rl_module"
    """The new API stack, from Ray 2.35."""
    LEARNER = "learner/module_state"
    """Its first layout, from Ray 2.10."""
    POLICIES = "policies"
    """The old API stack, from Ray 2.1."""
    SINGLE_FILE = ""
    """Ray 1.0 to 2.0, with the config in the folder above."""


@dataclass(frozen=True)
class Layout:
    kind: Kind
    given: Location
    """The root or, if the user named that, one module's folder."""
    root: Location | None
    """None if the modules were copied out of their checkpoint."""
    modules: Location
    """The folder that holds the modules, that of a lone module, or the single file."""
    only: str | None = None
    """The module that the user's path picked."""


def stands_for_its_folder(file: Location) -> bool:
    return bool(_PART.fullmatch(file.name))


def find_layout(folder: Location) -> Layout | None:
    lone = _kind_of_lone_module(folder)
    if lone is None and (layout := _from_root(folder, folder)):
        return layout
    for kind in (Kind.LEARNER_GROUP, Kind.LEARNER, Kind.POLICIES):
        root = folder
        for _ in range(len(kind.value.split("/")) + 1):
            root = root.parent
            modules = root / kind.value
            # People have folders of their own that are named `policies`.
            is_module = folder.parent == modules and kind in (lone, Kind.LEARNER_GROUP)
            if is_module and kind is Kind.LEARNER and not find_state(root, "algorithm_state"):
                break
            on_the_way = f"{modules.path}/".startswith(f"{folder.path}/") and lone != Kind.POLICIES
            only = folder.name if is_module else None
            if (is_module or on_the_way) and (layout := _from_root(root, folder, only)):
                return layout
    if lone is not None:
        return Layout(lone, folder, None, folder)
    for modules in (folder, folder / "rl_module", folder / "learner/rl_module"):
        if any(file.name.startswith("module_state.") for file in modules.files()):
            return Layout(Kind.LEARNER_GROUP, folder, None, modules)
    return None


def read_info(folder: Location) -> dict[str, Any]:
    return read_json(folder / INFO_FILE) if (folder / INFO_FILE).is_file() else {}


def _kind_of_lone_module(folder: Location) -> Kind | None:
    if (folder / MODULE_METADATA).is_file():
        return Kind.LEARNER
    is_policy = find_state(folder, "policy_state") or read_info(folder).get("type") == "Policy"
    return Kind.POLICIES if is_policy else None


def _from_root(root: Location, given: Location, only: str | None = None) -> Layout | None:
    """Also one that lost its weights, so that reading it can name the files."""
    if (root / Kind.POLICIES.value).is_dir() or read_info(root).get("policy_ids"):
        kind = Kind.POLICIES  # beside a learner's modules too, since it has their filters
    elif (root / Kind.LEARNER.value).is_dir():
        kind = Kind.LEARNER
    elif name := next(filter(None, (_SINGLE_FILE.fullmatch(f.name) for f in root.files())), None):
        return Layout(Kind.SINGLE_FILE, given, root, root / name[1])
    elif (root / "learner_group").is_dir() or (
        (root / INFO_FILE).is_file()
        and ((root / "env_runner").is_dir() or (root / CONSTRUCTOR_FILE).is_file())
    ):
        kind = Kind.LEARNER_GROUP
    else:
        return None
    return Layout(kind, given if only else root, root, root / kind.value, only)

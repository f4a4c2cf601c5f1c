"""A checkpoint's RLModules, as saved."""

from dataclasses import replace
from typing import Any

from policyserve.checkpoints.agent_map import DEFAULT_MODULE
from policyserve.checkpoints.layout import CONSTRUCTOR_FILE, Layout
from policyserve.checkpoints.pickles.inert import (
    attributes,
    damaged,
    holds_code,
    name_of,
    read_part,
    short_name,
)
from policyserve.checkpoints.pickles.saved_spaces import rebuild_space
from policyserve.checkpoints.pickles.torch_files import read_torch_file
from policyserve.checkpoints.readers.new_stack.earlier_modules import (
    adjust,
    is_earlier_default,
    upgrade,
)
from policyserve.checkpoints.readers.new_stack.files import (
    Constructor,
    read_constructor,
    read_state,
    state_file,
)
from policyserve.checkpoints.rllib.saved import (
    KNOWN_CATALOGS,
    KNOWN_MODULES,
    SavedCode,
    SavedContainer,
    SavedModule,
    SavedState,
)
from policyserve.checkpoints.training.releases import MIRRORED, ray_version, release_of
from policyserve.errors import UnsupportedError
from policyserve.storage import Location


def find_modules(layout: Layout) -> dict[str, Location]:
    """The modules that act. The list is the checkpoint's own, so that a lost folder shows."""
    specs = read_constructor(layout.modules).kwargs.get("rl_module_specs")
    if not isinstance(specs, dict):
        return {DEFAULT_MODULE: layout.modules}
    if layout.only is not None:
        return {layout.only: layout.modules / layout.only}
    return {
        str(module_id): layout.modules / str(module_id)
        for module_id in sorted(specs, key=str)
        if not attributes(specs[module_id]).get("learner_only")
    }


def unsaved_modules(layout: Layout, config: dict[str, Any]) -> tuple[str, ...]:
    """A frozen opponent may be on the EnvRunners alone, and only the Learner's are saved."""
    saved = read_constructor(layout.modules).kwargs.get("rl_module_specs")
    named = config.get("policies")
    if not (isinstance(saved, dict) and isinstance(named, dict | set | list | tuple)):
        return ()
    return tuple(sorted({*map(str, named)} - {*map(str, saved)}))


def read_module(folder: Location) -> SavedModule:
    saved = read_constructor(folder)
    if not {"observation_space", "action_space"} <= saved.kwargs.keys():
        raise damaged(folder / CONSTRUCTOR_FILE, "it does not hold a module's spaces")
    weights_file = state_file(folder, "module_state")
    from_torch = not weights_file.is_file() and (folder / "module_state.pt").is_file()
    if from_torch:  # as it was named until Ray 2.40
        weights_file = folder / "module_state.pt"
    old_style = "model_config_dict" in saved.kwargs
    config = _plain_model_config(
        saved.kwargs.get("model_config_dict" if old_style else "model_config")
    )
    module = SavedModule(
        name=short_name(saved.cls),
        known_class=_known_class(saved) if config is not None else None,
        observation_space=rebuild_space(saved.kwargs["observation_space"]),
        action_space=rebuild_space(saved.kwargs["action_space"]),
        model_config=config or {},
        weights=read_torch_file(weights_file) if from_torch else read_state(weights_file),
        weights_file=str(weights_file),
        constructor=saved_code(folder / CONSTRUCTOR_FILE),
        pickled_state=saved_code(weights_file) if weights_file.name.endswith(".pkl") else None,
        actor_only=saved.kwargs.get("inference_only") is True,  # as an EnvRunner holds it
    )
    cls, catalog = name_of(saved.cls), saved.kwargs.get("catalog_class")
    if config is not None and is_earlier_default(cls, catalog and name_of(catalog)):
        return upgrade(module, cls, model_config_dict=old_style)
    if old_style or ".tf." in cls:
        raise UnsupportedError(
            f"{module.name} in {folder} is written for an RLModule API that RLlib has since "
            "dropped (TensorFlow, or the one before Ray 2.38). Load it with the Ray that wrote "
            "it, or port the class and save it with the installed Ray."
        )
    version = ray_version(folder / "metadata.json")
    return adjust(module) if version and release_of(version) < MIRRORED else module


def read_container(layout: Layout) -> SavedContainer | None:
    """None unless the modules are in a MultiRLModule of the user's own class."""
    saved = read_constructor(layout.modules)
    is_stock = name_of(saved.cls).startswith("ray.rllib.core.rl_module.")
    if is_stock or "rl_module_specs" not in saved.kwargs:
        return None
    folders = find_modules(replace(layout, only=None))
    return SavedContainer(
        saved_code(layout.modules / CONSTRUCTOR_FILE),
        saved_state(state_file(layout.modules, "module_state")),
        lambda: {module_id: read_module(folder) for module_id, folder in folders.items()},
    )


def saved_state(file: Location) -> SavedState:
    if not file.is_file():
        return SavedState(str(file), None)
    is_pickle = file.name.endswith(".pkl")
    return SavedState(str(file), saved_code(file) if is_pickle else read_state(file))


def saved_code(file: Location) -> SavedCode:
    return SavedCode(str(file), read_part(file))


def _known_class(saved: Constructor) -> str | None:
    catalog = saved.kwargs.get("catalog_class")
    if name_of(saved.cls) in KNOWN_MODULES and (not catalog or name_of(catalog) in KNOWN_CATALOGS):
        return name_of(saved.cls)
    return None


def _plain_model_config(saved: Any) -> dict[str, Any] | None:
    """None if it holds code, such as an activation class. Initializers no longer matter."""
    config = {k: v for k, v in attributes(saved).items() if "_initializer" not in str(k)}
    return None if holds_code(config) else config

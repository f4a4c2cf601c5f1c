"""Where the parts of a checkpoint are, given its root or any folder down to one module."""

from dataclasses import dataclass

from policyserve.storage import Location

CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
ENV_TO_MODULE = "env_to_module_connector"
MODULE_TO_ENV = "module_to_env_connector"
_DOWN_TO_MODULES = ("learner_group", "learner", "rl_module")


@dataclass(frozen=True)
class Layout:
    given: Location
    """The root, or the module's folder if the user named that."""
    root: Location | None
    """None if the modules were copied out of their checkpoint."""
    modules: Location
    """The folder of a MultiRLModule, or of a lone module."""
    only: str | None = None
    """The module that the user's path picked."""

    def connector_folder(self, *, offline: bool) -> Location | None:
        """The folder that holds, or should hold, both pipelines."""
        root = self.root or self.modules.parent  # an EnvRunner saved alone has them beside it
        folders = [root / "env_runner", root]
        if offline:
            folders.append(root / "eval_env_runner")
        for folder in folders:
            if (folder / ENV_TO_MODULE).is_dir() or (folder / MODULE_TO_ENV).is_dir():
                return folder if self.root or self.modules.name == "rl_module" else None
        return None


def find_layout(location: Location) -> Layout | None:
    if _is_root(location):
        return Layout(location, location, location / "/".join(_DOWN_TO_MODULES))
    root = location
    for _ in range(len(_DOWN_TO_MODULES) + 1):
        root = root.parent
        modules = root / "/".join(_DOWN_TO_MODULES)
        if location.parent == modules and _is_root(root):
            return Layout(location, root, modules, only=location.name)
        if f"{modules.path}/".startswith(f"{location.path}/") and _is_root(root):
            return Layout(root, root, modules)
    for depth in range(len(_DOWN_TO_MODULES), 0, -1):
        below = "/".join(_DOWN_TO_MODULES[depth:])
        modules = location / below if below else location
        if any(file.name.startswith("module_state.") for file in modules.files()):
            return Layout(location, None, modules)
    return None


def _is_root(folder: Location) -> bool:
    if (folder / "learner_group").is_dir():
        return True
    # The learner's folder may be what is missing; reading it then names the files.
    has_runner = (folder / "env_runner").is_dir() or (folder / CONSTRUCTOR_FILE).is_file()
    return has_runner and (folder / "rllib_checkpoint.json").is_file()

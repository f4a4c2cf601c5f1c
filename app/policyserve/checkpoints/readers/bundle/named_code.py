"""A bundle is only data, so it may name a registered env or an env class, and no other code."""

import ast
import mimetypes
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from policyserve.checkpoints.imports import import_modules
from policyserve.envs.tune_private import registered_env
from policyserve.errors import EnvError
from policyserve.policy.code_files import absolute_module, module_file

_IMPORT_PATH = re.compile(r"(?P<module>[^\W\d][\w.]*)(?P<mark>[:.])(?P<name>[^\W\d][\w./-]*)")
_CODE_FILES = (".py", ".pyc", ".so", ".pkl", ".pickle")
_DATA_FILES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".npy", ".npz", ".parquet", ".db")
_MOST_REEXPORTS = 8


def check_env_name(name: str) -> None:
    """A module is imported only once its text shows a class of that name."""
    dotted = all(part.isidentifier() for part in name.split("."))
    module, _, attribute = name.rpartition("." if dotted else ":")
    if not module or name in gymnasium.registry or registered_env(name):
        return
    if module not in sys.modules and _defines_class(module, attribute.partition(".")[0]):
        import_modules(module)
    target: Any = sys.modules.get(module)
    for part in attribute.split("."):
        target = getattr(target, part, None)
    if _is_env_class(target) or (target is None and module in sys.modules):
        return  # the second is only looked up in Gymnasium's registry
    if module not in sys.modules and not _is_module(module):
        raise EnvError(
            f"Cannot find {module} for the bundle's env, {name}. Install it, put its folder on "
            "PYTHONPATH, or give its file with --import."
        )
    raise EnvError(
        f"The bundle names {name} as its env, which is neither a registered ID nor an env class. "
        f"A bundle is only data, so that code was not run. If you trust it, give --env {name}."
    )


def check_env_config(config: Mapping[str, Any]) -> None:
    """An env may import or run what its config names, as `gymnasium.make` does."""
    if named := next(filter(_names_code, _texts(config)), None):
        raise EnvError(
            f"The bundle's env config holds {named!r:.200}, which names code that the env may run. "
            "A bundle is only data. If you trust it, give the config yourself with --env-config."
        )


def _is_env_class(target: Any) -> bool:
    methods = (getattr(target, name, None) for name in ("reset", "step"))
    return isinstance(target, type) and all(map(callable, methods))


def _defines_class(module: str, name: str, depth: int = 0) -> bool:
    """With bases or a `step`, here or in the module that it is imported from."""
    file = None if module.partition(".")[0] in sys.stdlib_module_names else module_file(module)
    if file is None or depth > _MOST_REEXPORTS:
        return False
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return False
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return bool(node.bases) or any(getattr(it, "name", "") == "step" for it in node.body)
        if isinstance(node, ast.ImportFrom):
            origin = absolute_module(node, package)
            for alias in node.names:
                own = name if alias.name == "*" else alias.name
                if (alias.asname or own) == name and _defines_class(origin, own, depth + 1):
                    return True
    return False


def _names_code(text: str) -> bool:
    if text.lower().endswith(_CODE_FILES):
        return True
    if not (path := _IMPORT_PATH.fullmatch(text.strip())):
        return False
    suffix = f".{path['name']}"
    if path["mark"] == "." and (suffix in _DATA_FILES or suffix in mimetypes.types_map):
        return False
    parts = re.split("[:.]", text.strip())
    return any(_is_module(".".join(parts[:count])) for count in range(1, len(parts) + 1))


def _is_module(name: str) -> bool:
    return name in sys.stdlib_module_names or name == "__main__" or module_file(name) is not None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(item)

"""What stands for a user's code in the policy's version, so that editing it gives a new one."""

import inspect
import sys
import types
from typing import Any

from policyserve.policy.code_files import code_files

_LIBRARIES = ("ray", "torch", "gymnasium", "numpy", *sys.stdlib_module_names)


def identify_class(cls: type) -> list[Any]:
    """Covers the class and its bases. `identify_files` covers what they call."""
    return [_identify(base) for base in cls.__mro__ if is_users(base)] or [cls.__qualname__]


def identify_files(named: list[Any], network: Any, uses: Any) -> dict[str, str]:
    """Of the classes that a checkpoint names, the network's layers, and the code in `uses`."""
    own = [str(getattr(cls, "__module__", "")) for cls in named]
    layers = list(
        dict.fromkeys(map(type, network.modules() if hasattr(network, "modules") else ()))
    )
    files = code_files(own, [named, layers, uses])
    return {module: digest for module, digest in files.items() if module != "__main__"}


def is_users(cls: type) -> bool:
    return cls.__module__ == "__main__" or cls.__module__.partition(".")[0] not in _LIBRARIES


def _identify(cls: type) -> Any:
    if cls.__module__ != "__main__":
        try:
            return inspect.getsource(cls)
        except (OSError, TypeError):
            pass
    # A script's class lives only in the pickle, as bytecode, which no edit can reach.
    functions = {k: v for k, v in vars(cls).items() if isinstance(v, types.FunctionType)}
    return [cls.__name__, {name: _identify_code(f.__code__) for name, f in functions.items()}]


def _identify_code(code: types.CodeType) -> Any:
    constants = [_identify_code(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return [code.co_code, code.co_names, constants]

"""Open a pickle for real, running its code, while surviving the parts that acting does not need.

A name that cannot be imported, or bytecode of another Python, becomes something that raises when
it is used. Foreign bytecode would otherwise crash the interpreter.
"""

import io
import pathlib
import pickle
from types import SimpleNamespace
from typing import Any, ClassVar

from policyserve.checkpoints.rllib.saved import SavedCode, SavedState
from policyserve.errors import CheckpointError, Cure, summarize
from policyserve.verification.helper.bytecode import checked_code


def unpickle(saved: SavedCode, *, whole: bool = False) -> Any:
    """`whole` refuses it if any name in it cannot be imported."""
    unpickler = _TolerantUnpickler(saved)
    try:
        value = unpickler.load()
    except Exception as error:
        raise CheckpointError(
            f"{saved.file} cannot be loaded ({summarize(error)}). It holds your own code: use the "
            "Python version and the packages that training used, or export it with --python.",
            Cure.PYTHON,
        ) from error
    finally:
        unpickler.progress.finished = True
    if whole and unpickler.problems:
        raise CheckpointError(unpickler.problems[0], Cure.IMPORT)
    return value


def open_state(saved: SavedState) -> Any:
    return unpickle(saved.content) if isinstance(saved.content, SavedCode) else saved.content


def require_present(value: Any) -> None:
    """Raise if this is, derives from or directly holds something that could not be imported."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            require_present(item)
    elif isinstance(value, _Missing) or (isinstance(value, type) and issubclass(value, _Missing)):
        raise CheckpointError(value.problem, Cure.IMPORT)


class _Missing:
    problem: ClassVar[str]
    progress: ClassVar[SimpleNamespace]
    """Its unpickler's, which would not pickle with the policy that holds this."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Missing":
        cls._absorb()
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._absorb()
        return type(self)

    @classmethod
    def _absorb(cls, *_: Any, **__: Any) -> None:
        if cls.progress.finished:
            raise CheckpointError(cls.problem, Cure.IMPORT)

    __call__ = __setstate__ = __setitem__ = __bool__ = __eq__ = append = extend = _absorb  # type: ignore[assignment]
    __hash__ = object.__hash__


class _TolerantUnpickler(pickle.Unpickler):
    def __init__(self, saved: SavedCode) -> None:
        super().__init__(io.BytesIO(saved.data))
        self._file = saved.file
        self.progress = SimpleNamespace(finished=False)
        self.problems: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        if replacement := _REPLACEMENTS.get((module, name)):
            return replacement
        if module == "ray.actor" or name == "_actor_handle_deserializer":
            return self._missing("a Ray actor", LookupError("it ended with its training run"))
        try:
            found = super().find_class(module, name)
        except Exception as error:
            return self._missing(f"{module}.{name}", error)
        if "cloudpickle" in module and name == "_builtin_type":
            return lambda type_name: checked_code if type_name == "CodeType" else found(type_name)
        if "cloudpickle" in module and name == "subimport":
            return lambda module_name: self._import(found, module_name)
        return found

    def _import(self, subimport: Any, name: str) -> Any:
        try:
            return subimport(name)
        except Exception as error:
            return self._missing(name, error)()

    def _missing(self, name: str, error: Exception) -> Any:
        problem = (
            f"{self._file} needs {name}, which cannot be imported ({summarize(error)}). Install "
            "it, or put the folder with your training code on PYTHONPATH, or give one of its files "
            "with --import."
        )
        self.problems.append(problem)
        return type("Missing", (_Missing,), {"problem": problem, "progress": self.progress})


def _cpu(*_: Any) -> Any:
    import torch

    return torch.device("cpu")


def _storage_on_cpu(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


_REPLACEMENTS: dict[tuple[str, str], Any] = {
    ("pathlib", "WindowsPath"): pathlib.PureWindowsPath,
    ("pathlib._local", "WindowsPath"): pathlib.PureWindowsPath,
    # Connectors work on the CPU, and a module is moved to its device once it is built.
    ("torch", "device"): _cpu,
    ("torch.storage", "_load_from_bytes"): _storage_on_cpu,
}

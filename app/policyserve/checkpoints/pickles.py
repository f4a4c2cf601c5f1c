"""Read pickles without running their code.

Arrays and plain containers come back as themselves. Every other class or function becomes an
inert stand-in that keeps its name, and calling one only records the arguments.
"""

import collections
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
from numpy._core import multiarray, numeric

from policyserve.errors import CheckpointError, summarize
from policyserve.storage import Location


class Inert:
    """Each subclass stands for one pickled name, and each instance for a call of it."""

    origin: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.items, self.elements = args, None, {}, []
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def __repr__(self) -> str:
        return f"<{name_of(self)}>"

    def settings(self) -> Any:
        return name_of(self)


def is_name(value: Any) -> bool:
    """Whether this is a class or function that was pickled by reference."""
    return isinstance(value, type) and issubclass(value, Inert)


def name_of(value: Any) -> str:
    """`module:qualname` of a stand-in, or of what it is an instance of."""
    if not (is_name(value) or isinstance(value, Inert)):
        return f"{type(value).__module__}:{type(value).__qualname__}"
    origin: str = value.origin
    return origin


def short_name(value: Any) -> str:
    return name_of(value).rpartition(":")[2]


def attributes(value: Any) -> dict[str, Any]:
    """The `__dict__` that a stand-in's object had. A plain dict is its own."""
    if isinstance(value, dict):
        return value
    state = value.state if isinstance(value, Inert) else None
    if isinstance(state, tuple) and len(state) == 2:  # (__dict__, __slots__)
        return {k: v for part in state if isinstance(part, dict) for k, v in part.items()}
    return state if isinstance(state, dict) else {}


def read_inert(file: Location) -> Any:
    return parse_inert(read_part(file), str(file))


def parse_inert(data: bytes, where: str) -> Any:
    try:
        return InertUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise damaged(where, summarize(error)) from error


def read_part(file: Location) -> bytes:
    """The bytes of a file that the checkpoint must have."""
    if not file.is_file():
        raise CheckpointError(f"{file} is missing. Copy the whole checkpoint folder again.")
    if not (data := file.read_bytes()):
        raise damaged(file, "it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is only a Git LFS pointer. Run `git lfs pull`.")
    return data


def damaged(where: object, why: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is cut short or damaged ({why}). Copy the checkpoint again, or use another one."
    )


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # as NumPy 1 spelt it
        if module.endswith(("cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")):
            module = "cloudpickle"
        return _ALLOWED.get((module, name)) or _stand_in(f"{module}:{name}")


def _stand_in(origin: str) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin})


class PickledClass(Inert):
    """A class that was pickled whole, as those of a training script are."""

    origin = "cloudpickle:class"


def _class_by_value(_metaclass: Any, name: str, _bases: Any, fields: Any, *_: Any) -> type[Inert]:
    module = fields.get("__module__", "__main__")
    return type("Inert", (PickledClass,), {"origin": f"{module}:{name}"})


_NDARRAY = _stand_in("numpy:ndarray")  # the real constructor could forge object pointers


def _empty_array(*_: Any) -> Any:
    return np.empty(0, np.uint8)


def _scalar(dtype: Any, data: Any = None) -> Any:
    return data if dtype.hasobject else multiarray.scalar(dtype, data)  # type: ignore[attr-defined]


def _reconstructor(cls: Any, _base: Any, state: Any) -> Any:
    return cls() if state is None else cls(state)


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "complex"): complex,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("copyreg", "_reconstructor"): _reconstructor,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),
    ("numpy", "dtype"): lambda *args: np.dtype(*args),
    ("numpy", "ndarray"): _NDARRAY,
    ("numpy._core.multiarray", "_reconstruct"): _empty_array,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("numpy._core.numeric", "_frombuffer"): lambda *args: numeric._frombuffer(*args),  # type: ignore[attr-defined]
    ("cloudpickle", "_make_skeleton_class"): _class_by_value,
}

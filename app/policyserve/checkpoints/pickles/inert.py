"""Read pickles without running their code.

Arrays and plain containers come back as themselves. Every other class or function becomes an
inert stand-in that keeps its name, and calling one only records the arguments.
"""

import collections
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from policyserve.checkpoints.pickles import pickled_arrays
from policyserve.errors import CheckpointError, PolicyServeError, summarize
from policyserve.storage import Location

_MAX_TUPLE_DEPTH = 100
_MAX_TUPLE_SIZE = 10**7


class Inert:
    """Each subclass stands for one pickled name, and each instance for a call of it."""

    origin: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]
    keywords: dict[str, Any]
    call: tuple[Any, tuple[Any, ...]] | None
    """What was called, and with what. None for an instance made without its `__init__`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.items, self.elements = args, None, {}, []
        self.keywords, self.call = kwargs, None
        return self

    def __init__(self, *args: Any) -> None:
        self.call = type(self), args

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        made = type(self)(self, *args)
        made.call = self, args
        return made

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def __repr__(self) -> str:
        return f"<{name_of(self)}>"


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
    """The `__dict__` that a stand-in's object had. Of a dict or a subclass, its entries."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Inert) and value.items:
        return value.items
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


def holds_code(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(holds_code, value.items()))
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "V" or (value.dtype.hasobject and holds_code(value.tolist()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(holds_code, value))
    return isinstance(value, Inert) or is_name(value)


def damaged(where: object, why: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is cut short or damaged ({why}). Copy the checkpoint again, or use another one."
    )


@contextmanager
def reading(where: object) -> Iterator[None]:
    """A file that parses may still lack what RLlib always writes. That is damage too."""
    try:
        yield
    except PolicyServeError:
        raise
    except Exception as error:
        raise damaged(where, summarize(error)) from error


class InertUnpickler(pickle._Unpickler):
    """Python's own unpickler: the one in C allocates whatever a damaged number asks for."""

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="latin-1")
        self._stand_ins: dict[str, type[Inert]] = {}
        self._tuples: dict[int, tuple[Any, int, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # as NumPy 1 spelt it
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        if module.endswith(("cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")):
            module = "cloudpickle"
        if allowed := _ALLOWED.get((module, name)):
            return allowed
        if (origin := f"{module}:{name}") not in self._stand_ins:
            self._stand_ins[origin] = stand_in(origin)
        return self._stand_ins[origin]

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Inert):
            target.state = state
        elif isinstance(target, np.ndarray):
            pickled_arrays.set_array_state(target, state)
        elif isinstance(target, np.dtype):
            pickled_arrays.set_dtype_state(target, state)

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _measure_tuple(self) -> None:
        """Hashing a tuple recurses in C, without a limit on either the stack or the time."""
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if id(item) in self._tuples]
        depth = 1 + max((item_depth for _, item_depth, _ in inner), default=0)
        size = len(made) + sum(item_size for _, _, item_size in inner)
        if depth > _MAX_TUPLE_DEPTH or size > _MAX_TUPLE_SIZE:
            raise ValueError("tuples are nested without end")
        self._tuples[id(made)] = made, depth, size


def _then_measure(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_measure(unpickler: InertUnpickler) -> None:
        load(unpickler)
        unpickler._measure_tuple()

    return load_and_measure


InertUnpickler.dispatch |= {
    pickle.BUILD[0]: InertUnpickler._build,
    pickle.BYTEARRAY8[0]: InertUnpickler._bytearray,
    **{
        code[0]: _then_measure(InertUnpickler.dispatch[code[0]])
        for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    },
}


def stand_in(origin: str) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin})


class PickledClass(Inert):
    """A class that was pickled whole, as those of a training script are."""

    origin = "cloudpickle:class"


def _class_by_value(*skeleton: Any) -> type[Inert]:
    _metaclass, name, _bases, fields, *_ = skeleton
    module = fields.get("__module__", "__main__")
    return type("Inert", (PickledClass,), {"origin": f"{module}:{name}", "skeleton": skeleton})


def _filler(name: str) -> Callable[[Any, Any], None]:
    """cloudpickle fills a function or a class by a call, whose result it then drops."""

    def fill(target: Any, state: Any) -> None:
        if is_name(target) or isinstance(target, Inert):
            target.filling = stand_in(f"cloudpickle:{name}"), state

    return fill


def _reconstructor(cls: Any, _base: Any, state: Any) -> Any:
    return cls() if state is None else cls(state)


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "complex"): complex,
    ("builtins", "bytes"): lambda: b"",  # how protocol 2 writes empty bytes
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("copyreg", "_reconstructor"): _reconstructor,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),
    ("numpy", "dtype"): pickled_arrays.make_dtype,
    ("numpy._core.multiarray", "_reconstruct"): pickled_arrays.empty_array,
    ("numpy._core.multiarray", "scalar"): pickled_arrays.make_scalar,
    ("numpy._core.numeric", "_frombuffer"): pickled_arrays.array_from_buffer,
    ("cloudpickle", "_make_skeleton_class"): _class_by_value,
    ("cloudpickle", "_class_setstate"): _filler("_class_setstate"),
    ("cloudpickle", "_function_setstate"): _filler("_function_setstate"),
}

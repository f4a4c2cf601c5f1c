"""A hash of values. For plain ones it does not change with the machine, Python or our release."""

import copyreg
import dis
import hashlib
import json
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np

from policyserve import spaces
from policyserve.errors import UnsupportedError


def fingerprint(value: Any, *, unreadable: str = "") -> str:
    """Sixteen hex digits. Our objects take part through `settings()`, others by what they hold.

    One that cannot be pickled, such as a lock, counts as its type and the text `unreadable`.
    """
    return _Contents(unreadable).digest(value)


def fingerprint_by_types(value: Any) -> str:
    """The same, but an object that is not ours counts as its type alone."""
    return _Types().digest(value)


def modules_behind(value: Any) -> set[str]:
    """The modules of the classes and functions that a value holds, and those that these use."""
    walk = _Modules()
    walk.digest(value)
    return walk.found


@dataclass(frozen=True)
class Revised:
    """A part that each of the two fingerprints describes in its own way."""

    by_types: Any
    current: Any


class _Types:
    def digest(self, value: Any) -> str:
        digest = hashlib.sha256()
        for chunk in self._chunks(value):
            digest.update(len(chunk).to_bytes(8, "little"))
            digest.update(chunk)
        return digest.hexdigest()[:16]

    def _chunks(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            yield json.dumps(value).encode()
        elif isinstance(value, bytes):
            yield from (b"bytes", value)
        elif isinstance(value, np.ndarray):
            yield f"array {value.dtype.name} {list(value.shape)}".encode()
            if value.dtype.hasobject:
                yield from self._chunks(value.tolist())
            else:
                yield value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
        elif isinstance(value, gymnasium.Space) and (form := _space_form(value)):
            yield from self._chunks(form)
        elif isinstance(value, Mapping):
            yield f"mapping {len(value)}".encode()
            for key in sorted(value, key=str):
                yield str(key).encode()
                yield from self._chunks(value[key])
        elif isinstance(value, list | tuple):
            yield f"sequence {len(value)}".encode()
            for item in value:
                yield from self._chunks(item)
        elif isinstance(value, set | frozenset):
            yield from self._chunks(sorted(map(self.digest, value)))
        else:
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, Revised):
            yield from self._chunks(value.by_types)
        elif isinstance(getattr(type(value), "settings", None), types.FunctionType):
            with suppress(TypeError):  # a user's own method of that name
                yield from self._chunks(value.settings())
        else:
            yield type(value).__qualname__.encode()


class _Contents(_Types):
    def __init__(self, unreadable: str) -> None:
        self._unreadable = unreadable
        self._seen: dict[int, tuple[Any, str]] = {}

    def _object(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, Revised):
            yield from self._chunks(value.current)
        elif value is Ellipsis or _has_our_settings(value):
            yield from super()._object(value)
        else:
            if id(value) not in self._seen:
                self._seen[id(value)] = value, f"cycle {len(self._seen)}"
                try:
                    found = f"object {self.digest(_contents(value))}"
                except Exception:
                    found = type(value).__qualname__ + self._unreadable
                self._seen[id(value)] = value, found
            yield self._seen[id(value)][1].encode()


class _Modules(_Contents):
    def __init__(self) -> None:
        super().__init__("")
        self.found: set[str] = set()

    def _object(self, value: Any) -> Iterator[bytes]:
        is_new = id(value) not in self._seen
        yield from super()._object(value)
        if isinstance(value, types.ModuleType):
            self.found.add(value.__name__)
        elif isinstance(value, types.CodeType):
            steps = dis.get_instructions(value)
            self.found.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
        elif isinstance(value, type | types.FunctionType):
            self.found.add(str(value.__module__))
            if is_new and value.__module__ == "__main__":  # its special methods too
                self.digest([it for it in vars(value).values() if callable(it)])
        else:
            self.found.add(type(value).__module__)


def _space_form(space: Any) -> dict[str, Any] | None:
    try:
        return spaces.to_json(space)
    except UnsupportedError:
        return None


def _has_our_settings(value: Any) -> bool:
    return any(
        "settings" in vars(base) and base.__module__.startswith("policyserve.")
        for base in type(value).__mro__
    )


def _contents(value: Any) -> Any:
    """What a pickle would hold. Its bytes would vary with the order of sets, and with caches."""
    if isinstance(value, PurePath):
        return "path", value.as_posix()
    if isinstance(value, types.ModuleType):
        return "module", value.__name__
    if isinstance(value, type | types.FunctionType):
        return _definition(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):
        return "tensor", value.detach().cpu().numpy()
    reduce = copyreg.dispatch_table.get(type(value))
    reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _definition(value: Any) -> Any:
    """A class or function: its name if that finds it, and otherwise its code and its values."""
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    if value.__module__ == "builtins" or (found is value and value.__module__ != "__main__"):
        return value.__module__, value.__qualname__
    if isinstance(value, type):
        own = {
            name: getattr(member, "fget", getattr(member, "__func__", member))
            for name, member in vars(value).items()
            if name == "__call__" or not name.startswith(("__", "_abc_"))
        }
        readable = {k: v for k, v in own.items() if not isinstance(v, types.MemberDescriptorType)}
        return value.__name__, value.__bases__, readable
    used = {n: value.__globals__[n] for n in names_in(value.__code__) if n in value.__globals__}
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)

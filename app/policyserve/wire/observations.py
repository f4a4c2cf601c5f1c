"""Turn what a caller sent into the arrays that an env would give, or say what is wrong with it.

A value outside a Box's bounds passes, because real envs produce those.
"""

import reprlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from policyserve import nests, spaces
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.spaces import RAGGED, Space, sequence_member, shorthand, unsupported_space

_ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)


def read_observation(space: Space, value: Any, field: str = "observation") -> Nest:
    """One observation, as a batch of one row."""
    try:
        return _read(space, value, field, None)
    except InputError as error:
        raise InputError(f"{error}{_likely_slip(space, value)}") from None


def read_observations(space: Space, values: Any, field: str = "observations") -> tuple[Nest, int]:
    """A batch and its length, from a list of observations or from a vector env's stacked form."""
    if is_stacked_by_part(space, values):
        count = _length(_first_leaf(space, values)[1], field)
        return _read(space, values, field, count), count
    count = _length(values, field)
    is_pair = isinstance(values, list | tuple) and count == 2
    if is_pair and isinstance(values[1], Mapping) and not isinstance(space, Dict):
        raise InputError(
            f"{field}: expected a list of observations, received what looks like reset()'s "
            "(observations, info). Send only the observations."
        )
    if not isinstance(space, Dict | Tuple):
        try:
            return _read(space, values, field, count), count
        except InputError:
            if _fits(space, values):
                raise InputError(
                    f"{field}: expected a list of observations, received a single one. "
                    "Wrap it in a list, or use act."
                ) from None
    rows = [read_observation(space, value, f"{field}[{i}]") for i, value in enumerate(values)]
    return nests.concatenate(rows), count


def describe_value(value: Any) -> str:
    """What came, in a few words, however large it is."""
    if value is None:
        return "null"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and type {value.dtype}"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    if isinstance(value, Mapping):
        return f"a dict with keys {reprlib.repr(list(value))}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"{type(value).__name__} {reprlib.repr(value)}"


def is_stacked_by_part(space: Space, values: Any) -> bool:
    """Whether a batch is a dict or tuple of arrays, as vector envs give it. A list is rows."""
    if isinstance(space, Tuple) and isinstance(values, tuple):
        part, leaf = _first_leaf(space, values)
        return isinstance(leaf, np.ndarray) and leaf.ndim == len(part.shape or ()) + 1
    return isinstance(space, Dict) and isinstance(values, Mapping)


def _first_leaf(space: Space, value: Any) -> tuple[Space, Any]:
    """The space's first simple part and what the value has there, as far as the two agree."""
    if isinstance(space, Tuple) and isinstance(value, list | tuple) and value and len(space):
        return _first_leaf(space[0], value[0])
    if isinstance(space, Dict) and isinstance(value, Mapping):
        parts = {str(key): part for key, part in space.spaces.items()}
        for key, item in value.items():
            if str(key) in parts:
                return _first_leaf(parts[str(key)], item)
        return space, [None]  # reading it then names the wrong keys
    return space, value


def _length(values: Any, field: str) -> int:
    is_list = isinstance(values, Sized) and getattr(values, "ndim", 1) > 0
    if not is_list or isinstance(values, str | bytes | Mapping | set):
        raise _mismatch(field, "a list of observations", describe_value(values))
    if not len(values):
        raise _mismatch(field, "a list of at least one observation", describe_value(values))
    return len(values)


def _read(space: Space, value: Any, field: str, count: int | None) -> Nest:
    if isinstance(space, _ARRAY_SPACES):
        return _read_array(space, value, field, count)
    if isinstance(space, Dict):
        keys = {str(key): key for key in space.spaces}  # JSON turns every key into a string
        if not isinstance(value, Mapping):
            raise _mismatch(field, f"a dict with keys {list(keys)}", describe_value(value))
        given = {str(key): part for key, part in value.items()}
        if given.keys() != keys.keys():
            raise _mismatch(field, f"keys {list(keys)}", _wrong_keys(list(keys), list(given)))
        return {
            key: _read(space[key], given[name], f"{field}.{name}", count)
            for name, key in keys.items()
        }
    if isinstance(space, Tuple):
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not is_sequence or len(value) != len(space):
            expected = f"a list of {len(space)} parts {shorthand(space)}"
            raise _mismatch(field, expected, describe_value(value))
        return tuple(
            _read(part, value[i], f"{field}[{i}]", count) for i, part in enumerate(space.spaces)
        )
    if not isinstance(space, RAGGED):
        raise unsupported_space(type(space).__name__)
    if count is None:
        return nests.as_objects([_read_ragged(space, value, field)])
    if _length(value, field) != count:
        raise _mismatch(field, f"a list of length {count}", describe_value(value))
    return nests.as_objects([_read_ragged(space, v, f"{field}[{i}]") for i, v in enumerate(value)])


def _read_ragged(space: Sequence | Text, value: Any, field: str) -> Any:
    if isinstance(space, Text):
        if not isinstance(value, str) or len(value) > space.max_length:
            expected = f"a string of at most {space.max_length} characters"
            raise _mismatch(field, expected, describe_value(value))
        return value
    item = space.feature_space
    listed = _first_leaf(item, value)[1] if space.stack else value
    is_list = isinstance(listed, list | tuple) or getattr(listed, "ndim", 0) > 0
    if not is_list or len(listed) > getattr(space, "max_len", len(listed)):
        raise _mismatch(field, f"a list of {shorthand(space)}", describe_value(value))
    if not len(listed):
        return sequence_member(space, spaces.examples(item, 1), 0)
    if space.stack:
        return _read(item, value, field, len(listed))
    rows = [_read(item, part, f"{field}[{i}]", None) for i, part in enumerate(value)]
    return sequence_member(space, nests.concatenate(rows), len(rows))


def _wrong_keys(expected: list[str], given: list[str]) -> str:
    faults = {
        "missing": [key for key in expected if key not in given],
        "unknown": [key for key in given if key not in expected],
    }
    named = ", ".join(f"{fault} {reprlib.repr(keys)}" for fault, keys in faults.items() if keys)
    return f"{reprlib.repr(given)} ({named})"


def _read_array(space: Space, value: Any, field: str, count: int | None) -> Array:
    shape = space.shape if count is None else (count, *(space.shape or ()))
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        received = f"{describe_value(value)} that is not a regular array"
        raise _mismatch(field, _wanted(shape), received) from None
    kind = array.dtype.kind
    if kind not in "fiu" and not (kind == "b" and _takes_flags(space)):
        raise _mismatch(field, _wanted(shape), _first_non_number(value))
    if array.shape != shape:
        received = f"shape {array.shape}" if array.ndim else "a single number"
        raise _mismatch(field, _wanted(shape), received)
    array = _cast(array, space, field)
    return array[None] if count is None else array


def _cast(array: Array, space: Space, field: str) -> Array:
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f":
        # RLlib hands the network float32 whatever the space says. NaN fails this comparison too.
        limit = _FLOAT16_MAX if dtype.itemsize == 2 else _FLOAT32_MAX
        cannot_overflow = array.dtype == dtype and dtype.itemsize <= 4
        fits = np.isfinite(array) if cannot_overflow else np.abs(array) <= limit
        if not nests.all_true(fits):
            raise _bad_element(field, f"a finite number within ±{limit:.2g}", array, fits)
    elif not (isinstance(space, Box) and array.dtype == dtype):
        low, high = _whole_range(space)
        # `high + 1`, since int64's maximum rounds up when it is compared with a float.
        wide = array.astype(np.int64) if array.dtype.kind == "b" else array
        fits = (wide >= low) & (wide < high + 1)
        if array.dtype.kind == "f":
            fits &= array == np.floor(array)
        if not fits.all():
            span = f"from {nests.to_plain(low)} to {nests.to_plain(high)}"
            raise _bad_element(field, f"a whole number {span}", array, fits)
    return array.astype(dtype, copy=False)


_FLOAT16_MAX = np.float64(np.finfo(np.float16).max)
_FLOAT32_MAX = np.float64(np.finfo(np.float32).max)


def _whole_range(space: Space) -> tuple[Any, Any]:
    if isinstance(space, Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, MultiDiscrete):
        return space.start, space.start.astype(np.int64) + space.nvec - 1
    if isinstance(space, MultiBinary) or space.dtype == np.bool_:
        return 0, 1
    limits = np.iinfo(space.dtype)  # type: ignore[type-var]
    return limits.min, limits.max


def _takes_flags(space: Space) -> bool:
    """Envs do give booleans for masks and switches. Anywhere else they are a mistake."""
    low, high = (space.low, space.high) if isinstance(space, Box) else _whole_range(space)
    return bool(np.all(low == 0) and np.all(high == 1))


def _wanted(shape: tuple[int, ...] | None) -> str:
    return f"numbers of shape {shape}" if shape else "a single number"


def _first_non_number(value: Any) -> str:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple):
            pending.extend(reversed(item))
        elif type(item) is int and not -(2**63) <= item < 2**64:
            return "an integer that overflows 64 bits"
        elif isinstance(item, bool) or not isinstance(item, int | float | np.number):
            return describe_value(item)
    return describe_value(value)


def _bad_element(field: str, expected: str, array: Array, fits: Array) -> InputError:
    index = np.unravel_index(np.argmin(fits), array.shape)
    return _mismatch(field + "".join(f"[{i}]" for i in index), expected, str(array[index]))


def _mismatch(field: str, expected: str, received: str) -> InputError:
    return InputError(f"{field}: expected {expected}, received {received}.")


def _fits(space: Space, value: Any) -> bool:
    try:
        _read(space, value, "", None)
    except InputError:
        return False
    return True


def _likely_slip(space: Space, value: Any) -> str:
    if isinstance(value, Mapping):
        if value and _fits(space, next(iter(value.values()))):
            return " If this is a multi-agent env's dict, send one agent's observation at a time."
        return ""
    if isinstance(value, str):
        return " Send the numbers themselves, not a string that holds them."
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) or not len(value):
        return ""
    if _fits(space, value[0]):
        if len(value) == 2 and isinstance(value[1], Mapping) and not _fits(space, value[1]):
            return " This looks like reset()'s (observation, info): send only the observation."
        if len(value) in (4, 5) and isinstance(value[-1], Mapping) and not _fits(space, value[-1]):
            return " This looks like step()'s whole tuple: send only its first item."
        if all(_fits(space, item) for item in value[:8]):
            return " This looks like a batch: drop the outer list, or use act_batch."
    if isinstance(value, np.ndarray) and value.ndim == 3 and _fits(space, value.transpose(1, 2, 0)):
        return " The channels come first here; the policy takes them last."
    return ""

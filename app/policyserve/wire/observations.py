"""Turn what a caller sent into the arrays that an env would give, or say what is wrong with it.

A value outside a Box's bounds passes, because real envs produce those.
"""

import reprlib
from collections.abc import Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from policyserve import nests, spaces
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.spaces import RAGGED, Space, sequence_member, shorthand, unsupported_space
from policyserve.wire.number_lists import NotNumbersError, stack_numbers, to_array

_ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)
_ROWS_AT_ONCE = 64


def read_observation(
    space: Space, value: Any, field: str = "observation", hints: bool = True
) -> Nest:
    """One observation, as a batch of one row. `hints` guess at the slips made with an env's."""
    try:
        return _read(space, value, field, None)
    except InputError as error:
        raise InputError(f"{error}{_likely_slip(space, value) if hints else ''}") from None


def read_observations(space: Space, values: Any, field: str = "observations") -> tuple[Nest, int]:
    """A batch and its length, from a list of observations or from a vector env's stacked form."""
    count = count_rows(space, values, field)
    if is_stacked_by_part(space, values):
        return _read(space, values, field, count), count
    is_pair = count == 2 and isinstance(values, list | tuple)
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
    return _read_list(space, values, field), count


def count_rows(space: Space, values: Any, field: str = "observations") -> int:
    """The length of a batch that has not been read yet."""
    stacked = is_stacked_by_part(space, values)
    return _length(_first_leaf(space, values)[1] if stacked else values, field)


def stack_alike(space: Space, rows: list[Any]) -> Nest:
    """Unchecked observations in the stacked form, or None if that could change how one is read."""
    if isinstance(space, _ARRAY_SPACES):
        return stack_numbers(rows, space.shape or (), np.dtype(space.dtype).kind == "f")
    if not isinstance(space, Dict | Tuple) or not len(space):
        return None
    is_dict = isinstance(space, Dict)
    kinds = {dict} if is_dict else {list, tuple}
    if not kinds.issuperset(map(type, rows)) or set(map(len, rows)) != {len(space)}:
        return None
    parts = {}
    for key in space.keys() if isinstance(space, Dict) else range(len(space)):
        column = [row.get(str(key)) for row in rows] if is_dict else [row[key] for row in rows]
        parts[key] = stack_alike(space[key], column)  # type: ignore[index]
        if parts[key] is None:
            return None
    return parts if is_dict else tuple(parts.values())


def _read_list(space: Space, values: Any, field: str) -> Nest:
    parts, rows = [], iter(values)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        parts.append(_read_rows(space, list(islice(rows, _ROWS_AT_ONCE)), field, start))
    return nests.concatenate(parts)


def _read_rows(space: Space, rows: list[Any], field: str, start: int) -> Nest:
    if (stacked := stack_alike(space, rows)) is not None:
        with suppress(InputError):  # one by one, the bad row gets named
            return _read(space, stacked, field, len(rows))
    named = enumerate(rows, start)
    return nests.concatenate([read_observation(space, row, f"{field}[{i}]") for i, row in named])


def describe_value(value: Any) -> str:
    """What came, in a few words, however large it is."""
    if value is None:
        return "null"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and type {value.dtype}"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    if isinstance(value, Mapping):
        return f"a dict with keys {short_repr(list(islice(value, 7)))}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"{type(value).__name__} {short_repr(value)}"


def mismatch(field: str, expected: str, value: Any) -> InputError:
    return _mismatch(field, expected, describe_value(value))


class _Shortener(reprlib.Repr):
    """reprlib's own spells out all of a long value before it cuts that short."""

    def repr_bytes(self, value: bytes, level: int) -> str:
        return self.repr_instance(value[:100], level)

    def repr_ndarray(self, value: Array, level: int) -> str:
        return describe_value(value)


_shortener = _Shortener()
_shortener.maxlevel = 2
short_repr = _shortener.repr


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
            if _name(key) in parts:
                return _first_leaf(parts[str(key)], item)
        return space, [None]  # reading it then names the wrong keys
    return space, value


def _length(values: Any, field: str) -> int:
    is_list = isinstance(values, Sized) and getattr(values, "ndim", 1) > 0
    if not is_list or isinstance(values, str | bytes | Mapping | set):
        raise mismatch(field, "a list of observations", values)
    if not len(values):
        raise mismatch(field, "a list of at least one observation", values)
    return len(values)


def _read(space: Space, value: Any, field: str, count: int | None) -> Nest:
    if isinstance(space, _ARRAY_SPACES):
        return _read_array(space, value, field, count)
    if isinstance(space, Dict):
        keys = {str(key): key for key in space.spaces}  # JSON turns every key into a string
        if not isinstance(value, Mapping):
            raise mismatch(field, f"a dict with keys {list(keys)}", value)
        given = {_name(key): part for key, part in islice(value.items(), len(keys) + 100)}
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
            raise mismatch(field, expected, value)
        return tuple(
            _read(part, value[i], f"{field}[{i}]", count) for i, part in enumerate(space.spaces)
        )
    if not isinstance(space, RAGGED):
        raise unsupported_space(type(space).__name__)
    if count is None:
        return nests.as_objects([_read_ragged(space, value, field)])
    if _length(value, field) != count:
        raise mismatch(field, f"a list of length {count}", value)
    return nests.as_objects([_read_ragged(space, v, f"{field}[{i}]") for i, v in enumerate(value)])


def _read_ragged(space: Sequence | Text, value: Any, field: str) -> Any:
    if isinstance(space, Text):
        if not isinstance(value, str) or len(value) > space.max_length:
            expected = f"a string of at most {space.max_length} characters"
            raise mismatch(field, expected, value)
        return value
    item = space.feature_space
    listed = _first_leaf(item, value)[1] if space.stack else value
    is_list = isinstance(listed, list | tuple) or getattr(listed, "ndim", 0) > 0
    if not is_list or len(listed) > getattr(space, "max_len", len(listed)):
        raise mismatch(field, f"a list of {shorthand(space)}", value)
    if not len(listed):
        return sequence_member(space, spaces.examples(item, 1), 0)
    if space.stack:
        return _read(item, value, field, len(listed))
    return sequence_member(space, _read_list(item, value, field), len(value))


def _name(key: Any) -> str:
    return short_repr(key) if isinstance(key, bytes) else str(key)


def _wrong_keys(expected: list[str], given: list[str]) -> str:
    faults = {
        "missing": [key for key in expected if key not in given],
        "unknown": [key for key in given if key not in expected],
    }
    named = ", ".join(f"{fault} {short_repr(keys)}" for fault, keys in faults.items() if keys)
    return f"{short_repr(given)} ({named})"


def _read_array(space: Space, value: Any, field: str, count: int | None) -> Array:
    shape = space.shape if count is None else (count, *(space.shape or ()))
    try:
        array, found = to_array(value, shape or ())
    except NotNumbersError as error:
        raise _mismatch(field, _wanted(shape), _non_number(*error.args)) from None
    except (ValueError, TypeError, RuntimeError):
        received = f"{describe_value(value)} that is not a regular array"
        raise _mismatch(field, _wanted(shape), received) from None
    if array is None:
        raise _mismatch(field, _wanted(shape), f"shape {found}" if found else "a single number")
    if array.dtype.kind == "b" and not _takes_flags(space):
        flag = value if isinstance(value, np.ndarray) or not array.size else array.item(0)
        raise mismatch(field, _wanted(shape), flag)
    array = _cast(array, space, field)
    return array[None] if count is None else array


def _cast(array: Array, space: Space, field: str) -> Array:
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f":
        # RLlib gives the network float32 whatever the space says. NaN fails this comparison too.
        limit = _FLOAT16_MAX if dtype.itemsize == 2 else FLOAT32_MAX
        cannot_overflow = array.dtype == dtype and dtype.itemsize <= 4
        fits = np.isfinite(array) if cannot_overflow else np.abs(array) <= limit
        if not nests.all_true(fits):
            raise _bad_element(field, f"a finite number within ±{limit:.2g}", array, fits)
    elif not (isinstance(space, Box) and array.dtype == dtype):
        low, high = whole_range(space)
        # `high + 1`, since int64's maximum rounds up when it is compared with a float.
        wide = array.view(np.uint8) if array.dtype.kind == "b" else array
        fits = (wide >= low) & (wide < high + 1)
        if array.dtype.kind == "f":
            fits &= array == np.floor(array)
        if not fits.all():
            span = f"from {nests.to_plain(low)} to {nests.to_plain(high)}"
            raise _bad_element(field, f"a whole number {span}", array, fits)
    return array.astype(dtype, copy=False)


_FLOAT16_MAX = np.float64(np.finfo(np.float16).max)
FLOAT32_MAX = np.float64(np.finfo(np.float32).max)


def whole_range(space: Space) -> tuple[Any, Any]:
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
    low, high = (space.low, space.high) if isinstance(space, Box) else whole_range(space)
    return bool(np.all(low == 0) and np.all(high == 1))


def _wanted(shape: tuple[int, ...] | None) -> str:
    return f"numbers of shape {shape}" if shape else "a single number"


def _non_number(item: Any) -> str:
    return "an integer that overflows 64 bits" if type(item) is int else describe_value(item)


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


def agent_keys(field: str, by_agent: Any) -> dict[str, Any]:
    """Each key by its text, since JSON turns every key into a string."""
    if not isinstance(by_agent, Mapping):
        is_pair = isinstance(by_agent, tuple | list) and len(by_agent) == 2
        hint = " If this is reset()'s (observations, infos), send only the first." * is_pair
        raise InputError(
            f"{field}: expected a dict by agent, received {describe_value(by_agent)}.{hint}"
        )
    keys = {str(key): key for key in by_agent}
    if len(keys) < len(by_agent):
        raise InputError(
            f"{field}: expected each agent once, received one as a number and as text."
        )
    return keys

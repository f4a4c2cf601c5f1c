"""The number types that an env gives, where they are not those of its space.

The old stack and the new one's multi-agent runner never cast an observation to its space. So
fractions in an integer Box reach the network, and a filter works in the type that it is given.
The policy then takes that type from every caller, since JSON has none of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from policyserve.checkpoints.training.env_samples import Sampler
from policyserve.errors import Cure, UnsupportedError
from policyserve.nests import Array
from policyserve.policy.transforms import Normalize
from policyserve.spaces import Repeated, Simplex, Space

_NOTICEABLE, _LARGE = 1e-5, 1e-3
"""What rounding to float32 may add to a normalized value."""
_EXACT_INTEGERS = 2**53
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

NAME_THE_ENV = "Name the env that it trained on with --env, or with env= in Python."


class Given(NamedTuple):
    space: Space
    """The declared one itself, unless another type changes the actions."""
    notes: tuple[str, ...] = ()


def as_given(
    declared: Space,
    sampler: Sampler,
    filters: Mapping[str, Sequence[Normalize]],
    *,
    casts_back: bool = True,
) -> Given:
    """`filters` has those that see a raw Box, by its dotted path.

    `casts_back` is whether they return the type that they were given, even if that is an integer.
    """
    in_doubt = []

    def retype(box: Box, path: str, read: Callable[[], list[Any]]) -> Box:
        own = filters.get(path, ())
        if not own and box.dtype in (_FLOAT32, _FLOAT64):
            return box
        if arrays := [np.asarray(value) for value in read()]:
            if own and casts_back:
                return _with_type(box, _filtered_type(box, arrays, own, path))
            return _with_type(box, _wide_enough(box, arrays, own))
        if box.dtype != _FLOAT32 or _rounding(own) <= _NOTICEABLE:
            return box
        constants = np.concatenate([f.mean[f.scale <= 1.001e-6] for f in own])
        if any(float(str(np.float32(c))) != c == float(np.float32(c)) for c in constants):
            return box  # a constant that was rounded to float32 before the filter saw it
        in_doubt.append(path)
        return _with_type(box, _FLOAT64) if _rounding(own) > _LARGE else box

    space = _map_boxes(retype, declared, "", lambda: [sample.value for sample in sampler()])
    doubt = (
        "Its filter tells float32 observations from float64 ones, and the env could not be made "
        f"to see which it gives. {NAME_THE_ENV}"
    )
    return Given(space, (doubt,) if in_doubt else ())


def _wide_enough(box: Box, arrays: list[Array], filters: Sequence[Normalize]) -> np.dtype[Any]:
    given, declared = np.result_type(*{array.dtype for array in arrays}), np.dtype(box.dtype)
    if _rounding(filters) > _NOTICEABLE and not _holds(_FLOAT32, arrays):
        return _FLOAT64
    if declared in (_FLOAT32, _FLOAT64) or _holds(declared, arrays):
        return declared
    return _FLOAT32 if given.kind == "f" else given


def _filtered_type(
    box: Box, arrays: list[Array], filters: Sequence[Normalize], path: str
) -> np.dtype[Any]:
    types, declared = {array.dtype for array in arrays}, np.dtype(box.dtype)
    if len({dtype.kind for dtype in types}) > 1:
        raise UnsupportedError(
            f"Its env gives observation{path} now as {' and now as '.join(sorted(map(str, types)))}"
            ", and RLlib's filter drops the fractions of its result for integers alone. No caller "
            "can tell which is meant. Make the env give one type, and name it with --env.",
            Cure.ENV,
        )
    given = np.result_type(*types)
    if given.kind != "f":
        return (
            declared if given.kind == declared.kind == "i" and _holds(declared, arrays) else given
        )
    if given == np.float16:
        return given
    return _wide_enough(box if declared == _FLOAT64 else _with_type(box, _FLOAT32), arrays, filters)


def _holds(dtype: np.dtype[Any], arrays: list[Array]) -> bool:
    with np.errstate(all="ignore"):
        return all(np.array_equal(a.astype(dtype), a, equal_nan=True) for a in arrays)


def _rounding(filters: Sequence[Normalize]) -> float:
    errors = (np.spacing(np.abs(f.mean).astype(np.float32)) / f.scale for f in filters)
    return max((float(np.max(each, initial=0)) for each in errors), default=0)


def _with_type(box: Box, dtype: np.dtype[Any]) -> Box:
    if dtype == box.dtype:
        return box
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        limits = max(least, -_EXACT_INTEGERS), min(most, _EXACT_INTEGERS)
        low, high = np.floor(low).clip(*limits), np.ceil(high).clip(*limits)
    with np.errstate(over="ignore"):
        return Box(np.asarray(low, dtype), np.asarray(high, dtype), box.shape, dtype.type)


def _map_boxes(
    change: Callable[[Box, str, Callable[[], list[Any]]], Box],
    space: Space,
    path: str,
    read: Callable[[], list[Any]],
) -> Space:
    """`read` gives the sampled values of this space. A space with no change is returned itself."""
    if isinstance(space, Repeated):
        item = _map_boxes(change, space.feature_space, path, lambda: [x for v in read() for x in v])
        return space if item is space.feature_space else Repeated(item, space.max_len)
    if not isinstance(space, Dict | Tuple):
        is_box = isinstance(space, Box) and not isinstance(space, Simplex)
        return change(space, path, read) if is_box else space  # type: ignore[arg-type]
    before: Any = space.spaces if isinstance(space, Dict) else dict(enumerate(space.spaces))

    def part(key: Any) -> Space:
        return _map_boxes(change, before[key], f"{path}.{key}", lambda: [v[key] for v in read()])

    after = {key: part(key) for key in before}
    if all(after[key] is before[key] for key in before):
        return space
    return Dict(list(after.items())) if isinstance(space, Dict) else Tuple(after.values())

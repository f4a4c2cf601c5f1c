"""The order in which the old stack joins the parts of a Dict observation.

Its preprocessor walks the space's keys and the observation's values side by side. It sorts a plain
dict first, and takes an OrderedDict as it comes. Only the env can tell which it was given.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from policyserve.errors import Cure, UnsupportedError
from policyserve.spaces import Repeated, Space


def can_vary(space: Space) -> bool:
    """Whether two parts of a Dict could take each other's place. Otherwise RLlib would raise."""
    parts = list(_parts(space))
    alike = isinstance(space, Dict) and len(set(map(_size, parts))) < len(parts)
    return alike or any(map(can_vary, parts))


def sources(space: Space, values: list[Any]) -> Any:
    """The `sources` of a SwapParts for these observations. None if each part keeps its place."""
    if not values:
        return None
    if isinstance(space, Repeated):
        return sources(space.feature_space, [item for value in values for item in value])
    if isinstance(space, Tuple):
        inner = tuple(sources(part, [v[i] for v in values]) for i, part in enumerate(space.spaces))
        return inner if any(inner) else None
    if not isinstance(space, Dict):
        return None
    order, *others = {tuple(v if isinstance(v, OrderedDict) else sorted(v)) for v in values}
    if others:
        first, second = map(list, sorted([order, others[0]]))
        raise UnsupportedError(
            f"its env gives the parts of an observation now as {first} and now as {second}, and "
            "RLlib joined them as they came. No caller can tell which is meant. Make the env keep "
            "one order, and name it with --env.",
            Cure.ENV,
        )
    found = {
        place: (key, sources(space[place], [value[key] for value in values]))
        for place, key in zip(space.spaces, order, strict=True)
    }
    return None if all(pair == (place, None) for place, pair in found.items()) else found


def fits(space: Space, value: Any) -> bool:
    """Whether RLlib could join this observation. If not, training never saw one like it."""
    if isinstance(space, Repeated):
        return np.iterable(value) and all(fits(space.feature_space, item) for item in value)
    if isinstance(value, dict):
        value = tuple(
            value[k] for k in (value if isinstance(value, OrderedDict) else sorted(value))
        )
    if isinstance(space, Dict | Tuple):
        is_whole = isinstance(value, Sized) and len(value) == len(space)
        return is_whole and all(map(fits, _parts(space), value))
    return bool(np.asarray(value, object).size == _size(space))


def _parts(space: Space) -> Iterator[Space]:
    if isinstance(space, Repeated):
        yield space.feature_space
    elif isinstance(space, Dict | Tuple):
        yield from space.spaces.values() if isinstance(space, Dict) else space.spaces


def _size(space: Space) -> Any:
    if isinstance(space, Dict | Tuple | Repeated):
        return tuple(map(_size, _parts(space)))
    return int(np.prod(space.shape or ()))

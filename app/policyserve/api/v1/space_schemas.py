"""A space as named JSON Schemas, in the one form that answers have and every request may have."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Sequence, Text, Tuple

from policyserve.spaces import Space, shorthand
from policyserve.wire.observations import whole_range

Schema = dict[str, Any]

REF = "#/components/schemas/{model}"
_MOST_SPELLED_OUT = 32
"""Choices, or ranges of a MultiDiscrete. Past this, one range stands for them."""


def ref(name: str) -> Schema:
    return {"$ref": REF.format(model=name)}


def list_of(item: Schema, **keywords: Any) -> Schema:
    return {"type": "array", "items": item, **keywords}


def one_among(choices: Iterable[Schema]) -> Schema:
    first, *others = choices
    return {"anyOf": [first, *others]} if others else first


class Components:
    """The named schemas of one document."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.schemas: dict[str, Schema] = {}
        self._reserved = frozenset(reserved)

    def add(self, words: str, schema: Schema) -> Schema:
        """Gives a reference. `words` may hold a user's keys, and a name must suit any language."""
        stem = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", words))
        stem = f"Module{stem}" if stem[0].isdigit() else stem
        taken = {name.lower() for name in (*self._reserved, *self.schemas)}  # they become files
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        name = next(name for name in names if name.lower() not in taken)
        self.schemas[name] = schema
        return ref(name)

    def add_space(self, words: str, space: Space) -> Schema:
        schema: Schema = {}
        named = self.add(words, schema)  # before its parts, which might want the same name
        schema |= self._member(words, space)
        return named

    def _part(self, words: str, schema: Schema) -> Schema:
        return self.add(words, schema) if schema.get("type") in ("array", "object") else schema

    def _member(self, words: str, space: Space, stacked: bool = False) -> Schema:
        """With `stacked`, several members, as a list at each leaf."""

        def part(key: Any, inner: Space, stacked: bool) -> Schema:
            return self._part(f"{words} {key}", self._member(f"{words} {key}", inner, stacked))

        if isinstance(space, Dict):
            parts = {str(key): part(key, it, stacked) for key, it in space.spaces.items()}
            closed = {"required": list(parts), "additionalProperties": False}
            return {"type": "object", "properties": parts, **closed}
        if isinstance(space, Tuple):
            return _tuple([part(i, it, stacked) for i, it in enumerate(space.spaces)])
        if stacked:
            return list_of(part("item", space, False))
        if isinstance(space, Sequence):
            if space.stack:
                return self._member(words, space.feature_space, True)
            most = {"maxItems": space.max_len} if hasattr(space, "max_len") else {}
            return list_of(part("item", space.feature_space, False), **most)
        if isinstance(space, Text):
            return {"type": "string", "maxLength": space.max_length}
        return self._array(words, space) | {"description": shorthand(space)}

    def _array(self, words: str, space: Space) -> Schema:
        if not space.shape:
            return _number(space)
        *outer, last = space.shape
        schema = list_of(_number(space), minItems=last, maxItems=last)
        if last <= _MOST_SPELLED_OUT:
            columns = [_number(space, column) for column in range(last)]
            if any(column != schema["items"] for column in columns):
                schema = _tuple(columns)
        for axis, size in reversed(list(enumerate(outer, 1))):
            schema = list_of(self.add(f"{words} axis {axis}", schema), minItems=size, maxItems=size)
        return schema


def _tuple(parts: list[Schema]) -> Schema:
    # Some generators take an `items` beside `prefixItems` for one more place.
    places = {"prefixItems": parts} if parts else {}
    return {"type": "array", **places, "minItems": len(parts), "maxItems": len(parts)}


def _number(space: Space, column: int | None = None) -> Schema:
    """A Box's bounds are left out, since real envs and unclipped actions pass them."""
    dtype = np.dtype(space.dtype)
    if isinstance(space, Box) and dtype.kind in "fb":
        return {"type": "boolean"} if dtype.kind == "b" else {"type": "number", "format": "double"}
    low, high = map(np.asarray, whole_range(space))
    if column is not None and low.ndim:
        low, high = low[..., column], high[..., column]
    least, most = int(low.min()), int(high.max())
    if max(-least, most) > 2**53:  # a reader that has only doubles would round the limits
        return {"type": "integer", "format": "int64"} | ({} if least else {"minimum": 0})
    schema: Schema = {"type": "integer", "minimum": least, "maximum": most}
    if most - least < _MOST_SPELLED_OUT and not isinstance(space, Box):
        schema["enum"] = list(range(least, most + 1))
    return schema

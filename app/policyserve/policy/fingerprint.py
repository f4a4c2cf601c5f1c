"""A hash of values that does not change with the machine, Python, NumPy or our own release."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from policyserve import spaces


def fingerprint(value: Any) -> str:
    """Sixteen hex digits. An object takes part through its `settings()`."""
    digest = hashlib.sha256()
    for chunk in _chunks(value):
        digest.update(len(chunk).to_bytes(8, "little"))
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _chunks(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        yield json.dumps(value).encode()
    elif isinstance(value, bytes):
        yield from (b"bytes", value)
    elif isinstance(value, np.ndarray):
        yield f"array {value.dtype.name} {list(value.shape)}".encode()
        if value.dtype.hasobject:
            yield from _chunks(value.tolist())
        else:
            yield value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
    elif isinstance(value, gymnasium.Space):
        yield from _chunks(spaces.to_json(value))
    elif isinstance(value, Mapping):
        yield f"mapping {len(value)}".encode()
        for key in sorted(value, key=str):
            yield str(key).encode()
            yield from _chunks(value[key])
    elif isinstance(value, list | tuple):
        yield f"sequence {len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    elif isinstance(value, set | frozenset):
        yield from _chunks(sorted(map(fingerprint, value)))
    elif hasattr(type(value), "settings"):
        yield from _chunks(value.settings())
    else:
        yield type(value).__qualname__.encode()

"""How an alias shared out new episodes when it chose a policy: `production:v1=0.9,v2=0.1`.

A caller reaches the chosen policy by itself, so it carries this text there, for the decision log.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from policyserve.wire.observations import mismatch

_LONGEST = 16_384
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_SHARE = rf"{_NAME}=\d+(\.\d+)?(e-\d+)?"
_SPLIT = re.compile(rf"{_NAME}:{_SHARE}(,{_SHARE})*", re.ASCII)


class Split(NamedTuple):
    text: str
    alias: str
    shares: Mapping[str, float]


def write_split(alias: str, weights: Mapping[str, float]) -> str:
    total = sum(weights.values())
    return f"{alias}:" + ",".join(f"{p}={weights[p] / total:.12g}" for p in sorted(weights))


def read_split(text: Any) -> Split:
    if isinstance(text, str) and len(text) <= _LONGEST and (split := _parse(text)):
        return split
    raise mismatch("split", "the one in an alias's redirect", text)


@lru_cache(64)
def _parse(text: str) -> Split | None:
    if not _SPLIT.fullmatch(text):
        return None
    alias, _, listed = text.partition(":")
    shares = {it.partition("=")[0]: float(it.partition("=")[2]) for it in listed.split(",")}
    return Split(text, alias, shares) if math.isclose(sum(shares.values()), 1) else None

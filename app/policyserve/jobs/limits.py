"""Limits on the mean of a measure, such as `violations<=0.1`, for jobs and for the decision log."""

import math
import re
from typing import Any, NamedTuple

from policyserve.errors import InputError
from policyserve.wire.observations import describe_value

MOST_LIMITS = 32

_LONGEST = 256
_FORM = re.compile(r"([^<>=]+)(<=|>=)([^<>=]+)")


class Limit(NamedTuple):
    measure: str
    at_most: bool
    bound: float

    def holds(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound

    def __str__(self) -> str:
        return f"{self.measure}{'<=' if self.at_most else '>='}{self.bound:.15g}"


def read_limits(given: Any) -> tuple[Limit, ...]:
    """From one text or a list of them."""
    texts = [given] if isinstance(given, str) else [] if given is None else given
    if not (isinstance(texts, list | tuple) and len(texts) <= MOST_LIMITS):
        raise InputError(
            f"limits: expected a list of up to {MOST_LIMITS} texts such as 'violations<=0.1', "
            f"received {describe_value(given)}."
        )
    return tuple(dict.fromkeys(map(_read_limit, texts)))


def _read_limit(text: Any) -> Limit:
    is_text = isinstance(text, str) and len(text) <= _LONGEST and text.isprintable()
    if is_text and (found := _FORM.fullmatch(text)) and (measure := found[1].strip()):
        try:
            bound = float(found[3])
        except ValueError:
            bound = math.nan
        if math.isfinite(bound):
            return Limit(measure, found[2] == "<=", bound + 0.0)
    raise InputError(
        "--limit: expected MEASURE<=NUMBER or MEASURE>=NUMBER, such as 'violations<=0.1', received "
        f"{describe_value(text)}. In a shell it needs the quotes."
    )

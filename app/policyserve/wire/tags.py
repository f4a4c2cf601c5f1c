"""A caller's own words for an episode, such as its site. They go to the decision log alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from policyserve.errors import InputError
from policyserve.wire.observations import mismatch, short_repr
from policyserve.wire.step_keys import is_unicode

MAX_TAGS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 8, 64, 128


@dataclass(frozen=True, slots=True, eq=False)
class Tags:
    """Checked. Requests with the same tags mostly share one of these."""

    pairs: tuple[tuple[str, str], ...]
    characters: int


def read_tags(tags: Any, field: str = "tags") -> Tags | None:
    if type(tags) is not dict and not isinstance(tags, Mapping):
        if tags is None:
            return None
        raise mismatch(field, 'names with a text for each, such as {"site": "s07"}', tags)
    if len(tags) > MAX_TAGS:
        raise InputError(f"{field}: expected at most {MAX_TAGS} tags, received {len(tags)}.")
    pairs = tuple(tags.items())
    try:
        return _remembered(pairs)
    except (TypeError, InputError):  # the first is for a value that cannot be hashed
        return _checked(pairs, field)


def check_name(name: Any, field: str) -> None:
    """Of a tag or a measure. Commands take it before a sign, as in `site=s07` or `cost<=3`."""
    if not _is_text(name, MAX_NAME_LENGTH) or "=" in name:
        raise InputError(
            f"{field}: expected names of 1 to {MAX_NAME_LENGTH} characters without '=', received "
            f"{short_repr(name)}."
        )


def _checked(pairs: tuple[tuple[Any, Any], ...], field: str = "tags") -> Tags | None:
    for name, value in pairs:
        check_name(name, field)
        if not _is_text(value, MAX_VALUE_LENGTH):
            expected = f"a string of 1 to {MAX_VALUE_LENGTH} characters"
            raise mismatch(f"{field}[{name!r}]", expected, value)
    return Tags(pairs, sum(len(name) + len(value) for name, value in pairs)) if pairs else None


_remembered = lru_cache(1024)(_checked)


def _is_text(text: Any, longest: int) -> bool:
    return isinstance(text, str) and 0 < len(text) <= longest and is_unicode(text)

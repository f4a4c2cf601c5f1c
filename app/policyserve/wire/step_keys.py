"""A caller's name for one step of one episode. Rewards find their decision by it."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any, TypeAlias

import numpy as np

from policyserve.wire.observations import mismatch

MAX_ID_LENGTH = 256

StepKey: TypeAlias = tuple[str | None, int | None, str | None]
"""The episode's ID, the step and the agent's ID."""


def read_key(
    episode_id: Any, step: Any, agent_id: Any, name: Callable[[str], str] = str
) -> StepKey:
    """`name` gives the caller's word for a field, such as `steps[3]`."""
    if episode_id is not None:
        check_id(episode_id, "episode_id", name)
    if step is not None and not (type(step) is int and 0 <= step < 2**53):
        step = _read_step(step, name)
    if agent_id is not None:
        agent_id = str(agent_id) if type(agent_id) is not bool and _is_whole(agent_id) else agent_id
        check_id(agent_id, "agent_id", name)
    return episode_id, step, agent_id


def check_id(text: Any, field: str, name: Callable[[str], str] = str) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= MAX_ID_LENGTH and is_unicode(text)):
        raise mismatch(name(field), f"a string of 1 to {MAX_ID_LENGTH} characters", text)


def seed_of(key: StepKey | None) -> int | None:
    """None unless the key names one step: a seed for a whole episode would repeat its noise."""
    if key is None or key[0] is None or key[1] is None:
        return None
    text = f"{key[1]} {len(key[0])} {key[0]}{key[2] or ''}"
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def _read_step(step: Any, name: Callable[[str], str]) -> int:
    """Some languages write every number as 7.0."""
    is_whole = _is_whole(step) or (isinstance(step, float) and step.is_integer())
    if type(step) is bool or not is_whole or not 0 <= step < 2**53:
        raise mismatch(name("step"), "a whole number, counted from 0", step)
    return int(step)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def is_unicode(text: str) -> bool:
    """Python's strings may hold lone surrogates, which no file can."""
    return text.isascii() or text.encode(errors="replace").decode() == text

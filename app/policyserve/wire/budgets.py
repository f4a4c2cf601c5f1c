"""How much a stranger's body may hold. Parsed, it can take sixty times its size in memory."""

from dataclasses import dataclass

from policyserve.errors import TooLargeError

SMALL_BODY = 2**17
"""Up to this many bytes, a body is read whatever it holds."""
LONG_ARRAY = 4096
"""A JSON array of more numbers than this can be read straight into NumPy."""


@dataclass(frozen=True)
class Budget:
    depth: int
    values: float
    """Numbers, strings, lists and maps, all told. A raw array is one."""
    loose_values: float
    """Those outside long JSON arrays."""
    longest: int
    """The items of one list or map in msgpack."""


def too_deep(depth: int) -> TooLargeError:
    return TooLargeError(f"body: expected at most {depth} levels of nesting, received more.")


def too_many(limit: str) -> TooLargeError:
    return TooLargeError(
        f"body: expected at most {limit}, received more. Send only numbers, in the shape of the "
        "policy's observation_space, and split a long batch."
    )

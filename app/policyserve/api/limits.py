"""How large a request may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 8 * 2**20
    max_observations: int = 4096
    """In one `act_batch` request."""
    max_depth: int = 32
    """Of lists and maps inside each other."""

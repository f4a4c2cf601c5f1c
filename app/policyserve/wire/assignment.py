"""Which policy behind an alias an episode belongs to. Servers and clients work it out alike."""

import math
from collections.abc import Mapping
from hashlib import blake2b


def assign(episode_id: str, weights: Mapping[str, float]) -> str:
    """Each policy draws a time from a hash, at the rate of its weight, and the earliest wins.

    So when one policy's share grows, episodes move to it and none moves away from it.
    Releases share a cluster during an upgrade: this must never give another answer.
    """

    def time(policy_id: str) -> float:
        key = f"{policy_id}/{episode_id}".encode(errors="surrogatepass")
        draw = int.from_bytes(blake2b(key, digest_size=6).digest(), "big")
        return -math.log((draw + 0.5) / 2**48) / weights[policy_id]

    return min((policy_id for policy_id, weight in weights.items() if weight > 0), key=time)

"""Random numbers that depend only on a row's seed, never on the rest of its batch."""

import os
import zlib
from collections.abc import Sequence

import numpy as np

from policyserve.nests import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(values: Array) -> Array:
    """SplitMix64's finalizer: neighbouring integers become unrelated ones."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def fresh_seeds(count: int) -> Array:
    """From the system, so that forked workers do not share a stream."""
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def seeds_by_agent(seeds: Array, agents: Sequence[str]) -> Array:
    return mix(seeds + np.array([zlib.crc32(agent.encode()) for agent in agents], np.uint64))


class Noise:
    """One SplitMix64 stream a row. Each call carries on where the last one stopped."""

    def __init__(self, seeds: Array) -> None:
        self._keys = mix(seeds + _GOLDEN)[:, None]
        self._drawn = 0

    def uniform(self, width: int) -> Array:
        """Shape (rows, width), strictly between 0 and 1."""
        counters = np.arange(self._drawn + 1, self._drawn + width + 1, dtype=np.uint64)
        self._drawn += width
        bits = mix(self._keys + counters * _GOLDEN) >> np.uint64(12)
        return (bits + 0.5) / 2.0**52

    def normal(self, width: int) -> Array:
        radius = np.sqrt(-2 * np.log(self.uniform(width)))
        return np.asarray(radius * np.cos(2 * np.pi * self.uniform(width)))

    def choice(self, log_weights: Array) -> Array:
        """An index a row, by the Gumbel-max trick, which never picks a masked one."""
        gumbel = -np.log(-np.log(self.uniform(log_weights.shape[1])))
        return np.asarray((log_weights + gumbel).argmax(axis=1))

"""Group two policies' plays into blocks that began at about one time.

The policies are compared only within a block. A block is so short that neither their shares nor
the rewards have time to change in it. Blocks depend on when plays began, and never on returns.
"""

import numpy as np

from policyserve.decisions.reading.runs import changes
from policyserve.nests import Array

BLOCK = 12
"""How many starting times a block has, on average. Blocks of n cost 1/n of the episodes."""

_LONG_RUN = 10
_APART = 10
_MIXED = 2


def find_blocks(plays: Array, is_candidate: Array, *, at_random: bool) -> tuple[Array, Array]:
    """`plays` are sorted by stratum, group, start and episode. Those with one start are a batch.

    `at_random` says that an alias chose each policy, with shares that are fixed in a stratum.
    Gives each play's block and cluster, which count up from 0. The plays of a cluster may share
    their luck, so together they are one piece of evidence.
    """
    new_stratum = changes(plays["stratum"]) | changes(plays["group"])
    new_batch = new_stratum | changes(plays["start"])
    first, batch = np.flatnonzero(new_batch), new_batch.cumsum() - 1
    time = plays["start"][first]
    pause = np.where(new_stratum[first], np.inf, np.diff(time, prepend=time[0]))  # before each
    # Traffic comes in bursts, so each block ends at the longest pause near its place.
    windows = pause[: len(pause) // BLOCK * BLOCK].reshape(-1, BLOCK)
    begins = np.isinf(pause)
    begins[np.arange(len(windows)) * BLOCK + windows.argmax(axis=1)] = True
    new_cluster = new_batch | changes(plays["episode"])

    if not at_random:
        size = np.diff(first, append=len(plays))
        candidates = np.add.reduceat(is_candidate.astype(int), first)
        who = np.where((candidates > 0) & (candidates < size), _MIXED, candidates > 0)
        begins |= _switches(who)
        is_second = _second_halves(who, size, pause, time, np.maximum.reduceat(plays["end"], first))
        together = is_second | np.roll(is_second, -1) | (who == _MIXED) & (size >= BLOCK)
        begins = (begins | together | np.roll(together, 1)) & ~is_second
        # One policy's batch met the conditions of its own moment, which the other did not.
        new_cluster = new_batch | new_cluster & together[batch]
    return (begins.cumsum() - 1)[batch], new_cluster.cumsum() - 1


def _switches(who: Array) -> Array:
    """Where one policy stops and the other starts. No share gives two long runs in a row."""
    starts = np.flatnonzero(changes(who))
    is_long = (np.diff(starts, append=len(who)) >= _LONG_RUN) & (who[starts] != _MIXED)
    found = np.zeros(len(who), bool)
    found[starts[1:]] = is_long[1:] & is_long[:-1]
    return found


def _second_halves(who: Array, size: Array, pause: Array, time: Array, end: Array) -> Array:
    """A caller that starts many episodes at once sends one policy its rows, and then the other."""
    found = np.zeros(len(who), bool)
    around = np.minimum(pause[:-1], np.append(pause[2:], np.inf)[: len(who) - 1])
    found[1:] = (
        (who[1:] + who[:-1] == 1)
        & (size[1:] + size[:-1] >= BLOCK)
        & (_APART * pause[1:] < around)
        & (time[1:] < end[:-1])
    )
    return found

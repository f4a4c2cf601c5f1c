"""A log's episodes in the order in which they began, in bounded memory."""

import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

import numpy as np

from policyserve.decisions.reading.partition import no_room
from policyserve.nests import Array

PLAY = np.dtype(
    [
        ("start", np.int64),
        ("end", np.int64),
        ("episode", np.int64),
        ("policy", np.int32),
        ("stratum", np.int32),
        ("group", np.int32),
        ("probability", np.float64),
        ("total", np.float64),
        ("length", np.int64),
        ("whole", np.bool_),
    ]
)
"""One policy's part in one episode, however many agents it played.

`start` and `end` are the times of the episode's first and last rows. Only plays of one `stratum`,
which stands for an alias's split, and of one `group` are compared. That stands for a value of the
tag that `--by` names, and is 0 without one.
`probability` is that with which an alias chose the policy, or 0 if none did.
"""
UNKNOWN = -1
"""The stratum of a play whose step 0 is not in the log."""

STRETCH = 2**18
"""About how many plays are in memory at once."""
_MARKS_A_STRETCH = 1024


def play_type(measures: int) -> np.dtype[np.void]:
    """With a value for each limit."""
    return np.dtype([*PLAY.descr, ("measures", np.float64, (measures,))])


class Timeline:
    def __init__(self, of_type: np.dtype[np.void] = PLAY) -> None:
        self.type = of_type
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._step = max(1, STRETCH // _MARKS_A_STRETCH)
        self._parts: list[tuple[int, int, Array]] = []
        """Each one's place in the file, its count, and the start of every `_step`th play."""

    def add(self, plays: Array) -> None:
        plays = plays[np.argsort(plays["start"], kind="stable")]
        self._parts.append((self._file.tell(), len(plays), plays["start"][:: self._step].copy()))
        try:
            plays.tofile(self._file)
        except OSError as error:
            raise no_room(error) from error

    def stretches(self) -> Iterator[Array]:
        """Every play is in one of these, with all those that began at about its time."""
        marks = np.sort(np.concatenate([np.empty(0, np.int64), *(it[2] for it in self._parts)]))
        every = STRETCH // self._step
        bounds = [-(2**63), *np.unique(marks[every::every]), 2**63 - 1]
        for begins, ends in pairwise(bounds):
            pieces = [self._between(*part, begins, ends) for part in self._parts]
            if len(plays := np.concatenate([np.empty(0, self.type), *pieces])):
                yield _with_strata(plays)

    def close(self) -> None:
        self._file.close()

    def _between(self, offset: int, count: int, marks: Array, begins: int, ends: int) -> Array:
        first, last = np.searchsorted(marks, [begins, ends]) * self._step
        first, last = max(0, first - self._step), min(count, last)
        self._file.seek(offset + first * self.type.itemsize)
        plays = np.fromfile(self._file, self.type, max(0, last - first))
        return plays[(begins <= plays["start"]) & (plays["start"] < ends)]


def _with_strata(plays: Array) -> Array:
    """A lost play must count against its policy, so it joins that policy's play before it."""
    lost = plays["stratum"] == UNKNOWN
    for policy in np.unique(plays["policy"][lost]):
        own = plays["policy"] == policy
        if not len(known := np.flatnonzero(own & ~lost)):
            plays["stratum"][own] = 0
            continue
        known = known[np.argsort(plays["start"][known], kind="stable")]
        after = np.searchsorted(plays["start"][known], plays["start"][own & lost])
        before = known[np.maximum(after - 1, 0)]
        for name in ("stratum", "probability"):
            plays[name][own & lost] = plays[name][before]
        groups = plays["group"][own & lost]
        plays["group"][own & lost] = np.where(groups, groups, plays["group"][before])
    return plays

"""Takes steps in the order they happen, and gives them back in episode order, in bounded memory."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from policyserve import nests
from policyserve.nests import Array, Nest

CHUNK_BYTES = 4 * 2**20
"""Steps past this many bytes wait in a temporary file."""

_AGENT = "agent"
_CODEC = pa.Codec("lz4")


class StepLog:
    """A step is a record of a structured array, with a field for each leaf of each column."""

    def __init__(self) -> None:
        self.agents: list[str] = []
        self._agent_numbers: dict[str, int] = {}
        self._layout: dict[str, tuple[Nest, list[str]]] = {}
        self._buffer: Array = np.empty(0)
        self._views: list[Array] = []
        self._nested = False
        self._used = 0
        self._spill: IO[bytes] | None = None
        self._pieces: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)

    def append(self, columns: dict[str, Nest], agents: Sequence[str] | None = None) -> None:
        """Every call gives the same columns, `eps_id` among them. They are copied."""
        if not self._layout:
            self._lay_out(columns)
        leaves = list(columns.values())
        if self._nested:
            leaves = nests.leaves(leaves)
        count = len(leaves[0])
        if self._used + count > len(self._buffer):
            self._make_room(count)
        rows = slice(self._used, self._used + count)
        for view, leaf in zip(self._views, leaves, strict=True):
            view[rows] = leaf
        if agents is not None:
            self._buffer[_AGENT][rows] = [self._number(agent) for agent in agents]
        self._used += count

    def pieces(self) -> Iterator[Array]:
        """Runs of one agent's steps, ordered by episode, agent and time."""
        if self._spill is None:
            yield from (records for _, records in self._runs())
            return
        self._spill_buffer()
        dtype = self._buffer.dtype
        for key in sorted(self._pieces):
            for offset, stored, size in self._pieces[key]:
                self._spill.seek(offset)
                yield np.frombuffer(_CODEC.decompress(self._spill.read(stored), size), dtype)

    def columns(self, records: Array) -> dict[str, Nest]:
        return {
            name: nests.rebuild(template, [np.ascontiguousarray(records[f]) for f in fields])
            for name, (template, fields) in self._layout.items()
        }

    def agents_of(self, records: Array) -> list[str] | None:
        return [self.agents[i] for i in records[_AGENT].tolist()] if self.agents else None

    def close(self) -> None:
        if self._spill is not None:
            self._spill.close()

    def _lay_out(self, columns: dict[str, Nest]) -> None:
        fields: list[Any] = []
        for name, nest in columns.items():
            leaves = nests.leaves(nest)
            names = [name] if len(leaves) == 1 else [f"{name}.{i}" for i in range(len(leaves))]
            self._layout[name] = nest, names
            self._nested |= leaves[0] is not nest
            fields += [(n, v.dtype, v.shape[1:]) for n, v in zip(names, leaves, strict=True)]
        self._buffer = np.empty(0, [*fields, (_AGENT, np.int32)])

    def _make_room(self, count: int) -> None:
        self._spill_buffer()
        if count > len(self._buffer):
            dtype = self._buffer.dtype
            self._buffer = np.zeros(max(count, CHUNK_BYTES // dtype.itemsize), dtype)
            self._views = [self._buffer[f] for _, fields in self._layout.values() for f in fields]

    def _spill_buffer(self) -> None:
        for key, records in self._runs():
            self._spill = self._spill or tempfile.TemporaryFile()  # noqa: SIM115
            stored = _CODEC.compress(records.view(np.uint8))
            offset = self._spill.seek(0, os.SEEK_END)
            self._spill.write(stored)
            self._pieces[key].append((offset, len(stored), records.nbytes))
        self._used = 0

    def _runs(self) -> Iterator[tuple[tuple[int, int], Array]]:
        if not self._used:
            return
        records = self._buffer[: self._used]
        order = np.lexsort((records[_AGENT], records["eps_id"]))
        episodes, agents = records["eps_id"][order], records[_AGENT][order]
        starts = [0, *(np.flatnonzero(np.diff(episodes) | np.diff(agents)) + 1).tolist()]
        # As plain bytes, NumPy copies a record in one go and not field by field.
        blobs = records.view(f"V{records.itemsize}")
        for start, stop in zip(starts, [*starts[1:], len(order)], strict=True):
            key = int(episodes[start]), int(agents[start])
            yield key, blobs[order[start:stop]].view(records.dtype)

    def _number(self, agent: str) -> int:
        if agent not in self._agent_numbers:
            self._agent_numbers[agent] = len(self.agents)
            self.agents.append(agent)
        return self._agent_numbers[agent]


def joined(pieces: Sequence[Array]) -> Array:
    """`np.concatenate` would compare the pieces' many fields, piece by piece."""
    return np.frombuffer(b"".join(piece.view(np.uint8).data for piece in pieces), pieces[0].dtype)


def same_trajectory(piece: Array) -> tuple[int, int]:
    """A key for `itertools.groupby`."""
    return int(piece["eps_id"][0]), int(piece[_AGENT][0])

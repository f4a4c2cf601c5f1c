"""Cut a log of any size into parts that fit in memory, with each episode whole in one of them."""

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from policyserve.errors import StorageError, summarize
from policyserve.nests import Array

PART_BYTES = 32 * 2**20

_BITS, _DEEPEST = 6, 3
_TABLE_BYTES = 8192
"""What even a table of one row takes."""
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def parts(tables: Iterable[pa.Table], depth: int = 0) -> Iterator[pa.Table]:
    """Rows go to a temporary file by a hash of `episode_id`. A part that is still too large is
    cut again by more of the hash, and in the end is one long episode, which is given as it is.
    """
    held: list[pa.Table] = []
    size = 0
    pieces: dict[int, list[tuple[int, int]]] = defaultdict(list)
    with tempfile.TemporaryFile(buffering=0) as file:
        for table in tables:
            held.append(table)
            size += table.nbytes + _TABLE_BYTES
            if size > PART_BYTES and depth < _DEEPEST:
                _spill(_joined(held), depth, file, pieces)
                size = 0
        if held and not pieces:
            yield _joined(held)
        elif held:
            _spill(_joined(held), depth, file, pieces)
        for bucket in sorted(pieces):
            yield from parts((_load(file, *piece) for piece in pieces[bucket]), depth + 1)


def no_room(error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write to {tempfile.gettempdir()} ({summarize(error)}). Set TMPDIR to a folder "
        "with room for about twice the log."
    )


def _joined(held: list[pa.Table]) -> pa.Table:
    """Empties the list. A column that a table lacks is null in its rows."""
    table = pa.concat_tables(held, promote_options="permissive").combine_chunks()
    held.clear()
    return table


def _spill(
    table: pa.Table, depth: int, file: IO[bytes], pieces: dict[int, list[tuple[int, int]]]
) -> None:
    buckets = (_hashes(table) >> (depth * _BITS) & (2**_BITS - 1)).astype(np.uint8)
    table, start = table.take(buckets.argsort(kind="stable")), 0
    for bucket, count in enumerate(np.bincount(buckets).tolist()):
        if count:
            offset = file.tell()
            try:
                with pa.ipc.new_stream(file, table.schema, options=_COMPRESSED) as stream:
                    stream.write_table(table.slice(start, count))
            except OSError as error:
                raise no_room(error) from error
            pieces[bucket].append((offset, file.tell() - offset))
        start += count


def _hashes(table: pa.Table) -> Array:
    """A row that names no episode may go anywhere."""
    ids = table["episode_id"].combine_chunks().dictionary_encode()
    known = [zlib.crc32(text) for text in ids.dictionary.cast(pa.binary()).to_pylist()]
    anywhere = pa.array(np.random.default_rng(0).integers(2**32, size=len(table)))
    return np.asarray(pa.array(known, pa.int64()).take(ids.indices).fill_null(anywhere))


def _load(file: IO[bytes], offset: int, size: int) -> pa.Table:
    file.seek(offset)
    return pa.ipc.open_stream(file.read(size)).read_all()

"""`columns`: Parquet with a row a step, under the names of RLlib's offline reader."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from policyserve.nests import Array
from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.datasets.arrow import flat_lists, to_arrow
from policyserve.rollouts.step_log import CHUNK_BYTES, StepLog, joined


def write_columns(log: StepLog, path: Path) -> None:
    tables = (_table(log, records) for records in _row_groups(log))
    first = next(tables)
    with pq.ParquetWriter(
        path,
        first.schema.with_metadata(VERSION_STAMP),
        compression="zstd",
        # Both cost more time than they save on columns of measurements.
        use_dictionary=["agent_id"],
        write_statistics=["eps_id", "t", "seed", "agent_id"],
    ) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _encode_leaf(leaf: Array) -> pa.Array:
    if leaf.ndim == 1:
        return pa.array(leaf)
    lists = flat_lists(leaf)
    if leaf.ndim == 2:
        return lists
    tensor = pa.fixed_shape_tensor(lists.type.value_type, leaf.shape[1:])
    return pa.ExtensionArray.from_storage(tensor, lists)


def _table(log: StepLog, records: Array) -> pa.Table:
    columns = log.columns(records)
    table = pa.table({name: to_arrow(_encode_leaf, nest) for name, nest in columns.items()})
    if agents := log.agents_of(records):
        table = table.add_column(1, "agent_id", pa.array(agents, pa.string()))
    return table


def _row_groups(log: StepLog) -> Iterator[Array]:
    held: list[Array] = []
    size = 0
    for piece in log.pieces():
        if held and size + piece.nbytes > CHUNK_BYTES:
            yield joined(held)
            held, size = [], 0
        held.append(piece)
        size += piece.nbytes
    yield joined(held)

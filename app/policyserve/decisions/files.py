"""The log's stored format: `{decisions,rewards}/POLICY/DAY/TIME-WRITER.parquet`."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from policyserve import nests, spaces
from policyserve.errors import InputError
from policyserve.nests import Nest
from policyserve.spaces import Space

FORMAT_VERSION = 1
DECISIONS, REWARDS = "decisions", "rewards"

TIME = pa.timestamp("us", "UTC")
_SHARED = {
    "time": TIME,
    "policy": pa.string(),
    "version": pa.string(),
    "request_id": pa.string(),
    "episode_id": pa.string(),
    "step": pa.int64(),
    "agent_id": pa.string(),
    "observation": None,
}
COLUMNS = {
    DECISIONS: _SHARED
    | {
        "action": None,
        "log_prob": pa.float32(),
        "own_action": None,
        "intervention": pa.string(),
        "module_action": None,
        "seed": pa.uint64(),
        "prev_reward": pa.float64(),
    },
    REWARDS: _SHARED | {"reward": pa.float64(), "terminated": pa.bool_(), "truncated": pa.bool_()},
}
"""A type of None follows the policy's space."""

_VERSION_KEY = b"policyserve.log_version"
_ORIGIN_KEY = b"policyserve.origin"
_REPETITIVE = ["policy", "version", "agent_id", "intervention"]


@dataclass(frozen=True)
class Origin:
    """The policy whose replica wrote a file."""

    policy: str
    version: str
    observation_space: Space = field(compare=False)  # the version is a hash of these too
    action_space: Space = field(compare=False)

    def fits(self, other: Any) -> bool:
        """Whether a policy, or another origin, could have played the same env."""
        return spaces.same_layout(
            self.observation_space, other.observation_space
        ) and spaces.same_layout(self.action_space, other.action_space)


def stamp(time: datetime) -> str:
    """File names begin with this, so they sort by time. No row is later than its file's name."""
    return f"{time.astimezone(UTC):%Y%m%dT%H%M%S.%f}Z"


def file_name(kind: str, policy: str, time: datetime, writer: str) -> str:
    return f"{kind}/{policy}/{time.astimezone(UTC):%Y-%m-%d}/{stamp(time)}-{writer}.parquet"


def encode(kind: str, origin: Origin, columns: dict[str, Any]) -> bytes:
    """`columns` has all but the origin's own, as Arrow arrays or what they can be made from."""
    count = len(columns["time"])
    columns = columns | {
        "policy": pa.repeat(origin.policy, count),
        "version": pa.repeat(origin.version, count),
    }
    about = {
        "policy": origin.policy,
        "version": origin.version,
        "observation_space": spaces.to_json(origin.observation_space),
        "action_space": spaces.to_json(origin.action_space),
    }
    table = pa.table(
        {
            name: pa.array(columns[name], of_type) if of_type else columns[name]
            for name, of_type in COLUMNS[kind].items()
        },
        metadata={_VERSION_KEY: str(FORMAT_VERSION), _ORIGIN_KEY: json.dumps(about)},
    )
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=_REPETITIVE,
        write_statistics=["time"],
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())


class LogFile:
    """Anything wrong with the content raises one of DAMAGE."""

    DAMAGE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)

    def __init__(self, kind: str, name: str, content: bytes) -> None:
        self._file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        schema = self._file.schema_arrow
        if _VERSION_KEY not in (schema.metadata or {}):
            raise ValueError("it is Parquet, but no server of ours wrote it")
        if (version := int(schema.metadata[_VERSION_KEY])) > FORMAT_VERSION:
            raise InputError(
                f"{name} has log format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade policyserve."
            )
        for column, of_type in COLUMNS[kind].items():
            if (found := schema.field(column).type) != (of_type or found):
                raise ValueError(f"its column {column} holds {found}")
        self.kind = kind
        self.origin = _read_origin(schema.metadata[_ORIGIN_KEY])

    def read(self, columns: list[str]) -> pa.Table:
        """Those of the columns that this kind of file has."""
        present = [name for name in columns if name in COLUMNS[self.kind]]
        return self._file.read(present, use_threads=False).replace_schema_metadata()


@lru_cache(1024)
def _read_origin(text: bytes) -> Origin:
    about = json.loads(text)
    both = (spaces.from_json(about[name]) for name in ("observation_space", "action_space"))
    return Origin(about["policy"], about["version"], *both)


def to_column(nest: Nest) -> pa.Array:
    """An array is a flat list: a tensor type could not be null, as most final observations are."""
    if isinstance(nest, dict | tuple | list):
        parts = nest if isinstance(nest, dict) else dict(enumerate(nest))
        arrays = [to_column(part) for part in parts.values()]
        return pa.StructArray.from_arrays(arrays, [str(key) for key in parts])
    if nest.ndim == 1:
        return pa.array(nest)
    offsets = np.arange(len(nest) + 1) * int(np.prod(nest.shape[1:]))
    return pa.LargeListArray.from_arrays(offsets, nest.reshape(-1))


def from_column(column: pa.Array | pa.ChunkedArray, space: Space) -> Nest:
    """The inverse, for a column with no nulls."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return _shaped(column, spaces.structure(space))


def _shaped(column: pa.Array, structure: Nest) -> Nest:
    if isinstance(structure, dict):
        return {key: _shaped(column.field(str(key)), part) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple(_shaped(column.field(str(i)), part) for i, part in enumerate(structure))
    values = column.flatten() if pa.types.is_large_list(column.type) else column
    return values.to_numpy(zero_copy_only=False).reshape(len(column), *structure.shape)


def plain_rows(column: pa.ChunkedArray, space: Space) -> list[Any]:
    """Observations or actions, ready for JSON."""
    nest, present = from_column(column.drop_null(), space), np.asarray(column.is_valid())
    return [
        nests.to_plain(nests.take(nest, row)) if is_there else None
        for is_there, row in zip(present, present.cumsum() - 1, strict=True)
    ]

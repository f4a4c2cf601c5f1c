"""`episodes/*.parquet`: a row an episode. A shard is finished once its file is there."""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from policyserve.errors import JobError
from policyserve.jobs.folder import DATASET_FOLDERS, EPISODES, JobFolder, shard_file
from policyserve.jobs.spec import JobSpec
from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.episodes import Episode

_FIELDS = [
    ("policy", pa.string()),
    ("eps_id", pa.int64()),
    ("seed", pa.int64()),
    ("return", pa.float64()),
    ("length", pa.int64()),
    ("ending", pa.string()),
]
_AGENT_RETURNS = ("agent_returns", pa.map_(pa.string(), pa.float64()))
_FILES_KEY = "policyserve.files"


def encode_shard(spec: JobSpec, played: Sequence[list[Episode]], files: list[str]) -> bytes:
    """`played` has a list a policy; `files` are the shard's part of the dataset."""
    rows = [
        (policy.name, e.index, e.seed, e.total_reward, e.length, e.ending, e.agent_returns)
        for policy, episodes in zip(spec.policies, played, strict=True)
        for e in sorted(episodes, key=lambda episode: episode.index)
    ]
    fields = [*_FIELDS, _AGENT_RETURNS] if spec.multi_agent else _FIELDS
    schema = pa.schema(fields, {_FILES_KEY: json.dumps(files), **VERSION_STAMP})
    columns = [list(column) for column in zip(*rows, strict=True)][: len(fields)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, schema=schema), sink, compression="zstd")
    return bytes(sink.getvalue())


def commit_shard(folder: JobFolder, shard: int, encoded: bytes) -> None:
    folder.write(f"{EPISODES}/{shard_file(shard)}", encoded)


def listed_shards(folder: JobFolder, spec: JobSpec) -> list[int]:
    """At the cost of one listing."""
    names = folder.names(EPISODES)
    return [shard for shard in range(len(spec.shards)) if shard_file(shard) in names]


def sound_shards(folder: JobFolder, spec: JobSpec) -> list[int]:
    """Those that are listed, can be read, and have lost no file of the dataset."""
    root = DATASET_FOLDERS.get(spec.record or "")
    present = {f"{root}/{name}" for name in folder.names(root, recursive=True)} if root else set()
    return [
        shard
        for shard in listed_shards(folder, spec)
        if (table := _read(folder, shard)) is not None
        and present.issuperset(json.loads(table.schema.metadata[_FILES_KEY.encode()]))
    ]


def read_episodes(folder: JobFolder, spec: JobSpec) -> pa.Table:
    """Each policy's rows are in episode order."""
    tables = []
    for shard in range(len(spec.shards)):
        table = _read(folder, shard)
        if table is None or len(table) != len(spec.episodes_of(shard)) * len(spec.policies):
            raise JobError(f"{folder} lost {EPISODES}/{shard_file(shard)} while the job ran.")
        tables.append(table.replace_schema_metadata())
    return pa.concat_tables(tables)


def _read(folder: JobFolder, shard: int) -> pa.Table | None:
    content = folder.read(f"{EPISODES}/{shard_file(shard)}") or b""
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except (OSError, pa.ArrowException):
        return None
    return table if _FILES_KEY.encode() in (table.schema.metadata or {}) else None

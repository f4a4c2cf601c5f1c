"""`episodes/*.parquet`: a row an episode. A shard is finished once its file is there."""

import json
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from policyserve.errors import JobError
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.folder import DATASET_FOLDERS, EPISODES, JobFolder, shard_file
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
_FILES_KEY = b"policyserve.files"
_SIZES_KEY = b"policyserve.sizes"
_ENV_CODE_KEY = b"policyserve.env_code"


def encode_shard(
    spec: JobSpec, played: Sequence[list[Episode]], files: Mapping[str, int], env_code: str
) -> bytes:
    """`played` has a list a policy; `files` are the shard's part of the dataset, with sizes."""
    rows = [
        (policy.name, e.index, e.seed, e.total_reward, e.length, e.ending, e.agent_returns)
        for policy, episodes in zip(spec.policies, played, strict=True)
        for e in sorted(episodes, key=lambda episode: episode.index)
    ]
    fields = [*_FIELDS, _AGENT_RETURNS] if spec.multi_agent else _FIELDS
    facts: dict[object, object] = {
        _FILES_KEY: json.dumps(list(files)),
        _SIZES_KEY: json.dumps(list(files.values())),
        _ENV_CODE_KEY: env_code,
    }
    schema = pa.schema(fields, facts | VERSION_STAMP)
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
    """Those that are listed, can be read, and have lost no part of the dataset."""
    root = DATASET_FOLDERS.get(spec.record or "")
    found = folder.sizes(root, recursive=True) if root else {}
    present = {f"{root}/{name}": size for name, size in found.items()}
    return [
        shard
        for shard in listed_shards(folder, spec)
        if (table := _read(folder, shard)) is not None and _has_its_files(table, present)
    ]


def read_episodes(folder: JobFolder, spec: JobSpec) -> pa.Table:
    """Each policy's rows are in episode order."""
    tables, codes = [], set()
    for shard in range(len(spec.shards)):
        table = _read(folder, shard)
        if table is None or len(table) != len(spec.episodes_of(shard)) * len(spec.policies):
            raise JobError(f"{folder} lost {EPISODES}/{shard_file(shard)} while the job ran.")
        codes.add(table.schema.metadata.get(_ENV_CODE_KEY, b""))
        tables.append(table.replace_schema_metadata())
    return pa.concat_tables(tables).replace_schema_metadata({_ENV_CODE_KEY: b" ".join(codes)})


def env_codes(episodes: pa.Table) -> set[str]:
    """The versions of the env's source that played what `read_episodes` gave, where known."""
    return set(episodes.schema.metadata[_ENV_CODE_KEY].decode().split())


def _has_its_files(table: pa.Table, present: Mapping[str, int]) -> bool:
    names, sizes = (
        json.loads(table.schema.metadata[_FILES_KEY]),
        table.schema.metadata.get(_SIZES_KEY),
    )
    if not present.keys() >= set(names):
        return False
    return sizes is None or json.loads(sizes) == [present[name] for name in names]


def _read(folder: JobFolder, shard: int) -> pa.Table | None:
    content = folder.read(f"{EPISODES}/{shard_file(shard)}") or b""
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except (OSError, pa.ArrowException):
        return None
    return table if _FILES_KEY in (table.schema.metadata or {}) else None

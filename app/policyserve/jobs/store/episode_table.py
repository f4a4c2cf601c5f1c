"""`episodes/*.parquet`: a row an episode. A shard is finished once its file is there."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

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
_CHECKSUMS_KEY = b"policyserve.crc32"
_ENV_CODE_KEY = b"policyserve.env_code"


class DataFile(NamedTuple):
    name: str
    size: int
    checksum: int


def encode_shard(
    spec: JobSpec, played: Sequence[list[Episode]], files: Sequence[DataFile], env_code: str
) -> bytes:
    """`played` has a list a policy; `files` are the shard's part of the dataset."""
    rows = [
        (policy.name, e.index, e.seed, e.total_reward, e.length, e.ending, e.agent_returns)
        for policy, episodes in zip(spec.policies, played, strict=True)
        for e in sorted(episodes, key=lambda episode: episode.index)
    ]
    fields = [*_FIELDS, _AGENT_RETURNS] if spec.multi_agent else _FIELDS
    facts: dict[object, object] = {
        _FILES_KEY: json.dumps([file.name for file in files]),
        _SIZES_KEY: json.dumps([file.size for file in files]),
        _CHECKSUMS_KEY: json.dumps([file.checksum for file in files]),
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
    """Those that have all their rows, and every file of the dataset as it was written."""
    return _sound(folder, spec, listed_shards(folder, spec))


def is_stored(folder: JobFolder, spec: JobSpec, shard: int) -> bool:
    """Ask just before storing it: where two drivers play one shard, the first result stands."""
    return bool(_sound(folder, spec, [shard]))


def read_episodes(folder: JobFolder, spec: JobSpec) -> pa.Table:
    """Each policy's rows are in episode order."""
    tables, codes = [], set()
    for shard in range(len(spec.shards)):
        if (table := _read(folder, spec, shard)) is None:
            raise JobError(f"{folder} lost {EPISODES}/{shard_file(shard)} while the job ran.")
        codes.add(table.schema.metadata.get(_ENV_CODE_KEY, b""))
        tables.append(table.replace_schema_metadata())
    return pa.concat_tables(tables).replace_schema_metadata({_ENV_CODE_KEY: b" ".join(codes)})


def env_codes(episodes: pa.Table) -> set[str]:
    """The versions of the env's source that played what `read_episodes` gave, where known."""
    return set(episodes.schema.metadata[_ENV_CODE_KEY].decode().split())


def _sound(folder: JobFolder, spec: JobSpec, shards: Iterable[int]) -> list[int]:
    facts = {s: t.schema.metadata for s in shards if (t := _read(folder, spec, s)) is not None}
    if not (facts and spec.record):
        return list(facts)
    root = DATASET_FOLDERS[spec.record]
    sizes = {f"{root}/{name}": size for name, size in folder.sizes(root, recursive=True).items()}
    # An object store guards its own bytes, so a download pays only where two plays can differ.
    thorough = not (folder.location.scheme and spec.repeatable)

    def has_its_files(noted: Mapping[bytes, bytes]) -> bool:
        def agrees(key: bytes, found: Iterable[int]) -> bool:
            return key not in noted or json.loads(noted[key]) == list(found)

        try:
            names = json.loads(noted[_FILES_KEY])
            return (
                sizes.keys() >= set(names)
                and agrees(_SIZES_KEY, map(sizes.__getitem__, names))
                and (not thorough or agrees(_CHECKSUMS_KEY, map(folder.checksum, names)))
            )
        except (ValueError, TypeError):
            return False

    return [shard for shard, noted in facts.items() if has_its_files(noted)]


def _read(folder: JobFolder, spec: JobSpec, shard: int) -> pa.Table | None:
    content = folder.read(f"{EPISODES}/{shard_file(shard)}") or b""
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except (OSError, ValueError, pa.ArrowException):
        return None
    whole = len(table) == len(spec.episodes_of(shard)) * len(spec.policies)
    return table if whole and _FILES_KEY in (table.schema.metadata or {}) else None

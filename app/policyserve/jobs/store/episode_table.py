"""`episodes/*.parquet`: a row an episode. A shard is finished once its file is there."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from policyserve.errors import JobError
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.folder import DATASET_FOLDERS, EPISODES, JobFolder, shard_file
from policyserve.policy.guards import KINDS
from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.episodes import EpisodeResult
from policyserve.rollouts.traces import Trace

_FILES_KEY = b"policyserve.files"
_SIZES_KEY = b"policyserve.sizes"
_CHECKSUMS_KEY = b"policyserve.crc32"
_ENV_CODE_KEY = b"policyserve.env_code"
_TRACES_KEY = b"policyserve.traces"


class DataFile(NamedTuple):
    name: str
    size: int
    checksum: int


class EpisodeTables(NamedTuple):
    tables: list[pa.Table]
    """One for each match of each scenario, with its rows in episode order."""
    traces: list[Trace | None]
    """Of the first episode of each table."""
    env_codes: set[str]
    """The versions of the env's source that played them, where known."""


def encode_shard(
    spec: JobSpec,
    shard: int,
    played: Sequence[list[EpisodeResult]],
    files: Sequence[DataFile],
    env_code: str,
) -> bytes:
    """`played` has a list a match; `files` are the shard's part of the dataset."""
    played = [sorted(episodes, key=lambda episode: episode.index) for episodes in played]
    matches = [match for match, its in zip(spec.matches, played, strict=True) for _ in its]
    rows = [episode for episodes in played for episode in episodes]
    columns = {
        "policy": pa.array([policy.name for policy, _ in matches], pa.string()),
        "eps_id": pa.array([row.index for row in rows], pa.int64()),
        "seed": pa.array([row.seed for row in rows], pa.int64()),
        "return": pa.array([row.total_reward for row in rows], pa.float64()),
        "length": pa.array([row.length for row in rows], pa.int64()),
        "ending": pa.array([row.ending for row in rows], pa.string()),
    }
    if spec.multi_agent:
        by_agent = pa.map_(pa.string(), pa.float64())
        columns["agent_returns"] = pa.array([row.agent_returns for row in rows], by_agent)
    if spec.scenarios:
        columns["scenario"] = pa.array([spec.scenario_of(shard)] * len(rows), pa.string())
    if spec.has_sides:
        columns["opponent"] = pa.array([spec.opponent_in(match) for match in matches], pa.string())
        columns["opponent_return"] = pa.array([row.opponent_return for row in rows], pa.float64())
    for name, _, reduction in spec.measures:
        values = pa.array([row.info[name] for row in rows], pa.float64())
        columns[info_column(name)] = values.fill_null(0) if reduction == "sum" else values
    if any(policy.guarded for policy in spec.policies):
        counts = [row.interventions or Counter() for row in rows]
        columns["guarded_actions"] = pa.array([each.total() for each in counts], pa.int64())
        for kind, bit in KINDS.items():
            altered = [sum(n for bits, n in each.items() if bits & bit) for each in counts]
            columns[f"interventions_{kind}"] = pa.array(altered, pa.int64())
    facts: dict[object, object] = {
        _FILES_KEY: json.dumps([file.name for file in files]),
        _SIZES_KEY: json.dumps([file.size for file in files]),
        _CHECKSUMS_KEY: json.dumps([file.checksum for file in files]),
        _ENV_CODE_KEY: env_code,
    }
    if any(traces := [episodes[0].trace for episodes in played]):
        facts[_TRACES_KEY] = json.dumps(traces, separators=(",", ":"))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata=facts | VERSION_STAMP), sink, compression="zstd")
    return bytes(sink.getvalue())


def info_column(measure: str) -> str:
    return f"info_{measure}"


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


def read_episodes(folder: JobFolder, spec: JobSpec) -> EpisodeTables:
    parts: dict[tuple[str | None, int], list[pa.Table]] = defaultdict(list)
    traces: dict[tuple[str | None, int], Trace | None] = {}
    codes: set[str] = set()
    for shard in range(len(spec.shards)):
        if (table := _read(folder, spec, shard)) is None:
            raise JobError(f"{folder} lost {EPISODES}/{shard_file(shard)} while the job ran.")
        facts, scenario = table.schema.metadata, spec.scenario_of(shard)
        codes.update(facts.get(_ENV_CODE_KEY, b"").decode().split())
        for match, trace in enumerate(json.loads(facts.get(_TRACES_KEY, "[]"))):
            traces[scenario, match] = trace
        table, size = table.replace_schema_metadata(), len(spec.episodes_of(shard))
        for match in range(len(table) // size):
            parts[scenario, match].append(table.slice(match * size, size))
    return EpisodeTables(
        list(map(pa.concat_tables, parts.values())), list(map(traces.get, parts)), codes
    )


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
    whole = len(table) == len(spec.episodes_of(shard)) * len(spec.matches)
    return table if whole and _FILES_KEY in (table.schema.metadata or {}) else None

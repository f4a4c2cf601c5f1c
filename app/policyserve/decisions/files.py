"""The log's stored format: `{decisions,refusals,rewards}/POLICY/DAY/TIME-WRITER.parquet`."""

import json
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from gymnasium.spaces import Dict

from policyserve import spaces
from policyserve.decisions.columns import LARGE_ARRAY, array_sizes, from_column, spread, to_column
from policyserve.decisions.fields import Moments
from policyserve.errors import InputError
from policyserve.spaces import Space

FORMAT_VERSION = 2
"""Format 1 had no refusals, no merged files and none of _SINCE_FORMAT_2. Its arrays were lists."""
DECISIONS, REFUSALS, REWARDS = "decisions", "refusals", "rewards"

TIME = pa.timestamp("us", "UTC")
_SHARED = {
    "time": TIME,
    "policy": pa.string(),
    "version": pa.string(),
    "request_id": pa.string(),
    "episode_id": pa.string(),
    "step": pa.int64(),
    "agent_id": pa.string(),
}
ROUTING = {"alias": pa.string(), "probability": pa.float64(), "split": pa.string()}
OUTCOME = {"reward": pa.float64(), "terminated": pa.bool_(), "truncated": pa.bool_()}
TAGS, INFO = pa.map_(pa.string(), pa.string()), pa.map_(pa.string(), pa.float64())
COLUMNS = {
    DECISIONS: _SHARED
    | {
        "observation": None,
        "action": None,
        "log_prob": pa.float32(),
        "own_action": None,
        "intervention": pa.string(),
        "module_action": None,
        "explored": pa.bool_(),
        "seed": pa.uint64(),
        "prev_reward": pa.float64(),
        "prev_action": None,
        "steps_seen": pa.int64(),
        "tags": TAGS,
        "module_id": pa.string(),
    }
    | ROUTING,
    REFUSALS: _SHARED | {"refusal": pa.string(), "tags": TAGS} | ROUTING,
    REWARDS: _SHARED
    | {"observation": None}
    | OUTCOME
    | {"info": INFO, "applied_action": None, "module_id": pa.string()},
}
"""A type of None follows the policy's space. With several modules, it has a field for each."""
NO_AGENTS = "no_agents"
"""The `refusal` of an env step in which no agent was to act. Without it, that would seem lost."""
MERGED_FROM = "merged_from"
"""One more column of a merged file: the identity of the file that each row was first stored in."""

_SINCE_FORMAT_2 = (*ROUTING, "explored")
_OPTIONAL = ("prev_action", "steps_seen", "tags", "info", "applied_action", "module_id")
"""A file of any format may lack these, which then read as null."""
_VERSION_KEY = b"policyserve.log_version"
_ORIGIN_KEY = b"policyserve.origin"
_REPLACES_KEY = b"policyserve.replaces"
_REPETITIVE = ["policy", "version", "agent_id", "intervention", "refusal", *ROUTING, MERGED_FROM]
_REPETITIVE += ["module_id", "tags.key_value.key", "tags.key_value.value", "info.key_value.key"]
_STAMP = "%Y%m%dT%H%M%S.%fZ"
_MERGED, _SECOND = "-merged-", "-again"
_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class LoggedPolicy:
    """The policy whose replica wrote a file, or one of its several modules."""

    policy: str
    version: str
    observation_space: Space = field(compare=False)  # the version is a hash of these too
    action_space: Space = field(compare=False)
    unsquashes_to: Mapping[str, Space] | None = field(default=None, compare=False)
    """By agent, as `unsquashing.Bounds` is. None where the file does not say."""
    moments: Moments | None = field(default=None, compare=False)
    """What its filter measured in training, where it has one and the file says."""
    module_id: str | None = None
    modules: Mapping[str, "LoggedPolicy"] = field(default_factory=dict, compare=False)
    """If the policy has several. Its own spaces are then Dicts of theirs."""

    @classmethod
    def of_modules(cls, modules: Mapping[str, "LoggedPolicy"]) -> "LoggedPolicy":
        first = next(iter(modules.values()))
        seen = Dict({name: it.observation_space for name, it in modules.items()})
        done = Dict({name: it.action_space for name, it in modules.items()})
        return cls(first.policy, first.version, seen, done, modules=modules)

    def module(self, module_id: str) -> "LoggedPolicy":
        return replace(self.modules[module_id], module_id=module_id, modules=self.modules)

    def each_module(self) -> list["LoggedPolicy"]:
        """Itself, if the policy has only one."""
        return [self.module(name) for name in self.modules] or [self]

    def plays_like(self, other: "LoggedPolicy") -> bool:
        """As `fits`, but of whole policies, which may group their agents differently."""
        ours, theirs = (
            [(it.observation_space, it.action_space) for it in policy.each_module()]
            for policy in (self, other)
        )
        return spaces.same_kinds(ours, theirs)

    def fits(self, other: Any) -> bool:
        """Whether a policy, logged or not, could have played the same env."""
        return spaces.same_layout(
            self.observation_space, other.observation_space
        ) and spaces.same_layout(self.action_space, other.action_space)

    def space_of(self, column: str) -> Space:
        return self.observation_space if column == "observation" else self.action_space


def stamp(time: datetime) -> str:
    """File names begin with this, so they sort by time. No row is later than its file's name."""
    return time.astimezone(UTC).strftime(_STAMP)


def day(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d}"


def file_name(kind: str, policy: str, time: datetime) -> str:
    return f"{kind}/{policy}/{day(time)}/{stamp(time)}-{uuid.uuid4().hex[:12]}.parquet"


def second_name(name: str) -> str:
    """For a file that the store may already hold. Readers take only one of the two."""
    return f"{name.removesuffix('.parquet')}{_SECOND}.parquet"


def merged_name(last: str) -> str:
    """Of a file that replaces `last` and others before it. It sorts after them all."""
    folder, _, name = last.rpartition("/")
    time = time_of(name) + timedelta(microseconds=1)
    return f"{folder}/{stamp(time)}{_MERGED}{uuid.uuid4().hex[:12]}.parquet"


def time_of(name: str) -> datetime:
    return datetime.strptime(identity(name).partition("-")[0], _STAMP).replace(tzinfo=UTC)


def is_merged(name: str) -> bool:
    return _MERGED in identity(name)


def identity(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".parquet").removesuffix(_SECOND)


def encode(kind: str, origin: LoggedPolicy, columns: dict[str, Any]) -> bytes:
    """`columns` has all but the origin's own, as Arrow arrays or what they can be made from."""
    return encode_table(origin, _table(kind, origin, columns))


def encode_modules(kind: str, origin: LoggedPolicy, by_module: Mapping[str, Any]) -> bytes:
    """Each module's `columns` go to one file, so that no crash keeps only a part of an env step."""
    tables = {name: _table(kind, origin.modules[name], it) for name, it in by_module.items()}
    owners = np.repeat(list(tables), [len(table) for table in tables.values()])

    def part(column: str, module: str) -> pa.Array:
        if module not in tables:
            return _nulls(kind, origin.modules[module], column, len(owners))
        return spread(tables[module][column].combine_chunks(), owners == module)

    columns = {}
    for name, of_type in COLUMNS[kind].items():
        if of_type:
            columns[name] = pa.concat_arrays([it[name].combine_chunks() for it in tables.values()])
            continue
        given = np.concatenate([np.asarray(it[name].is_valid()) for it in tables.values()])
        parts = [part(name, module) for module in origin.modules]
        columns[name] = pa.StructArray.from_arrays(parts, [*origin.modules], mask=pa.array(~given))
    return encode_table(origin, pa.table(columns))


def _table(kind: str, origin: LoggedPolicy, columns: dict[str, Any]) -> pa.Table:
    count = len(columns["time"])
    absent = {*_SINCE_FORMAT_2, *_OPTIONAL} & COLUMNS[kind].keys() - columns.keys()
    columns = columns | {name: _nulls(kind, origin, name, count) for name in absent}
    columns |= {
        "policy": pa.repeat(origin.policy, count),
        "version": pa.repeat(origin.version, count),
    }
    return pa.table(
        {
            name: pa.array(columns[name], of_type) if of_type else columns[name]
            for name, of_type in COLUMNS[kind].items()
        }
    )


def _nulls(kind: str, origin: LoggedPolicy, column: str, count: int) -> pa.Array:
    of_type = COLUMNS[kind][column] or to_column(spaces.examples(origin.space_of(column), 1)).type
    return pa.nulls(count, of_type)


def encode_table(origin: LoggedPolicy, table: pa.Table, replaces: Iterable[str] = ()) -> bytes:
    """`replaces` has the identities of merged files that this one is made of."""
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _ORIGIN_KEY: json.dumps(_about(origin))}
    if replaces := sorted(replaces):
        metadata[_REPLACES_KEY] = " ".join(replaces)
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata(metadata),
        sink,
        compression="zstd",
        use_dictionary=_REPETITIVE,
        write_statistics=["time"],
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())


class LogFile:
    """A file of any format, read as the newest. Anything wrong with it raises one of DAMAGE.

    Attributes:
        holds: The identities of this file, and of all that it has taken the place of.
        is_needless: Whether every row is in one of the files that were `taken`.
    """

    DAMAGE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError, EOFError)

    def __init__(self, kind: str, name: str, content: bytes, taken: Collection[str] = ()) -> None:
        """It leaves out the rows of the files whose identities are in `taken`."""
        self._file = pq.ParquetFile(
            pa.BufferReader(content), page_checksum_verification=True, pre_buffer=False
        )
        schema = self._file.schema_arrow
        metadata, self._stored = schema.metadata or {}, set(schema.names)
        if _VERSION_KEY not in metadata:
            raise ValueError("it is Parquet, but no server of ours wrote it")
        self._version = int(metadata[_VERSION_KEY])
        if self._version > FORMAT_VERSION:
            raise InputError(
                f"{name} has log format {self._version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade policyserve."
            )
        for column, of_type in COLUMNS[kind].items():
            is_due = self._version > 1 or column not in _SINCE_FORMAT_2
            is_due &= column in self._stored or column not in _OPTIONAL
            if is_due and (found := schema.field(column).type) != (of_type or found):
                raise ValueError(f"its column {column} holds {found}")
        self.kind, self.identity = kind, identity(name)
        self.origin = _read_origin(metadata[_ORIGIN_KEY])
        self.holds = {self.identity, *metadata.get(_REPLACES_KEY, b"").decode().split()}
        self.is_needless = self.identity in taken
        self._wanted = None
        if MERGED_FROM in self._stored:
            firsts = self._file.read([MERGED_FROM], use_threads=False)[MERGED_FROM]
            held = firsts.unique().to_pylist()
            self.holds.update(held)
            if repeated := [it for it in held if it in taken]:
                self._wanted = pc.invert(pc.is_in(firsts, pa.array(repeated)))
                self.is_needless = len(repeated) == len(held)

    def by_module(self) -> list["LogFile"]:
        """Each has one module's rows, in that module's spaces."""
        if not self.origin.modules or self.kind == REFUSALS:
            return [self]
        modules = self.read(["module_id"])["module_id"].unique().to_pylist()
        return [_ModuleRows(self, module) for module in modules]

    def read(self, columns: Iterable[str]) -> pa.Table:
        """Those of the columns that this kind of file has."""
        types = COLUMNS[self.kind] | {MERGED_FROM: pa.string()}
        wanted = [name for name in dict.fromkeys(columns) if name in types]
        large = [name for name in wanted if not types[name] and self._lists_large_arrays(name)]
        as_stored = [name for name in wanted if name in self._stored and name not in large]
        table = self._file.read(as_stored, use_threads=False).replace_schema_metadata()
        found = dict(zip(as_stored, table.columns, strict=True))
        found |= {name: self._as_bytes(name) for name in large}
        count = self._file.metadata.num_rows
        for name in wanted:
            if name == MERGED_FROM and name not in found:
                found[name] = pa.repeat(self.identity, count)
            elif name not in found:
                found[name] = _nulls(self.kind, self.origin, name, count)
            elif types[name] in (TAGS, INFO):  # Parquet renames a map's entries
                found[name] = found[name].cast(types[name])
        table = pa.table({name: found[name] for name in wanted})
        return table if self._wanted is None else table.filter(self._wanted)

    def _lists_large_arrays(self, column: str) -> bool:
        if self._version > 1 or column not in self._stored:
            return False
        return max(array_sizes(self.origin.space_of(column)), default=0) >= LARGE_ARRAY

    def _as_bytes(self, column: str) -> pa.ChunkedArray:
        """A few rows at a time, since reading lists takes twenty times their size."""
        space, chunks = self.origin.space_of(column), []
        rows = 1 + _NUMBERS_AT_ONCE // sum(array_sizes(space))
        empty = 0
        for batch in self._file.iter_batches(rows, columns=[column], use_threads=False):
            lists = batch.column(0)
            if lists.null_count == len(lists):
                empty += len(lists)
                continue
            present = np.concatenate([np.zeros(empty, bool), np.asarray(lists.is_valid())])
            chunks.append(spread(to_column(from_column(lists.drop_null(), space)), present))
            empty = 0
        of_type = (chunks[0] if chunks else to_column(spaces.examples(space, 1))).type
        return pa.chunked_array([*chunks, pa.nulls(empty, of_type)])


class _ModuleRows(LogFile):
    def __init__(self, whole: LogFile, module: str) -> None:
        self.kind, self.origin = whole.kind, whole.origin.module(module)
        self._whole, self._module = whole, module

    def read(self, columns: Iterable[str]) -> pa.Table:
        types = COLUMNS[self.kind]
        wanted = [name for name in dict.fromkeys(columns) if name in types]
        table = self._whole.read([*wanted, "module_id"])
        table = table.filter(pc.field("module_id") == self._module)

        def own(column: pa.ChunkedArray) -> pa.ChunkedArray:
            return pc.struct_field(column, [column.type.get_field_index(self._module)])

        return pa.table({it: table[it] if types[it] else own(table[it]) for it in wanted})


def _about(origin: LoggedPolicy) -> dict[str, Any]:
    about: dict[str, Any] = {"policy": origin.policy, "version": origin.version}
    if origin.modules:
        return about | {"modules": {name: _about(it) for name, it in origin.modules.items()}}
    about["observation_space"] = spaces.to_json(origin.observation_space)
    about["action_space"] = spaces.to_json(origin.action_space)
    if origin.unsquashes_to is not None:
        about["unsquashes_to"] = {k: spaces.to_json(it) for k, it in origin.unsquashes_to.items()}
    if origin.moments:
        about["moments"] = origin.moments
    return about


@lru_cache(1024)
def _read_origin(text: bytes) -> LoggedPolicy:
    return _origin(json.loads(text))


def _origin(about: Any) -> LoggedPolicy:
    if "modules" in about and (modules := dict(about["modules"])):
        return LoggedPolicy.of_modules({name: _origin(it) for name, it in modules.items()})
    seen, done = (spaces.from_json(about[name]) for name in ("observation_space", "action_space"))
    if (bounds := about.get("unsquashes_to")) is not None:
        bounds = {agent: spaces.from_json(it) for agent, it in dict(bounds).items()}
    moments = {
        name: (float(a), float(b)) for name, (a, b) in dict(about.get("moments", {})).items()
    }
    return LoggedPolicy(about["policy"], about["version"], seen, done, bounds, moments=moments)

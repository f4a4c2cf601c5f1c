"""One replica's side of the log. An answer only ever waits for an append to a list."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.decisions import files, rows
from policyserve.decisions.fields import filter_moments
from policyserve.decisions.files import (
    COLUMNS,
    DECISIONS,
    NO_AGENTS,
    REFUSALS,
    REWARDS,
    LoggedPolicy,
)
from policyserve.decisions.outbox import Outbox, PendingFile
from policyserve.decisions.rescue import logger
from policyserve.errors import summarize
from policyserve.nests import Nest
from policyserve.policy.agents.env_steps import TeamBatch, TeamOutput
from policyserve.policy.agents.served import TeamFunction
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.unsquashing import bounds_of
from policyserve.spaces import Space
from policyserve.wire.splits import Split
from policyserve.wire.step_keys import StepKey
from policyserve.wire.tags import Tags

# What Python's own objects take, generously, so that the bound is one on real memory.
_BATCH_BYTES, _ROW_BYTES, _KEY_BYTES, _ARRAY_BYTES = 600, 100, 200, 160
_ENTRY_BYTES, _BYTES_PER_CHARACTER = 250, 4
_LARGEST_FILE_BYTES = 16 * 2**20
_FOOTER_BYTES = 10_000
_EPOCH = datetime.fromtimestamp(0, UTC)


class DecisionLog:
    """Rows wait as they came for up to `flush_s`, and then as Parquet until storage takes them.

    Both count towards `queue_bytes`. While that is full, new rows are dropped. Refusals are
    dropped from half full on, so that a flood of them leaves room for decisions. `written` and
    `dropped` count rows by kind. Any thread may call any method.
    """

    def __init__(
        self,
        uri: str,
        policy_id: str,
        function: PolicyFunction,
        flush_s: float,
        queue_bytes: int,
        on_change: Callable[["DecisionLog"], None] = lambda log: None,
    ) -> None:
        self.written, self.dropped = dict.fromkeys(COLUMNS, 0), dict.fromkeys(COLUMNS, 0)
        self.queued_bytes = 0
        self._function = function
        functions = function.team.functions if isinstance(function, TeamFunction) else {}
        self._modules: dict[str | None, _Module] = {
            name: _Module(policy_id, function.version, it, name) for name, it in functions.items()
        }
        if len(functions) > 1:
            self._origin = LoggedPolicy.of_modules({n: self._modules[n].origin for n in functions})
        else:
            self._modules[None] = _Module(policy_id, function.version, function, None)
            self._origin = self._modules[None].origin
        self._flush_s, self._queue_bytes, self._on_change = flush_s, queue_bytes, on_change
        self._file_bytes = min(queue_bytes // 4, _LARGEST_FILE_BYTES)
        self._held: dict[str, list[Any]] = {kind: [] for kind in COLUMNS}
        self._held_bytes = 0
        self._lock, self._due = threading.Lock(), threading.Event()
        self._closed = False
        self._outbox = Outbox(uri, self._count_done)
        self._thread = threading.Thread(target=self._run, name="log encoder", daemon=True)
        self._thread.start()

    def decide(self, batch: Batch) -> PolicyOutput:
        """Calls the policy function, and logs what it did."""
        if isinstance(batch, TeamBatch):
            return self._decide_for_team(batch)
        module, asked = self._modules[None], batch.include
        raw = module.prepare(batch)
        try:
            outcome = self._function(batch)
        finally:
            batch.include = asked
        decided = module.decided(time.time_ns() // 1000, batch, raw, outcome)
        if "log_prob" not in asked:
            outcome.included.pop("log_prob", None)
        self._hold(DECISIONS, [decided], batch.size, module.decided_bytes(batch))
        return outcome

    def refuse(
        self,
        request_id: str,
        keys: list[StepKey],
        code: str,
        split: Split | None,
        tags: Sequence[Tags | None] = (),
    ) -> None:
        """Logs that these steps got no action, and the error's code."""
        size = _BATCH_BYTES + _key_bytes(keys) + len(keys) * len(split.text if split else "")
        now, tags = time.time_ns() // 1000, tags or [None] * len(keys)
        refused = rows.Refused(now, len(keys), request_id, keys, code, split, tags)
        self._hold(REFUSALS, [refused], len(keys), size + _tag_bytes(tags))

    def rewards(self, request_id: str, reported: Iterable[tuple[Any, ...]]) -> bool:
        """Whether there was room for all, since a part of an env step's would pass for the whole.

        Each has the fields of `rows.Rewarded` from `episode_id` on.
        """
        now = time.time_ns() // 1000
        held = [rows.Rewarded(now, request_id, *fields) for fields in reported]
        size = sum(self._modules[row.module_id].reward_bytes(row) for row in held)
        return not held or self._hold(REWARDS, held, len(held), size)

    def close(self) -> None:
        """Returns once every row is stored, or has been left in the rescue folder."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._due.set()
            self._thread.join()
            self._outbox.close()

    def _decide_for_team(self, batch: TeamBatch) -> PolicyOutput:
        raw = {name: self._modules[name].prepare(own) for name, own in batch.acting.items()}
        outcome = self._function(batch)
        assert isinstance(outcome, TeamOutput)
        ids: dict[str, list[str]] = {name: [] for name in raw}
        row = 0
        for step in batch.steps:
            request_id = batch.request_ids[row] if batch.request_ids else ""
            row += step.size
            for _, _, name in step.acting:
                ids[name].append(request_id)
            if not step.acting and step.key and None not in step.key[:2]:
                self.refuse(request_id, [step.key], NO_AGENTS, step.split, [step.tags])
        now, decided, size = time.time_ns() // 1000, [], 0
        for name, own in batch.acting.items():
            module, own.request_ids = self._modules[name], ids[name]
            decided.append(module.decided(now, own, raw[name], outcome.by_module[name]))
            size += module.decided_bytes(own)
        if decided:
            self._hold(DECISIONS, decided, sum(it.size for it in decided), size)
        return outcome

    def _hold(self, kind: str, entries: list[Any], count: int, size: int) -> bool:
        room = self._queue_bytes // 2 if kind == REFUSALS else self._queue_bytes
        with self._lock:
            if not self._held[kind]:  # a file of a few rows is larger than they were
                size += min(_FOOTER_BYTES, self._file_bytes // 2)
            if self._closed or self.queued_bytes + size > room:
                self._drop(kind, count)
                return False
            self._held[kind] += entries
            self.queued_bytes += size
            self._held_bytes += size
            if self._held_bytes > self._file_bytes:
                self._due.set()
        return True

    def _drop(self, kind: str, count: int) -> None:
        self.dropped[kind] += count
        self._on_change(self)

    def _run(self) -> None:
        closed, told = False, 0
        while not closed:
            if not self._due.wait(self._flush_s) and self._outbox.is_behind():
                continue  # slow storage keeps up if it gets fewer and larger files
            with self._lock:
                self._due.clear()
                held, self._held = self._held, {kind: [] for kind in COLUMNS}
                size, self._held_bytes, closed = self._held_bytes, 0, self._closed
            encoded = [self._encode(kind, held.pop(kind)) for kind in list(held) if held[kind]]
            with self._lock:
                self.queued_bytes += sum(len(file.content) for file in encoded if file) - size
                self._on_change(self)
            for file in filter(None, encoded):
                self._outbox.put(file)
            if (dropped := sum(self.dropped.values())) > 10 * told:  # ever more rarely
                logger.warning(f"The decision log has dropped {dropped:,} rows so far.")
                told = dropped

    def _encode(self, kind: str, entries: list[Any]) -> PendingFile | None:
        count = len(entries) if kind == REWARDS else sum(entry.size for entry in entries)
        try:
            content = _content(kind, self._origin, entries)
        except Exception as error:  # a user's connector can give actions of any type
            logger.error(f"The decision log cannot hold {count:,} {kind} ({summarize(error)}).")
            with self._lock:
                self._drop(kind, count)
            return None
        latest = _EPOCH + timedelta(microseconds=max(entry.time_us for entry in entries))
        name = files.file_name(kind, self._origin.policy, latest)
        return PendingFile(name, content, kind, count)

    def _count_done(self, file: PendingFile, is_stored: bool) -> None:
        with self._lock:
            self.queued_bytes -= len(file.content)
            (self.written if is_stored else self.dropped)[file.kind] += file.rows
            self._on_change(self)


class _Module:
    """What the log holds of one module's rows, and about how much memory that takes."""

    def __init__(
        self, policy_id: str, version: str, function: PolicyFunction, module_id: str | None
    ) -> None:
        self.origin = LoggedPolicy(
            policy_id,
            version,
            function.observation_space,
            function.action_space,
            bounds_of(function.action_transforms),
            moments=filter_moments(function),
        )
        self._id, self._draws = module_id, function.random_when_greedy
        self._knows_log_prob = "log_prob" in function.includes
        observation, action = _bytes(function.observation_space), _bytes(function.action_space)
        self._final_bytes, self._action_bytes = sum(observation), sum(action)
        self._batch_bytes = _BATCH_BYTES + observation[0] + 3 * action[0]
        self._row_bytes = _ROW_BYTES + observation[1] + 3 * action[1]

    def prepare(self, batch: Batch) -> Nest:
        """Asks for what the log needs. Gives a copy of what a connector may then write to."""
        if self._draws and batch.seeds is None and batch.greedy_seeds is None:
            batch.greedy_seeds = fresh_seeds(batch.size)  # so that a replay can repeat the draws
        if self._knows_log_prob and "log_prob" not in batch.include:
            batch.include = (*batch.include, "log_prob")
        return nests.map_leaves(np.ndarray.copy, batch.observations)

    def decided(self, time_us: int, batch: Batch, raw: Nest, outcome: PolicyOutput) -> rows.Decided:
        return rows.Decided(
            time_us,
            batch.size,
            batch.request_ids,
            batch.keys,
            batch.agents,
            raw,
            batch.prev_rewards,
            batch.seeds is not None,
            batch.greedy_seeds if batch.seeds is None else batch.seeds,
            outcome.included.get("log_prob"),
            outcome.actions,
            outcome.module_actions,
            outcome.own_actions,
            outcome.interventions,
            batch.splits,
            batch.tags,
            batch.prev_actions,
            None if batch.memory is None else batch.memory["step"].copy(),
            self._id,
        )

    def decided_bytes(self, batch: Batch) -> int:
        size = self._batch_bytes + batch.size * self._row_bytes
        if batch.keys:
            size += _key_bytes(batch.keys)
        if self._id and batch.agents:  # the caller named them
            size += sum(map(len, batch.agents)) * _BYTES_PER_CHARACTER + batch.size * _ROW_BYTES
        if batch.splits:
            size += sum(len(split.text) for split in batch.splits if split)
        if batch.tags:
            size += _tag_bytes(batch.tags)
        if batch.prev_actions:
            size += batch.size * self._action_bytes
        return size

    def reward_bytes(self, row: rows.Rewarded) -> int:
        size = _BATCH_BYTES + (len(row.episode_id) + len(row.agent_id or "")) * _BYTES_PER_CHARACTER
        if row.observation is not None:
            size += self._final_bytes
        if row.info:
            size += len(row.info) * _ENTRY_BYTES + sum(map(len, row.info)) * _BYTES_PER_CHARACTER
        if row.applied_action is not None:
            size += self._action_bytes
        return size


def _content(kind: str, origin: LoggedPolicy, entries: list[Any]) -> bytes:
    if kind == REFUSALS:
        return files.encode(kind, origin, rows.refusal_columns(entries, origin.policy))
    columns_of: Any = rows.decision_columns if kind == DECISIONS else rows.reward_columns
    if not origin.modules:
        return files.encode(kind, origin, columns_of(entries, origin))
    by_module = defaultdict(list)
    for entry in entries:
        by_module[entry.module_id].append(entry)
    columns = {name: columns_of(own, origin.modules[name]) for name, own in by_module.items()}
    return files.encode_modules(kind, origin, columns)


def _key_bytes(keys: Sequence[StepKey | None]) -> int:
    characters = sum(len(key[0] or "") + len(key[2] or "") for key in keys if key)
    return len(keys) * _KEY_BYTES + characters * _BYTES_PER_CHARACTER


def _tag_bytes(rows: Sequence[Tags | None]) -> int:
    """Rows share their objects, but each has its own text once it is a column."""
    shared = sum(len(tags.pairs) for tags in set(rows) if tags) * _ENTRY_BYTES
    return shared + sum([tags.characters for tags in rows if tags]) * _BYTES_PER_CHARACTER


def _bytes(space: Space) -> tuple[int, int]:
    """What a batch of its members takes whatever its size, and what each row adds."""
    leaves = nests.leaves(spaces.examples(space, 1))
    return len(leaves) * _ARRAY_BYTES, sum(leaf.nbytes for leaf in leaves)

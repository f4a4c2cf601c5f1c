"""One replica's side of the log. An answer only ever waits for an append to a list."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.decisions import files, rows
from policyserve.decisions.fields import filter_moments
from policyserve.decisions.files import COLUMNS, DECISIONS, REFUSALS, REWARDS, LoggedPolicy
from policyserve.decisions.outbox import Outbox, PendingFile
from policyserve.decisions.rescue import logger
from policyserve.errors import summarize
from policyserve.nests import Nest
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
        self._origin = LoggedPolicy(
            policy_id,
            function.version,
            function.observation_space,
            function.action_space,
            bounds_of(function.action_transforms),
            moments=filter_moments(function),
        )
        self._flush_s, self._queue_bytes, self._on_change = flush_s, queue_bytes, on_change
        self._file_bytes = min(queue_bytes // 4, _LARGEST_FILE_BYTES)
        self._knows_log_prob = "log_prob" in function.includes
        observation, action = _bytes(function.observation_space), _bytes(function.action_space)
        self._final_bytes, self._action_bytes = sum(observation), sum(action)
        self._batch_bytes = _BATCH_BYTES + observation[0] + 3 * action[0]
        self._row_bytes = _ROW_BYTES + observation[1] + 3 * action[1]
        self._held: dict[str, list[Any]] = {kind: [] for kind in COLUMNS}
        self._held_bytes = 0
        self._lock, self._due = threading.Lock(), threading.Event()
        self._closed = False
        self._outbox = Outbox(uri, self._count_done)
        self._thread = threading.Thread(target=self._run, name="log encoder", daemon=True)
        self._thread.start()

    def decide(self, batch: Batch) -> PolicyOutput:
        """Calls the policy function, and logs what it did."""
        raw = nests.map_leaves(np.ndarray.copy, batch.observations)  # a connector may write to it
        if self._function.random_when_greedy and batch.seeds is None and batch.greedy_seeds is None:
            batch.greedy_seeds = fresh_seeds(batch.size)  # so that a replay can repeat the draws
        asked = batch.include
        if self._knows_log_prob and "log_prob" not in asked:
            batch.include = (*asked, "log_prob")
        try:
            outcome = self._function(batch)
        finally:
            batch.include = asked
        log_probs = outcome.included.get("log_prob")
        if "log_prob" not in asked:
            outcome.included.pop("log_prob", None)
        size = self._batch_bytes + batch.size * self._row_bytes
        if batch.keys:
            size += _key_bytes(batch.keys)
        if batch.splits:
            size += sum(len(split.text) for split in batch.splits if split)
        if batch.tags:
            size += _tag_bytes(batch.tags)
        if batch.prev_actions:
            size += batch.size * self._action_bytes
        decided = rows.Decided(
            time.time_ns() // 1000,
            batch.size,
            batch.request_ids,
            batch.keys,
            batch.agents,
            raw,
            batch.prev_rewards,
            batch.seeds is not None,
            batch.greedy_seeds if batch.seeds is None else batch.seeds,
            log_probs,
            outcome.actions,
            outcome.module_actions,
            outcome.own_actions,
            outcome.interventions,
            batch.splits,
            batch.tags,
            batch.prev_actions,
            None if batch.memory is None else batch.memory["step"].copy(),
        )
        self._hold(DECISIONS, decided, batch.size, size)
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
        self._hold(REFUSALS, refused, len(keys), size + _tag_bytes(tags))

    def reward(
        self,
        request_id: str,
        episode_id: str,
        step: int,
        agent_id: str | None,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        observation: Nest = None,
        info: dict[str, float] | None = None,
        applied_action: Nest = None,
    ) -> bool:
        """Whether there was room. The final observation and the action are batches of one row."""
        size = _BATCH_BYTES + (len(episode_id) + len(agent_id or "")) * _BYTES_PER_CHARACTER
        if observation is not None:
            size += self._final_bytes
        if info:
            size += len(info) * _ENTRY_BYTES + sum(map(len, info)) * _BYTES_PER_CHARACTER
        if applied_action is not None:
            size += self._action_bytes
        key, ending = (episode_id, step, agent_id), (terminated, truncated, observation)
        row = rows.Rewarded(
            time.time_ns() // 1000, request_id, *key, reward, *ending, info, applied_action
        )
        return self._hold(REWARDS, row, 1, size)

    def close(self) -> None:
        """Returns once every row is stored, or has been left in the rescue folder."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._due.set()
            self._thread.join()
            self._outbox.close()

    def _hold(self, kind: str, entry: Any, count: int, size: int) -> bool:
        room = self._queue_bytes // 2 if kind == REFUSALS else self._queue_bytes
        with self._lock:
            if not self._held[kind]:  # a file of a few rows is larger than they were
                size += min(_FOOTER_BYTES, self._file_bytes // 2)
            if self._closed or self.queued_bytes + size > room:
                self._drop(kind, count)
                return False
            self._held[kind].append(entry)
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
            if kind == DECISIONS:
                columns = rows.decision_columns(entries, self._origin)
            elif kind == REFUSALS:
                columns = rows.refusal_columns(entries, self._origin.policy)
            else:
                columns = rows.reward_columns(entries, self._origin)
            content = files.encode(kind, self._origin, columns)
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

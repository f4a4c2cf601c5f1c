"""`log dataset`: a policy's whole episodes, in the forms that `rollout` writes."""

import json
import tempfile
import uuid
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from policyserve import nests
from policyserve.decisions.columns import from_column
from policyserve.decisions.files import DECISIONS, LogFile, LoggedPolicy
from policyserve.decisions.reading.join import (
    FAULTS,
    WHOLE,
    JoinedEpisodes,
    describe_faults,
    joined_parts,
)
from policyserve.decisions.reading.layouts import Layouts
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.errors import InputError, StorageError
from policyserve.jobs.store.folder import DATASET_FOLDERS, EPISODES, SPEC, module_folder, shard_file
from policyserve.nests import Array, Nest
from policyserve.policy.unsquashing import EVERY_AGENT, to_module_actions
from policyserve.process.progress import reporting
from policyserve.rollouts.datasets import VERSION_STAMP
from policyserve.rollouts.datasets.columns import write_columns
from policyserve.rollouts.datasets.rllib_episodes import write_episodes
from policyserve.rollouts.step_log import CHUNK_BYTES, StepLog
from policyserve.spaces import same_layout
from policyserve.storage import Location

_SUMMARY = "dataset.json"
_DECISION_COLUMNS = ("observation", "action", "module_action", "log_prob")


def log_dataset(
    uri: Uri,
    policy: str,
    out: Uri,
    *,
    format: Literal["columns", "episodes"] = "columns",
    since: Since = None,
    where: Where = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Write the whole episodes that one policy played in service, for offline training.

    Returns:
        The folder as `dataset`, the counts of `episodes` and `steps`, and those that were
        `left_out`, by reason.
    """
    if format not in ("columns", "episodes"):
        raise InputError(f"format: expected columns or episodes, received {format!r}.")
    root = Location.parse(out)
    if taken := root.listing().keys() & {_SUMMARY, SPEC, EPISODES, *DATASET_FOLDERS.values()}:
        raise InputError(
            f"{root} already holds {min(taken)}. It was left as it is: choose another --out."
        )
    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        writer = _Writer(root, format, log.newest(policy, "policy"))
        root.check_writable()
        try:
            for episodes in joined_parts(log, writer.columns_to_read, writer.layouts.apart):
                writer.add(episodes)
            return writer.finish(log.skipped)
        except BaseException:
            writer.undo()
            raise


class _Writer:
    """Where the ID has served several envs in turn, it takes the latest.

    As for `rollout`, each of several modules gets a subfolder.
    """

    def __init__(self, root: Location, format: str, latest: LoggedPolicy) -> None:
        self._root, self._format, self._latest = root, format, latest
        self._folder = root / DATASET_FOLDERS[format]
        self.layouts, self._modules = Layouts(), latest.each_module()
        self._id = uuid.uuid4().hex
        self._written: list[Location] = []
        self._episodes = self._steps = self._overridden = self._shards = self._unnamed = 0
        self._left_out: Counter[str] = Counter()

    def columns_to_read(self, file: LogFile) -> tuple[str, ...]:
        if file.kind == DECISIONS:
            return _DECISION_COLUMNS if any(_is_of(file.origin, it) for it in self._modules) else ()
        columns = "observation", "applied_action"
        return tuple(
            it
            for it in columns
            if any(same_layout(file.origin.space_of(it), own.space_of(it)) for own in self._modules)
        )

    def add(self, episodes: JoinedEpisodes) -> None:
        named = episodes.of(lambda origin: origin.policy == self._latest.policy)
        own = episodes.of(self._takes)
        written = sum(self._add_module(self.layouts.of(episodes, it), it) for it in self._modules)
        self._left_out.update(episodes.count_faults(own))
        self._left_out["other_spaces"] += int((named & (~own | (episodes.fault == WHOLE))).sum())
        self._left_out["other_spaces"] -= written
        ours = np.array([origin.policy == self._latest.policy for origin in episodes.origins])
        self._unnamed += int(ours[episodes.numbers("origin", 0)[episodes.unnamed]].sum())

    def finish(self, skipped: list[str]) -> dict[str, Any]:
        left_out = {name: self._left_out[name] for name in FAULTS}
        if not self._episodes:
            raise InputError(
                f"The log has no whole episode of {self._latest.policy}. It has "
                f"{describe_faults(left_out) or 'no others'}, and {self._unnamed:,} decisions "
                "that lack an episode_id or a step. An episode needs a reward for every step "
                "from 0, the last with terminated or truncated."
            )
        summary = {
            "policy": self._latest.policy,
            "dataset": str(self._folder),
            "episodes": self._episodes,
            "steps": self._steps,
            "overridden_steps": self._overridden,
            "left_out": left_out | {"other_spaces": self._left_out["other_spaces"]},
            "unnamed_decisions": self._unnamed,
            "skipped_files": skipped,
        }
        self._store(self._root / _SUMMARY, json.dumps({"format_version": 1} | summary).encode())
        return summary

    def undo(self) -> None:
        """Half a dataset would train as well as a whole one, and nobody would know."""
        with suppress(StorageError):
            for file in self._written:
                file.remove()
        folders = *map(self._folder_of, self._modules), self._folder, self._root / EPISODES
        for folder in () if self._root.scheme else folders:
            with suppress(OSError):
                Path(folder.path).rmdir()

    def _takes(self, origin: LoggedPolicy) -> bool:
        return origin.policy == self._latest.policy and origin.plays_like(self._latest)

    def _add_module(self, episodes: JoinedEpisodes, module: LoggedPolicy) -> int:
        """Gives how many episodes it wrote."""
        whole = episodes.of(lambda origin: _is_of(origin, module)) & (episodes.fault == WHOLE)
        whole &= episodes.of(self._takes)
        if whole.any():  # its end may have been posted to a policy of another env
            seen = np.asarray(episodes.table["observation"].is_valid())
            whole[whole] = seen[episodes.closing[whole]]
        if episodes.overridden.any():  # and so may an applied action
            lost = episodes.overridden.copy()
            if "applied_action" in episodes.table.column_names:
                lost &= np.asarray(episodes.table["applied_action"].is_null())[episodes.rewards]
            whole[episodes.episode[lost]] = False
        if whole.any():
            self._write(episodes, module, whole)
        return int(whole.sum())

    def _write(self, episodes: JoinedEpisodes, module: LoggedPolicy, whole: Array) -> None:
        # A caller may have asked for one more action after the end, which nobody took.
        left = episodes.length[episodes.episode] - episodes.step
        taken = whole[episodes.episode] & (left > 0)
        last, ends = left[taken] == 1, episodes.closing[episodes.episode[taken]]
        table = episodes.table
        decided, rewarded = episodes.decisions[taken], episodes.rewards[taken]
        numbers = self._episodes + np.arange(whole.sum())
        agents = table["agent_id"].take(decided)
        outcomes = {
            "rewards": episodes.earned[taken],
            "terminateds": last & episodes.numbers("terminated", False)[ends],
            "truncateds": last & episodes.numbers("truncated", False)[ends],
        }
        counts = {"eps_id": np.repeat(numbers, episodes.length[whole]), "t": episodes.step[taken]}
        if episodes.by_team[whole].all():
            counts["env_t"] = episodes.env_step[taken]
        index = {
            "policy": pa.repeat(self._latest.policy, len(numbers)),
            "eps_id": numbers,
            "episode_id": table["episode_id"].take(decided[last]),
            "agent_id": agents.filter(last),
            **({"module_id": [module.module_id] * len(numbers)} if module.module_id else {}),
            "version": np.array([o.version for o in episodes.origins])[episodes.origin[whole]],
            "return": episodes.total[whole],
            "length": episodes.length[whole],
            "ending": np.where(outcomes["terminateds"][last], "terminated", "truncated"),
        }
        overridden = episodes.overridden[taken]
        following = np.where(last, ends, np.roll(decided, -1))
        names = agents.fill_null("").to_pylist() if agents.null_count < len(agents) else None
        at_once = 1 + CHUNK_BYTES * len(table) // (4 * table.nbytes)
        name = shard_file(self._shards)
        with tempfile.TemporaryDirectory() as folder, closing(StepLog()) as steps:
            for start in range(0, len(decided), at_once):
                at = slice(start, start + at_once)
                columns = _step_columns(
                    table, module, decided[at], following[at], nests.take(outcomes, at)
                )
                if len(places := np.flatnonzero(overridden[at])):
                    _apply(episodes, columns, places, decided[at][places], rewarded[at][places])
                steps.append(nests.take(counts, at) | columns, names and names[at])
            draft = Path(folder, name)
            if self._format == "columns":
                write_columns(steps, draft)
            else:
                write_episodes(steps, draft, module.module_id or module.policy, self._id)
            self._store(self._folder_of(module) / name, draft)
            pq.write_table(pa.table(index, metadata=VERSION_STAMP), draft, compression="zstd")
            self._store(self._root / EPISODES / name, draft)
        self._shards += 1
        self._episodes += len(numbers)
        self._steps += len(decided)
        self._overridden += int(overridden.sum())

    def _folder_of(self, module: LoggedPolicy) -> Location:
        return self._folder / module_folder(module.module_id) if module.module_id else self._folder

    def _store(self, file: Location, content: bytes | Path) -> None:
        self._written.append(file)
        file.write_bytes(content)


def _is_of(origin: LoggedPolicy, module: LoggedPolicy) -> bool:
    is_named = (origin.policy, origin.module_id) == (module.policy, module.module_id)
    return is_named and origin.fits(module)


def _step_columns(
    table: pa.Table, module: LoggedPolicy, decided: Array, following: Array, outcomes: Nest
) -> dict[str, Nest]:
    """Each step's rows of the table. `following` are those with its next observation."""

    def members(column: str, rows: Array) -> Nest:
        return from_column(table[column].take(rows), module.space_of(column))

    return {
        "obs": members("observation", decided),
        "actions": members("module_action", decided),
        "actions_for_env": members("action", decided),
        "action_logp": np.asarray(table["log_prob"].take(decided)),  # NaN where it cannot tell
        "rewards": outcomes["rewards"],
        "new_obs": members("observation", following),
        "terminateds": outcomes["terminateds"],
        "truncateds": outcomes["truncateds"],
    }


def _apply(
    episodes: JoinedEpisodes,
    columns: dict[str, Nest],
    places: Array,
    decided: Array,
    rewarded: Array,
) -> None:
    """Puts the applied actions at those places of the steps' columns. Nobody knows their odds."""

    def put(name: str, rows: Array, values: Nest) -> None:
        def replaced(leaf: Array, new: Array) -> Array:
            leaf = leaf.copy()
            leaf[rows] = new
            return leaf

        columns[name] = nests.map_leaves(replaced, columns[name], values)

    table, origins = episodes.table, episodes.numbers("origin", 0)[decided]
    for number in np.unique(origins):
        origin, own = episodes.origins[number], origins == number
        applied = from_column(table["applied_action"].take(rewarded[own]), origin.action_space)
        bounds = origin.unsquashes_to
        if bounds is None:  # RLlib's default
            bounds = {EVERY_AGENT: origin.action_space}
        agents = table["agent_id"].take(decided[own]).to_pylist()
        put("actions_for_env", places[own], applied)
        put("actions", places[own], to_module_actions(bounds, applied, agents))
    put("action_logp", places, np.nan)

"""Play one shard and store it. The same code runs in process, on Ray and on the server."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from policyserve import envs
from policyserve.envs import global_rng
from policyserve.errors import JobError, summarize
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.planning import naming_scenario
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import (
    DATASET_FOLDERS,
    EPISODES,
    JobFolder,
    module_folder,
    shard_file,
)
from policyserve.policy.fingerprint import fingerprint
from policyserve.rollouts.datasets.columns import write_columns
from policyserve.rollouts.datasets.minari_episodes import DATASET_ID, write_minari
from policyserve.rollouts.datasets.rllib_episodes import write_episodes
from policyserve.rollouts.envs.pool import EnvPool
from policyserve.rollouts.envs.watchdog import watched
from policyserve.rollouts.episodes import EpisodeResult
from policyserve.rollouts.players.baselines import check_rules
from policyserve.rollouts.players.lineup import Lineup, PolicyActor
from policyserve.rollouts.playing import make_alike
from policyserve.rollouts.step_log import StepLog
from policyserve.storage import Location

MINARI_DATA = f"{DATASET_FOLDERS['minari']}/{DATASET_ID}/data"

_MOST_TRACES = 96


@dataclass(frozen=True)
class ShardReport:
    steps: int
    stored_bytes: int
    uncommitted: bytes | None
    """The episodes' rows, where the driver is to store them. Evaluating needs no shared storage."""


STORED_BY_ANOTHER = ShardReport(0, 0, None)


class ShardPlayer:
    def __init__(self, job: LoadedJob, spec: JobSpec, folder: JobFolder) -> None:
        if differences := spec.differences(job.requested):
            raise JobError(
                f"The job was planned with {'; '.join(differences)}, as this worker has it. "
                "A source changed during the job: restore it, or start a new job."
            )
        self._job, self._spec, self._folder = job, spec, folder
        self._scenario = spec.scenario_of(0)
        self._pool = EnvPool(job.sampled(self._scenario))
        self._actors: Mapping[str, PolicyActor] = {}

    def play(
        self,
        shard: int,
        on_episode: Callable[[EpisodeResult], None] = lambda _: None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> ShardReport:
        if (scenario := self._spec.scenario_of(shard)) != self._scenario:
            self.close()  # first, since envs of two configs may share a port or a global
            self._scenario, self._pool = scenario, EnvPool(self._job.sampled(scenario))
        spec, pool = self._spec, self._pool
        logs: dict[str, StepLog] = {}

        def work() -> list[list[EpisodeResult]]:
            try:
                (make_alike if spec.repeatable else EnvPool.grow)(pool, 1)
                lineups = self._job.lineups(pool.envs[0])
                self._actors = lineups[0].actors
                played = [self._play_lineup(pool, it, shard, logs, on_episode) for it in lineups]
                check_rules(lineups)
                if pool.simulated:  # the next shard gets new ones, and there may be none
                    pool.finish()
                return played
            except BaseException:
                pool.close()
                raise

        try:
            with naming_scenario(self._job, scenario), global_rng.preserved():
                played = watched(work, pool, self._job.settings["step_timeout"], should_stop)
            files = self._store(shard, logs) if spec.record else []
        except BaseException as error:
            # A thread that hangs may hold the old one.
            self._pool = EnvPool(self._job.sampled(scenario))
            if isinstance(error, OSError):
                raise JobError(
                    f"Cannot keep steps in the temporary folder {tempfile.tempdir or ''} "
                    f"({summarize(error)}). Free some space there, or set TMPDIR."
                ) from error
            raise
        finally:
            for log in list(logs.values()):
                log.close()
        if files is None:
            return STORED_BY_ANOTHER
        encoded = episode_table.encode_shard(spec, shard, played, files, self._job.env_code)
        steps = sum(episode.length for episodes in played for episode in episodes)
        if spec.record:
            episode_table.commit_shard(self._folder, shard, encoded)
        size = sum(file.size for file in files) + len(encoded)
        return ShardReport(steps, size, None if spec.record else encoded)

    def close(self) -> None:
        if self._pool.envs:
            watched(self._pool.close, self._pool, self._job.settings["step_timeout"])

    def _play_lineup(
        self,
        pool: EnvPool,
        lineup: Lineup,
        shard: int,
        logs: dict[str, StepLog],
        on_episode: Callable[[EpisodeResult], None],
    ) -> list[EpisodeResult]:
        spec, indices = self._spec, self._spec.episodes_of(shard)
        episodes: list[EpisodeResult] = []
        traced = indices[0] == 0 and len(spec.matches) * len(spec.scenario_names) <= _MOST_TRACES

        def note(episode: EpisodeResult) -> None:
            episodes.append(episode)
            on_episode(episode)

        def play(width: int) -> None:
            self._job.play(
                lineup,
                pool,
                indices=indices,
                max_steps=spec.step_cap_in(self._scenario),
                width=width,
                on_episode=note,
                logs=logs if spec.record else None,
                traced=traced,
            )

        if not spec.repeatable:
            # New envs would each start their own sequence of episodes from the top.
            pool.grow(1)
            play(1)
            return episodes
        width = min(spec.side_by_side, len(indices))
        make_alike(pool, width)
        before = global_rng.snapshot()
        play(width)
        if width > 1 and global_rng.snapshot() != before:
            # The env draws from a global generator too seldom for the probe to have seen it.
            episodes.clear()
            while logs:
                logs.popitem()[1].close()
            play(1)
        if not (pool.simulated or all(map(envs.forgets_at_reset, pool.envs))):
            pool.close()  # so that no shard depends on which ones its worker played before
        return episodes

    def _store(self, shard: int, logs: dict[str, StepLog]) -> list[episode_table.DataFile] | None:
        """None if another driver's worker has stored the shard meanwhile."""
        with tempfile.TemporaryDirectory(prefix="policyserve-") as scratch:
            for module, log in logs.items():
                self._write(Path(scratch), shard, module, log)
            paths = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
            files = [
                episode_table.DataFile(
                    path.relative_to(scratch).as_posix(),
                    path.stat().st_size,
                    Location.parse(path).checksum(),
                )
                for path in paths
            ]
            self._check_folder()
            if episode_table.is_stored(self._folder, self._spec, shard):
                return None
            for file, path in zip(files, paths, strict=True):
                self._folder.write(file.name, path)
            return files

    def _write(self, scratch: Path, shard: int, module: str, log: StepLog) -> None:
        spec, actors = self._spec, self._actors
        assert spec.record is not None
        if spec.record == "minari":
            write_minari(log, scratch / MINARI_DATA, actors[module])
            return
        folder = scratch / DATASET_FOLDERS[spec.record]
        if spec.multi_agent and len(actors) > 1:
            folder /= module_folder(module)
        if self._scenario is not None:  # Parquet readers make a column of such a folder's name
            folder /= f"scenario={quote(self._scenario, safe='')}"
        folder.mkdir(parents=True)
        if spec.record == "columns":
            write_columns(log, folder / shard_file(shard))
        else:
            played = [spec.policies[0].version, dict(spec.env), spec.seed, spec.explore]
            played += [it.config_hash for it in spec.scenarios if it.name == self._scenario]
            dataset_id = fingerprint(played + [it.version for it in spec.opponents.values()])
            write_episodes(log, folder / shard_file(shard), module, dataset_id)

    def _check_folder(self) -> None:
        held = self._folder.spec()
        if held is None:
            raise JobError(
                f"A worker finds no job in {self._folder}. If it runs on another machine, use "
                "s3://, gs:// or a folder that every node mounts."
            )
        if held.differences(self._spec) or held.shards != self._spec.shards:
            raise JobError(f"Another job has taken {self._folder}. Choose another --out.")


def plays_the_same(job: LoadedJob, spec: JobSpec, folder: JobFolder, shards: Iterable[int]) -> bool:
    """It stores nothing, and stops at the first shard that differs."""
    unrecorded = replace(job, settings={**job.settings, "record": None})
    columns = ["return", "length", *(episode_table.info_column(it.name) for it in spec.measures)]
    with closing(
        ShardPlayer(unrecorded, spec.model_copy(update={"record": None}), folder)
    ) as player:
        for shard in shards:
            both = player.play(shard).uncommitted, folder.read(f"{EPISODES}/{shard_file(shard)}")
            now, then = (pq.read_table(pa.BufferReader(it), columns=columns) for it in both)
            for name in columns:
                pair = now[name].to_numpy(), then[name].to_numpy()
                if not np.allclose(*pair, rtol=1e-6, atol=1e-12, equal_nan=True):
                    return False
    return True

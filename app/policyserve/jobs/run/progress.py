"""Count how far a job is, and how fast it goes."""

import time
from datetime import timedelta

from policyserve.jobs.run.shards import ShardReport
from policyserve.jobs.spec import JobSpec
from policyserve.process.progress import Report
from policyserve.rollouts.episodes import EpisodeResult


class JobProgress:
    def __init__(self, spec: JobSpec, missing: list[int]) -> None:
        self._sizes = [len(spec.matches) * (stop - start) for start, stop in spec.shards]
        self._wanted = sum(self._sizes[shard] for shard in missing)
        self._total = sum(self._sizes)
        self._episodes = self._steps = self._playing = self._playing_steps = 0

    def start(self, report: Report) -> None:
        """Once the workers are up, so that their start does not count against the speed."""
        self._report, self._started = report, time.monotonic()
        self._show()

    def begin_shard(self) -> None:
        """In process, episodes are counted as they end; a shard that fails takes them back."""
        self._playing = self._playing_steps = 0

    def on_episode(self, episode: EpisodeResult) -> None:
        self._playing += 1
        self._playing_steps += episode.length
        self._show()

    def on_shard(self, shard: int, report: ShardReport) -> None:
        self.begin_shard()
        self._episodes += self._sizes[shard]
        self._steps += report.steps
        self._show()

    def _show(self) -> None:
        what, played = "episodes", min(self._episodes + self._playing, self._wanted)
        if played:
            elapsed = time.monotonic() - self._started
            left = timedelta(seconds=round(elapsed / played * (self._wanted - played)))
            what += f", {(self._steps + self._playing_steps) / elapsed:,.0f} steps/s, {left} left"
        self._report(what, self._total - self._wanted + played, self._total)

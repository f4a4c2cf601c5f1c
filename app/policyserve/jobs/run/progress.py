"""Show how far a job is, on standard error."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from policyserve.jobs.run.shards import ShardReport
from policyserve.jobs.spec import JobSpec
from policyserve.rollouts.episodes import Episode

_LOG_PERIOD_S = 10.0


class JobProgress:
    """A bar on a terminal; a line now and then anywhere else."""

    def __init__(self, spec: JobSpec, missing: list[int], shown: bool) -> None:
        self._sizes = [len(spec.matches) * (stop - start) for start, stop in spec.shards]
        self._total = sum(self._sizes)
        self._earlier = self._total - sum(self._sizes[shard] for shard in missing)
        self._episodes = self._steps = 0
        self._playing = self._playing_steps = 0
        self._shown = shown
        self._started = self._logged = time.monotonic()
        console = Console(stderr=True)
        self._live = shown and console.is_terminal
        columns = BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, disable=not self._live)
        self._task = self._bar.add_task(
            self._describe(), total=self._total, completed=self._earlier
        )

    def __enter__(self) -> "JobProgress":
        self._started = self._logged = time.monotonic()
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._show(final=True)
        if self._live:
            self._bar.stop()

    def begin_shard(self) -> None:
        """In process, episodes are counted as they end; a shard that fails takes them back."""
        self._playing = self._playing_steps = 0

    def on_episode(self, episode: Episode) -> None:
        self._playing += 1
        self._playing_steps += episode.length
        self._show()

    def on_shard(self, shard: int, report: ShardReport) -> None:
        self.begin_shard()
        self._episodes += self._sizes[shard]
        self._steps += report.steps
        self._show()

    @property
    def _done(self) -> int:
        return min(self._earlier + self._episodes + self._playing, self._total)

    def _show(self, final: bool = False) -> None:
        now = time.monotonic()
        if self._shown and (final or now - self._logged >= (0.1 if self._live else _LOG_PERIOD_S)):
            self._logged = now
            if self._live:
                self._bar.update(self._task, completed=self._done, description=self._describe())
            else:
                print(self._describe(), file=sys.stderr, flush=True)

    def _describe(self) -> str:
        text, played = f"{self._done}/{self._total} episodes", self._done - self._earlier
        if not played:
            return text
        elapsed = time.monotonic() - self._started
        left = timedelta(seconds=round(elapsed / played * (self._total - self._done)))
        return f"{text}, {(self._steps + self._playing_steps) / elapsed:,.0f} steps/s, {left} left"

"""Clips of each policy's best and worst episodes, for the report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from policyserve.envs import global_rng
from policyserve.errors import PolicyServeError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.report.page import Clips, VideoClip
from policyserve.jobs.report.results import Result, Summary
from policyserve.jobs.spec import JobSpec
from policyserve.rollouts.clips import FilmingPool
from policyserve.rollouts.envs.watchdog import watched
from policyserve.rollouts.episodes import EpisodeResult
from policyserve.rollouts.playing import make_alike


def film_extremes(job: LoadedJob, spec: JobSpec, summary: Summary) -> Clips:
    """An env that cannot be filmed costs the job its clips, and adds a note to the summary."""
    clips: dict[int, list[VideoClip]] = {}
    try:
        for number, result in enumerate(summary["results"]):
            labels = {result["best_seeds"][0]: "Best"}
            labels.setdefault(result["worst_seeds"][0], "Worst")
            match = number % len(spec.matches)
            clips[number] = [_film(job, spec, match, result, *each) for each in labels.items()]
    except PolicyServeError as error:
        summary["notes"].append(f"No clips were made: {error}")
    return clips


def _film(
    job: LoadedJob, spec: JobSpec, match: int, result: Result, seed: int, label: str
) -> VideoClip:
    index, played = seed - spec.seed, list[EpisodeResult]()
    scenario = result.get("scenario")
    pool = FilmingPool(partial(job.sampled(scenario), rendering=True), result["lengths"][index])

    def work() -> bytes:
        try:
            make_alike(pool, 1)
            job.play(
                job.lineups(pool.envs[0])[match],
                pool,
                indices=range(index, index + 1),
                max_steps=spec.step_cap_in(scenario),
                width=1,
                on_episode=played.append,
            )
            return pool.clip()
        finally:
            pool.close()

    with global_rng.preserved(), _pygame_off_screen():
        webp = watched(work, pool, job.settings["step_timeout"])
    return VideoClip(label, seed, played[0].total_reward, webp)


@contextmanager
def _pygame_off_screen() -> Iterator[None]:
    """Otherwise it looks for a display and a sound card, and complains at length without them."""
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]

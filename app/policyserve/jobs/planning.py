"""From a loaded job to a spec. Whatever can be found wrong before any work is found here."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from policyserve import nests, spaces
from policyserve.envs import global_rng, redaction
from policyserve.errors import PolicyServeError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.report import caveats
from policyserve.jobs.spec import DEFAULT_MAX_STEPS, MOST_SIDE_BY_SIDE, JobSpec, plan_shards
from policyserve.rollouts.datasets import minari_episodes
from policyserve.rollouts.env_probe import Findings, TapingPool, probe
from policyserve.rollouts.envs.watchdog import watched
from policyserve.rollouts.measures import InfoKeys
from policyserve.rollouts.players.lineup import Lineup
from policyserve.rollouts.playing import make_alike

T = TypeVar("T")

_SIDE_BY_SIDE_BYTES = 2**18
"""Large observations gain little from batching, and their envs tend to be large too."""
_EPISODES_A_START = 8
_MOST_SUB_ENVS = 256
_MOST_SEARCHED = 256
_SEARCH_S = 20.0


def plan(job: LoadedJob, should_stop: Callable[[], bool] = lambda: False) -> JobSpec:
    settings, keys = job.settings, InfoKeys(job.settings["measures"])
    on_env = partial(_on_env, job, should_stop)
    found = {
        name: on_env(name, partial(_probe, job, keys)) for name in job.requested.scenario_names
    }
    findings, lineup = next(iter(found.values()))
    step_caps = {
        name: settings["max_steps"] or each.own_step_limit or DEFAULT_MAX_STEPS
        for name, (each, _) in found.items()
    }
    width = 1
    if all(each.side_by_side for each, _ in found.values()):
        width = _most_envs(job) or _width_for(lineup)
    sub_envs = job.rules.sub_envs if any(each.sub_envs_differ for each, _ in found.values()) else 1
    if sub_envs > 1:
        width = max(1, min(width, _MOST_SUB_ENVS // sub_envs))
    for name in step_caps:
        if keys.missing:
            on_env(name, partial(_search, job, keys, step_caps[name], width))
    keys.check_found()
    minari = None
    if settings["record"] == "minari":
        minari_episodes.check_minari_can_hold(findings.multi_agent, max(step_caps.values()))
        minari = minari_episodes.describe_for_minari(lineup.actors[lineup.sole_module()])
    scenarios = [
        it.model_copy(update={"step_cap": step_caps[it.name]}) for it in job.requested.scenarios
    ]
    notes = job.notes(findings.multi_agent) + [caveats.WHOLE_GAMES] * findings.whole_games
    notes += caveats.of_the_sampler(job.rules, sub_envs)
    return JobSpec(
        **dict(job.requested.model_copy(update={"scenarios": scenarios})),
        step_cap=max(step_caps.values()),
        multi_agent=findings.multi_agent,
        repeatable=all(each.repeatable for each, _ in found.values()),
        side_by_side=width,
        shards=_shards(job, width, [each for each, _ in found.values()]) * len(found),
        most_workers=1 if job.simulators and job.simulators.is_one_env else None,
        minari=minari,
        rules=job.rules,
        notes=notes,
    )


def _shards(job: LoadedJob, width: int, findings: list[Findings]) -> list[tuple[int, int]]:
    episodes = int(job.settings["episodes"])
    if not job.simulators:
        return plan_shards(episodes, width)
    if any(each.starts_over for each in findings):  # a second shard would repeat the first
        return [(0, episodes)]
    # Each shard starts its simulators anew, and should keep busy as many as were asked for.
    most = episodes // width if job.settings["envs_per_worker"] else episodes
    return plan_shards(episodes, _EPISODES_A_START * width, most)


@contextmanager
def naming_scenario(job: LoadedJob, scenario: str | None) -> Iterator[None]:
    """An error names its scenario, and none of the env's secrets."""
    try:
        with redaction.hiding(job.confidential(scenario)):
            yield
    except PolicyServeError as error:
        if scenario is None:
            raise
        raise type(error)(f"Scenario {scenario}: {error}") from error


def _on_env(
    job: LoadedJob,
    should_stop: Callable[[], bool],
    scenario: str | None,
    work: Callable[[TapingPool, list[Lineup]], T],
) -> T:
    pool = TapingPool(job.sampled(scenario))

    def run() -> T:
        with closing(pool):
            make_alike(pool, 1)
            return work(pool, job.lineups(pool.envs[0]))

    with naming_scenario(job, scenario), global_rng.preserved():
        return watched(run, pool, job.settings["step_timeout"], should_stop)


def _probe(
    job: LoadedJob, keys: InfoKeys, pool: TapingPool, lineups: list[Lineup]
) -> tuple[Findings, Lineup]:
    settings = job.settings
    findings = probe(
        lineups,
        pool,
        partial(job.play, pool=pool, info_keys=keys),
        range(settings["seed"], settings["seed"] + settings["episodes"]),
        max_steps=settings["max_steps"],
        only_one_env=_most_envs(job) == 1,
        rules=job.rules,
    )
    return findings, lineups[0]


def _search(
    job: LoadedJob, keys: InfoKeys, cap: int, width: int, pool: TapingPool, lineups: list[Lineup]
) -> None:
    """Plays the job's first episodes until each measure has appeared, since some are rare."""
    deadline = time.monotonic() + _SEARCH_S / len(job.requested.scenario_names)
    start, last = 0, min(job.settings["episodes"], _MOST_SEARCHED)
    while start < last and not (start and time.monotonic() > deadline):
        indices = range(start, start := min(2 * start + 1, last))
        make_alike(pool, count := min(width, len(indices)))
        for lineup in lineups:
            if not keys.missing:
                return
            job.play(lineup, pool, info_keys=keys, indices=indices, max_steps=cap, width=count)
        keys.episodes = max(keys.episodes, start)


def _most_envs(job: LoadedJob) -> int | None:
    asked, simulators = job.settings["envs_per_worker"], job.simulators
    if simulators and (simulators.is_one_env or not asked):
        return simulators.default_width
    return asked and int(asked)


def _width_for(lineup: Lineup) -> int:
    examples = [spaces.examples(actor.observation_space, 1) for actor in lineup.actors.values()]
    size = sum(leaf.nbytes for leaf in nests.leaves(examples))
    return int(np.clip(_SIDE_BY_SIDE_BYTES // max(size, 1), 1, MOST_SIDE_BY_SIDE))

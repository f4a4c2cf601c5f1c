"""Take up the job that a folder holds, unless its episodes are not those that it would play now."""

import logging
from contextlib import closing, suppress

from policyserve.envs import global_rng
from policyserve.envs.lives import WholeGame
from policyserve.errors import CheckError, EnvError, InputError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.run.staleness import plays_the_same, refuse_stale_results
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.episode_table import sound_shards
from policyserve.jobs.store.folder import FAILURE, SUMMARY, DamagedError, JobFolder
from policyserve.rollouts.envs import sub_envs
from policyserve.rollouts.envs.pool import EnvPool

logger = logging.getLogger("policyserve")


def take_up(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> JobSpec:
    if SUMMARY in folder.names() or _failed_its_check(folder):
        refuse_stale_results(job, spec, folder)
    _check_width(job, spec, folder)
    if spec.rules is None:
        _refuse_other_rules(job, spec, folder)
    return _from_first_release(job, spec, folder) if spec.notes is None else spec


def _failed_its_check(folder: JobFolder) -> bool:
    with suppress(DamagedError):
        return bool((folder.read_json(FAILURE) or {}).get("code") == CheckError.code)
    return False


def _check_width(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> None:
    """It is part of the plan: an env that shares state gives other episodes beside its like."""
    asked = job.settings["envs_per_worker"]
    if asked is not None and asked < spec.side_by_side:
        raise InputError(
            f"{folder} holds a job that steps up to {spec.side_by_side} envs side by side, and "
            f"--envs-per-worker asks for {asked}. It was left as it is: choose another --out."
        )
    if asked is not None and asked > spec.side_by_side:
        logger.warning(
            "The job in %s keeps its plan of %d envs a worker, though --envs-per-worker allows %d.",
            *(folder, spec.side_by_side, asked),
        )


def _refuse_other_rules(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> None:
    """Its release played by the new API stack's rules, and made every env as the local worker's."""
    horizon = job.rules.horizon
    ignored = "the horizon" if horizon and (spec.max_steps or horizon + 1) > horizon else None
    make = job.sampled(spec.scenario_of(0))
    if job.rules.sub_envs > 1:
        with suppress(EnvError), global_rng.preserved(), closing(EnvPool(make)) as pool:
            pool.grow(1)
            ignored = "the sub-envs" if sub_envs.differ(pool.envs[0]) else ignored
    if job.rules.old_stack and spec.multi_agent and spec.repeatable and not ignored:
        first = list(sound_shards(folder, spec))[:1]
        ignored = None if plays_the_same(job, spec, folder, first) else "the rules for agents"
    if ignored:
        raise InputError(
            f"{folder} holds a job of an earlier release, which played without {ignored} of "
            "training. It was left as it is: choose another --out."
        )


def _from_first_release(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> JobSpec:
    """Its spec has no notes, knows objects only by their type, and took a life for a game."""
    with suppress(EnvError), global_rng.preserved(), closing(EnvPool(job.make_env)) as pool:
        pool.grow(1)
        if isinstance(pool.envs[0], WholeGame):
            raise InputError(
                f"{folder} holds a job of an earlier release, whose episodes each last one life, "
                "not a whole game. It was left as it is: choose another --out."
            )
    notes = job.notes(spec.multi_agent)
    if unsure := spec.unsure_of(job.requested):
        notes.append(
            f"An earlier release began this job, and left objects such as paths out of its "
            f"{' and '.join(unsure)}. If any has changed since, choose another --out."
        )
    return spec.model_copy(update={"notes": notes})

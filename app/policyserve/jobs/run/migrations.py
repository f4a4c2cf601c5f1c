"""All that is special about a job folder that an earlier release began.

A field that its spec lacks takes its default. The two whose absence means something are `notes`,
which came with format 2, and `rules`, which came with format 3.
"""

from contextlib import closing, suppress

from gymnasium.spaces import Box

from policyserve import nests
from policyserve.envs import global_rng
from policyserve.envs.lives import WholeGame
from policyserve.errors import EnvError, InputError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.run.shards import plays_the_same
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.checks import Checked, Checks, read_checks
from policyserve.jobs.store.episode_table import sound_shards
from policyserve.jobs.store.folder import JobFolder
from policyserve.policy.unsquashing import is_squashed
from policyserve.rollouts.envs import sub_envs
from policyserve.rollouts.envs.pool import EnvPool
from policyserve.rollouts.players.baselines import Baseline
from policyserve.spaces import Space, structure

_NO_CHECK = Checked(checked=None, reason="An earlier release, which had no check, began this job.")


def upgraded(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> JobSpec:
    """Raises if the stored episodes were played otherwise than the rest would be."""
    if spec.rules is None:
        _refuse_other_rules(job, spec, folder)
        _refuse_other_scale(job, spec, folder)
    return _from_first_release(job, spec, folder) if spec.notes is None else spec


def can_be_checked(spec: JobSpec) -> bool:
    """Before format 3 another loop played the episodes, of which a check says nothing."""
    return spec.rules is not None


def checks_of(folder: JobFolder, spec: JobSpec) -> Checks:
    results = [[_NO_CHECK] * len(spec.policies)] * len(spec.scenario_names)
    return read_checks(folder) or Checks(env_code="", final=False, results=results)


def distinct_env_codes(codes: set[str]) -> set[str]:
    """Earlier releases stored only the part before the slash, which is no other version."""
    return codes - {code.partition("/")[0] for code in codes if "/" in code}


def is_same_env_code(stored: str, code: str) -> bool:
    return stored in (code, code.partition("/")[0])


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


def _refuse_other_scale(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> None:
    """Its release squashed a baseline's actions in every bounded Box of floats, and in no other."""

    def differs(part: Space) -> bool:
        was = isinstance(part, Box) and part.low.dtype.kind == "f" and part.is_bounded()
        return was != is_squashed(part)

    if spec.record in (None, "minari") or not isinstance(job.policies[0].lineup, Baseline):
        return
    make = job.sampled(spec.scenario_of(0))
    with suppress(EnvError), global_rng.preserved(), closing(EnvPool(make)) as pool:
        pool.grow(1)
        actors = job.lineups(pool.envs[0])[0].actors.values()
        if any(map(differs, nests.leaves([structure(it.action_space) for it in actors]))):
            raise InputError(
                f"{folder} holds a job of an earlier release, whose `actions` are not at the scale "
                "that RLlib learns from. It was left as it is: choose another --out."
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

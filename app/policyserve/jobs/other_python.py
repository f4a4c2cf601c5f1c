"""Open a job's source for `--python`: its env runs there, and its policy here."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import Found, find_best
from policyserve.envs import EnvSpec
from policyserve.errors import CheckError, CheckpointError, EnvError, PolicyServeError
from policyserve.jobs.loaded import CheckpointOrigin, LoadedPolicy
from policyserve.policy.fingerprint import fingerprint
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.comparison import compare
from policyserve.verification.findings import explain_failure
from policyserve.verification.helper import plain
from policyserve.verification.interpreter import release_in
from policyserve.verification.owners_envs import OwnersEnvs
from policyserve.verification.owners_run import OwnersRun
from policyserve.verification.references import RecordingOptions, is_same_release

Build = Callable[[Checkpoint], Lineup]

_TRACED = RecordingOptions(seeds=[0, 1, 2], max_steps=200, module_id=None, every_module=True)


def open_there(
    name: str | None, source: Any, options: SourceOptions, program: str, build: Build, check: bool
) -> LoadedPolicy:
    """Its own RLlib is asked first if it is to check the score, and otherwise only at need."""
    found, here = find_best(source, options), None
    with suppress(CheckpointError):
        here = found.open(replace(options, imports=()))
    release = None if here and here.is_bundle else release_in(program)
    wrote_it = bool(release and here and is_same_release(release, here.ray_version))
    ways = [(_by_itself, wrote_it), *[(_with_its_rllib, True)] * bool(release)]
    failures: list[PolicyServeError] = []
    for way, can_play in reversed(ways) if wrote_it and check else ways:
        try:
            checkpoint, lineup = way(found, options, program, build)
            as_read = here if here and here.trained_env.name else checkpoint
            return _loaded(name, checkpoint, as_read, lineup, options, program, can_play)
        except (CheckpointError, EnvError) as error:
            failures.append(error)
    raise failures[0 if wrote_it and check else -1]


def with_env_there(policy: LoadedPolicy, options: SourceOptions, program: str) -> LoadedPolicy:
    """For one that has been opened here, and whose env that Python makes by name."""
    there = OwnersEnvs(program=program, env=policy.env, options=options, checkpoint=None)
    return replace(policy, owners_envs=there)


def _by_itself(
    found: Found, options: SourceOptions, program: str, build: Build
) -> tuple[Checkpoint, Lineup]:
    """The imports are for that Python, and are tried here only if the policy needs them."""
    try:
        checkpoint = found.open(replace(options, imports=()))
        return checkpoint, build(checkpoint)
    except CheckpointError as error:
        with suppress(PolicyServeError):
            if options.imports and not release_in(program):
                checkpoint = found.open(options)
                return checkpoint, build(checkpoint)
        raise error


def _with_its_rllib(
    found: Found, options: SourceOptions, program: str, build: Build
) -> tuple[Checkpoint, Lineup]:
    """As policyserve reads it if that repeats RLlib's actions, and otherwise as it was traced."""
    run = OwnersRun(program, found.folder, options, _TRACED)

    def compared(checkpoint: Checkpoint) -> tuple[Checkpoint, Lineup]:
        lineup = build(checkpoint)
        actors: Mapping[str, Any] = lineup.actors
        unguarded = {module: replace(it, guards=None) for module, it in actors.items()}
        if not (result := compare(run.recording.only(unguarded), unguarded)):
            raise CheckError(f"{found.folder} gets no score. {explain_failure(result)}")
        return checkpoint, lineup

    with suppress(CheckpointError, CheckError, EnvError):
        return compared(run.read_here(imports=False))
    return compared(run.read_traced())


def _loaded(
    name: str | None,
    checkpoint: Checkpoint,
    as_read: Checkpoint,
    lineup: Lineup,
    options: SourceOptions,
    program: str,
    can_play: bool,
) -> LoadedPolicy:
    """`as_read` tells the most of its training. `can_play` is whether its RLlib is there."""
    location = checkpoint.location
    if not can_play:
        loaded = LoadedPolicy.of(name, checkpoint, lineup)
        return with_env_there(loaded, options, program)
    trained = _described(as_read.trained_env, f"the env of {location.name}")
    described = replace(as_read, trained_env=trained, chosen_env=None, options=options)
    loaded = LoadedPolicy.of(name, replace(described, options=replace(options, imports=())), lineup)
    return replace(
        loaded,
        origin=CheckpointOrigin(
            location=location, options=options, has_callbacks=as_read.has_callbacks, python=program
        ),
        why_unchecked=None,
        owners_envs=OwnersEnvs(
            program=program, env=loaded.env, options=options, checkpoint=location
        ),
    )


def _described(env: EnvSpec, otherwise: str) -> EnvSpec:
    """Only that Python has the objects in its config. Here a hash stands for each."""

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: describe(item) for key, item in value.items()}
        with suppress(TypeError):
            plain.dumps(value)
            return value
        return f"<object {fingerprint(value, unreadable='')}>"

    config = describe(dict(env.config))
    return replace(env, name=env.name or otherwise, config=config, rebuild=None, saved_class=None)

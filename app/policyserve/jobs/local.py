"""`policyserve.evaluate` and `policyserve.rollout`."""

import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

from policyserve import envs
from policyserve.checkpoints.base import DEFAULT_MODULE
from policyserve.checkpoints.imports import import_modules
from policyserve.checkpoints.source_options import OPTION_NAMES, SourceKeywords, SourceOptions
from policyserve.checkpoints.sources import best_checkpoints, open_ranked
from policyserve.errors import InputError
from policyserve.jobs.planning import (
    DEFAULT_STEP_TIMEOUT_S,
    JobSettings,
    LoadedJob,
    LoadedPolicy,
    check_whole,
)
from policyserve.jobs.report.results import Summary
from policyserve.jobs.run.running import run_job
from policyserve.jobs.spec import Format
from policyserve.jobs.store.folder import JobFolder
from policyserve.rollouts.players.lineup import Lineup
from policyserve.storage import Location, is_uri
from policyserve.wire.observations import describe_value

Out = str | os.PathLike[str]


@dataclass(frozen=True)
class Named:
    name: str | None
    source: Any


class JobOptions(SourceKeywords, total=False):
    """What `evaluate` and `rollout` both take."""

    episodes: int
    seed: int
    max_steps: int | None
    explore: bool
    workers: int
    video: bool
    progress: bool
    agents: Mapping[Any, str] | None
    envs_per_worker: int | None
    step_timeout: float
    module_id: str | None
    device: str


def evaluate(
    sources: Any, *, out: Out | None = None, top: int | None = None, **options: Unpack[JobOptions]
) -> Summary:
    """Score policies on the same seeds. Gives what `policyserve evaluate --json` prints.

    Args:
        sources: What `load` takes or a served policy's URL; a list of those; or a dict by name.
        out: A folder or URI that keeps the episodes and the report, and lets the job resume.
        top: Play this many of the best checkpoints of each Tune folder.
        env: A Gymnasium ID, `module:name`, a class or a factory. Default: the checkpoint's own.
        env_config: Replaces the checkpoint's.
        episodes: How many each policy plays; 100 by default.
        seed: Episode `i` starts with `env.reset(seed=seed + i)`.
        max_steps: Cuts episodes. Default: the env's own limit, or 10,000.
        explore: Sample actions as in training.
        workers: 1 plays in this process; more play on Ray.
        video: Put clips of the best and worst episodes in the report.
        progress: Show progress on standard error.
        agents: Module IDs by agent ID, in place of the checkpoint's mapping.
        envs_per_worker: How many envs are stepped side by side, at most.
        step_timeout: Seconds after which an env call counts as hung; 0 waits for ever.
        module_id, device, and the options for opening a source: As for `load`.
    """
    return _run(sources, out, top, None, options)


def rollout(
    source: Any, *, out: Out, format: Format = "columns", **options: Unpack[JobOptions]
) -> Summary:
    """Record a policy's episodes as a dataset in `out`, and score it. Options are `evaluate`'s."""
    if out is None or format is None:
        raise InputError("rollout needs out, a folder or URI, and a format.")
    return _run(source, out, None, format, options)


def _run(
    sources: Any, out: Out | None, top: int | None, record: Format | None, options: JobOptions
) -> Summary:
    _check_options(out, options)
    settings = JobSettings(
        episodes=options.get("episodes", 100),
        seed=options.get("seed", 0),
        max_steps=options.get("max_steps"),
        explore=options.get("explore", False),
        record=record,
        envs_per_worker=options.get("envs_per_worker"),
        step_timeout_s=options.get("step_timeout", DEFAULT_STEP_TIMEOUT_S),
    )
    with tempfile.TemporaryDirectory(prefix="policyserve-") as scratch:
        folder = JobFolder(Location.parse(out or scratch))
        summary = run_job(
            LoadedJob(_policies(sources, top, record, options), settings),
            folder,
            workers=options.get("workers", 1),
            video=options.get("video", False),
            progress=options.get("progress", False),
            kept=out is not None,
        )
    if out is None:
        summary["uri"] = None
    return summary


def _check_options(out: Out | None, options: JobOptions) -> None:
    if unknown := sorted(options.keys() - JobOptions.__optional_keys__):
        known = sorted(JobOptions.__optional_keys__)
        raise InputError(f"{unknown[0]}: no such option. Expected some of {known}.")
    if out is not None and not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out: expected a path or a URI, received {describe_value(out)}.")
    if options.get("video") and out is None:
        raise InputError("--video puts clips in report.html, so it needs --out.")
    for name in ("env_config", "agents"):
        if not isinstance(value := options.get(name), Mapping | None):
            raise InputError(f"{name}: expected a dict, received {describe_value(value)}.")
    check_whole("workers", options.get("workers", 1), 1, 100_000)


def _policies(
    sources: Any, top: int | None, record: Format | None, options: JobOptions
) -> list[LoadedPolicy]:
    reading = SourceOptions.of({k: v for k, v in options.items() if k in OPTION_NAMES})
    named = _named(sources)
    if top is not None:
        named = _best_of_each(named, top, reading)
        reading = replace(reading, metric=None, mode=None)
    agents = {str(agent): module for agent, module in (options.get("agents") or {}).items()}
    if (agents or options.get("module_id")) and all(_is_served(item.source) for item in named):
        raise InputError(
            "A served policy plays every agent, so --agent and --module-id would do nothing. "
            "Give its checkpoint, or the URL of the module that should play."
        )
    device = options.get("device", "auto")
    policies = [
        _served(item.name, item.source, reading, record)
        if _is_served(item.source)
        else LoadedPolicy.open(
            item.name, item.source, reading, options.get("module_id"), agents, device
        )
        for item in named
    ]
    if not (reading.env or any(e.env.name for e in policies)) and _is_served(named[0].source):
        raise InputError("A served policy does not say which env it plays. Name one with --env.")
    return _with_unique_names(policies)


def _named(sources: Any) -> list[Named]:
    if isinstance(sources, Mapping):
        sources = [Named(str(name), source) for name, source in sources.items()]
    listed = sources if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise InputError("sources: expected at least one, received none.")
    named = [item if isinstance(item, Named) else Named(None, item) for item in listed]
    return [Named(item.name or _as_typed(item.source), item.source) for item in named]


def _as_typed(source: Any) -> str | None:
    """Only for a path: a URI may hold a password, and gets its name once it is read."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    return text if isinstance(text, str) and not is_uri(text) else None


def _best_of_each(named: list[Named], top: int, reading: SourceOptions) -> list[Named]:
    check_whole("top", top, 1, 1000)
    best: list[Named] = []
    for item in named:
        if _is_served(item.source) or open_ranked(item.source, reading)[1] is None:
            best.append(item)  # a baseline to compare them with
        else:
            chosen = [found.location for found in best_checkpoints(item.source, reading, top)]
            best += [Named(f"{where.parent.name}/{where.name}", where) for where in chosen]
    if best == named:
        raise InputError("--top picks among the checkpoints of a Tune folder, and none was given.")
    return best


def _is_served(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def _served(
    name: str | None, url: str, reading: SourceOptions, record: Format | None
) -> LoadedPolicy:
    from policyserve.rollouts.players.served import ServedActor

    if record:
        raise InputError(
            "A served policy can be evaluated but not recorded, since it does not give its "
            "actions at the module's scale. Give its checkpoint, or POST the job to its server."
        )
    env = envs.EnvSpec(reading.env, reading.env_config or {})
    lineup = Lineup.alone(DEFAULT_MODULE, ServedActor(url))
    return LoadedPolicy(name or url, url, lineup, env, imported=import_modules(reading.imports))


def _with_unique_names(policies: list[LoadedPolicy]) -> list[LoadedPolicy]:
    seen: Counter[str] = Counter()
    unique = []
    for policy in policies:
        name = policy.name
        while seen[name]:
            seen[policy.name] += 1
            name = f"{policy.name} ({seen[policy.name]})"
        seen[name] += 1
        unique.append(replace(policy, name=name))
    return unique

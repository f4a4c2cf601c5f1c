"""`policyserve.evaluate` and `policyserve.rollout`."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from policyserve.checkpoints.source_options import OPTION_NAMES, SourceKeywords, SourceOptions
from policyserve.errors import InputError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.opening import Opener
from policyserve.jobs.report.results import Summary
from policyserve.jobs.run.running import run_job
from policyserve.jobs.settings import DEFAULT_STEP_TIMEOUT_S, Gate, JobSettings, check_whole
from policyserve.jobs.spec import Format
from policyserve.jobs.store.folder import JobFolder
from policyserve.rollouts.measures import read_measures
from policyserve.storage import Location
from policyserve.wire.observations import describe_value

Out = str | os.PathLike[str]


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
    scenarios: Mapping[str, Mapping[str, Any]] | None
    info: str | Sequence[str] | Mapping[str, str] | None
    opponents: Mapping[Any, Any] | None
    cross_play: bool
    baseline: str | None
    max_regression: float | None
    check: bool


def evaluate(
    sources: Any, *, out: Out | None = None, top: int | None = None, **options: Unpack[JobOptions]
) -> Summary:
    """Score policies on the same seeds. Gives what `policyserve evaluate --json` prints.

    Args:
        sources: One source, a list, or a dict by name. A source is what `load` takes, a loaded
            `Policy`, a served policy's URL, `"random"`, or a rule: a function from an observation
            to an action, a class of which each episode gets an instance, or `"module:name"`.
        out: A folder or URI that keeps the episodes and the report, and lets the job resume.
        top: Play this many of the best checkpoints of each Tune folder.
        env: A Gymnasium ID, `module:name`, a class or a factory. Default: the checkpoint's own.
        env_config: Replaces the checkpoint's.
        scenarios: Configs by name, each laid over the env's. Every policy meets each.
        info: Keys of each step's `info` to measure, as `KEY` or `KEY:sum|mean|last|max`.
        opponents: Sources by agent ID. A return is then that of the other agents.
        cross_play: Play each source against each.
        baseline, max_regression: Add `verdicts` on whether each other source's mean return is
            at most this far below that of the source with this name.
        check: Compare each checkpoint's first episodes with those of RLlib's own sampler, and
            raise a `CheckError` if they differ. Turn it off for a simulator that cannot run twice.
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
        scenarios={} if (given := options.get("scenarios")) is None else given,
        measures=read_measures(options.get("info")),
        cross_play=options.get("cross_play", False),
        gate=Gate.of(options.get("baseline"), options.get("max_regression")),
        check=options.get("check", True),
    )
    with tempfile.TemporaryDirectory(prefix="policyserve-") as scratch:
        folder = JobFolder(Location.parse(out or scratch))
        summary = run_job(
            _load(sources, top, settings, options),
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
    for name in ("env_config", "agents", "opponents"):
        if not isinstance(value := options.get(name), Mapping | None):
            raise InputError(f"{name}: expected a dict, received {describe_value(value)}.")
    check_whole("workers", options.get("workers", 1), 1, 100_000)


def _load(sources: Any, top: int | None, settings: JobSettings, options: JobOptions) -> LoadedJob:
    opener = Opener(
        SourceOptions.of({k: v for k, v in options.items() if k in OPTION_NAMES}),
        options.get("device", "auto"),
        recording=settings.record is not None,
    )
    opponents = {str(agent): it for agent, it in (options.get("opponents") or {}).items()}
    agents = {str(agent): module for agent, module in (options.get("agents") or {}).items()}
    own = {agent: module for agent, module in agents.items() if agent not in opponents}
    return LoadedJob(
        opener.policies(sources, top, options.get("module_id"), own),
        settings,
        {agent: opener.opponent(agent, it, agents.get(agent)) for agent, it in opponents.items()},
    )

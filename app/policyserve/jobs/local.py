"""`policyserve.evaluate` and `policyserve.rollout`."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any, Unpack, cast

from policyserve.checkpoints.source_options import OPTION_NAMES, SourceKeywords, SourceOptions
from policyserve.envs.simulators.addresses import is_simulator
from policyserve.errors import InputError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.opening import Opener
from policyserve.jobs.report.results import Summary
from policyserve.jobs.run.running import run_job
from policyserve.jobs.scenario_file import read_scenarios
from policyserve.jobs.settings import JobSettings, read_settings
from policyserve.jobs.store.folder import JobFolder
from policyserve.storage import Location
from policyserve.verification.interpreter import find_interpreter
from policyserve.wire.job_options import OPTIONS, Format, LocalOptions, documenting
from policyserve.wire.observations import describe_value

Out = str | os.PathLike[str]


class Keywords(SourceKeywords, LocalOptions, total=False):
    """What `evaluate` and `rollout` both take."""

    module_id: str | None
    progress: bool


@documenting(OPTIONS)
def evaluate(
    sources: Any, *, out: Out | None = None, top: int | None = None, **options: Unpack[Keywords]
) -> Summary:
    """Score policies on the same seeds. Gives what `policyserve evaluate --json` prints.

    Args:
        sources: One source, a list, or a dict by name. A source is what `load` takes, a loaded
            `Policy`, a served policy's URL, `"random"`, or a rule: a function from an observation
            to an action, a class of which each episode gets an instance, or `"module:name"`.
        out: A folder or URI that keeps the episodes and the report, and lets the job resume.
        top: Play this many of the best checkpoints of each Tune folder.
        env: A Gymnasium ID, `module:name`, a class, a factory, or a simulator as `exec:COMMAND` or
            `tcp://HOST:PORT`. Default: the checkpoint's own.
        env_config: Replaces the checkpoint's.
        scenarios: Configs by name, or the path of a YAML, JSON or CSV file of them.
        progress: Show progress on standard error.
        module_id, and the options for opening a source: As for `load`.

    It raises a `CheckError` if a checkpoint's first episodes differ from those of RLlib's sampler.
    """
    return _run(sources, out, top, None, options)


@documenting(OPTIONS)
def rollout(
    source: Any, *, out: Out, format: Format = "columns", **options: Unpack[Keywords]
) -> Summary:
    """Record a policy's episodes as a dataset in `out`, and score it. See `evaluate`."""
    if out is None or format is None:
        raise InputError("rollout needs out, a folder or URI, and a format.")
    return _run(source, out, None, format, options)


def _run(
    sources: Any, out: Out | None, top: int | None, record: Format | None, options: Keywords
) -> Summary:
    _check_options(out, options)
    if isinstance(file := cast(Any, options.get("scenarios")), str | os.PathLike):
        options = options | {"scenarios": read_scenarios(file)}
    settings = read_settings({**options, "record": record})
    if settings["video"] and out is None:
        raise InputError("--video puts clips in report.html, so it needs --out.")
    with tempfile.TemporaryDirectory(prefix="policyserve-") as scratch:
        folder = JobFolder(Location.parse(out or scratch))
        job = _load(sources, top, settings, options)
        with job.make_env.keeping_connections():
            summary = run_job(job, folder, progress=options.get("progress", False), kept=bool(out))
    if out is None:
        summary["uri"] = None
    return summary


def _check_options(out: Out | None, options: Keywords) -> None:
    if unknown := sorted(options.keys() - Keywords.__optional_keys__):
        known = sorted(Keywords.__optional_keys__)
        raise InputError(f"{unknown[0]}: no such option. Expected some of {known}.")
    if out is not None and not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise InputError(f"out: expected a path or a URI, received {describe_value(out)}.")
    for name in ("env_config", "agents", "opponents"):
        if not isinstance(value := options.get(name), Mapping | None):
            raise InputError(f"{name}: expected a dict, received {describe_value(value)}.")


def _load(sources: Any, top: int | None, settings: JobSettings, options: Keywords) -> LoadedJob:
    given = {name: value for name, value in options.items() if name in OPTION_NAMES}
    simulator = str(given.pop("env")) if is_simulator(given.get("env")) else None
    python = settings["python"]
    opener = Opener(
        SourceOptions.of(given),
        settings["device"],
        recording=settings["record"] is not None,
        simulator=simulator,
        python=None if python is None else find_interpreter(python),
        check=settings["check"],
    )
    opponents = {str(agent): it for agent, it in (options.get("opponents") or {}).items()}
    agents = {str(agent): module for agent, module in (options.get("agents") or {}).items()}
    own = {agent: module for agent, module in agents.items() if agent not in opponents}
    return LoadedJob(
        opener.policies(sources, top, options.get("module_id"), own),
        settings,
        {agent: opener.opponent(agent, it, agents.get(agent)) for agent, it in opponents.items()},
        simulator,
    )

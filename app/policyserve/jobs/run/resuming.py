"""Take up the job that a folder holds, unless its episodes are not those that it would play now."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from policyserve.errors import CheckError, InputError, JobError
from policyserve.jobs import identity
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.run import migrations
from policyserve.jobs.run.shards import plays_the_same
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.episode_table import read_episodes
from policyserve.jobs.store.folder import FAILURE, SUMMARY, DamagedError, JobFolder
from policyserve.policy.code_files import is_installed, module_file, texts_in
from policyserve.rollouts.players.baselines import Baseline

logger = logging.getLogger("policyserve")

_MOST_FILES = 10_000
"""Of each folder that is named."""


def take_up(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> JobSpec:
    if SUMMARY in folder.names() or _failed_its_check(folder):
        _refuse_stale_results(job, spec, folder)
    _check_width(job, spec, folder)
    return migrations.upgraded(job, spec, folder)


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


def _refuse_stale_results(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> None:
    """An unfinished job may go on after its env was mended, and its notes say so."""
    try:
        played_with = read_episodes(folder, spec).env_codes
    except JobError:  # it has lost a shard, and is unfinished again
        return
    if played_with and not any(migrations.is_same_env_code(it, job.env_code) for it in played_with):
        raise _stale(folder, f"the source of {spec.env.name} has changed since")
    if (summary := (folder.location / SUMMARY).entry()) is None:
        return
    if job.simulators:
        _refuse_other_simulator(job, spec, folder, summary.mtime_ns or 0)
        return
    hashed = job.env_code in played_with and not spec.unsure_of(job.requested)
    files = _unhashed_files(job, Path(folder.location.path).absolute(), with_code=not hashed)
    # A copy or a checkout is newer too, so only the episodes can tell whether it matters.
    if newer := next((it for it in files if _changed_at(it) > (summary.mtime_ns or 0)), None):
        logger.info("%s is newer than the job, so its episodes are played to compare.", newer)
        if not (spec.repeatable and plays_the_same(job, spec, folder, range(len(spec.shards)))):
            raise _stale(folder, f"{newer.name} or another of its files has changed since")


def _refuse_other_simulator(job: LoadedJob, spec: JobSpec, folder: JobFolder, since: int) -> None:
    """Its code is out of sight, so the first shard is played again, and all if a file is newer."""
    assert job.simulators is not None
    config = [job.make_env.spec.config, job.settings["configs"]]
    files = filter(os.path.isfile, (*job.simulators.files(), *_paths_in(config)))
    newer = any(_changed_at(Path(file)) > since for file in files)
    shards = range(len(spec.shards) if newer else 1)
    if not plays_the_same(job, spec, folder, shards) if spec.repeatable else newer:
        raise _stale(folder, f"{spec.env.name} has changed since")


def _stale(folder: JobFolder, why: str) -> InputError:
    return InputError(
        f"{folder} holds a finished job, and {why}. It was left as it is: choose another --out."
    )


def _unhashed_files(job: LoadedJob, out: Path, *, with_code: bool) -> Iterator[Path]:
    """The script, and the data files that the config or the code of the env or a rule names."""
    scenarios = job.settings["configs"]
    modules = set(identity.env_modules(job.make_env, scenarios))
    for policy in (*job.policies, *job.opponents.values()):
        modules.update(policy.lineup.modules if isinstance(policy.lineup, Baseline) else ())
    code = {it for it in map(module_file, modules - {"__main__"}) if it and not is_installed(it)}
    yield from code if with_code else ()
    if "__main__" in modules and (script := getattr(sys.modules["__main__"], "__file__", None)):
        yield Path(script)
        code.add(Path(script))
    named = {Path(text) for text in _paths_in([job.make_env.spec.config, scenarios])}
    for file in code:
        named.update(base / text for text in texts_in(file) for base in (Path(), file.parent))
    for path in sorted(named):
        with suppress(OSError, ValueError):  # most texts are no paths
            if path.is_file() and path not in code:
                yield path
            elif path.is_dir() and not any(_is_in(it, path) for it in (out, Path.cwd(), *code)):
                inside = (Path(at, name) for at, _, names in os.walk(path) for name in names)
                yield from (it for it in islice(inside, _MOST_FILES) if it.suffix != ".pyc")


def _is_in(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)


def _changed_at(file: Path) -> int:
    """A file that was moved into place keeps its time of writing."""
    with suppress(OSError):
        return max((found := file.stat()).st_mtime_ns, found.st_ctime_ns)
    return 0

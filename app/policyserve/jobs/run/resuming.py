"""Take up the job that a folder holds, unless its episodes are not those that it would play now."""

import logging
from contextlib import suppress

from policyserve.errors import CheckError, InputError
from policyserve.jobs.loaded import LoadedJob
from policyserve.jobs.run import migrations
from policyserve.jobs.run.staleness import refuse_stale_results
from policyserve.jobs.spec import JobSpec
from policyserve.jobs.store.folder import FAILURE, SUMMARY, DamagedError, JobFolder

logger = logging.getLogger("policyserve")


def take_up(job: LoadedJob, spec: JobSpec, folder: JobFolder) -> JobSpec:
    if SUMMARY in folder.names() or _failed_its_check(folder):
        refuse_stale_results(job, spec, folder)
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

"""What a job's folder says of it. Whatever is wrong with the folder is that job's error alone."""

from collections.abc import Container
from functools import lru_cache
from typing import Any

from policyserve.errors import InputError, JobError, StorageError, summarize
from policyserve.jobs.queue.schemas import Failure, JobResults, PinnedRequest, Progress, Status
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import CANCELLED, FAILURE, SPEC, SUMMARY, DamagedError, JobFolder

UNFINISHED = ("queued", "running")

_STATUS_OF_FILE: dict[str, Status] = {
    CANCELLED: "cancelled",
    SUMMARY: "succeeded",
    FAILURE: "failed",
    SPEC: "running",
}


def status_of(names: Container[str]) -> Status:
    return next((status for name, status in _STATUS_OF_FILE.items() if name in names), "queued")


def job_fields(
    folder: JobFolder, pinned: PinnedRequest, unrecorded: Failure | None, *, brief: bool
) -> dict[str, Any]:
    """Of a `Job` or a `BriefJob`. `unrecorded` is a failure that the storage did not take."""
    request, status, done = pinned.request, "queued", 0
    scenarios = max(len(request.scenarios), 1)
    fields: dict[str, Any] = {}
    name = folder.location.name
    try:
        files = folder.location.listing()
        status = status_of(files)
        if status == "succeeded":
            name = SUMMARY
            version = files[SUMMARY].size, files[SUMMARY].mtime_ns
            fields = _brief_results(folder, version) if brief else dict(_results(folder))
            # Not the summary's, which is out of date once the storage has moved.
            fields = fields | {"dataset": folder.dataset(request.record)}
            done = request.episodes * scenarios
        else:
            if status == "failed":
                name = FAILURE
                fields = {"error": Failure.model_validate(folder.read_json(FAILURE))}
            name = SPEC
            if SPEC in files and (spec := folder.spec()):
                done = sum(
                    len(spec.episodes_of(s)) for s in episode_table.listed_shards(folder, spec)
                )
    except (InputError, StorageError, ValueError, OverflowError) as error:
        if isinstance(error, StorageError | InputError) and not isinstance(error, DamagedError):
            problem = Failure(code=error.code, detail=summarize(error))
        else:
            problem = Failure(code=JobError.code, detail=f"{folder} holds a damaged {name}.")
        fields = {"error": problem} | fields
        # An object store may answer the next time, and a caller gives up on a job that has failed.
        passing = isinstance(error, StorageError) and folder.location.scheme
        if status != "cancelled" and not passing:
            status = "failed"
    if unrecorded and status not in ("succeeded", "cancelled"):
        status, fields = "failed", {"error": unrecorded}
    total, done = request.episodes * request.matches, done * request.matches // scenarios
    return fields | {
        "id": folder.location.name,
        "status": status,
        "created": pinned.created,
        "request": request,
        "progress": Progress(episodes_done=done, episodes=total),
        "uri": str(folder),
    }


def _results(folder: JobFolder) -> JobResults:
    results = JobResults.model_validate(folder.read_json(SUMMARY))
    results.model_dump_json()  # raises here for what the answer could not carry
    return results


@lru_cache(maxsize=1024)
def _brief_results(folder: JobFolder, _version: object) -> dict[str, Any]:
    """Kept, since the summary of a million episodes is tens of megabytes."""
    return _results(folder).brief()

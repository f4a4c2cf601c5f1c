"""The routes under `/v1/jobs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from policyserve.errors import StorageError, UnavailableError
from policyserve.jobs.queue.schemas import BriefJob, Job, JobRequest

if TYPE_CHECKING:
    from policyserve.jobs.queue.job_queue import JobQueue

# The report holds no script and loads nothing, and this keeps it so.
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class JobList(BaseModel):
    jobs: list[Job | BriefJob]


def job_routes(jobs: "JobQueue | None") -> APIRouter:
    """They run in threads, since storage blocks. With None, they only describe themselves."""
    router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

    @contextmanager
    def queue() -> Iterator["JobQueue"]:
        assert jobs is not None
        try:
            yield jobs
        except StorageError as error:
            raise UnavailableError(f"The jobs' storage is out of reach. {error}") from error

    @router.post("", status_code=202)
    def submit_job(
        request: JobRequest,
        response: Response,
        idempotency_key: Annotated[
            str | None,
            Header(min_length=1, max_length=255, description="The same key gives the same job."),
        ] = None,
    ) -> Job:
        """Queue a job that scores policies on the same seeds, and may record one."""
        with queue() as held:
            job = held.submit(request, idempotency_key)
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return job

    @router.get("")
    def list_jobs(
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
        offset: Annotated[int, Query(ge=0)] = 0,
        before: Annotated[
            str | None, Query(description="The ID of the last job of the previous page.")
        ] = None,
        brief: Annotated[bool, Query(description="Leave out the numbers of each episode.")] = False,
    ) -> JobList:
        """Newest first."""
        with queue() as held:
            return JobList(jobs=held.newest(limit, offset, before, brief=brief))

    @router.get("/{job_id}")
    def get_job(job_id: str) -> Job:
        """Its status and progress and, once it has succeeded, its results."""
        with queue() as held:
            return held.get(job_id)

    @router.post("/{job_id}/cancel")
    def cancel_job(job_id: str) -> Job:
        """Finished shards stay. A job that has ended is left as it is."""
        with queue() as held:
            return held.cancel(job_id)

    @router.get("/{job_id}/report", response_class=HTMLResponse)
    def get_job_report(job_id: str) -> HTMLResponse:
        """One self-contained page. Only a job that has succeeded has one."""
        with queue() as held:
            page = held.report(job_id)
        return HTMLResponse(page, headers={"Content-Security-Policy": _REPORT_POLICY})

    return router

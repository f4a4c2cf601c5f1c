"""A server's jobs. Each is the plain dict that `/v1/jobs` gives."""

import math
import time
import uuid
from collections.abc import Sequence
from typing import Any, Unpack
from urllib.parse import quote, urlencode

from policyserve.client.session import Session
from policyserve.client.sockets import blocking
from policyserve.errors import InputError, JobError, UnavailableError
from policyserve.process.backoff import backoff
from policyserve.wire.job_options import SERVED_OPTIONS, JobOptions, documenting

Job = dict[str, Any]

_OUTAGE_PATIENCE_S = 600
"""A job outlives its driver, which may have to wait for a new machine."""


class AsyncJobs:
    def __init__(self, session: Session) -> None:
        self._session = session

    @documenting(SERVED_OPTIONS)
    async def submit(
        self,
        policies: str | Sequence[str],
        *,
        env: str | None = None,
        record: str | None = None,
        idempotency_key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Queue a job. The same `idempotency_key` gives the same job, however often it is sent."""
        key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
        if not (isinstance(key, str) and key.strip() and key.isascii() and key.isprintable()):
            raise InputError(f"idempotency_key: expected printable ASCII, received {key!r}.")
        given = {"policies": policies, "env": env, "record": record, **options}
        body: dict[str, Any] = {name: it for name, it in given.items() if it is not None}
        for name in ("policies", "info"):
            if isinstance(body.get(name), str):
                body[name] = [body[name]]
        return dict(await self._session.call("POST", "/v1/jobs", body, {"idempotency-key": key}))

    async def get(self, job: str | Job) -> Job:
        return dict(await self._session.call("GET", _path(job)))

    async def list(
        self,
        *,
        limit: int = 50,
        offset: int = 0,
        before: str | Job | None = None,
        brief: bool = False,
    ) -> Sequence[Job]:
        """Newest first.

        `brief` leaves out the numbers of each episode. `before` takes the last job of one page
        and gives the next, whatever has been submitted since.
        """
        query: dict[str, Any] = {"limit": limit, "offset": offset}
        if before is not None:
            query["before"] = _id_of(before)
        if brief:
            query["brief"] = "true"
        path = f"/v1/jobs?{urlencode(query)}"
        jobs: Sequence[Job] = (await self._session.call("GET", path))["jobs"]
        return jobs

    async def cancel(self, job: str | Job) -> Job:
        return dict(await self._session.call("POST", f"{_path(job)}/cancel"))

    async def wait(self, job: str | Job, *, timeout: float | None = None) -> Job:
        """The job once it has succeeded. Raises a JobError if it fails or is cancelled.

        A server that has answered once may then be away for up to ten minutes.
        """
        path, started, pauses = _path(job), time.monotonic(), backoff(0.1, 2.0)
        ends, gives_up = math.inf if timeout is None else started + timeout, -math.inf
        while True:
            try:
                job = dict(await self._session.call("GET", path))
            except UnavailableError:
                if time.monotonic() > min(gives_up, ends):
                    raise
                await self._session.sleep(next(pauses))
                continue
            gives_up = time.monotonic() + _OUTAGE_PATIENCE_S
            if job["status"] == "succeeded":
                return job
            if job["status"] == "failed":
                raise JobError(f"The job {job['id']} failed. {job['error']['detail']}")
            if job["status"] == "cancelled":
                raise JobError(f"The job {job['id']} was cancelled.")
            if (left := ends - time.monotonic()) <= 0:
                raise UnavailableError(
                    f"The job {job['id']} is still {job['status']} after {timeout} s."
                )
            await self._session.sleep(min(next(pauses), left))

    async def report(self, job: str | Job) -> str:
        """The HTML page."""
        return str(await self._session.call("GET", f"{_path(job)}/report"))


class Jobs:
    def __init__(self, session: Session) -> None:
        self._session = session

    submit = blocking(AsyncJobs.submit)
    get = blocking(AsyncJobs.get)
    list = blocking(AsyncJobs.list)
    cancel = blocking(AsyncJobs.cancel)
    wait = blocking(AsyncJobs.wait)
    report = blocking(AsyncJobs.report)


def _path(job: str | Job) -> str:
    return f"/v1/jobs/{quote(_id_of(job), safe='')}"


def _id_of(job: str | Job) -> str:
    job_id = job.get("id") if isinstance(job, dict) else job
    if not isinstance(job_id, str) or not job_id:
        raise InputError(f"job: expected a job or its ID, received {job!r:.80}.")
    return job_id

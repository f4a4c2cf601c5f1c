"""A server's jobs. Each is the plain dict that `/v1/jobs` gives."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

from policyserve.client.session import Session
from policyserve.client.sockets import blocking
from policyserve.errors import InputError, JobError, UnavailableError
from policyserve.process.backoff import backoff

Job = dict[str, Any]


class AsyncJobs:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def submit(
        self,
        policies: str | Sequence[str],
        *,
        episodes: int,
        seed: int = 0,
        env: str | None = None,
        max_steps: int | None = None,
        explore: bool = False,
        record: str | None = None,
        scenarios: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
        info: str | Sequence[str] | None = None,
        opponents: Mapping[Any, str] | None = None,
        cross_play: bool | None = None,
        baseline: str | None = None,
        max_regression: float | None = None,
        check: bool | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a job. The same `idempotency_key` gives the same job, however often it is sent."""
        key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
        if not (isinstance(key, str) and key.strip() and key.isascii() and key.isprintable()):
            raise InputError(f"idempotency_key: expected printable ASCII, received {key!r}.")
        body = {
            "policies": [policies] if isinstance(policies, str) else policies,
            "episodes": episodes,
            "seed": seed,
            "env": env,
            "max_steps": max_steps,
            "explore": explore,
            "record": record,
        }
        more = {
            "scenarios": scenarios,
            "info": [info] if isinstance(info, str) else info,
            "opponents": opponents and {str(agent): name for agent, name in opponents.items()},
            "cross_play": cross_play,
            "baseline": baseline,
            "max_regression": max_regression,
            "check": check,
        }
        # A server of the first release refuses fields that it does not know.
        body |= {name: value for name, value in more.items() if value is not None}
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
        """The job once it has succeeded. Raises a JobError if it fails or is cancelled."""
        path, started, pauses = _path(job), time.monotonic(), backoff(0.1, 2.0)
        while True:
            job = dict(await self._session.call("GET", path))
            if job["status"] == "succeeded":
                return job
            if job["status"] == "failed":
                raise JobError(f"The job {job['id']} failed. {job['error']['detail']}")
            if job["status"] == "cancelled":
                raise JobError(f"The job {job['id']} was cancelled.")
            left = math.inf if timeout is None else started + timeout - time.monotonic()
            if left <= 0:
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

"""A server's jobs: a folder each under one root. Every status is read from storage."""

import hashlib
import logging
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from policyserve.errors import (
    InputError,
    NotFoundError,
    StorageError,
    UnavailableError,
)
from policyserve.jobs.queue.catalog import Catalog, Served
from policyserve.jobs.queue.schemas import (
    BriefJob,
    Failure,
    Job,
    JobRequest,
    PinnedRequest,
)
from policyserve.jobs.queue.status import UNFINISHED, job_fields, status_of
from policyserve.jobs.settings import Gate
from policyserve.jobs.store.folder import (
    CANCELLED,
    FAILURE,
    REPORT,
    REQUEST,
    DamagedError,
    JobFolder,
)
from policyserve.storage import Location

logger = logging.getLogger("policyserve")

_ID = re.compile(r"[0-9a-f]{24}")
_MOST_QUEUED = 1000
_INDEX = ".jobs"
"""An empty file a job, where listing the root's folders would list every file of every job."""


class JobQueue:
    def __init__(self, root: Location, catalog: Catalog, served: Callable[[], Served]) -> None:
        self.root = root
        self.changed = threading.Event()
        """Set when a job is submitted or cancelled."""
        self._catalog, self._served = catalog, served
        self._requests: dict[str, PinnedRequest] = {}
        self._unfinished: dict[str, PinnedRequest] = {}
        self._unrecorded: dict[str, Failure] = {}
        """Failures that the storage did not take, as when the disk is full."""
        self._unreadable: set[str] = set()
        self._unindexed: set[str] | None = None
        self._submitting = threading.Lock()

    def submit(self, request: JobRequest, idempotency_key: str | None) -> Job:
        job_id = secrets.token_hex(12)
        if idempotency_key is not None:
            job_id = hashlib.sha256(idempotency_key.encode()).hexdigest()[:24]
        with self._submitting:
            if (earlier := read_request(self.folder(job_id))) is None:
                pinned = self._pin(request)
                if not self.root.lists_folders:
                    JobFolder(self.root).write(f"{_INDEX}/{job_id}", b"")
                self.folder(job_id).write_json(REQUEST, pinned.model_dump(mode="json"))
                self._unrecorded.pop(job_id, None)
                self._requests[job_id] = self._unfinished[job_id] = pinned
                self.changed.set()
            elif earlier.request != request:
                raise InputError(
                    f"Idempotency-Key: expected a new key for a new request, received that of the "
                    f"job {job_id}, which asked for something else."
                )
        return self.get(job_id)

    def get(self, job_id: str) -> Job:
        return Job(**self._look_up(job_id, brief=False))

    def newest(
        self, limit: int, offset: int, before: str | None, *, brief: bool
    ) -> list[Job | BriefJob]:
        requests = self._all_requests()
        ids = list(_oldest_first(requests))[::-1]
        if before is not None:
            if before not in requests:
                raise InputError(f"before: expected a job from /v1/jobs, received {before[:80]!r}.")
            offset += ids.index(before) + 1
        kind = BriefJob if brief else Job
        return [kind(**self._fields(i, requests[i], brief)) for i in ids[offset : offset + limit]]

    def cancel(self, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        if self._look_up(job_id, brief=True)["status"] in UNFINISHED:
            self.folder(job_id).write_json(CANCELLED, {"cancelled": _now()})
            self._unfinished.pop(job_id, None)
            self.changed.set()
        return self.get(job_id)

    def report(self, job_id: str) -> bytes:
        status = self._look_up(job_id, brief=True)["status"]
        if status != "succeeded" or (page := self.folder(job_id).read(REPORT)) is None:
            raise NotFoundError(f"The job {job_id} has no report: its status is {status}.")
        return page

    def gate(self, job_id: str) -> Gate | None:
        return self._requests[job_id].settings()["gate"]

    def scan(self) -> None:
        """Find the jobs that others submitted. One that is known costs no call to storage."""
        self._all_requests()
        for job_id in list(self._unrecorded):
            self._record(job_id)

    def unfinished(self) -> dict[str, PinnedRequest]:
        """Oldest first, as last seen."""
        return _oldest_first(self._unfinished.copy())

    def is_unfinished(self, job_id: str) -> bool:
        """Asks the storage, and brings `unfinished` up to date."""
        if job_id in self._unfinished:
            names = self.folder(job_id).names()
            if REQUEST not in names:
                self._requests.pop(job_id, None)  # so that it is found again if it comes back
            if REQUEST not in names or status_of(names) not in UNFINISHED:
                self._unfinished.pop(job_id, None)
        return job_id in self._unfinished

    def is_away(self) -> bool:
        with suppress(StorageError):
            return not self._ids()
        return True

    def fail(self, job_id: str, failure: Mapping[str, str]) -> None:
        self._unrecorded[job_id] = Failure(**failure)
        self._unfinished.pop(job_id, None)
        self._record(job_id)

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self.root / job_id)

    def _record(self, job_id: str) -> None:
        with suppress(StorageError):
            self.folder(job_id).write_json(FAILURE, self._unrecorded[job_id].model_dump())
            del self._unrecorded[job_id]

    def _look_up(self, job_id: str, *, brief: bool) -> dict[str, Any]:
        listed = _ID.fullmatch(job_id) and REQUEST in self.folder(job_id).names()
        try:
            pinned = self._request(job_id) if listed else None
        except InputError as error:
            raise NotFoundError(f"The job {job_id} cannot be shown. {error}") from error
        if pinned is None:
            raise NotFoundError(f"id: expected a job from /v1/jobs, received {job_id[:80]!r}.")
        fields = self._fields(job_id, pinned, brief)
        if "error" in fields and fields["status"] not in ("failed", "cancelled"):
            raise StorageError(fields["error"].detail)
        return fields

    def _fields(self, job_id: str, pinned: PinnedRequest, brief: bool) -> dict[str, Any]:
        return job_fields(self.folder(job_id), pinned, self._unrecorded.get(job_id), brief=brief)

    def _ids(self) -> list[str]:
        if self.root.lists_folders:
            names = set(self.root.listing())
        else:
            if self._unindexed is None:  # folders that were copied in
                self._unindexed = {folder.name for folder in self.root.folders()}
            names = self._unindexed | set((self.root / _INDEX).listing())
        return [name for name in names if _ID.fullmatch(name)]

    def _all_requests(self) -> dict[str, PinnedRequest]:
        requests = {}
        for job_id in self._ids():
            try:
                if (pinned := self._request(job_id)) is not None:
                    requests[job_id] = pinned
            except (InputError, StorageError) as error:  # one bad folder must not stop the rest
                if isinstance(error, StorageError) and self.is_away():
                    raise
                if job_id not in self._unreadable:
                    self._unreadable.add(job_id)
                    logger.warning("The job %s is left out. %s", job_id, error)
        return requests

    def _request(self, job_id: str) -> PinnedRequest | None:
        folder = self.folder(job_id)
        if job_id not in self._requests and (pinned := read_request(folder)) is not None:
            if status_of(folder.names()) in UNFINISHED:
                self._unfinished[job_id] = pinned
                self.changed.set()
            self._requests[job_id] = pinned
        return self._requests.get(job_id)

    def _pin(self, request: JobRequest) -> PinnedRequest:
        pinned = self._catalog.pin(request, self._served(), _now())
        if len(self._unfinished) >= _MOST_QUEUED:
            raise UnavailableError(f"{_MOST_QUEUED} jobs are queued already. Try again later.")
        return pinned


def read_request(folder: JobFolder) -> PinnedRequest | None:
    try:
        if (document := folder.read_json(REQUEST)) is None:
            return None
        pinned = PinnedRequest.model_validate(document)
        pinned.model_dump_json(include={"created", "request"})  # as an answer will
    except (DamagedError, ValueError) as error:
        raise InputError(f"{folder} holds a damaged {REQUEST}.") from error
    return pinned


def _oldest_first(requests: Mapping[str, PinnedRequest]) -> dict[str, PinnedRequest]:
    return dict(sorted(requests.items(), key=lambda item: (item[1].created, item[0])))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")

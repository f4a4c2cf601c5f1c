"""A server's jobs: a folder each under one root. Every status is read from storage."""

import hashlib
import logging
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from policyserve.errors import InputError, NotFoundError, UnavailableError, UnknownPolicyError
from policyserve.jobs.queue.tickets import Job, JobRequest, Progress, ServedSource, Status, Ticket
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import (
    CANCELLED,
    FAILURE,
    REPORT,
    REQUEST,
    SPEC,
    SUMMARY,
    JobFolder,
)
from policyserve.rollouts.datasets.minari_episodes import check_minari_installed
from policyserve.storage import Location

logger = logging.getLogger("policyserve")

Served = Mapping[str, ServedSource | None]
"""By policy ID; None while a policy is loading."""

_ID = re.compile(r"[0-9a-f]{24}")
_MOST_QUEUED = 1000
_STATUS_OF_FILE: dict[str, Status] = {
    CANCELLED: "cancelled",
    SUMMARY: "succeeded",
    FAILURE: "failed",
    SPEC: "running",
}
_UNFINISHED = ("queued", "running")


class JobBoard:
    def __init__(
        self, root: Location, envs: Mapping[str, str], served: Callable[[], Served]
    ) -> None:
        self.root = root
        self.changed = threading.Event()
        """Set when a job is submitted or cancelled."""
        self._envs, self._served = envs, served
        self._tickets: dict[str, Ticket] = {}
        self._finished: set[str] = set()
        self._submitting = threading.Lock()

    def submit(self, request: JobRequest, idempotency_key: str | None) -> Job:
        job_id = secrets.token_hex(12)
        if idempotency_key is not None:
            job_id = hashlib.sha256(idempotency_key.encode()).hexdigest()[:24]
        with self._submitting:
            if (earlier := read_ticket(self.folder(job_id))) is None:
                ticket = self._new_ticket(request)
                self.folder(job_id).write_json(REQUEST, ticket.model_dump(mode="json"))
                self._tickets[job_id] = ticket
                self._finished.discard(job_id)
                self.changed.set()
            elif earlier.request != request:
                raise InputError(
                    f"Idempotency-Key: expected a new key for a new request, received that of the "
                    f"job {job_id}, which asked for something else."
                )
        return self.get(job_id)

    def get(self, job_id: str) -> Job:
        names = self.folder(job_id).names() if _ID.fullmatch(job_id) else set()
        if REQUEST not in names or (ticket := self._ticket(job_id)) is None:
            raise NotFoundError(f"id: expected a job from /v1/jobs, received {job_id[:80]!r}.")
        folder, status, request = self.folder(job_id), _status(names), ticket.request
        done, outcome = 0, dict[str, Any]()
        if status == "succeeded":
            done, outcome = request.episodes, folder.read_json(SUMMARY) or {}
        elif SPEC in names and (spec := folder.spec()):
            done = sum(len(spec.episodes_of(s)) for s in episode_table.listed_shards(folder, spec))
        count = len(request.policies)
        return Job(
            id=job_id,
            status=status,
            created=ticket.created,
            request=request,
            progress=Progress(episodes_done=done * count, episodes=request.episodes * count),
            uri=str(folder),
            error=folder.read_json(FAILURE) if status == "failed" else None,
            # Not the summary's, which is out of date once the storage has moved.
            dataset=folder.dataset(request.record) if status == "succeeded" else None,
            **{name: outcome.get(name) for name in ("results", "comparisons", "notes")},
        )

    def newest(self, limit: int, offset: int) -> list[Job]:
        return [self.get(job_id) for job_id in self._ids()[::-1][offset : offset + limit]]

    def cancel(self, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        if self.get(job_id).status in _UNFINISHED:
            self.folder(job_id).write_json(CANCELLED, {"cancelled": _now()})
            self.changed.set()
        return self.get(job_id)

    def report(self, job_id: str) -> bytes:
        status = self.get(job_id).status
        if status != "succeeded" or (page := self.folder(job_id).read(REPORT)) is None:
            raise NotFoundError(f"The job {job_id} has no report: its status is {status}.")
        return page

    def unfinished(self) -> dict[str, Ticket]:
        """Oldest first."""
        waiting = {}
        for job_id in self._ids():
            if job_id not in self._finished and _status(self.folder(job_id).names()) in _UNFINISHED:
                waiting[job_id] = self._tickets[job_id]
            else:
                self._finished.add(job_id)
        return waiting

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self.root / job_id)

    def _ids(self) -> list[str]:
        ids = [name for name in JobFolder(self.root).names() if _ID.fullmatch(name)]
        dated = [(ticket.created, i) for i in ids if (ticket := self._ticket(i)) is not None]
        return [job_id for _, job_id in sorted(dated)]

    def _ticket(self, job_id: str) -> Ticket | None:
        if job_id not in self._tickets:
            try:
                ticket = read_ticket(self.folder(job_id))
            except InputError as error:  # one bad folder must not stop the rest
                logger.warning("%s", error)
                return None
            if ticket is not None:
                self._tickets[job_id] = ticket
        return self._tickets.get(job_id)

    def _new_ticket(self, request: JobRequest) -> Ticket:
        if request.env is not None and request.env not in self._envs:
            raise InputError(
                f"env: expected one of the names that the operator configured, "
                f"{sorted(self._envs)}, received {request.env!r}. Leave it out to play the "
                "checkpoint's own env."
            )
        if len(set(request.policies)) < len(request.policies):
            raise InputError(f"policies: expected each ID once, received {request.policies}.")
        if request.record and len(request.policies) > 1:
            raise InputError(f"record: expected one policy, received {len(request.policies)}.")
        if request.record == "minari":
            check_minari_installed()
        served = self._served()
        sources = [_source_of(policy_id, served) for policy_id in request.policies]
        if len(self._tickets) - len(self._finished) >= _MOST_QUEUED:
            raise UnavailableError(f"{_MOST_QUEUED} jobs are queued already. Try again later.")
        env = None if request.env is None else self._envs[request.env]
        return Ticket(created=_now(), request=request, sources=sources, env=env)


def read_ticket(folder: JobFolder) -> Ticket | None:
    document = folder.read_json(REQUEST)
    try:
        return None if document is None else Ticket.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{folder} holds a damaged {REQUEST}.") from error


def _source_of(policy_id: str, served: Served) -> ServedSource:
    """`game` stands for a multi-agent checkpoint that is served as `game.<module ID>`."""
    found = [served[policy_id]] if policy_id in served else []
    found = found or [
        source
        for name, source in served.items()
        if (
            name == f"{policy_id}.{source.module_id}"
            if source
            else name.startswith(f"{policy_id}.")
        )
    ]
    if None in found:
        raise UnavailableError(f"The policy {policy_id!r} has not loaded yet.")
    if len({source.location for source in found if source}) != 1:
        raise UnknownPolicyError(
            f"policies: expected IDs from {sorted(served)}, received {policy_id!r}."
        )
    assert found[0] is not None
    return found[0]


def _status(names: set[str]) -> Status:
    return next((status for name, status in _STATUS_OF_FILE.items() if name in names), "queued")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")

"""A job's folder, which is its only record. Files appear in it whole or not at all."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from policyserve.errors import InputError, StorageError
from policyserve.jobs.spec import FORMAT_VERSION, JobSpec, RequestedSpec
from policyserve.process.backoff import backoff
from policyserve.storage import Location
from policyserve.wire.job_options import Format

T = TypeVar("T")

REQUEST = "request.json"
SPEC = "spec.json"
CHECK = "check.json"
SUMMARY = "summary.json"
REPORT = "report.html"
FAILURE = "failure.json"
CANCELLED = "cancelled.json"
LEASE = "lease.json"
EPISODES = "episodes"
DATASET_FOLDERS = {"columns": "steps", "episodes": "rllib_episodes", "minari": "minari"}

OUTAGE_PATIENCE_S = 30.0

_PARTIAL = ".partial"
_ABANDONED_S = 600


class DamagedError(InputError):
    """A file in a job's folder is not what its name says."""


def module_folder(module_id: str) -> str:
    """Of a dataset with several modules."""
    return re.sub(r"[/\\]|^\.", "_", module_id)


def shard_file(shard: int) -> str:
    return f"{shard:05d}.parquet"


@dataclass(frozen=True)
class JobFolder:
    location: Location
    patience_s: float = 0.0
    """For how long a call to an object store that fails is tried again."""

    def __str__(self) -> str:
        return str(self.location)

    def patient(self) -> "JobFolder":
        return replace(self, patience_s=OUTAGE_PATIENCE_S if self.location.scheme else 0.0)

    def dataset(self, record: Format | None) -> str | None:
        return str(self.location / DATASET_FOLDERS[record]) if record else None

    def names(self, subfolder: str = "") -> set[str]:
        return set(self.sizes(subfolder))

    def sizes(self, subfolder: str = "", *, recursive: bool = False) -> dict[str, int]:
        """By path from the subfolder."""
        where = self.location / subfolder if subfolder else self.location
        found = self._retrying(lambda: where.listing(recursive=recursive))
        return {path: info.size for path, info in found.items()}

    def checksum(self, name: str) -> int:
        return self._retrying((self.location / name).checksum)

    def read(self, name: str) -> bytes | None:
        return self._retrying((self.location / name).read_if_there)

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        content = self.read(name)
        try:
            document = None if content is None else json.loads(content)
            version = FORMAT_VERSION if content is None else document["format_version"]  # type: ignore[index]
            newer = version > FORMAT_VERSION
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self.damaged(name) from None
        if newer:
            raise InputError(
                f"{self.location / name} has format version {version}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade policyserve."
            )
        return document

    def write_json(self, name: str, document: Mapping[str, Any]) -> None:
        """A spec and a request carry their own format version. The other files have had one."""
        stamped = {"format_version": 1, **document}
        self.write(name, json.dumps(stamped, allow_nan=False).encode() + b"\n")

    def write(self, name: str, content: bytes | Path) -> None:
        where = self.location / name
        drafts = self.location / _PARTIAL
        self._retrying(lambda: where.write_bytes(content, drafts=drafts))

    def remove(self, name: str) -> None:
        self._retrying((self.location / name).remove)

    def sweep(self) -> None:
        """Remove the drafts that killed writers left, and spare those of a second driver."""
        if self.location.scheme:
            return
        drafts = Path(self.location.path, _PARTIAL)
        with suppress(OSError):
            for draft in drafts.iterdir():
                if time.time() - draft.stat().st_mtime > _ABANDONED_S:
                    draft.unlink()

    def spec(self) -> JobSpec | None:
        document = self.read_json(SPEC)
        try:
            return None if document is None else JobSpec.model_validate(document)
        except ValidationError:
            raise self.damaged(SPEC) from None

    def spec_for(self, requested: RequestedSpec) -> JobSpec | None:
        """The spec of this very job, or None if the folder is free for it."""
        if spec := self.spec():
            if differences := spec.differences(requested):
                raise InputError(
                    f"{self} holds a different job, with {'; '.join(differences)}. It was left "
                    "as it is: choose another --out."
                )
            return spec
        for name in (SUMMARY, REPORT, EPISODES, *DATASET_FOLDERS.values()):
            if self._retrying((self.location / name).entry):
                if self.spec():  # another driver began meanwhile
                    return self.spec_for(requested)
                raise self.damaged(name)
        return None

    def claim(self, spec: JobSpec) -> JobSpec:
        """Write the spec unless it is there already, and give the one that holds."""
        if (held := self.spec_for(spec)) is None:
            self.write_json(SPEC, spec.model_dump(mode="json"))
        return held or self.spec_for(spec) or spec

    def damaged(self, name: str) -> InputError:
        return DamagedError(
            f"{self} holds a {name} that belongs to no job of policyserve's, or is damaged. It "
            "was left as it is: choose another --out."
        )

    def _retrying(self, attempt: Callable[[], T]) -> T:
        deadline, pauses = time.monotonic() + self.patience_s, backoff(0.25, 4.0)
        while True:
            try:
                return attempt()
            except StorageError:
                if time.monotonic() + (pause := next(pauses)) > deadline:
                    raise
            time.sleep(pause)

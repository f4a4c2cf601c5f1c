"""A file or folder, wherever it is. Whatever the storage raises becomes a StorageError."""

import os
import posixpath
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from policyserve.errors import StorageError, summarize
from policyserve.process.installs import explaining_missing
from policyserve.storage.disk import Disk
from policyserve.storage.store import Entry, Store

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_BUCKET_SCHEME = re.compile(r"(s3|gs|gcs):[/\\]*(.*)", re.IGNORECASE)
_SCHEME_OF_FILESYSTEM = {"local": "", "gcs": "gs"}
_REMEDIES = {
    "": "Check the path, its permissions and the free space.",
    "s3": "Check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for a store other "
    "than Amazon's, AWS_ENDPOINT_URL.",
    "gs": "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS.",
}
_ANONYMOUS = "anonymous@"


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None


def is_bucket(text: str) -> bool:
    return is_uri(text) and _BUCKET_SCHEME.match(text) is not None


@dataclass(frozen=True)
class Location:
    """`str()` gives a form that `parse` reads back, less any credentials."""

    store: Store = field(compare=False, repr=False)
    path: str
    scheme: str = ""
    query: str = ""
    anonymous: bool = False

    @classmethod
    def parse(cls, where: str | os.PathLike[str]) -> "Location":
        text = os.fspath(where)
        if (slip := _BUCKET_SCHEME.match(text)) and not is_uri(text):
            raise StorageError(
                f"{text} is no URI. Did you mean {slip[1]}://{slip[2]}? pathlib drops the second "
                "slash, so keep a URI in a str."
            )
        if not (uri := _URI.match(text)):
            return cls(Disk(), Path(text).expanduser().resolve().as_posix())
        scheme = {"gcs": "gs"}.get(uri[1].lower(), uri[1].lower())
        if scheme == "file":
            return cls.parse(_path_of_file_uri(text))
        if scheme not in _REMEDIES:
            raise StorageError(f"{scheme}:// is not supported. Use a path, s3:// or gs://.")
        address, _, query = uri[2].partition("?")
        authority, _, key = address.partition("/")
        bucket = authority.rpartition("@")[2]
        anonymous = authority == _ANONYMOUS + bucket
        with explaining_missing(f"{scheme}://", storage=True):
            from policyserve.storage.bucket import ERRORS, Bucket
        try:
            store = Bucket.connect(scheme, authority, query, anonymous)
        except ERRORS as error:
            cause = summarize(error).replace(authority, bucket)
            raise StorageError(
                f"Cannot open {scheme}://{bucket} ({cause}). {_REMEDIES[scheme]}"
            ) from error
        return cls(store, f"{bucket}/{key}".rstrip("/"), scheme, query, anonymous)

    @classmethod
    def on(cls, filesystem: Any, path: str) -> "Location":
        """A path on a file system of pyarrow's that the caller has already configured."""
        from policyserve.storage.bucket import Bucket

        scheme = _SCHEME_OF_FILESYSTEM.get(filesystem.type_name, filesystem.type_name)
        return cls(Bucket(filesystem), path.rstrip("/"), scheme) if scheme else cls.parse(path)

    def __str__(self) -> str:
        if not self.scheme:
            return self.path
        user = _ANONYMOUS if self.anonymous else ""
        return f"{self.scheme}://{user}{self.path}" + (f"?{self.query}" if self.query else "")

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    @property
    def lists_folders(self) -> bool:
        """On GCS pyarrow lists only folders that have a marker object, and few writers make one."""
        return self.scheme != "gs"

    def entry(self) -> Entry | None:
        with self._explaining("reach"):
            return self.store.entry(self.path)

    def is_file(self) -> bool:
        return (entry := self.entry()) is not None and not entry.is_dir

    def is_dir(self) -> bool:
        return (entry := self.entry()) is not None and entry.is_dir

    def folders(self) -> list["Location"]:
        found = self.listing(recursive=not self.lists_folders)
        names = {path.partition("/")[0] for path in found if "/" in path or found[path].is_dir}
        return [self / name for name in sorted(names)]

    def files(self) -> list["Location"]:
        found = self.listing()
        return [self / name for name in sorted(found) if not found[name].is_dir]

    def listing(self, *, recursive: bool = False) -> dict[str, Entry]:
        """By path from here. It may leave out folders, which `folders` never does."""
        with self._explaining("list"):
            return self.store.listing(self.path, recursive)

    def read_bytes(self) -> bytes:
        with self._explaining("read"), self.store.open(self.path) as file:
            return file.read()

    def read_if_there(self) -> bytes | None:
        with (
            self._explaining("read"),
            suppress(FileNotFoundError),
            self.store.open(self.path) as file,
        ):
            return file.read()
        return None

    def checksum(self) -> int:
        value = 0
        with self._explaining("read"), self.store.open(self.path) as file:
            while block := file.read(16 * 2**20):
                value = zlib.crc32(block, value)
        return value

    def write_bytes(self, content: bytes | Path, *, drafts: "Location | None" = None) -> None:
        """Write bytes, or a copy of a local file. It appears whole, or this raises.

        A local file is drafted in the folder `drafts`, or else beside its place.
        """
        with self._explaining("write"):
            self.store.write(self.path, content, (drafts or self.parent).path)

    def remove(self) -> None:
        with self._explaining("delete"), suppress(FileNotFoundError):
            self.store.remove(self.path)

    def check_writable(self) -> None:
        """Of a folder. It also shows missing credentials, or a missing bucket."""
        trial = self / f".writable-{uuid.uuid4().hex}"
        with self._explaining("write"):
            self.store.write(trial.path, b"", self.path)
        with suppress(StorageError):  # a writer needs no right to delete
            trial.remove()

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except self.store.errors as error:
            remedy = _REMEDIES.get(self.scheme, "")
            raise StorageError(f"Cannot {verb} {self} ({summarize(error)}). {remedy}") from error


def _path_of_file_uri(text: str) -> str:
    from urllib.request import url2pathname

    parts = urlsplit(text)
    if parts.netloc not in ("", "localhost"):
        raise StorageError(f"{text} names the host {parts.netloc}. A local URI begins file:///.")
    return url2pathname(parts.path)

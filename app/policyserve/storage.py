"""Local folders, `s3://` and `gs://` behind one path-like class, on pyarrow's file systems."""

import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from pyarrow import ArrowException, fs

from policyserve.errors import StorageError, summarize

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_MISTYPED_URI = re.compile(r"(s3|gs|gcs):[/\\]*(.*)", re.IGNORECASE)
_SCHEME_OF_FILESYSTEM = {"local": "", "s3": "s3", "gcs": "gs"}
_REMEDIES = {
    "": "Check the path and its permissions.",
    "s3": "Check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for a store other "
    "than Amazon's, AWS_ENDPOINT_URL.",
    "gs": "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS.",
}


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None


@dataclass(frozen=True)
class Location:
    """A file or folder. `str()` gives a form that `parse` reads back, less any credentials."""

    filesystem: fs.FileSystem = field(compare=False, repr=False)
    path: str
    scheme: str = ""
    query: str = ""

    @classmethod
    def parse(cls, where: str | os.PathLike[str]) -> "Location":
        text = os.fspath(where)
        if (slip := _MISTYPED_URI.match(text)) and not is_uri(text):
            raise StorageError(
                f"{text} is no URI. Did you mean {slip[1]}://{slip[2]}? pathlib drops the second "
                "slash, so keep a URI in a str."
            )
        if not (uri := _URI.match(text)):
            return cls(fs.LocalFileSystem(), Path(text).expanduser().resolve().as_posix())
        scheme = {"gcs": "gs"}.get(uri[1].lower(), uri[1].lower())
        if scheme == "file":
            return cls.parse(fs.FileSystem.from_uri(text)[1])
        if scheme not in _REMEDIES:
            raise StorageError(f"{scheme}:// is not supported. Use a path, s3:// or gs://.")
        address, _, query = uri[2].partition("?")
        authority, _, key = address.partition("/")
        bucket = authority.rpartition("@")[2]
        try:
            # Only the bucket goes through the URI parser: Tune's folder names are not URI-safe.
            filesystem, _ = fs.FileSystem.from_uri(
                f"{scheme}://{authority}?{_with_endpoint(scheme, query)}".rstrip("?")
            )
        except (OSError, ArrowException) as error:
            cause = summarize(error).replace(authority, bucket)
            raise StorageError(
                f"Cannot open {scheme}://{bucket} ({cause}). {_REMEDIES[scheme]}"
            ) from error
        return cls(filesystem, f"{bucket}/{key}".rstrip("/"), scheme, query)

    @classmethod
    def on(cls, filesystem: fs.FileSystem, path: str) -> "Location":
        """A path on a file system that the caller has already configured."""
        scheme = _SCHEME_OF_FILESYSTEM.get(filesystem.type_name, filesystem.type_name)
        return cls(filesystem, path.rstrip("/"), scheme) if scheme else cls.parse(path)

    def __str__(self) -> str:
        if not self.scheme:
            return self.path
        return f"{self.scheme}://{self.path}" + (f"?{self.query}" if self.query else "")

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    def is_file(self) -> bool:
        return bool(self._type() == fs.FileType.File)

    def is_dir(self) -> bool:
        return bool(self._type() == fs.FileType.Directory)

    def folders(self) -> list["Location"]:
        return self._children(fs.FileType.Directory)

    def files(self) -> list["Location"]:
        return self._children(fs.FileType.File)

    def read_bytes(self) -> bytes:
        with self.explaining("read"), self.filesystem.open_input_file(self.path) as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes | Path, *, drafts: "Location | None" = None) -> None:
        """Write bytes, or a copy of a local file. It appears whole or not at all.

        A local file is drafted in the folder `drafts`, or else beside its place.
        """
        with self.explaining("write"):
            if self.scheme:
                self._upload(content)
            else:
                _move_in(content, Path((drafts or self.parent).path), Path(self.path))

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn the file system's errors into a StorageError with a remedy."""
        try:
            yield
        except (OSError, ArrowException) as error:
            remedy = _REMEDIES.get(self.scheme, "")
            raise StorageError(f"Cannot {verb} {self} ({summarize(error)}). {remedy}") from error

    def _upload(self, content: bytes | Path) -> None:
        """Closing a stream publishes it, so the content goes in one call that Ctrl-C cannot cut."""
        if isinstance(content, bytes):
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)
        else:
            fs.copy_files(str(content), self.path, fs.LocalFileSystem(), self.filesystem)

    def _type(self) -> fs.FileType:
        with self.explaining("reach"):
            return self.filesystem.get_file_info(self.path).type

    def _children(self, kind: fs.FileType) -> list["Location"]:
        with self.explaining("list"):
            found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [self / name for name in sorted(f.base_name for f in found if f.type == kind)]


def _move_in(content: bytes | Path, drafts: Path, target: Path) -> None:
    draft = drafts / f".{uuid.uuid4().hex}"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())  # or the rename may reach the disk before the data
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def _with_endpoint(scheme: str, query: str) -> str:
    """Unless its URI names an endpoint, pyarrow asks Amazon for the region of every S3 bucket."""
    options = dict(parse_qsl(query))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3":
        if endpoint:
            options.setdefault("endpoint_override", endpoint)
        if "endpoint_override" in options:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            options.setdefault("region", region or "us-east-1")
    return urlencode(options)

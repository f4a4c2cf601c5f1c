"""S3, Google Cloud Storage and any other file system of pyarrow's."""

import os
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import parse_qsl, urlencode

import pyarrow as pa
from pyarrow import fs

from policyserve.storage.store import Entry

ERRORS = (OSError, pa.ArrowException)

_S3_KEYS = ("access_key", "secret_key", "session_token")
_GCS_PATIENCE_S = 10
"""pyarrow's own is 15 minutes."""
_LARGEST_SINGLE_PUT = 8 * 2**20
"""A little under the size at which pyarrow would begin a multipart upload."""


@dataclass(frozen=True)
class Bucket:
    filesystem: fs.FileSystem
    errors = ERRORS

    @classmethod
    def connect(cls, scheme: str, authority: str, query: str, anonymous: bool) -> "Bucket":
        """Only the bucket goes through the URI parser: Tune's folder names are not URI-safe."""
        options = urlencode(_defaults(scheme, query) | dict(parse_qsl(query)))
        filesystem, _ = fs.FileSystem.from_uri(f"{scheme}://{authority}?{options}")
        if anonymous and scheme == "s3":  # pyarrow reads the word as an access key
            unsigned = {"anonymous": True, **dict.fromkeys(_S3_KEYS)}
            filesystem = fs.S3FileSystem(**_options_of(filesystem) | unsigned)
        return cls(filesystem)

    def entry(self, path: str) -> Entry | None:
        info = self.filesystem.get_file_info(path)
        return None if info.type == fs.FileType.NotFound else _entry(info)

    def listing(self, path: str, recursive: bool) -> dict[str, Entry]:
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        return {
            name: _entry(info)
            for info in self.filesystem.get_file_info(selector)
            if (name := info.path.removeprefix(path).strip("/"))
        }

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self.filesystem.open_input_file(path))

    def write(self, path: str, content: bytes | Path, drafts: str) -> None:
        if isinstance(content, bytes):
            self._upload(path, pa.py_buffer(content))
        else:
            with pa.memory_map(str(content)) as file:
                self._upload(path, file.read_buffer())

    def remove(self, path: str) -> None:
        self.filesystem.delete_file(path)

    def _upload(self, path: str, content: pa.Buffer) -> None:
        if self.filesystem.type_name == "s3" and content.size > _LARGEST_SINGLE_PUT:
            _upload_in_parts(path, content, _options_of(self.filesystem))
        else:
            # Closing a stream publishes it, so the content goes in one call that Ctrl-C cannot cut.
            with self.filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)
        try:
            stored = self.filesystem.get_file_info(path).size
        except ERRORS:  # the store has said that it took the file, and a writer need not read
            return
        if stored != content.size:
            raise OSError(f"the store took {content.size} bytes, and holds {stored or 'none'}")


def _entry(info: fs.FileInfo) -> Entry:
    return Entry(info.type == fs.FileType.Directory, info.size or 0, info.mtime_ns)


def _upload_in_parts(path: str, content: pa.Buffer, options: dict[str, Any]) -> None:
    """boto3 aborts an upload that fails. pyarrow cannot, and its parts would be billed for ever.

    Everything else stays with pyarrow, which takes half the CPU for a request.
    """
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore import UNSIGNED, config, exceptions, session

    endpoint = options["endpoint_override"] or None
    if endpoint and "://" not in endpoint:
        endpoint = f"{options['scheme']}://{endpoint}"
    settings = config.Config(
        signature_version=UNSIGNED if options["anonymous"] else None,
        retries={"mode": "standard"},
        request_checksum_calculation="when_required",  # many stores know none of the newer ones
    )
    keys = [options[name] or None for name in _S3_KEYS]
    try:
        core = session.get_session()
        core.register_component("data_loader", _service_models())
        client = boto3.Session(*keys, botocore_session=core).client(
            "s3",
            options["region"],
            endpoint_url=endpoint,
            verify=options["tls_ca_file_path"] or None,
            config=settings,
        )
        with closing(client):
            parts = TransferConfig(multipart_threshold=_LARGEST_SINGLE_PUT)
            client.upload_fileobj(pa.BufferReader(content), *path.split("/", 1), Config=parts)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise OSError(str(error)) from error


@cache
def _service_models() -> Any:
    """Each session would parse megabytes of JSON again."""
    from botocore.loaders import create_loader

    return create_loader()


def _options_of(filesystem: fs.S3FileSystem) -> dict[str, Any]:
    """Pickling is the only way in which pyarrow tells them."""
    return dict(filesystem.__reduce__()[1][0])


def _defaults(scheme: str, query: str) -> dict[str, str]:
    if scheme == "gs":
        return {"retry_limit_seconds": str(_GCS_PATIENCE_S)}
    options = {"allow_delayed_open": "true"}  # or even an empty file is a multipart upload
    # Unless its URI names an endpoint, pyarrow asks Amazon for the region of every bucket.
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options["endpoint_override"] = endpoint
    if endpoint or "endpoint_override" in dict(parse_qsl(query)):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        options["region"] = region or "us-east-1"
    return options

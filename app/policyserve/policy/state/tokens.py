"""State tokens: `<format>.<policy version>.<base64 of the memory record and its CRC-32>`."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import pybase64  # the standard library's would take as long as an LSTM's step

from policyserve.errors import InputError, StateVersionError
from policyserve.wire.observations import describe_value

FORMAT = "1"
_HEADER = re.compile(r"(\d{1,3})\.([0-9a-f]{16})\.")


def encode(version: str, record: bytes) -> str:
    payload = pybase64.b64encode_as_string(record + zlib.crc32(record).to_bytes(4, "little"))
    return f"{FORMAT}.{version}.{payload}"


def version_of(token: Any) -> str | None:
    """The policy version that made a token, or None if this is no token."""
    header = _HEADER.match(token) if isinstance(token, str) else None
    return header[2] if header else None


def decode(token: Any, versions: Sequence[str], size: int | None, field: str) -> bytes:
    """`versions` are those that are accepted, the current one first."""
    header = _HEADER.match(token) if isinstance(token, str) else None
    if header is None:
        raise InputError(
            f"{field}: expected the state token of the previous step, or null to start an "
            f"episode, received {describe_value(token)}."
        )
    if header[2] not in versions:
        raise StateVersionError(
            f"{field}: expected a token of policy version {versions[0]}, received one of version "
            f"{header[2]}. Finish the episode on that policy, or start a new one with null."
        )
    if header[1] != FORMAT:
        raise StateVersionError(
            f"{field}: expected a token of format {FORMAT}, received format {header[1]}, from a "
            "newer policyserve. Upgrade this one, or start a new episode with null."
        )
    try:
        fits = size is None or len(token) - header.end() <= 2 * size + 12
        payload = pybase64.b64decode(token[header.end() :], validate=True) if fits else b""
    except ValueError:
        payload = b""
    record = payload[:-4]
    if size not in (None, len(record)) or zlib.crc32(record).to_bytes(4, "little") != payload[-4:]:
        raise InputError(
            f"{field}: expected the state token of the previous step, received one that was cut "
            "or changed. Pass it on exactly as it came."
        )
    return record

"""The requests that go from a socket straight to the lane. A caller repeats few heads."""

import itertools
import re
import uuid
from dataclasses import dataclass

from policyserve.api import problems
from policyserve.api.bodies import Headers
from policyserve.api.calls import INFER, FindTaker, Head
from policyserve.api.keys import KeyCheck
from policyserve.api.origins import OriginCheck
from policyserve.api.problems import ForbiddenError
from policyserve.api.v1.schemas import POSTS
from policyserve.errors import UnauthorizedError

_LONGEST_HEAD = 4096
_LONGEST_BODY = 2**18
_MOST_KEPT = 1024

# Far stricter than HTTP, so that no other parser could read such a head differently.
_PLAIN = re.compile(rb"POST ([!-~]++) HTTP/1\.1((?:\r\n[\w-]++: [ -~]*+(?<! ))++)")
_NAME, _QUERY = rb"(?P<name>\w[\w.-]*)", rb"(?:\?(?P<query>[^#]*))?"
_ROUTES = "|".join(operation.name for operation in POSTS).encode()
_V1 = re.compile(rb"(?P<path>/v1/policies/%b/(?P<route>%b))%b" % (_NAME, _ROUTES, _QUERY))
_V2 = re.compile(rb"(?P<path>/v2/models/%b(?:/versions/(?P<version>\w+))?/infer)" % _NAME)
_STREAM = re.compile(rb"(?P<path>/v1/policies/%b/stream)%b" % (_NAME, _QUERY))
_NOT_PLAIN = frozenset(
    (b"transfer-encoding", b"content-encoding", b"expect", b"x-request-timeout-seconds")
)
# Java's client offers HTTP/2 in every request, and the offer may be ignored.
_PLAIN_CONNECTIONS = (b"keep-alive", b"close", b"upgrade, http2-settings")

# IDs look like Serve's. A random start and a count are as unique, and far quicker.
_ID_FORMAT = str(uuid.uuid4())[:24].encode() + b"%012x"
new_request_id = map(_ID_FORMAT.__mod__, itertools.count()).__next__


@dataclass(frozen=True, slots=True)
class PlainHead:
    head: Head
    request_id: bytes | None
    cors: bytes
    """The header lines that a web page needs in any answer."""
    length: int = 0
    closes: bool = False


class Heads:
    """Gives None for anything unusual, or a wrong key or origin: the ordinary path answers that."""

    def __init__(self, find_taker: FindTaker, root_path: str) -> None:
        self.find_taker = find_taker
        self.kept: dict[bytes, PlainHead] = {}
        """What `read_post` gave lately, by its text."""
        self._root_path = root_path
        self._check_key = KeyCheck()
        self._check_origin = OriginCheck(has_keys=self._check_key.has_keys)

    def read_post(self, text: bytes) -> PlainHead | None:
        if len(text) > _LONGEST_HEAD or not (match := _PLAIN.fullmatch(text)):
            return None
        lines = [line.partition(b": ") for line in match[2].split(b"\r\n")[1:]]
        headers = {field.lower(): value for field, _, value in lines}
        length = headers.get(b"content-length", b"")
        connection = headers.get(b"connection", b"keep-alive").lower()
        if (
            not (target := _V1.fullmatch(match[1]) or _V2.fullmatch(match[1]))
            or len(headers) != len(lines)
            or not _NOT_PLAIN.isdisjoint(headers)
            or connection not in _PLAIN_CONNECTIONS
            or headers.get(b"upgrade", b"h2c") != b"h2c"
            or not (length.isdigit() and len(length) < 8 and int(length) <= _LONGEST_BODY)
        ):
            return None
        plain = self._admit(target, INFER, headers, int(length), connection == b"close")
        if plain and plain.request_id is None:
            if len(self.kept) >= _MOST_KEPT:
                self.kept.clear()
            self.kept[text] = plain
        return plain

    def read_handshake(self, url: bytes, fields: list[tuple[bytes, bytes]]) -> PlainHead | None:
        target, headers = _STREAM.fullmatch(url), dict(fields)
        return (
            self._admit(target, "act", headers) if target and len(headers) == len(fields) else None
        )

    def _admit(
        self,
        target: re.Match[bytes],
        usual_route: str,
        headers: Headers,
        length: int = 0,
        closes: bool = False,
    ) -> PlainHead | None:
        groups = target.groupdict()
        parts = {name: it.decode("latin-1") for name, it in groups.items() if it}
        try:
            self._check_key(headers.get(b"authorization"), parts["path"])
            cors = b"".join(b"%b: %b\r\n" % it for it in self._check_origin(headers))
        except (UnauthorizedError, ForbiddenError):
            return None
        its_id = None
        if b"x-request-id" in headers:
            its_id = problems.request_id({"headers": headers.items()}).encode()
        route, path = parts.get("route", usual_route), self._root_path + parts["path"]
        query = groups.get("query") or b""
        head = Head.read(parts["name"], route, path, headers, query, parts.get("version"))
        return PlainHead(head, its_id, cors, length, closes)

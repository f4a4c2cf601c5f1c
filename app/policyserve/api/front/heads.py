"""The heads of the requests that the fast lane takes. A caller repeats few, so they are kept."""

import re
from http import HTTPStatus

from policyserve.api import bodies, problems
from policyserve.api.front.lane import FindLane, Head
from policyserve.api.problems import ForbiddenError
from policyserve.api.v1.policy_routes import CONTENT_TYPES
from policyserve.errors import UnauthorizedError

_LONGEST_HEAD = 4096
_LONGEST_BODY = 2**18
_MOST_KEPT = 1024

# Far stricter than HTTP, so that no other parser could read such a head differently.
_PLAIN = re.compile(
    rb"POST (/v1/policies/([\w.-]+)/(\w+)) HTTP/1\.1((?:\r\n[\w-]++: [ -~]*+(?<! ))++)"
)
_NOT_PLAIN = frozenset(
    (b"transfer-encoding", b"content-encoding", b"expect", b"x-request-timeout-seconds")
)
# Java's client offers HTTP/2 in every request, and the offer may be ignored.
_PLAIN_CONNECTIONS = (b"keep-alive", b"close", b"upgrade, http2-settings")


class Heads:
    def __init__(self, find_lane: FindLane) -> None:
        self._find_lane = find_lane
        self._kept: dict[bytes, Head] = {}

    def read(self, text: bytes) -> Head | None:
        """None for anything unusual, or a wrong key or origin: the ordinary path answers that."""
        if head := self._kept.get(text):
            if head.lane is self._find_lane(head.policy_id):
                return head
            self._kept.clear()
        head = self._parse(text)
        if head and head.request_id is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            self._kept[text] = head
            head.lane.on_close.add(self._kept.clear)
        return head

    def _parse(self, text: bytes) -> Head | None:
        if len(text) > _LONGEST_HEAD or not (match := _PLAIN.fullmatch(text)):
            return None
        path, policy_id, name = (part.decode() for part in match.groups()[:3])
        lane = self._find_lane(policy_id)
        if lane is None or (route := lane.app.posts.get(name)) is None:
            return None
        lines = [line.partition(b": ") for line in match[4].split(b"\r\n")[1:]]
        headers = {field.lower(): value for field, _, value in lines}
        length = headers.get(b"content-length", b"")
        connection = headers.get(b"connection", b"keep-alive").lower()
        if (
            len(headers) != len(lines)
            or not _NOT_PLAIN.isdisjoint(headers)
            or connection not in _PLAIN_CONNECTIONS
            or headers.get(b"upgrade", b"h2c") != b"h2c"
            or not (length.isdigit() and len(length) < 8)
            or int(length) > min(_LONGEST_BODY, lane.app.limits.max_body_bytes)
        ):
            return None
        try:
            lane.app.check_key(headers.get(b"authorization"), path)
            cors = b"".join(b"%b: %b\r\n" % it for it in lane.app.check_origin(headers))
        except (UnauthorizedError, ForbiddenError):
            return None
        its_id = None
        if b"x-request-id" in headers:
            its_id = problems.request_id({"headers": headers.items()}).encode()
        sends = bodies.sends_msgpack(headers)
        wants = bodies.wants_msgpack(headers, sends)
        answer = status_line(route.status) + b"content-type: %b\r\n" % CONTENT_TYPES[wants]
        closes = connection == b"close"
        return Head(
            policy_id,
            lane,
            route,
            path,
            int(length),
            sends,
            wants,
            closes,
            its_id,
            cors,
            answer + cors,
        )


def status_line(status: int) -> bytes:
    return b"HTTP/1.1 %d %b\r\n" % (status, HTTPStatus(status).phrase.encode())

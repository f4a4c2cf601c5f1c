"""Errors as RFC 9457 problem details, and the log line that each one leaves."""

import difflib
import json
import logging
import traceback
import uuid
from collections.abc import Collection, Iterable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import orjson
from starlette.responses import Response
from starlette.types import Scope

from policyserve.errors import InputError, PolicyServeError, UnavailableError, UnknownPolicyError
from policyserve.wire.observations import describe_value, short_repr

PROBLEM_JSON = "application/problem+json"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_PRINTABLE = bytes(range(32, 127))
_LONGEST_ID = 256

logger = logging.getLogger("policyserve.requests")


class ForbiddenError(PolicyServeError):
    code = "forbidden"
    http_status = 403


class MethodNotAllowedError(PolicyServeError):
    code = "method_not_allowed"
    http_status = 405


class MediaTypeError(InputError):
    code = "unsupported_media_type"
    http_status = 415


def report(error: Exception, scope: Scope) -> dict[str, Any]:
    """Log a failed request, and give the problem that its caller is told."""
    its_id = request_id(scope)
    told = error
    if not isinstance(told, PolicyServeError):
        told = PolicyServeError("The server failed. Its log has the cause, under this request_id.")
    _log(error, told, its_id, scope)
    return {
        "type": "about:blank",
        "title": HTTPStatus(told.http_status).phrase,
        "status": told.http_status,
        "code": told.code,
        # A message may quote a lone surrogate, which no encoder takes.
        "detail": str(told).encode(errors="backslashreplace").decode(),
        "request_id": its_id,
    }


def problem_response(
    problem: dict[str, Any], path: str, headers: Mapping[str, str] | None = None
) -> Response:
    status = problem["status"]
    headers = {**_HEADERS.get(status, {}), **(headers or {})}
    if path == "/v2" or path.startswith("/v2/"):  # the Open Inference Protocol has its own shape
        body = {"error": f"{problem['detail']} (request {problem['request_id']})"}
        return Response(orjson.dumps(body), status, headers, "application/json")
    return Response(orjson.dumps(problem), status, headers, PROBLEM_JSON)


def unknown_policy(policy_id: str, known: Collection[str]) -> UnknownPolicyError:
    return UnknownPolicyError(
        f"policy: expected one of {sorted(known)}, received {short_repr(policy_id)}."
        f"{_suggestion(policy_id, known)}"
    )


def unknown_field(
    name: Any, known: Collection[str], hint: str = "", within: str = "body"
) -> InputError:
    return InputError(
        f"{within}: expected fields from {list(known)}, received {short_repr(name)}."
        f"{hint or _suggestion(name, known)}"
    )


def from_validation(faults: Iterable[Mapping[str, Any]], fields: Collection[str]) -> InputError:
    """Pydantic's findings, in the words that the other routes use."""
    lines = []
    for fault in list(faults)[:3]:
        place = [str(part) for part in fault["loc"]]
        field = ".".join(place[1:] or place)
        if fault["type"] == "extra_forbidden":
            lines.append(str(unknown_field(field, fields)))
        elif fault["type"] == "missing":
            lines.append(f"{field}: expected a value, received nothing.")
        else:
            expected = fault["msg"].replace("Input should be", "expected").rstrip(".")
            lines.append(f"{field}: {expected}, received {describe_value(fault.get('input'))}.")
    return InputError(" ".join(lines))


def _suggestion(name: Any, known: Collection[str]) -> str:
    name = name[:100].lower() if isinstance(name, str) else short_repr(name)
    near = difflib.get_close_matches(name, known, n=1)
    near = near or [other for other in known if len(name) > 2 and other.startswith(name)]
    return f" Did you mean {near[0]!r}?" if near else ""


def request_id(scope: Scope) -> str:
    """The first such header, which Ray Serve repeats in its answer, as printable ASCII."""
    given = next((v for name, v in scope.get("headers", ()) if name == b"x-request-id"), b"")
    return quote(given[:_LONGEST_ID], _PRINTABLE)[:_LONGEST_ID].strip() or str(uuid.uuid4())


def warn(event: str, scope: Scope, **fields: Any) -> None:
    """Log something about a request that was answered."""
    _write(logging.WARNING, event, request_id(scope), scope, fields)


def _log(error: Exception, told: PolicyServeError, its_id: str, scope: Scope) -> None:
    """Messages quote what the caller sent, so none is logged: a bug shows its type and stack."""
    fields: dict[str, Any] = {"status": told.http_status, "code": told.code}
    cause = error.__cause__ if isinstance(error, UnavailableError) else None
    if fault := error if told is not error else cause:
        fields["exception"] = type(fault).__name__
        fields["stack"] = [
            f"{frame.filename}:{frame.lineno} {frame.name}"
            for frame in traceback.extract_tb(fault.__traceback__)
        ]
    _write(logging.ERROR if fault else logging.INFO, "request_failed", its_id, scope, fields)


def _write(level: int, event: str, its_id: str, scope: Scope, fields: dict[str, Any]) -> None:
    if logger.isEnabledFor(level):
        record = {"event": event, "request_id": its_id, "path": scope.get("path", "")[:200]}
        logger.log(level, "%s", json.dumps(record | fields, separators=(",", ":")))

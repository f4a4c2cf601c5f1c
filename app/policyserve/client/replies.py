"""What a reply means: an answer, or a typed error that may or may not be worth another try."""

from typing import Any

import orjson

from policyserve import errors
from policyserve.client.connections import STREAMED, Reply
from policyserve.errors import InputError, PolicyServeError, ServerError, UnavailableError
from policyserve.wire.packing import unpack

_BY_CODE = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, PolicyServeError)
} | {"internal_error": ServerError}

# For the answers of Ray Serve, HAProxy or an ingress, and for codes that only the API has.
_BY_STATUS: dict[int, type[PolicyServeError]] = {
    401: errors.UnauthorizedError,
    403: errors.UnauthorizedError,
    404: errors.NotFoundError,
    408: UnavailableError,
    409: errors.StateVersionError,
    413: errors.TooLargeError,
    422: InputError,
    429: UnavailableError,
    503: UnavailableError,
}


def read_reply(reply: Reply, url: str) -> Any:
    """The decoded body. Raises UnavailableError exactly when a later try may work."""
    document = _decode(reply, url)
    if 200 <= reply.status < 300 or reply.status == 307:
        return document
    is_problem = isinstance(document, dict) and isinstance(document.get("code"), str)
    if reply.status == STREAMED and not is_problem:
        return document
    if is_problem and "detail" in document:
        status = document.get("status", reply.status)
        kind = _BY_CODE.get(document["code"]) or _BY_STATUS.get(status, ServerError)
        hint = " Set POLICYSERVE_API_KEY, or pass api_key." if status == 401 else ""
        raise kind(f"{document['detail']}{hint} (request {document.get('request_id')})")
    kind = _BY_STATUS.get(reply.status, UnavailableError if reply.status >= 500 else ServerError)
    text = " ".join(reply.body[:200].decode(errors="replace").split())
    raise kind(f"{url} answered {reply.status}: {text or 'no reason given'}")


def retry_after(reply: Reply | None) -> float:
    seconds = reply.headers.get(b"retry-after", b"") if reply else b""
    return float(seconds) if seconds.isdigit() else 0.0


def _decode(reply: Reply, url: str) -> Any:
    kind = reply.headers.get(b"content-type", b"")
    try:
        if b"msgpack" in kind:
            return unpack(reply.body, tuples=True)
        if b"json" in kind:
            return orjson.loads(reply.body)
    except (InputError, ValueError):
        if reply.status < 300:
            raise ServerError(f"{url} gave an answer that is not {kind.decode()}.") from None
    return reply.body.decode(errors="replace")

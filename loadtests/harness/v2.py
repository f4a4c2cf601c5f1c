"""The bodies of the Open Inference Protocol, written and read by NVIDIA's tritonclient."""

import time
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection, HTTPException
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput, InferResult
from tritonclient.utils import np_to_triton_dtype

from harness.trials import Endpoint, Query, Reply
from policyserve import ServerError, UnavailableError
from policyserve.client.session import FIRST_PAUSE, LONGEST_PAUSE
from policyserve.process.backoff import backoff

_JSON_LENGTH = "Inference-Header-Content-Length"
_TRIES = 11  # as many as `Client` makes


def write(
    tensors: Mapping[str, np.ndarray], outputs: Sequence[str], binary: bool
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers. If it names no outputs, they all come back as binary."""
    inputs = [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        for name, array in tensors.items()
    ]
    for tensor in inputs:
        tensor.set_data_from_numpy(tensors[tensor.name()], binary)
    wanted = [InferRequestedOutput(name, binary) for name in outputs]
    body, length = InferenceServerClient.generate_request_body(inputs, wanted)
    return body, {_JSON_LENGTH: str(length)} if length else {}


def read(reply: Reply) -> InferResult:
    length = reply.headers[_JSON_LENGTH]
    return InferenceServerClient.parse_response_body(reply.body, header_length=length)


def endpoint(
    name: str, url: str, headers: dict[str, str], rows: np.ndarray, actions: Any, binary: bool
) -> Endpoint:
    """One row a request. Binary is what tritonclient sends by default."""
    outputs = [] if binary else ["action"]
    written = [write({"observation": row[None]}, outputs, binary) for row in rows]
    queries = [Query(body, action) for (body, _), action in zip(written, actions, strict=True)]
    return Endpoint(name, url, written[0][1] | headers, queries, action_of=_action)


def _action(reply: Reply) -> np.ndarray:
    return read(reply).as_numpy("action").ravel()


class Caller:
    """It keeps a connection, and retries what the manual says may be retried, and nothing else."""

    def __init__(self, url: str, model: str) -> None:
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
        self._path = f"/v2/models/{model}/infer"

    def infer(
        self, tensors: Mapping[str, np.ndarray], outputs: Sequence[str], binary: bool
    ) -> InferResult:
        request = write(tensors, outputs, binary)
        for pause in islice(backoff(FIRST_PAUSE, LONGEST_PAUSE), _TRIES):
            try:
                self._connection.request("POST", self._path, *request)
                answer = self._connection.getresponse()
                reply = Reply(answer.headers, answer.read())
            except (OSError, HTTPException) as error:
                self.close()
                problem = repr(error)
            else:
                if answer.status == 200:
                    return read(reply)
                problem = f"/v2 answered {answer.status}: {reply.body[:200]!r}"
                is_proxys = reply.headers.get_content_subtype() != "json"
                if answer.status not in (408, 503) and not (answer.status == 500 and is_proxys):
                    raise ServerError(problem)
                pause = max(pause, float(reply.headers["Retry-After"] or 0))
            time.sleep(pause)
        raise UnavailableError(f"{problem}. Tries: {_TRIES}.")

    def close(self) -> None:
        self._connection.close()

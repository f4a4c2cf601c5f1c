"""The bodies of the Open Inference Protocol, written and read by NVIDIA's tritonclient."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput, InferResult
from tritonclient.utils import np_to_triton_dtype

from harness.trials import Endpoint, Query, Reply

_JSON_LENGTH = "Inference-Header-Content-Length"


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

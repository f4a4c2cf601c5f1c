"""Run a graph with convolutions on a few batch sizes only.

On CUDA, ONNX Runtime plans each convolution anew whenever its input's shape differs from the last
call's. It remembers no earlier plan, so each size needs a session of its own.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from policyserve.nests import Array

SIZES = (1, 4, 16, 64, 256)

# A node's op_type as protobuf writes it. The light install has no `onnx` to parse a graph with.
_CONVOLUTIONS = (b"\x22\x04Conv", b"\x22\x0dConvTranspose")


class Runnable(Protocol):
    outputs: list[str]

    def run(self, named: dict[str, Array]) -> list[Array]: ...


def has_convolutions(model: bytes) -> bool:
    return any(name in model for name in _CONVOLUTIONS)


class PaddedSessions:
    def __init__(self, start: Callable[[], Runnable]) -> None:
        self._sessions = {size: start() for size in SIZES}
        self.outputs = self._sessions[SIZES[0]].outputs

    def run(self, named: dict[str, Array]) -> list[Array]:
        count, most = len(next(iter(named.values()))), SIZES[-1]
        parts = [
            self._run_rows(named, first, min(first + most, count))
            for first in range(0, count, most)
        ]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _run_rows(self, named: dict[str, Array], first: int, end: int) -> list[Array]:
        size = next(size for size in SIZES if size >= end - first)
        # The last row is repeated, since zeros may be no valid input.
        rows = np.minimum(np.arange(first, first + size), end - 1)
        outputs = self._sessions[size].run({name: leaf[rows] for name, leaf in named.items()})
        return [output[: end - first] for output in outputs]

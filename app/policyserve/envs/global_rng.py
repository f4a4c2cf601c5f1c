"""The process-wide generators of Python, NumPy and torch, which many envs draw from."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value % 2**32)
    if torch := _torch():
        torch.default_generator.manual_seed(value)


def snapshot() -> bytes:
    """Differs from an earlier one if anything was drawn in between."""
    torch = _torch()
    tensor_state = torch.get_rng_state().numpy().tobytes() if torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), tensor_state))


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the caller's own random streams as they were."""
    torch = _torch()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tensor_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(tensor_state)


def _torch() -> Any:
    """An env that has not imported torch does not draw from it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_rng_state") else None

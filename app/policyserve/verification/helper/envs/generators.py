"""The process-wide generators of Python, NumPy and torch, as an env meets them."""

from __future__ import annotations

import importlib
import random
import sys
from contextlib import suppress
from typing import Any


def seed(value: int) -> None:
    """As a job does before each episode."""
    random.seed(value)
    with suppress(ImportError):
        importlib.import_module("numpy.random").seed(value % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(value)


def state() -> Any:
    torch: Any = sys.modules.get("torch")
    return (
        random.getstate(),
        sys.modules["numpy"].random.get_state(),
        torch and torch.get_rng_state(),
    )


def swap(new: Any) -> Any:
    """Gives the state that `new` replaces."""
    old = state()
    random.setstate(new[0])
    sys.modules["numpy"].random.set_state(new[1])
    if new[2] is not None:
        sys.modules["torch"].set_rng_state(new[2])
    return old

"""Process-wide state that RLlib's and the user's code touch. One thread at a time changes it."""

import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from policyserve.envs import global_rng

_LOCK = threading.RLock()


@contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators for code that draws from them, and put them back after."""
    gpus = [] if device == "cpu" else [torch.device(device)]
    with _LOCK, global_rng.preserved(), torch.random.fork_rng(gpus, enabled=bool(gpus)):
        random.seed(seed)
        np.random.seed([seed % 2**32, seed >> 32])
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def hushed() -> Iterator[None]:
    """Hide the deprecation notices that RLlib and torch give about their own internals."""
    thread = threading.get_ident()

    def is_heard(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    handlers.add(logging.lastResort or logging.NullHandler())
    with _LOCK, warnings.catch_warnings(action="ignore"):
        for handler in handlers:
            handler.addFilter(is_heard)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(is_heard)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off on CUDA. It keeps ten bits of a float, and moves actions by about 1e-3.

    Each kind of operation has a setting of its own, which overrides every wider switch. torch also
    keeps two older switches, and raises if code reads one that disagrees with those settings, as
    `cudnn.flags` does. So both are set.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # `cudnn` stands for all of CUDA. Convolutions follow it after a module's own `cudnn.flags`.
    kinds = [cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    with _LOCK:
        before = [kind.fp32_precision for kind in kinds]
        _set_precisions(kinds, ["ieee"] * len(kinds))
        matmul = torch.get_float32_matmul_precision()
        try:
            allow_tf32 = cudnn.allow_tf32
        except RuntimeError:  # it disagrees with "ieee"
            allow_tf32 = True
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(matmul)
            cudnn.allow_tf32 = allow_tf32
            _set_precisions(kinds, before)


def _set_precisions(kinds: list[Any], precisions: list[str]) -> None:
    """A setting that can follow a wider switch is left to, since reading one cannot tell."""
    for kind, precision in zip(kinds, precisions, strict=True):
        if kind.fp32_precision == precision == "tf32":
            continue  # as `allow_tf32` has just set it, with which it must go on agreeing
        kind.fp32_precision = "none"
        if kind.fp32_precision != precision:
            kind.fp32_precision = precision

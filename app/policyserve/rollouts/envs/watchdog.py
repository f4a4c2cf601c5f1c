"""Give up on an env that hangs. No call can be made to return, so play runs in its own thread."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from policyserve.rollouts.envs.pool import EnvFault, EnvPool, Position, Stopped

T = TypeVar("T")

_POLL_S = 0.1
_SLOWER_TO_MAKE = 5
"""Starting a simulator takes longer than stepping it."""


def watched(
    work: Callable[[], T],
    pool: EnvPool,
    timeout_s: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> T:
    """With a timeout of 0 nothing is watched, and `work` runs on the caller's thread."""
    if not timeout_s:
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="policyserve-envs", daemon=True)
    thread.start()
    # Counting polls, not time, forgives a process that was suspended.
    last, polls = None, 0
    try:
        while not wait([outcome], _POLL_S).done:
            pool.stopping = should_stop()
            position = pool.position()
            last, polls = position, polls + 1 if position == last else 0
            allowed_s = timeout_s * (_SLOWER_TO_MAKE if position and position.seed is None else 1)
            if position is not None and polls * _POLL_S >= allowed_s:
                _interrupt(thread)
                raise _hang(position, allowed_s)
    except BaseException:
        pool.stopping = True
        thread.join(1)
        raise
    return outcome.result()


def _hang(position: Position, waited_s: float) -> EnvFault:
    what = f"hung: it timed out after {waited_s:g} s. If it is only slow, raise --step-timeout."
    if position.seed is None:
        return EnvFault(f"Making or closing the env {what}")
    return EnvFault.at(position.seed, position.step, f"the env {what}")


def _interrupt(thread: threading.Thread) -> None:
    """Ends a loop in Python, which would otherwise spin on. A blocked thread is left asleep."""
    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident), ctypes.py_object(Stopped)
    )

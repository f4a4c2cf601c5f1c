"""Give up on an env that hangs. No call can be made to return, so play runs in its own thread."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from policyserve.envs.simulators.connections import waited_for
from policyserve.rollouts.envs.pool import EnvFault, EnvPool, Position, Stopped

T = TypeVar("T")

_HUNG = "hung: it timed out after {:g} s. If it is only slow, raise --step-timeout."
_POLL_S = 0.1
_SIMULATORS_EXIT_S = 3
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
            simulator = waited_for.get(thread.ident or 0)
            if position is None:
                continue
            starting = position.seed is None or (simulator and not simulator.has_answered)
            if polls * _POLL_S < (allowed_s := timeout_s * (_SLOWER_TO_MAKE if starting else 1)):
                continue
            hung = _HUNG.format(allowed_s)
            if simulator is None or simulator.is_broken:
                _interrupt(thread)
                raise _hang(position, hung)
            simulator.abort(f"{hung} If it has answered, it must end the line and flush its output")
            polls = 0
    except BaseException:
        pool.stopping = True
        if simulator := waited_for.get(thread.ident or 0):
            simulator.abort("was stopped")
        thread.join(_SIMULATORS_EXIT_S if pool.simulated else 1)
        raise
    return outcome.result()


def _hang(position: Position, what: str) -> EnvFault:
    if position.seed is None:
        return EnvFault(f"Making or closing the env {what}")
    return EnvFault.at(position.seed, position.step, f"the env {what}")


def _interrupt(thread: threading.Thread) -> None:
    """Ends a loop in Python, which would otherwise spin on. A blocked thread is left asleep."""
    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident), ctypes.py_object(Stopped)
    )

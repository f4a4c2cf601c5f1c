"""Signals that ask a process to stop unwind it as Ctrl-C does, so that every clean-up runs."""

import _thread
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_AGAIN_S = 0.05


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def stopping_on(*names: str) -> Iterator[None]:
    """A repeat, as `timeout` sends, does not cut the clean-up short."""
    owner, stopping, ended = os.getpid(), False, False

    def stop(number: int, frame: FrameType | None) -> None:
        if os.getpid() != owner:  # a fork, such as an env's, must not run our clean-up
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if not stopping and not _is_cleaning_up():
            raise interruption(signal.Signals(number))

    def interruption(number: signal.Signals) -> Interrupted:
        nonlocal stopping
        stopping, error = True, Interrupted(number)
        weakref.finalize(error, on_swallowed, number).atexit = False
        return error

    def on_swallowed(number: signal.Signals) -> None:
        """By a finalizer, whose errors Python ignores, or by an env's bare `except`."""
        nonlocal stopping
        stopping = False
        if not ended:
            threading.Timer(_AGAIN_S, interrupt_again, [number]).start()

    def interrupt_again(number: signal.Signals) -> None:
        if not ended:
            _thread.interrupt_main(number)

    report = sys.unraisablehook
    sys.unraisablehook = lambda it: None if it.exc_type is Interrupted else report(it)
    with keeping_handlers(*names) as handlers:
        for number, handler in handlers.items():
            if (number.name, handler) != ("SIGHUP", signal.SIG_IGN):  # as `nohup` asks
                signal.signal(number, stop)
        try:
            yield
        finally:
            ended, sys.unraisablehook = True, report


def _is_cleaning_up() -> bool:
    """`ray.get` drops our error, and raises a KeyboardInterrupt of its own."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


@contextmanager
def keeping_handlers(*names: str) -> Iterator[dict[signal.Signals, object]]:
    """Put back the handlers that the block replaces, as `ray.init` does that of SIGTERM."""
    may_set = threading.current_thread() is threading.main_thread()
    handlers = {it: signal.getsignal(it) for it in signal.Signals if it.name in names and may_set}
    try:
        yield dict(handlers)
    finally:
        for number, handler in handlers.items():
            if handler is not None:  # one that was set in C cannot be set from here
                signal.signal(number, handler)

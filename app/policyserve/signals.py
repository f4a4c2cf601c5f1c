"""Signals that ask a process to stop unwind it as Ctrl-C does, so that every clean-up runs."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int, raised: "weakref.WeakSet[Interrupted]") -> None:
        self.exit_code = 128 + number
        raised.add(self)


@contextmanager
def stopping_on(*names: str) -> Iterator[None]:
    """A repeat, as `timeout` sends, does not cut the clean-up short."""
    owner = os.getpid()
    # Weak, so that the next signal counts if an env's bare `except` has swallowed this one.
    raised: weakref.WeakSet[Interrupted] = weakref.WeakSet()

    def stop(number: int, frame: FrameType | None) -> None:
        if os.getpid() != owner:  # a fork, such as an env's, must not run our clean-up
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if not raised:
            raise Interrupted(number, raised)

    with keeping_handlers(*names) as handlers:
        for number, handler in handlers.items():
            if (number.name, handler) != ("SIGHUP", signal.SIG_IGN):  # as `nohup` asks
                signal.signal(number, stop)
        yield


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

import multiprocessing
import signal
import time
import weakref
from contextlib import suppress

import pytest

from policyserve.process.signals import Interrupted, stopping_on


def test_a_repeat_does_not_cut_the_clean_up_short():
    cleaned = []

    def work():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt) as caught, stopping_on("SIGTERM"):
        work()
    assert (cleaned, caught.value.exit_code) == ([True], 143)
    assert signal.getsignal(signal.SIGTERM) == before


def in_a_bare_except():
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)


def in_a_finalizer():
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)


@pytest.mark.parametrize("swallow", [in_a_bare_except, in_a_finalizer])
def test_a_signal_that_is_swallowed_still_stops_the_work(swallow):
    def work():
        swallow()
        for _ in range(1000):
            time.sleep(0.01)

    with pytest.raises(Interrupted), stopping_on("SIGTERM"):
        work()


def test_a_library_that_raises_its_own_interrupt_gets_a_whole_clean_up():
    cleaned = []

    def work():
        try:
            in_a_bare_except()
            raise KeyboardInterrupt
        finally:
            time.sleep(0.2)
            cleaned.append(True)

    with pytest.raises(KeyboardInterrupt), stopping_on("SIGTERM"):
        work()
    assert cleaned


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_just_ends():
    context = multiprocessing.get_context("fork")
    began = context.Event()
    with stopping_on("SIGTERM"):
        child = context.Process(target=lambda: (began.set(), time.sleep(20)))
        child.start()
        began.wait(10)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM

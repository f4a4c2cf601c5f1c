import multiprocessing
import signal
import time
from contextlib import suppress

import pytest

from policyserve.signals import Interrupted, stopping_on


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


def test_a_signal_that_was_swallowed_can_be_sent_again():
    with stopping_on("SIGTERM"):
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGTERM)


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

"""A signal becomes one exception, wherever in Python it lands."""

import signal
import sys
import time

import pytest

from sparrowrl._signals import Signalled, raising_on


class SignalsWhenFreed:
    def __del__(self):
        signal.raise_signal(signal.SIGUSR1)


def test_a_signal_that_lands_in_a_finalizer_is_not_lost():
    def free_one_and_wait():
        SignalsWhenFreed()
        time.sleep(30)

    with pytest.raises(Signalled) as raised, raising_on(signal.SIGUSR1):
        free_one_and_wait()
    assert raised.value.number == signal.SIGUSR1


def test_a_second_signal_does_not_cut_the_clean_up_short():
    before = signal.getsignal(signal.SIGUSR1), sys.unraisablehook
    done = []

    def work():
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.raise_signal(signal.SIGUSR2)
            done.append("the clean-up")

    with pytest.raises(Signalled) as raised, raising_on(signal.SIGUSR1, signal.SIGUSR2):
        work()
    assert (raised.value.number, done) == (signal.SIGUSR1, ["the clean-up"])
    assert (signal.getsignal(signal.SIGUSR1), sys.unraisablehook) == before

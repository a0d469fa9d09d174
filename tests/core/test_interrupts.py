import contextlib
import signal
import time

import pytest

from nbtrt.core import interrupts


@pytest.fixture(autouse=True)
def usual_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_it_waits_for_a_checkpoint():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        reached.append("the checkpoint")
        interrupts.checkpoint()
        reached.append("the end")
    assert reached == ["the checkpoint"]


def test_it_cannot_be_swallowed_or_turned_into_another_error():
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        with contextlib.suppress(BaseException):
            interrupts.checkpoint()
        raise RuntimeError


def test_code_with_no_checkpoint_is_stopped_all_the_same():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)
        reached.append("the end")
    assert not reached


def test_the_users_own_handler_is_called_once():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with interrupts.held():
        signal.raise_signal(signal.SIGINT)
        interrupts.checkpoint()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert heard == [True]

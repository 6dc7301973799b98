"""This module handles SIGTERM and Ctrl-C, which end a run at once or, in training, after a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_received = 0
_defers = False


class Interrupted(BaseException):
    """The end of a run by a signal.

    Like KeyboardInterrupt it is no Exception, so that nothing takes it for an error.
    """

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; run again with resume=true to continue")
        self.exit_code = 128 + number


def received() -> int:
    """Returns the number of the signal that asked the run to stop, or 0."""
    return _received


def _note(number: int, _: Any) -> None:
    global _received
    if not _defers or _received == number == signal.SIGINT:  # a second Ctrl-C does not wait
        raise Interrupted(number)
    _received = number


@contextmanager
def handled() -> Iterator[None]:
    global _received
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    _received = 0
    previous = [(number, signal.signal(number, _note)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in previous:
            signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """Makes a signal inside the block only show in `received`."""
    global _defers
    _defers = True
    try:
        yield
    finally:
        _defers = False
    if _received:
        raise Interrupted(_received)


def leave_to_parent(_: int) -> None:
    """Makes a data worker ignore the terminal's Ctrl-C, which its parent handles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

"""SIGTERM and Ctrl-C, deferred to a moment at which the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_received = 0


class Interrupted(Exception):
    """Raised once the checkpoint is written."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; run again with resume=true to continue")
        self.exit_code = 128 + number


def received() -> int:
    """The number of the signal that asked the run to stop, or 0."""
    return _received


def _note(number: int, _: Any) -> None:
    global _received
    if _received == number == signal.SIGINT:  # a second Ctrl-C does not wait
        raise KeyboardInterrupt
    _received = number


@contextmanager
def deferred() -> Iterator[None]:
    global _received
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    _received, previous = 0, [(number, signal.signal(number, _note)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in previous:
            signal.signal(number, handler)


def leave_to_parent(_: int) -> None:
    """For data workers, which get the terminal's Ctrl-C too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

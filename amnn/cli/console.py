"""This module holds what the commands have in common."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints warnings as a command's user needs them: without a place in the source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
        yield

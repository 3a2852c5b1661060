"""Keeps Python's garbage collector out of work that makes a few objects for each tensor."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Those objects set off collections, each of which visits all the others, and none of which frees anything."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

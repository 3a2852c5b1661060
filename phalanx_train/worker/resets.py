"""How each module forgets an epoch, in a worker that outlives it. One that keeps a global for an epoch adds to it."""

from collections.abc import Callable

_resets: list[Callable[[], object]] = []


def register(reset: Callable[[], object]) -> Callable[[], object]:
    """Have `reset` called each time that the worker leaves its `recoverable` function for another epoch."""
    _resets.append(reset)
    return reset


def run() -> None:
    """Call them all, the last registered first."""
    for reset in reversed(_resets):
        reset()

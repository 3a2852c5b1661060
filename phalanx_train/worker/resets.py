"""How each module forgets an epoch, in a worker that outlives it. One that keeps a global for an epoch adds to it."""

import contextlib
import weakref
from collections.abc import Callable

_resets: list[Callable[[], object]] = []
_stacks: "weakref.WeakSet[contextlib.ExitStack]" = weakref.WeakSet()


def register(reset: Callable[[], object]) -> Callable[[], object]:
    """Have `reset` called each time that the worker leaves its `recoverable` function for another epoch."""
    _resets.append(reset)
    return reset


def exit_stack() -> contextlib.ExitStack:
    """A stack that is also closed then, for patches that an exception may leave in place."""
    _stacks.add(stack := contextlib.ExitStack())
    return stack


def run() -> None:
    """Close the stacks, and call the resets, the last registered first."""
    for stack in list(_stacks):
        stack.close()
    for reset in reversed(_resets):
        reset()

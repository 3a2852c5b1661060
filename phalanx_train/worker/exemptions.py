"""`phalanx.untracked`: the objects that a script is content to lose at a resume."""

import weakref
from typing import TypeVar

T = TypeVar("T")

_untracked: dict[int, object] = {}  # by id: a weak reference, or the object itself if it allows none


def untracked(obj: T) -> T:
    """Say that `obj` may be lost at a resume, so that `State` does not refuse the script for it. Returns `obj`."""
    key = id(obj)
    try:
        _untracked[key] = weakref.ref(obj, lambda _: _untracked.pop(key, None))
    except TypeError:
        _untracked[key] = obj
    return obj


def is_untracked(obj: object) -> bool:
    """Whether the script has given `obj` to `untracked`."""
    return id(obj) in _untracked


def registry() -> dict[int, object]:
    """What `untracked` has noted, so that it can be put back as it was."""
    return _untracked


def all_untracked() -> list[object]:
    """The objects that the script has given to `untracked`."""
    return [each() if isinstance(each, weakref.ref) else each for each in list(_untracked.values())]

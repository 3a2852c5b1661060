"""Finds the live objects that the training script's variables lead to, without running any of their code."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, Sampler

from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS

_DEPTH, _ITEMS = 6, 256  # how far the script's objects are looked for: in levels, and in each container
_MOST_OBJECTS = 50_000


class Found(NamedTuple):
    """A value that the script's variables lead to.

    Attributes:
        name: an expression for it, such as `envs.all[0]`.
        holders: the objects and containers on the way to it, outermost first, each with its own expression.
    """

    name: str
    value: object
    holders: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class ScriptObjects:
    """The search, given the tests for the script's frames, for instances of its classes, and for what is saved."""

    is_script: Callable[[FrameType], bool]
    is_own_object: Callable[[object], bool]
    is_saved: Callable[[object], bool]

    def outer(self, frames: Iterable[FrameType]) -> Iterator[Found]:
        """The variables of the script's frames, and the attributes of its own objects as `name.attribute`."""
        for frame in filter(self.is_script, frames):
            for name, value in (frame.f_globals | dict(frame.f_locals)).items():
                yield Found(name, value)
                if self.is_own_object(value):
                    attributes = getattr(value, "__dict__", {}).items()
                    yield from (Found(f"{name}.{key}", each, ((name, value),)) for key, each in attributes)

    def variables(self, frames: Iterable[FrameType]) -> Iterator[tuple[str, object]]:
        """The names and values of `outer`."""
        return ((each.name, each.value) for each in self.outer(frames))

    def inner(self, frames: Iterable[FrameType]) -> Iterator[Found]:
        """The script's own objects and the random generators that lie deeper than `outer` looks.

        Those are in containers, or in attributes of attributes. What a data set or a sampler holds is left out.
        """
        named = [each for each in self.outer(frames) if not each.name.startswith("__")]
        seen, queue = {id(each.value) for each in named}, deque(named)
        while queue and len(seen) < _MOST_OBJECTS:
            name, holder, holders = queue.popleft()
            for suffix, value in self._parts(holder) if len(holders) < _DEPTH else ():
                if type(value) not in SCALARS and id(value) not in seen:
                    seen.add(id(value))
                    queue.append(found := Found(name + suffix, value, (*holders, (name, holder))))
                    if type(value) in GENERATORS or self.is_own_object(value):
                        yield found

    def _parts(self, holder: Any) -> Iterable[tuple[str, object]]:
        kind = type(holder)
        if issubclass(kind, Dataset | Sampler) or self.is_saved(holder):
            return ()
        if self.is_own_object(holder):
            attributes = getattr(holder, "__dict__", {}).items()
            hidden = "_" if issubclass(kind, torch.nn.Module) else "__"
            return [(f".{key}", each) for key, each in attributes if not str(key).startswith(hidden)]
        if kind in (list, tuple, dict, defaultdict):
            pairs = holder.items() if isinstance(holder, dict) else enumerate(holder)
            items = list(itertools.islice(pairs, _ITEMS))
            is_data = not isinstance(holder, dict) and len(holder) > _ITEMS and not self.is_own_object(holder[0])
            return [] if is_data else [(f"[{key!r}]", each) for key, each in items if type(key) in (str, int)]
        return ()

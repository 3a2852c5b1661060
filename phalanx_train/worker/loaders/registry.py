"""The script's loaders: their names, how they have been used, and which of the State's objects save their positions."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat import dataloaders
from phalanx_train.worker import resets
from phalanx_train.worker.contents.holdings import is_stateful, label, members
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.loaders import kinds

exempted: weakref.WeakSet[Any] = weakref.WeakSet()  # those under `state.batches`
resets.register(exempted.clear)


def exempt(loader: object) -> None:
    """Stop watching the loader, because `state.batches` keeps its position."""
    if isinstance(loader, DataLoader):
        exempted.update((loader, dataloaders.base(loader)))


@dataclass
class LoaderUsage:
    """How a loader has been used, in this process and before the checkpoint, which stores these fields by name."""

    name: str
    lasts: bool = False  # a pass has yielded batches in more than one step
    runs_on: bool = False  # a pass has yielded in two consecutive steps, with gradients on
    trains: bool = False  # such a pass was under way at a commit, and was not refused
    endless: bool = False  # it is a stream whose batches depend only on the random generators
    counted: bool = False  # that stream may end, so a resume reads it again up to its position
    usual: int | None = None  # the batches in its last whole pass
    stride: int = 0  # the most batches that a step has taken
    mark: str = ""  # a fingerprint of its owners in the State, a step ago
    loses_draws: bool = False  # its workers would not repeat their draws after a resume


class LoaderRegistry:
    """The script's live loaders, and their relation to the State's `objects`."""

    def __init__(self, objects: Mapping[str, object], loaders: list[Any]) -> None:
        self._saved = {
            label(keys): each
            for keys, each in members(dict(objects))
            if is_stateful(each) and not isinstance(each, torch.nn.Module | torch.optim.Optimizer)
        }
        self._loaders = weakref.WeakKeyDictionary(dict.fromkeys(loaders))  # a set that keeps its order

    def add(self, loader: Any) -> None:
        """Register a loader. It is held weakly."""
        self._loaders[loader] = None

    def loaders(self) -> list[Any]:
        """The live loaders that are not under `state.batches`, in the order of their registration."""
        return [each for each in list(self._loaders) if each not in exempted]

    def name(self, loader: Any) -> str | None:
        """The loader's name in the State, if it is in it."""
        saved = ((name, each) for name, each in self._saved.items() if isinstance(each, DataLoader))
        return next((name for name, each in saved if dataloaders.base(each) is dataloaders.base(loader)), None)

    def key(self, loader: Any, exact: bool = False) -> str:
        """A string that identifies the loader in a resumed script.

        Unless `exact`, it ignores the samplers, so that a copy of the loader that skips batches has the same key.
        """
        parts = [type(loader.dataset).__qualname__, kinds.length(loader.dataset), loader.num_workers]
        if exact:
            parts += [type(each).__qualname__ for each in kinds.samplers(loader)]
        return self.name(loader) or "/".join(map(str, parts))

    def describe(self, loader: Any) -> str:
        """The loader as a message names it."""
        if name := self.name(loader):
            return f"the DataLoader {name!r}"
        size = kinds.length(loader.dataset)
        return f"the DataLoader over a {type(loader.dataset).__name__}" + (
            "" if size is None else f" of {size} samples"
        )

    def state_owners(self, loader: Any) -> list[Any]:
        """The State's objects that are, or hold, the loader, its data set or a sampler of it."""
        parts = {id(loader), id(dataloaders.base(loader)), *_sources(loader)}

        def keeps(each: object) -> bool:
            if isinstance(each, DataLoader):
                return dataloaders.base(each) is dataloaders.base(loader)
            return not parts.isdisjoint(map(id, (each, *getattr(each, "__dict__", {}).values())))

        return list(filter(keeps, self._saved.values()))

    def saves_source(self, loader: Any) -> bool:
        """Whether the loader's data set, or one of its samplers, is in the State."""
        return not _sources(loader).isdisjoint(map(id, self._saved.values()))

    def saves(self, loader: Any) -> bool:
        """Whether the loader is stateful, and is in the State or is held by something in the State."""
        sources = _sources(loader)
        return hasattr(dataloaders.base(loader), "state_dict") and any(
            id(each) not in sources for each in self.state_owners(loader)
        )


def may_be_lost(loader: Any) -> bool:
    """Whether the script has given the loader, or its data set, to `phalanx.untracked`."""
    return is_untracked(loader) or is_untracked(loader.dataset)


def _sources(loader: Any) -> set[int]:
    return set(map(id, (loader.dataset, *kinds.samplers(loader))))

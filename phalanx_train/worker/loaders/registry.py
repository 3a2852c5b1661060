"""The script's loaders: what each is called, and which of the State's objects keep its place."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat import dataloaders
from phalanx_train.worker.contents.holdings import is_stateful, label, members
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.loaders import kinds

exempted: weakref.WeakSet[Any] = weakref.WeakSet()  # those under `state.batches`


def exempt(loader: object) -> None:
    """Leave the loader alone from now on: `state.batches` keeps its position."""
    if isinstance(loader, DataLoader):
        exempted.update((loader, dataloaders.base(loader)))


@dataclass
class LoaderUsage:
    """What has been seen of a loader's use, in this process and in those before the checkpoint."""

    name: str
    lasts: bool = False  # a pass has given batches in more steps than one
    runs_on: bool = False  # and in two steps running, with gradients on
    trains: bool = False  # and one was under way at a commit, and was not refused
    endless: bool = False  # it is a stream whose batches follow from the generators
    counted: bool = False  # and it may end, so a resume reads it again up to its place
    usual: int | None = None  # the batches in its last whole pass
    stride: int = 0  # the most batches that a step has taken
    mark: str = ""  # a fingerprint of its keepers' state, a step ago
    loses_draws: bool = False  # its workers would not repeat their draws after a resume


class LoaderRegistry:
    def __init__(self, objects: Mapping[str, object], loaders: list[Any]) -> None:
        self._saved = {
            label(keys): each
            for keys, each in members(dict(objects))
            if is_stateful(each) and not isinstance(each, torch.nn.Module | torch.optim.Optimizer)
        }
        self._loaders = weakref.WeakKeyDictionary(dict.fromkeys(loaders))  # a set that keeps its order

    def add(self, loader: Any) -> None:
        self._loaders[loader] = None

    def loaders(self) -> list[Any]:
        return [each for each in list(self._loaders) if each not in exempted]

    def name(self, loader: Any) -> str | None:
        """Its name in the State."""
        saved = ((name, each) for name, each in self._saved.items() if isinstance(each, DataLoader))
        return next((name for name, each in saved if dataloaders.base(each) is dataloaders.base(loader)), None)

    def key(self, loader: Any, exact: bool = False) -> str:
        """What tells the loader from others in a resumed script. Unless `exact`, a copy that skips has the same."""
        parts = [type(loader.dataset).__qualname__, kinds.length(loader.dataset), loader.num_workers]
        if exact:
            parts += [type(each).__qualname__ for each in kinds.samplers(loader)]
        return self.name(loader) or "/".join(map(str, parts))

    def describe(self, loader: Any) -> str:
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
        """Whether its data set or a sampler of it is in the State."""
        return not _sources(loader).isdisjoint(map(id, self._saved.values()))

    def saves(self, loader: Any) -> bool:
        """Whether it is a stateful loader that is in the State, or that something in the State holds."""
        sources = _sources(loader)
        return hasattr(dataloaders.base(loader), "state_dict") and any(
            id(each) not in sources for each in self.state_owners(loader)
        )


def may_be_lost(loader: Any) -> bool:
    return is_untracked(loader) or is_untracked(loader.dataset)


def _sources(loader: Any) -> set[int]:
    return set(map(id, (loader.dataset, *kinds.samplers(loader))))

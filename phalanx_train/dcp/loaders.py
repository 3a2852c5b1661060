"""Refuses a training loader whose position is not saved, and keeps a resumed loader from drawing seeds anew.

Making an iterator draws from torch's global generator. A resumed script makes one where an undisturbed one goes on
with the one that it has, so its dropout would differ from there on.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from phalanx_train.compat import dataloaders, features
from phalanx_train.errors import StateError
from phalanx_train.worker.contents import rng
from phalanx_train.worker.loaders import kinds
from phalanx_train.worker.loaders.registry import may_be_lost

_UNSAVED_ORDERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_OR_UNTRACKED = "if the script resumes it by other means, say phalanx.untracked(loader)"


class _Saved(NamedTuple):
    """A loader at a save. A checkpoint stores these fields in this order."""

    key: str
    generators: list[Any]
    is_in_pass: bool  # one that training has taken batches from
    has_workers: bool  # persistent ones, so its next pass draws no seed for them


class Loaders:
    """Watches every `DataLoader`. Its position is the script's to save, in the state dict."""

    def __init__(self, resizable: bool) -> None:
        self._resizable = resizable
        self._loaders: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # a set that keeps its order
        self._training: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        """The iterators that were read with gradients on, each with its position when its state was last asked for."""
        self._pending: list[_Saved] = []
        self._resumed: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders, since the last load
        self._in_old_pass: weakref.WeakSet[Any] = weakref.WeakSet()  # their next iterator goes on with a saved pass
        self._resized = self._is_same_launch = self._has_searched = False
        self._intercept()

    def left_out(self) -> str:
        """Which training loader a resume from now would not find at its position, and the fix; "" if none."""
        if not self._has_searched:  # for those that were made before `_intercept`, or whose class was imported later
            self._has_searched = True
            self._intercept()
            self._loaders.update(dict.fromkeys(map(dataloaders.base, dataloaders.existing()[0])))
        for loader, iterator in self._passes():
            if may_be_lost(loader) or self._is_saved(loader, iterator):
                continue
            return (
                f"{_describe(loader)} is in mid-pass, and the state dict lacks its position. Use torchdata's "
                f"StatefulDataLoader, and give it to dcp.save and dcp.load; {_OR_UNTRACKED}"
            )
        return ""

    def capture(self) -> list[tuple[Any, ...]]:
        """What a resume needs to know of each loader."""
        in_pass = [loader for loader, _ in self._passes()]
        live = [
            _Saved(_key(each), rng.states(kinds.generators(each)), each in in_pass, _has_workers(each))
            for each in list(self._loaders)
            if self._resized or each in self._resumed or all(saved.key != _key(each) for saved in self._pending)
        ]
        return [tuple(each) for each in (live if self._resized else live + self._pending)]

    def reinstate(self, saved: list[tuple[Any, ...]], resized: bool, is_same_launch: bool) -> None:
        """Take up what `capture` returned. Each loader gets its part when it is next used."""
        self._intercept()
        self._pending, self._resized, self._is_same_launch = [_Saved(*each) for each in saved], resized, is_same_launch
        self._resumed.clear()
        self._in_old_pass.clear()

    def _passes(self) -> list[tuple[Any, Any]]:
        """The loader and the iterator of each unfinished pass that training has taken batches from."""
        iterators = [each for each in list(self._training) if dataloaders.is_in_pass(each)]
        return [(dataloaders.loader_of(each, list(self._loaders)), each) for each in iterators]

    def _is_saved(self, loader: Any, iterator: Any) -> bool:
        """Whether the iterator's present state has been asked for. Refuses a pass that its state would not resume."""
        if self._training[iterator] != dataloaders.batches_given(iterator):
            return False
        if sampler := next((each for each in kinds.samplers(loader) if type(each) in _UNSAVED_ORDERS), None):
            raise StateError(
                f"{_describe(loader)} has torch's {type(sampler).__name__}, whose order is in no state dict. Use "
                f"shuffle=True or a sampler of torchdata's; {_OR_UNTRACKED}"
            )
        if self._resizable:
            raise StateError(
                f"with --nnodes MIN:MAX, a resize would leave {_describe(loader)} at a position in another split of "
                f"the data. Give a fixed --nnodes; {_OR_UNTRACKED}"
            )
        return True

    def _intercept(self) -> None:
        dataloaders.intercept(self._on_iter, self._on_make, self._on_index)

    def _on_iter(self, loader: Any, make: Callable[[], Any]) -> Any:
        if (missing := features.LOADERS.missing) and not may_be_lost(loader):
            raise StateError(str(missing))
        if not missing and dataloaders.base(loader) is loader:
            saved = self._resume(loader)
            if (
                saved
                and saved.is_in_pass
                and self._is_same_launch
                and not (kinds.loaded(loader) or may_be_lost(loader))
            ):
                raise StateError(f"the script saves the position of {_describe(loader)}; give that to dcp.load too")
        return make()

    def _on_make(self, loader: Any, make: Callable[[], Any]) -> Any:
        self._resume(loader)
        if loader not in self._in_old_pass:
            return make()
        self._in_old_pass.discard(loader)
        with rng.kept(kinds.generators(loader)):
            return make()

    def _on_index(self, iterator: Any, draw: Callable[[], Any]) -> Any:
        if iterator not in self._training and torch.is_grad_enabled():
            self._training[iterator] = None
            dataloaders.intercept_state(iterator, self._on_state)
        return draw()

    def _on_state(self, iterator: Any, get: Callable[[], Any]) -> Any:
        if iterator in self._training:
            self._training[iterator] = dataloaders.batches_given(iterator)
        return get()

    def _resume(self, loader: Any) -> _Saved | None:
        """At a loader's first use since the load, bring it to where it was at the save, and return what was saved."""
        self._loaders[loader] = None
        if loader in self._resumed:
            return None
        self._resumed.add(loader)
        if self._resized:
            self._check_resized(loader)
            return None
        keys = [each.key for each in self._pending]
        if (key := _key(loader)) not in keys:
            return None
        saved = self._pending.pop(keys.index(key))
        rng.set_states(kinds.generators(loader), saved.generators)
        if dataloaders.has_iterator(loader):
            return saved
        if kinds.loaded(loader) or saved.is_in_pass:
            self._in_old_pass.add(loader)
        elif saved.has_workers and loader.persistent_workers:
            with rng.kept(kinds.generators(loader)):
                dataloaders.make_unread_iterator(loader, keep=True)
        return saved

    def _check_resized(self, loader: Any) -> None:
        was_in_pass = any(each.is_in_pass for each in self._pending)
        checks_itself = hasattr(loader, "dp_world_size")  # torchtitan's, which takes a change of --tp alone
        if was_in_pass and kinds.loaded(loader) and not (checks_itself or may_be_lost(loader)):
            raise StateError(
                f"the world size has changed, so the position of {_describe(loader)} is in another split of the data. "
                f"Leave it out of dcp.load; {_OR_UNTRACKED}"
            )


def _key(loader: Any) -> str:
    """A string that identifies the loader in a resumed script."""
    parts = type(loader.dataset).__qualname__, kinds.length(loader.dataset), loader.num_workers
    return "/".join(map(str, (*parts, kinds.batch_size(loader))))


def _has_workers(loader: Any) -> bool:
    return bool(loader.persistent_workers) and dataloaders.has_iterator(loader)


def _describe(loader: Any) -> str:
    return f"the DataLoader over a {type(loader.dataset).__name__}"

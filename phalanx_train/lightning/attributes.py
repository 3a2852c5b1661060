"""What the script keeps in attributes of its LightningModule, callbacks, data module and data sets.

Lightning's hooks are methods, so that is where a script has its counters, its best score and its lists of outputs.
No state dict holds them.
"""

import contextlib
import io
import types
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar, ThroughputMonitor, Timer
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import Metric, MetricCollection

from phalanx_train.errors import StateError
from phalanx_train.lightning import internals, values
from phalanx_train.lightning.values import COLLECTIONS, MAX_DEPTH, MAX_ITEMS, OF_LIGHTNING, NotPlainError
from phalanx_train.lightning.variables import Variables
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS, is_stateful, items_of
from phalanx_train.worker.contents.tensors import is_plain, version
from phalanx_train.worker.contents.tracked import state_of
from phalanx_train.worker.contents.weights import address
from phalanx_train.worker.exemptions import is_untracked, untracked
from phalanx_train.worker.script_code import is_scripts_code

_OF_THIS_PROCESS = (ProgressBar, Timer, ThroughputMonitor, LearningRateMonitor)  # they hold displays and clocks
# The settings that hooks change in mid-run, as GradientAccumulationScheduler does.
_OF_TRAINER = {"accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "check_val_every_n_epoch"}
_OF_TRAINER |= {"val_check_batch", "val_check_interval", "limit_val_batches", "log_every_n_steps"}
_LIMITS = {"min_epochs", "max_epochs", "min_steps", "max_steps"}
_OF_ORDERS = (*SCALARS, *COLLECTIONS, torch.Tensor, np.ndarray, np.generic)
_SMALL_ELEMENTS = 1 << 16
_TABLES = ("pandas", "polars", "datasets")  # the packages

_Key = tuple[str, str]  # an owner's path, and the attribute's name


class _Owner(NamedTuple):
    """An object whose attributes are saved."""

    values: MutableMapping[str, Any]
    ignores: Callable[[str], bool] = lambda _: False
    package: str = ""  # besides the script's own, the one whose classes may hold some of its state
    has_samples: bool = False  # its collections are too long to compare in full at each snapshot
    has_caches: bool = False  # it is a part of a loader, whose values `TrainingData` restores
    is_order: bool = False  # a sampler or a stream. What its own passes change is left to `TrainingData`

    def items(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.values.items() if not self.ignores(name)]


class _First(NamedTuple):
    """An attribute as training began."""

    value: Any = None
    mark: object = None
    items: Any = None  # a copy of a short collection, or of a small array or tensor
    is_blank: bool = False  # a collection that is empty, or begins with None


class Attributes:
    """Saves the attributes that have changed since training began, and refuses those that it cannot.

    Attributes:
        objects: the modules, generators and objects with a state dict among the attributes, for the State to hold.
        metrics: the torchmetrics objects, by name.
    """

    def __init__(
        self, trainer: Trainer, callbacks: Mapping[str, Callback], loaders: list[Any], orders: list[Any]
    ) -> None:
        """`orders` are the samplers and streams of the training `loaders`."""
        module = trainer.lightning_module
        self.objects: dict[str, Any] = {}
        self.metrics: dict[str, torch.nn.Module] = {}
        self._owners: dict[str, _Owner] = {}
        self._known: dict[str, Any] = {}  # what a resumed script has made again, so that a value may refer to it
        self._paths: dict[int, str] = {}  # the same, by id
        self._opaque: dict[str, object] = {}  # the objects whose attributes do not show all of their state
        self._of_loaders = rng.generators_in(*loaders)
        schedulers = (each.scheduler for each in trainer.lr_scheduler_configs)
        for path, each in (("trainer", trainer), *callbacks.items(), *module.named_parameters("module")):
            self._know(path, each)
        for number, each in enumerate((*trainer.optimizers, *schedulers)):
            self._know(f"optimization.{number}", each)
        self._add_modules("module", module)
        for name, callback in callbacks.items():
            if not isinstance(callback, _OF_THIS_PROCESS):
                ignored = internals.LEFT_TO_MODEL_CHECKPOINT if isinstance(callback, ModelCheckpoint) else frozenset()
                self._add(name, callback, ignored, covered=_addresses(callback.state_dict()))
        # What a file of Lightning's has set in these will look unchanged, and a resume does not read that file again.
        loaded = self._owners.items() if trainer.ckpt_path else ()
        self._changed = {(path, name) for path, owner in loaded for name, _ in owner.items()}
        datamodule = getattr(trainer, "datamodule", None)
        self._add_loaders("loader", loaders)
        for number, each in enumerate(orders):
            self._add_order(f"order{number}", each, trainer.world_size)
        # The validation loaders may not be made yet, but their data sets mostly are.
        for path, holder in (("module", module), ("datamodule", datamodule)):
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, Dataset):
                    self._add_data(f"{path}.{name}", value)
        if datamodule is not None:
            self._add("datamodule", datamodule, frozenset(vars(LightningDataModule())), has_samples=True)
        self._add_variables([*module.modules(), *callbacks.values(), *filter(None, [datamodule])])
        # Last, since a resume may have made them earlier, and must give all else the same paths.
        self._add_loaders("validation", validation := internals.validation_loaders(trainer))
        self._of_loaders += rng.generators_in(*validation)
        self._owners["trainer"] = _Owner(vars(trainer), lambda name: name not in _OF_TRAINER)
        for path, loop in (("fit_loop", trainer.fit_loop), ("epoch_loop", trainer.fit_loop.epoch_loop)):
            self._owners[path] = _Owner(vars(loop), lambda name: name not in _LIMITS)
        self._first = {
            (path, name): _note(owner, value) for path, owner in self._owners.items() for name, value in owner.items()
        }
        self._awaited: list[_Key] = []  # the functions that were replaced as of the checkpoint
        self._caches: set[_Key] = set()
        self._reads = Counter[str]()
        self._first_draws = {path: self._draws(each) for path, each in self._opaque.items()}
        for of_data in (False, True):
            self.capture(of_data)  # to refuse now what it would refuse at the first snapshot

    def capture(self, of_data: bool = False) -> dict[str, Any]:
        """The changed values, each with whether it is still the first object; and the functions that are replaced.

        With `of_data` they are those of the loaders' parts, and otherwise all others.
        """
        saved, functions = {}, [key for key in self._awaited if self._owners[key[0]].has_caches == of_data]
        doubtful, opened = set(), set()
        for path, each in () if of_data else self._opaque.items():
            if self._draws(each) != self._first_draws[path] and not is_untracked(each):
                raise StateError(
                    f"{path} draws random numbers, and is a {type(each).__name__} that PhalanxCallback cannot save. "
                    "Wrap it in an object with state_dict and load_state_dict; or, if it may be lost, give it to "
                    "phalanx.untracked"
                )
        for key, owner, value, first in self._tracked(of_data):
            if _may_be_cache(owner, key[1], value, first):
                doubtful.add(key)
            elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                raise StateError(
                    f"{'.'.join(key)} is an iterator, which a resume would begin again. Return its loader from "
                    "train_dataloader with the others; or, if its place may be lost, give it to phalanx.untracked"
                )
            if key not in self._changed and not _differs(owner, value, first):
                continue
            try:
                saved[key] = self._encode(owner, value, first), value is first.value
                self._changed.add(key)
            except NotPlainError:
                if not _differs(owner, value, first):
                    continue
                is_table = type(value).__module__.partition(".")[0] in _TABLES
                if is_table if of_data else values.has_state(value, self._paths, owner.package):
                    raise StateError(
                        f"{'.'.join(key)} has become a {type(value).__name__} that PhalanxCallback cannot save. Make "
                        "it by on_train_start and change it in place, or keep tensors and plain values, such as a "
                        "state dict; or, if it may be lost, give it to phalanx.untracked"
                    ) from None
                if key in self._first and (callable(value) or (owner.has_caches and isinstance(value, Dataset))):
                    functions.append(key)
                elif key in doubtful:
                    opened.add(key[0])
        # A hook's read has opened a file, say. The flag that says so must not come back without it.
        flags = {key for key in saved if key[0] in opened and (key[1].startswith("_") or saved[key][0] is True)}
        saved = {key: each for key, each in saved.items() if key not in flags}
        return {"values": saved, "functions": functions, "caches": sorted(self._caches) if of_data else []}

    @contextlib.contextmanager
    def reading(self, stage: str) -> Iterator[None]:
        """A context in which a loader is read. What that changes, and may be a cache, is not saved from then on."""
        self._reads[stage] += 1
        thorough = self._reads[stage] <= rng.WATCHED_BATCHES
        before = self._sizes(thorough)
        try:
            yield
        finally:
            for key, size in self._sizes(thorough).items():
                owner, first = self._owners[key[0]], self._first.get(key, _First())
                if size != before.get(key) and _may_be_cache(owner, key[1], owner.values[key[1]], first):
                    self._caches.add(key)

    @torch.no_grad()
    def reinstate(self, saved: Mapping[str, Any], of_data: bool = False) -> None:
        """Give the attributes their saved values, in place where they were changed in place, or else their first."""
        self._awaited = [key for key in self._awaited if self._owners[key[0]].has_caches != of_data]
        self._awaited += (key for key in saved["functions"] if key in self._first)
        self._caches.update(saved["caches"])
        for key, owner, value, first in list(self._tracked(of_data)):
            if key not in saved["values"] and key not in saved["functions"] and _differs(owner, value, first):
                self._revert(key, owner, value)
        for (path, name), (value, in_place) in saved["values"].items():
            if path in self._owners:  # or else the script has been edited, and has no use for it
                owner = self._owners[path]
                value = values.decode(value, self._known, owner.package)
                first = self._first.get((path, name), _First())
                owner.values[name] = values.refilled(first.value, value) if in_place else value
                self._changed.add((path, name))

    def check_functions(self) -> None:
        """After a resume's first step: refuse a script whose hooks have not replaced those functions again."""
        awaited, self._awaited = self._awaited, []
        for path, name in awaited:
            if self._owners[path].values.get(name) is self._first[path, name].value:
                raise StateError(
                    f"{path}.{name} had been replaced at the checkpoint, by an object that cannot be saved. Set it in "
                    "on_train_epoch_start at every epoch, from current_epoch. The checkpoint is kept"
                )

    def _tracked(self, of_data: bool) -> Iterator[tuple[_Key, _Owner, Any, _First]]:
        for path, owner in self._owners.items():
            for name, value in owner.items() if owner.has_caches == of_data else ():
                first = self._first.get((path, name), _First())
                # `reading` would miss a write to one of its items.
                is_hidden = of_data and name.startswith("_") and value is first.value and not first.is_blank
                is_hidden = is_hidden and isinstance(value, (*COLLECTIONS, np.ndarray)) and not owner.is_order
                if not (is_untracked(value) or is_hidden or (path, name) in self._caches):
                    yield (path, name), owner, value, first

    def _draws(self, holder: object) -> str:
        """A checksum of the object's generators that nothing else saves."""
        saved = {*self._paths, *map(id, self._of_loaders)}
        return rng.fingerprint(rng.states([each for each in values.generators_in(holder) if id(each) not in saved]))

    def _sizes(self, thorough: bool) -> dict[_Key, object]:
        return {
            (path, name): (id(value), _size(value, thorough and self._first.get((path, name), _First()).is_blank))
            for path, owner in self._owners.items()
            if owner.has_caches
            for name, value in owner.items()
        }

    def _encode(self, owner: _Owner, value: Any, first: _First) -> Any:
        if value is first.value and isinstance(value, dict):  # which is refilled, so a defaultdict keeps its factory
            value = dict(value)
        return values.encode(value, self._paths, owner.package)

    def _revert(self, key: _Key, owner: _Owner, value: Any) -> None:
        """Undo a change that the saved run had not made: a hook that is run again may decide by the restored state."""
        first = self._first.get(key)
        with contextlib.suppress(NotPlainError):  # a file that a hook has opened stays
            if not (first and callable(value)):
                self._encode(owner, value, first or _First())
            if first is None:
                del owner.values[key[1]]
            else:
                owner.values[key[1]] = first.value
                if first.items is not None:
                    values.refilled(first.value, first.items)

    def _know(self, path: str, each: object) -> bool:
        """Give an object its path. False if it has one."""
        if is_new := id(each) not in self._paths:
            self._known[path], self._paths[id(each)] = each, path
        return is_new

    def _add_modules(self, path: str, root: torch.nn.Module) -> None:
        """State itself saves the numbers and tensors that the modules of other packages have as attributes."""
        lightnings, torchs = frozenset(vars(LightningModule())), frozenset(vars(torch.nn.Module()))
        modules = dict(root.named_modules(prefix=path))
        for name, each in modules.items():
            self._know(name, each)
        for name, each in modules.items():
            if isinstance(each, LightningModule):
                ignored = lightnings | {"_hparams", "_hparams_initial"}
                self._add(name, each, ignored - {"_hparams"} if values.is_configuration(each.hparams) else ignored)
                if isinstance(each.hparams, dict):
                    self._owners[f"{name}.hparams"] = _Owner(each.hparams, has_samples=True)
            elif isinstance(each, Metric | MetricCollection):
                self._owners[name] = _Owner(vars(each), (torchs | {"_defaults"}).__contains__)
                self.metrics[name] = each
            elif is_scripts_code(type(each)):
                self._add(name, each, torchs)

    def _add(
        self,
        path: str,
        holder: object,
        ignored: frozenset[str] = frozenset(),
        *,
        covered: frozenset[object] = frozenset(),
        has_samples: bool = False,
    ) -> None:
        """Add the object, and those that it holds. Its own state dict has the tensors at the addresses `covered`."""
        if is_untracked(holder):
            return
        package = type(holder).__module__.partition(".")[0]
        package = "" if package in ("lightning", "types") else package
        self._owners[path] = owner = _Owner(vars(holder), ignored.__contains__, package, has_samples)
        for inner, value in (each for name, item in owner.items() for each in _members(f"{path}.{name}", item)):
            if is_untracked(value) or isinstance(value, OF_LIGHTNING):
                continue
            if is_stateful(value) or isinstance(value, GENERATORS):
                if not self._know(inner, value):
                    continue
                if covered and (own := _addresses(state_of(value))) and own <= covered:
                    untracked(value)  # so that it is neither stored twice nor refused as left out
                    continue
                self.objects[inner] = value
                if isinstance(value, Metric | MetricCollection):
                    self._add_modules(inner, value)
            elif values.is_helper(value, package) or values.is_transparent(value):
                is_data = has_samples and (hasattr(value, "__getitem__") or hasattr(value, "__iter__"))
                if self._know(inner, value) and not is_data and path.count(".") <= 2 * MAX_DEPTH:
                    self._add(inner, value, covered=covered, has_samples=has_samples)
            elif callable(value):  # a transform, whose generators are all that changes
                for number, each in enumerate(values.generators_in(value)):
                    if each not in self._of_loaders and self._know(f"{inner}.{number}", each):
                        self.objects[f"{inner}.{number}"] = each
            elif hasattr(value, "__dict__") and not (has_samples or isinstance(value, torch.Tensor)):
                self._opaque[inner] = value

    def _add_variables(self, holders: list[Any]) -> None:
        """Add the variables that the holders' methods name. State itself refuses a module among them that changes."""
        variables = Variables(each for each in holders if not is_untracked(each))
        self._owners["variable"] = _Owner(variables, has_samples=True)
        for key in sorted(variables.globals & variables.keys()):
            path, value = f"variable.{key}", variables[key]
            if isinstance(value, GENERATORS):
                if rng.is_own(value) and value not in self._of_loaders and self._know(path, value):
                    self.objects[path] = value
                continue
            is_plain = (values.is_helper(value, "") or values.is_transparent(value)) and not is_stateful(value)
            if is_plain and self._know(path, value):
                self._add(path, value, has_samples=True)

    def _add_loaders(self, path: str, loaders: list[Any]) -> None:
        for number, loader in enumerate(each for each in loaders if isinstance(each, DataLoader)):
            self._add_data(f"{path}{number}.dataset", loader.dataset)
            self._add_data(f"{path}{number}.collate_fn", loader.collate_fn)

    def _add_order(self, path: str, holder: object, ranks: int) -> None:
        """Add the plain attributes of a sampler or a stream, such as the weights that a hook gives it."""
        if type(attributes := getattr(holder, "__dict__", None)) is dict and not is_untracked(holder):
            is_own = is_scripts_code(type(holder))

            def ignores(name: str) -> bool:
                is_internal = not is_own and name.startswith("_") and name != "_epoch"
                return is_internal or not isinstance(attributes[name], _OF_ORDERS)

            # The script's own may hold this rank's share, which is of no use at another world size.
            path += f"of{ranks}" * is_own
            self._owners[path] = _Owner(attributes, ignores, has_samples=True, has_caches=True, is_order=True)

    def _add_data(self, path: str, holder: object) -> None:
        """Add a map-style data set, a transform or a collator, and those within."""
        is_part = isinstance(holder, Dataset) or (callable(holder) and not isinstance(holder, types.MethodType | type))
        is_part |= hasattr(holder, "__getitem__") and not isinstance(holder, (*COLLECTIONS, torch.Tensor))
        if not is_part or isinstance(holder, IterableDataset) or is_untracked(holder) or path.count(".") > MAX_DEPTH:
            return
        if type(attributes := getattr(holder, "__dict__", None)) is dict and self._know(path, holder):
            is_own = is_scripts_code(type(holder))
            owner = _Owner(attributes, lambda name: name[:1] == "_" and not is_own, has_samples=True, has_caches=True)
            self._owners[path] = owner
            for name, value in owner.items():
                self._add_data(f"{path}.{name}", value)
                for inner, item in _members(f"{path}.{name}", value) if name in ("datasets", "transforms") else ():
                    self._add_data(inner, item)


def _members(path: str, value: object, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The value with its path; or, of a short list or dict, its items with theirs."""
    if isinstance(value, dict | list | tuple) and not is_stateful(value):
        if len(value) <= MAX_ITEMS and depth < MAX_DEPTH and not is_untracked(value):
            for number, (key, item) in enumerate(items_of(value)):
                yield from _members(f"{path}.{key if type(key) in SCALARS else number}", item, depth + 1)
    elif type(value) not in SCALARS:
        yield path, value


def _differs(owner: _Owner, value: Any, first: _First) -> bool:
    return values.mark(value, owner.has_samples) != first.mark


def _note(owner: _Owner, value: Any) -> _First:
    kind = next((kind for kind in (dict, list, set, deque) if isinstance(value, kind)), None)
    items: Any = kind(value) if kind and len(value) <= MAX_ITEMS else None
    if type(value) is np.ndarray and value.size <= _SMALL_ELEMENTS:
        items = value.copy()
    elif type(value) is torch.Tensor and is_plain(value) and value.numel() <= _SMALL_ELEMENTS:
        items = value.detach().clone()
    is_blank = kind is not None and next(iter(value.values() if kind is dict else value), None) is None
    return _First(value, values.mark(value, owner.has_samples), items, is_blank)


def _size(value: Any, thorough: bool) -> object:
    """What grows as a cache fills. `thorough` is for one that is made with a None in each place."""
    if isinstance(value, torch.Tensor):
        return version(value)
    if thorough and isinstance(value, list | dict):
        return len(value), sum(each is None for each in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, COLLECTIONS) else None


def _may_be_cache(owner: _Owner, name: str, value: Any, first: _First) -> bool:
    """Whether a data set's attribute looks like one that it sets as it reads, unlike a count of its samples."""
    if not owner.has_caches or owner.is_order or name.startswith("_") or type(value) is bool:
        return owner.has_caches
    if value is first.value:
        return first.is_blank
    return first.value is None and type(value) not in SCALARS and not callable(value)


def _addresses(state: object) -> frozenset[object]:
    return frozenset(map(address, flatten({"callbacks": state})[0].values())) - {None}

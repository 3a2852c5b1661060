"""The position in Lightning's training data, and the return to it after a resume.

Lightning's own resume counts on from the saved batch, but begins the loader again. Here the resumed job begins the
pass with the random state that it first began with, and skips the batches that were trained on. So it gets the very
batches that the script gets under torchrun.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from phalanx_train.compat import dataloaders
from phalanx_train.errors import StateError
from phalanx_train.lightning import internals
from phalanx_train.lightning.attributes import Attributes
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker.contents import random_state, rng
from phalanx_train.worker.contents.holdings import is_stateful
from phalanx_train.worker.loaders import kinds, sampler_state, streams
from phalanx_train.worker.loaders.registry import exempt
from phalanx_train.worker.loaders.sampler_state import SamplerAttributes

log = logging.getLogger(__name__)

RESIZABLE_LOADER = "one DataLoader with a batch_size, and no sampler of its own but a DistributedSampler"


@dataclass
class _Pass:
    """One epoch's pass over the training loaders. A checkpoint stores these fields by name."""

    early: bool  # Lightning began it as it set up the loaders, before there was a State
    stride: int | None  # the samples that all ranks together take for a batch, if they go through one permutation
    start: list[Any]  # the generators as it began
    taken: int = 0  # batches, with the one that Lightning may have fetched ahead
    # The generators before each fetch whose draws matter later, with that fetch's index.
    marks: dict[str, tuple[int, list[Any]]] = field(default_factory=dict)
    state: dict[str, Any] | None = None  # a stateful loader's, before the batch that is fetched ahead
    attributes: tuple[bytes, dict[str, Any]] | None = None  # of the loaders' parts, as the pass began


class _Skipping:
    """A sampler without its first indices."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.sampler, self._count = sampler, count

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self._count, None)


class _Carried:
    """What some loaders carry from one pass to the next: generators, samplers' attributes and workers."""

    def __init__(self, combined: CombinedLoader) -> None:
        self._loaders = combined.flattened
        self._attributes = [SamplerAttributes(_holders(each), {}) for each in self._loaders]

    def check(self) -> None:
        for loader, attributes in zip(self._loaders, self._attributes, strict=True):
            if kinds.length(loader) is not None:
                attributes.check()

    def capture(self) -> list[Any]:
        return [
            (rng.states(_generators([loader])), attributes.changes(), _has_workers(loader))
            for loader, attributes in zip(self._loaders, self._attributes, strict=True)
        ]

    def reinstate(self, saved: list[Any]) -> None:
        for index, (loader, (states, changes, has_workers)) in enumerate(zip(self._loaders, saved, strict=False)):
            if has_workers and loader.persistent_workers and not _has_workers(loader):
                with sampler_state.unchanged(_holders(loader)):  # the next pass must not draw a seed for new ones
                    dataloaders.make_unread_iterator(loader, keep=True)
            self._attributes[index] = SamplerAttributes(_holders(loader), changes)
            rng.set_states(_generators([loader]), states)


class TrainingData:
    """Follows the passes over a Trainer's loaders, and replays the one that was under way at the checkpoint.

    Attributes:
        attributes: set once training begins. A sampler or a worker sees those of the loaders' parts as they are when a
            pass begins, so a replay is given those values, and the checkpoint's only once it has caught up.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, resized: bool) -> None:
        """It is given the checkpoint's part here, since Lightning begins its first pass before there is a State."""
        self._trainer, self._resized = trainer, resized
        self._saved = saved  # until the resumed job is back at its position
        self._pass: _Pass | None = None
        self._generators: list[Any] = []
        self._top: dict[str, Any] = {}  # the random state and the loaders as the epoch began
        self._training: _Carried | None = None
        self._validation: _Carried | None = None
        self._validated: list[Any] | None = None  # `_validation` as its last pass left it
        self._collators: dict[int, rng.WatchedCollator] = {}
        self._drew = bool(saved and saved["drew"])
        self._goal: int | None = None  # in a replay: the batches to have taken
        self._skipped = 0  # those that the replay's first fetch skips by index
        self._until_replayed, self._until_next_epoch = contextlib.ExitStack(), contextlib.ExitStack()
        self._has_warned = False
        self.attributes: Attributes | None = None

    @property
    def loaders(self) -> list[Any]:
        """The training loaders."""
        return combined.flattened if (combined := internals.training_loader(self._trainer)) is not None else []

    @property
    def orders(self) -> list[Any]:
        """Their samplers and streams, but for those that a loader's state dict has."""
        found = []
        for loader in self.loaders:
            parts = [loader]
            if isinstance(loader, DataLoader):
                parts = [*kinds.samplers(loader), *_wrapped_samplers(loader)]
                parts += [loader.dataset] if kinds.is_stream(loader) else []
            found += [each for each in parts if not (is_stateful(loader) and is_stateful(each))]
        return [each for each in found if not isinstance(each, _Skipping)]

    @property
    def is_resizable(self) -> bool:
        """Whether a pass that is under way can go on at another world size."""
        return _stride(self.loaders) is not None

    @property
    def resumes_in_epoch(self) -> bool:
        """Whether the checkpoint fell in mid-epoch, and the job is yet to return there."""
        return bool(self._saved and self._saved["pass"])

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A context in which the Trainer's loaders are followed."""
        begin, fetch = CombinedLoader.__iter__, CombinedLoader.__next__

        def on_iter(combined: CombinedLoader) -> Any:
            if combined is internals.training_loader(self._trainer):
                self._begin(combined, functools.partial(self._read, "training", begin, combined))
                return combined
            if combined is internals.validation_loader(self._trainer):
                self._note_validation(combined)
            return self._read("validation", begin, combined)

        def on_next(combined: CombinedLoader) -> Any:
            if self._pass and combined is internals.training_loader(self._trainer):
                return self._fetch(self._pass, functools.partial(self._read, "training", fetch, combined))
            return self._read("validation", fetch, combined)

        with kinds.replaced(CombinedLoader, "__iter__", on_iter), kinds.replaced(CombinedLoader, "__next__", on_next):
            yield

    def start(self) -> None:
        """Note the loaders as training begins. A resumed script has brought them this far in the same way."""
        combined = internals.training_loader(self._trainer)
        assert combined is not None
        if len(self.loaders) > 1 and None in map(kinds.length, self.loaders):
            raise StateError(
                "PhalanxCallback does not work with several training loaders if one has no len(); "
                "combine their data sets into one"
            )
        self._training, self._validation = _Carried(combined), None
        wanted = bool(self._saved and self._saved["validation"])
        with rng.kept([]):
            if (validation := internals.validation_loader(self._trainer, make=wanted)) is not None:
                self._note_validation(validation)

    def restored(self) -> None:
        """Once the State is restored: give the loaders what they had at the top of the checkpoint's epoch."""
        assert self._saved and self._training
        if self.resumes_in_epoch:
            self._reinstate_as_begun()
        else:
            self._reinstate_as_saved()
        if not self._resized:
            with rng.kept([]):
                self._training.reinstate(self._saved["top"]["loaders"])
                if self._validation and self._saved["validation"]:
                    self._validation.reinstate(self._saved["validation"])
        if not self.resumes_in_epoch:
            self._saved = None

    def end_pass(self) -> None:
        """Note that the epoch's pass is over."""
        self._pass = None
        self._until_next_epoch.close()

    def begin_epoch(self) -> None:
        """Note the top of an epoch; or, in a resume, give its hooks the random numbers that they had."""
        assert self._training
        if self._saved and not self._resized:
            random_state.reinstate(self._saved["top"]["random"])
        self._top = {"random": random_state.capture(), "loaders": self._training.capture()}

    def capture(self) -> Mapping[str, Any]:
        """The position, as a checkpoint stores it."""
        if self._saved:
            return self._saved
        if self._validation and self._validated is None:
            self._validated = self._validation.capture()
        under_way = self._pass and vars(self._pass) | {
            "fetched": internals.fetcher(self._trainer).fetched,
            "generators": rng.states(self._generators),
        }
        if under_way and (stateful := self._stateful()) is not None and kinds.length(stateful) is not None:
            under_way["state"] = stateful.state_dict()
        assert self.attributes
        return {
            "top": self._top,
            "pass": under_way,
            "validation": self._validated,
            "drew": self._workers_draw(),
            "attributes": self.attributes.capture(of_data=True),
        }

    def catch_up(self) -> int | None:
        """Skip the batches that were trained on. Returns the next batch's index, if it is not the saved one."""
        assert self._saved and self._pass and self._goal is not None
        saved, fetcher = self._saved["pass"], internals.fetcher(self._trainer)
        self._note_attributes(self._pass)
        try:
            with self._until_replayed:
                while self._pass.taken < self._goal:
                    next(fetcher)
        except StopIteration:
            raise StateError(
                f"the training loader ended before the {self._goal} batches that it had yielded at the checkpoint. "
                "Have it yield the same each time"
            ) from None
        moved = self._goal if self._has_moved(saved) else None
        fetcher.fetched = saved["fetched"] if moved is None else moved
        if moved is None:
            rng.set_states(self._generators, saved["generators"])
        self._reinstate_as_saved()
        self._saved, self._goal, self._skipped = None, None, 0
        return moved

    def warn_of_draws(self) -> None:
        """Say once if the loader's workers would draw other random numbers after a resume."""
        if not self._has_warned and self._workers_draw() and any(map(_has_workers, self.loaders)):
            self._warn(
                "the training loader's persistent workers draw random numbers, which will differ after a resume. "
                "For the same bits, set persistent_workers=False"
            )

    def _warn(self, text: str) -> None:
        if not self._has_warned and self._trainer.is_global_zero:
            log.warning("phalanx: %s", text)
        self._has_warned = True

    def _workers_draw(self) -> bool:
        self._drew = self._drew or any(each.drew.value for each in self._collators.values())
        return self._drew

    def _read(self, stage: str, read: Callable[[CombinedLoader], Any], combined: CombinedLoader) -> Any:
        with self.attributes.reading(stage) if self.attributes else contextlib.nullcontext():
            return read(combined)

    def _note_attributes(self, under_way: _Pass) -> None:
        """Once in a pass, after the epoch's hooks: copy the attributes, which in a replay are first restored."""
        if self.attributes and under_way.attributes is None:
            if self._saved:
                self._reinstate_as_begun()
            tensors, rest = flatten({"data": self.attributes.capture(of_data=True)})
            under_way.attributes = rest, {path: each.detach().clone() for path, each in tensors.items()}

    def _reinstate_as_begun(self) -> None:
        assert self._saved and self.attributes
        rest, tensors = self._saved["pass"]["attributes"]
        begun = unflatten(rest, lambda path: tensors[path].clone(), lambda path, name: None)["data"]
        self.attributes.reinstate(begun | {"caches": self._saved["attributes"]["caches"]}, of_data=True)

    def _reinstate_as_saved(self) -> None:
        assert self._saved and self.attributes
        self.attributes.reinstate(self._saved["attributes"], of_data=True)

    def _stateful(self) -> Any:
        """The training loader, if it is the only one and its own state dict can bring it to its position."""
        loader, *others = self.loaders
        is_whole = is_stateful(loader) and streams.has_whole_state(getattr(loader, "dataset", None))
        return loader if is_whole and not others else None

    def _note_validation(self, combined: CombinedLoader) -> None:
        for each in combined.flattened:
            exempt(each)
        self._validation, self._validated = self._validation or _Carried(combined), None

    def _begin(self, combined: CombinedLoader, begin: Callable[[], object]) -> None:
        loaders, early = combined.flattened, self._training is None
        self._generators = _generators(loaders)
        saved: Any = self._saved and self._saved["pass"]
        is_resumed = saved and saved["early"] == early
        if is_resumed and not self._resized:
            rng.reinstate(self._generators, saved["start"])
        self._pass = _Pass(early, _stride(loaders), rng.capture(self._generators))
        self._note_attributes(self._pass)
        if is_resumed:
            self._seek(self._pass, saved, combined)
        elif self._saved:  # the checkpoint is in a later epoch, so this pass will not be trained on
            self._pass = None
        with contextlib.ExitStack() as stack:
            for index, loader in enumerate(loaders):
                exempt(loader)
                if isinstance(loader, DataLoader) and loader.num_workers:
                    collator = rng.WatchedCollator(loader.collate_fn)
                    collator.drew = self._collators.setdefault(index, collator).drew
                    stack.enter_context(kinds.replaced(loader, "collate_fn", collator))
            begin()

    def _has_moved(self, saved: Mapping[str, Any]) -> bool:
        return self._resized or saved["stride"] != _stride(self.loaders)

    def _seek(self, resumed: _Pass, saved: Mapping[str, Any], combined: CombinedLoader) -> None:
        """Arrange for a pass that is about to begin to load as few of its earlier batches as an exact resume allows."""
        loader, *others = combined.flattened
        self._goal = saved["taken"]
        if moved := self._has_moved(saved):
            self._goal = self._goal_after_resize(saved, combined)
        else:
            resumed.marks = dict(saved["marks"])
        workers = getattr(loader, "num_workers", 0)
        # A worker's draws depend on all that it has loaded. Its second batch is the first to show whether it draws.
        repeats_draws = (self._drew or self._goal < 2 * workers) and not (_has_workers(loader) and not resumed.early)
        if others or not self._goal or (repeats_draws and not moved):
            return
        if saved["state"] is not None and not moved:
            dataset = getattr(loader, "dataset", None)
            self._until_next_epoch.callback(streams.set_starts, dataset, streams.starts(dataset))
            loader.load_state_dict(copy.deepcopy(saved["state"]))
            resumed.taken = self._goal - (kinds.length(loader) is None)
        elif type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler and not kinds.is_stream(loader):
            batcher, self._skipped = loader.batch_sampler, self._goal - 1  # the last is fetched, to start the sampler
            skipping = _Skipping(batcher.sampler, self._skipped * batcher.batch_size)
            self._until_replayed.enter_context(kinds.replaced(batcher, "sampler", skipping))

    def _goal_after_resize(self, saved: Mapping[str, Any], combined: CombinedLoader) -> int:
        """The last optimizer step's batch, in the new split of the same permutation, that skips no sample."""
        stride = _stride(combined.flattened)
        if stride is None or saved["stride"] is None:
            raise StateError(
                f"the job was resized after {saved['taken']} batches of an epoch, and its training loader cannot go on "
                "from there. Resume at the size that saved the checkpoint. To resize in mid-epoch, use "
                + RESIZABLE_LOADER
            )
        assert combined.limits
        batches = int(min(saved["taken"] * saved["stride"] // stride, combined.limits[0] - 1))
        return batches - batches % self._trainer.accumulate_grad_batches

    def _fetch(self, under_way: _Pass, fetch: Callable[[], Any]) -> Any:
        self._note_attributes(under_way)
        index, lengths = under_way.taken, [kinds.length(each) for each in self.loaders]
        if self._goal is not None and self._saved and not self._has_moved(self._saved["pass"]):
            for marked, states in self._saved["pass"]["marks"].values():
                if marked == index:
                    rng.reinstate(self._generators, states)
        # A sampler draws its order at its first fetch, and a loader that is shorter than the others begins again.
        names = [
            f"loader{number}" for number, length in enumerate(lengths) if index == 0 or (length and index % length == 0)
        ]
        names += ["ahead"] if None in lengths and self._goal in (None, index + 1) else []
        if names:
            under_way.marks |= dict.fromkeys(names, (index, rng.capture(self._generators)))
        if "ahead" in names and (stateful := self._stateful()) is not None:
            under_way.state = stateful.state_dict()
        under_way.taken += 1 + (self._skipped if index == 0 else 0)
        is_watched = self._goal is not None and 0 < index < rng.WATCHED_BATCHES and any(map(_is_stream, self.loaders))
        before = rng.fingerprint(random_state.capture()) if is_watched else None
        batch = fetch()
        if is_watched and before != rng.fingerprint(random_state.capture()):
            self._warn(
                "the training stream draws from the global random generators, so it may give other samples after this "
                "resume. For the same bits, give it a generator of its own"
            )
        if index == 0 and self._training and not under_way.early:
            self._training.check()
        return batch


def _stride(loaders: list[Any]) -> int | None:
    """The samples of one batch on all ranks together, if the order does not depend on the world size."""
    loader, *others = loaders
    if others or type(loader) is not DataLoader or type(batcher := loader.batch_sampler) is not BatchSampler:
        return None
    sampler = batcher.sampler.sampler if isinstance(batcher.sampler, _Skipping) else batcher.sampler
    return batcher.batch_size * sampler.num_replicas if type(sampler) is DistributedSampler else None


def _is_stream(loader: Any) -> bool:
    return kinds.is_stream(loader) if isinstance(loader, DataLoader) else not hasattr(loader, "__getitem__")


def _has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and dataloaders.has_iterator(loader)


def _wrapped_samplers(loader: Any) -> list[Any]:
    return [each for each in map(internals.wrapped_sampler, kinds.samplers(loader)) if each is not None]


def _holders(loader: Any) -> list[Any]:
    """The objects whose attributes a pass may change."""
    if not isinstance(loader, DataLoader):
        return [loader]
    return [each for each in kinds.holders(loader) if not isinstance(each, _Skipping)] + _wrapped_samplers(loader)


def _generators(loaders: list[Any]) -> list[Any]:
    """The random generators that the loaders hold, at any depth."""
    found: list[Any] = []
    for each in loaders:
        if isinstance(each, DataLoader):
            found += [
                *kinds.data_generators(each),
                *kinds.generators(each),
                *rng.generators_in(*_wrapped_samplers(each)),
            ]
        else:
            found += rng.generators_in(each)
    return found

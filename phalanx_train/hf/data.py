"""Trainer's position in its training data, and the return to it with the same random draws."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import Trainer

from phalanx_train.errors import StateError
from phalanx_train.hf.data_attributes import DataAttributes
from phalanx_train.hf.draws import END, DrawLog, LoaderGenerators, States, WorkerDraws, scripts_collator
from phalanx_train.hf.passes import LoaderForm, PassRecord, resize_error
from phalanx_train.worker.batches.order import is_a
from phalanx_train.worker.batches.seeding import hash_index
from phalanx_train.worker.contents import rng
from phalanx_train.worker.loaders import kinds, sampler_state
from phalanx_train.worker.loaders.registry import exempt

log = logging.getLogger(__name__)

_RELOADED = 2  # batches before the position that a resume loads again: the first absorbs the sampler's skipping


class StandIn:
    """A loader or a sampler with another `__iter__`."""

    def __init__(self, original: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self.original, self.iterate = original, iterate

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class TrainData:
    """Feeds Trainer the batches of its own loader, unchanged, and records what a resume needs to repeat them.

    A resume makes the loader's iterator again, with the generators as they were. It skips batches by index where it
    can. It loads and drops them where later ones depend on them: in a stream, and in workers that draw random numbers.

    Attributes:
        epoch: the one under way, or the next. None until Trainer's own count, or a checkpoint's, is known.
        record: of the pass under way.
        attributes: those of the loader's parts.
    """

    def __init__(self, trainer: Trainer, loader: Any, saved: Mapping[str, Any] | None) -> None:
        """`saved` is a checkpoint's `state_dict()`."""
        self.loader, self._form = loader, LoaderForm(loader, trainer.args.world_size)
        self._may_restart = trainer.args.ignore_data_skip
        base, saved = self._form.base, saved or {}
        self._workers: int = base.num_workers if self._form.is_torchs else 0
        self._is_persistent = bool(self._workers and base.persistent_workers)
        owners = {"data": getattr(base, "dataset", base), "evaluation": trainer.eval_dataset}
        self._holders: list[Any] = [base] if sampler_state.is_scripts_own(base) and not self._form.is_torchs else []
        if self._form.is_torchs:
            owners |= {"order": kinds.generators(loader), "collator": scripts_collator(base.collate_fn)}
            self._holders = kinds.holders(loader)
            if is_a(base.dataset, "accelerate", "IterableDatasetShard"):
                self._holders += filter(sampler_state.is_scripts_own, [base.dataset.dataset])
        parts = {"data": owners["data"], "collator": owners.get("collator"), "order": self._holders}
        self.attributes = DataAttributes(parts, trainer.args.device)
        self.attributes.left.update(saved.get("left", ()))
        self._generators = LoaderGenerators(owners, trainer.args.device, self.attributes)
        self._watcher = None
        if self._workers:
            self._watcher = WorkerDraws(base.collate_fn, base.worker_init_fn, saved.get("workers_drew", False))
        self._sampler = StandIn(base.batch_sampler, lambda: iter(())) if self._form.is_indexed else None

        self.epoch: int | None = saved.get("epoch")
        self.record = PassRecord(**saved["pass"]) if saved.get("pass") else None
        self._changes: sampler_state.AttributeChanges = saved.get("changes", {})  # as the last pass left them
        self._earlier = [PassRecord(**each) for each in saved.get("earlier", ())]  # those of persistent workers
        self._saved_generators: States = saved.get("generators", {})
        self._has_workers = False
        self._attributes: sampler_state.SamplerAttributes | None = None
        self._resumed: States | None = None  # the generators, while a resume repeats batches
        self._last: Any = None  # the last batch fetched
        self._is_exhausted = False
        self.is_resized = tuple(saved.get("split", self._form.split)) != self._form.split
        exempt(loader)
        self._take_up()

    def _take_up(self) -> None:
        form, record = self._form, self.record
        if self.is_resized and not form.dispatches:
            self._earlier = []
        if record and self._may_restart and (form.is_stream or (self.is_resized and form.fixed_by)):
            self.record, self._changes, self._earlier = None, record.inherited, []
        elif record and self.is_resized:
            self.record = form.resized(record)

    def check(self, objects: Mapping[str, Any], resizable: bool) -> None:
        """Refuse a loader that a resume could not continue. `objects` are those that the script has the job save."""
        form = self._form
        if self._workers > 1 and not getattr(form.base, "in_order", True):
            raise StateError(
                "PhalanxCallback does not work with dataloader_in_order=False, since a resume could not tell which "
                "batches have been trained on"
            )
        if self._may_restart:
            return
        if resizable and form.fixed_by:
            raise resize_error(form.fixed_by)
        stream = getattr(form.base, "dataset", form.base)
        for name, each in objects.items() if form.is_stream else ():
            if each is stream or each is getattr(stream, "__dict__", {}).get("dataset"):
                raise StateError(
                    f"PhalanxCallback returns to its place in the training stream by itself; leave {name} out. If "
                    "the stream is to resume from its own state, set ignore_data_skip=True"
                )

    def state_dict(self) -> dict[str, Any]:
        """The position, the generators' states, and what the passes so far have left in the loader."""
        if self.record and self._last is not None:
            self.record.last = rng.fingerprint(self._last)
        self._generators.find()
        own = self._generators.own
        return {
            "epoch": self.epoch,
            "split": self._form.split,
            "pass": self.record and dict(vars(self.record)),
            "earlier": [dict(vars(each)) for each in self._earlier],
            "changes": self._changes,
            "generators": {name: each for name, each in self._generators.capture().items() if name in own},
            "left": sorted(self.attributes.left),
            "workers_drew": bool(self._watcher and self._watcher.drew.value),
        }

    def restore_generators(self) -> None:
        """Give the loader's parts their saved attributes, and the generators that they hold their saved states."""
        lacking = self._saved_generators.keys() - self._generators.own.keys()
        if self._form.is_torchs and any(name.startswith(("data.", "collator.")) for name in lacking):
            base = self._form.base  # transformers' collators make their generator at their first batch
            with self._generators.kept(), sampler_state.unchanged(self._holders):
                sample = next(iter(base.dataset)) if self._form.is_stream else base.dataset[0]
                base.collate_fn(sample if base.batch_sampler is None else [sample])
            self._generators.find()
        self._generators.reinstate(self._saved_generators)

    def restore_attributes(self) -> None:
        """Leave the script's samplers and streams as the last pass did, if no other pass is to follow."""
        sampler_state.SamplerAttributes(self._holders, self._changes)

    def begin(self, epoch: int, skipped: int) -> PassRecord:
        """Begin or continue a pass. `skipped` is for a checkpoint that has no record of it."""
        if not self._has_workers:
            self._restart_workers()
        if self.record is None:
            self.record = PassRecord(epoch, self._form.split, self._changes, done=skipped)
            if self._form.is_indexed:
                self.record.skipped = skipped
            else:
                self.record.consumed = skipped * self._form.per_batch
        self.epoch, self._is_exhausted, self._last = epoch, False, None
        self._attributes = sampler_state.SamplerAttributes(self._holders, self.record.inherited)
        return self.record

    def end(self, may_go_on: bool) -> None:
        """End the pass. If it `may_go_on`, training has stopped before the epoch's end, and a longer run continues."""
        assert self.record and self._attributes
        self._changes = self._attributes.changes()
        if not may_go_on or self._is_exhausted:
            if self._is_persistent:
                self._earlier.append(dataclasses.replace(self.record, ahead={}, inherited={}))
            self.epoch, self.record, self._last = self.record.epoch + 1, None, None

    def batches(self, between_steps: Callable[[], None]) -> Iterator[Any]:
        """The pass's remaining batches. It calls `between_steps` before each, if the pass can be resumed from there."""
        record, form = self.record, self._form
        assert record
        if form.base is self.loader:
            batches = self._read(record)
            batch = next(batches, END)
        else:
            repeats_first = form.dispatches and record.consumed > record.first
            with kinds.replaced(self.loader, "base_dataloader", StandIn(form.base, lambda: self._read(record))):
                batches = iter(self.loader)
                batch = next(batches, END)
            if repeats_first:
                batch = next(batches, END)
        self._end_repeat()
        while batch is not END:
            record.done += 1
            record.consumed += form.per_batch
            for number in [each for each in record.ahead if each < record.consumed - 1]:
                del record.ahead[number]
            self._is_exhausted = form.base is not self.loader and self.loader.end_of_dataloader
            yield batch
            if not self._is_exhausted:
                between_steps()
            batch = next(batches, END)
        self._is_exhausted = True

    def _read(self, record: PassRecord) -> Iterator[Any]:
        """Make the torch loader's iterator, and return its batches from the first that has not reached Trainer."""
        skip = 0
        self._generators.follow()
        if record.start is None:
            record.start = self._generators.capture()
        else:
            self._resumed = self._generators.capture()
            if self._form.is_indexed and not (self._watcher and self._watcher.drew.value):
                skip = max(record.consumed - _RELOADED, 0)
                skip -= skip % max(self._workers, 1)  # so that each batch goes to the same worker
        draws = DrawLog(self._generators, record.marks, record.fetched, self._form.is_stream)
        return self._fetch(self._open(record, skip, draws), record, skip, draws)

    def _open(self, record: PassRecord, skip: int, draws: DrawLog | None) -> Iterator[Any]:
        """The torch loader's iterator. Its attributes are replaced only while that is made, which copies them."""
        base = self._form.base
        replaced: dict[str, object] = {}
        if self._sampler is not None:
            sampler = self._sampler.original
            if record.order is not None:
                with self._generators.kept():
                    self._generators.reinstate(record.order)
                    sampler = self._form.rest(record)
            # Persistent workers' iterator holds this. In a cycle with the loader, it would take seconds to stop them.
            generators, place = self._generators, self._form.place
            self._sampler.iterate = lambda: _indices(iter(sampler), record, skip, generators, place)
            replaced["batch_sampler"] = self._sampler
        if self._watcher:
            replaced |= {"collate_fn": self._watcher, "worker_init_fn": self._watcher.start}
        elif draws and self._form.is_torchs and self._sampler is None:
            replaced["collate_fn"] = _noting(base.collate_fn, draws)
        self._generators.reinstate(record.start or {})
        self._has_workers = True
        with _overlaid(base, replaced), self.attributes.reading():
            return iter(base)  # type: ignore[no-any-return]

    def _fetch(self, batches: Iterator[Any], record: PassRecord, skip: int, draws: DrawLog) -> Iterator[Any]:
        batches = self._watched(batches)
        form, repeated, consumed = self._form, record.fetched, record.consumed
        # A dispatcher pads its last batch with its first, so it gets that again.
        first = range(record.first, record.first + form.per_batch) if form.dispatches else ()
        for number in itertools.count(skip):
            if number < repeated:
                self._generators.reinstate(record.ahead.get(number, {}))
            else:
                self._end_repeat()
                if number >= consumed - 1 and not self._workers:
                    record.ahead[number] = self._generators.capture()
            batch = next(batches, END) if form.is_indexed else draws.take(batches, number)
            record.fetched, self._last = max(record.fetched, number + 1), batch
            if number == skip:
                self._generators.find()
            if number == repeated - 1 and record.last not in (None, rng.fingerprint(batch)):
                log.warning(
                    "phalanx: Trainer's data gives other batches than before the checkpoint, so the result will have "
                    "other bits. Have the data set and the collator draw only on generators that the script seeds"
                )
            if batch is END:
                if number < min(consumed, repeated - 1):
                    raise StateError(
                        f"Trainer's data ended after {number} batches, and had given {consumed} at the checkpoint"
                    )
                return
            if number >= consumed or number in first:
                yield batch

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.attributes.reading():
                batch = next(batches, END)
            if batch is END:
                return
            yield batch

    def _end_repeat(self) -> None:
        if self._resumed:
            self._generators.reinstate(self._resumed)
            self._resumed = None

    def _restart_workers(self) -> None:
        """Start persistent workers as the first pass did, and repeat all passes if those left a state in them."""
        repeats = bool(self._watcher and self._watcher.drew.value) or (self._form.is_stream and bool(self._holders))
        if not (self._is_persistent and self._earlier):
            return
        self._generators.follow()
        with self._generators.kept(), sampler_state.unchanged(self._holders):
            for record in self._earlier if repeats else self._earlier[:1]:
                if hasattr(self.loader, "set_epoch"):
                    self.loader.set_epoch(record.epoch)
                batches = self._open(copy.deepcopy(record), 0, None)
                for _ in itertools.islice(batches, record.fetched if repeats else 0):
                    pass


def _indices(
    indices: Iterator[Any], record: PassRecord, skip: int, generators: LoaderGenerators, place: int
) -> Iterator[Any]:
    """The batch sampler's batches from number `skip` on. `place` is this rank's among those that share them."""
    draws = DrawLog(generators, record.marks, record.indexed)
    for number in itertools.count():
        batch = draws.take(indices, number)
        record.indexed = max(record.indexed, number + 1)
        if batch is END:
            return
        if record.probe is None:
            count = kinds.length(batch) or 0
            record.probe = place * count, count, hash_index(batch)
        if number >= record.skipped + skip:
            yield batch


def _noting(collate: Callable[[Any], Any], draws: DrawLog) -> Callable[[Any], Any]:
    def noting(samples: Any) -> Any:
        draws.before_collating()
        return collate(samples)

    return noting


@contextlib.contextmanager
def _overlaid(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """A context in which attributes have other values, even those that a DataLoader does not let be set."""
    before = {name: vars(owner)[name] for name in attributes}
    for name, value in attributes.items():
        vars(owner)[name] = value
    try:
        yield
    finally:
        for name, value in before.items():
            vars(owner)[name] = value

"""The record of one pass over Trainer's training loader, and how its rest is shared out at another world size."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from phalanx_train.compat import dataloaders
from phalanx_train.errors import StateError
from phalanx_train.hf.draws import States
from phalanx_train.worker.batches.order import is_a
from phalanx_train.worker.batches.seeding import hash_index
from phalanx_train.worker.loaders import kinds
from phalanx_train.worker.loaders.sampler_state import AttributeChanges


@dataclass
class PassRecord:
    """One pass, as far as it has come. A checkpoint stores these fields by name.

    Accelerate's loader wraps a torch loader, and fetches from it ahead of Trainer. If it dispatches, rank 0 fetches a
    batch for each rank and the others fetch none. All counts but `done` are of the torch loader's batches.
    """

    epoch: int
    split: tuple[int, int, int]  # `LoaderForm.split` as it was
    inherited: AttributeChanges  # what earlier passes had changed in the script's own samplers and streams
    done: int = 0  # batches that Trainer has got
    length: int | None = None  # what `done` will come to, if a resize has changed that
    consumed: int = 0  # batches that have reached Trainer
    fetched: int = 0  # calls of `next`, with one that found the end
    indexed: int = 0  # the same, of the batch sampler
    first: int = 0  # the first batch that was dispatched at this world size
    skipped: int = 0  # batches that were never loaded, since the pass began from a checkpoint of Trainer's own
    seen: int = 0  # samples that all ranks together had trained on at the last resize
    start: States | None = None  # as the iterator was made
    marks: dict[int, States] = field(default_factory=dict)  # of its `DrawLog`
    ahead: dict[int, States] = field(default_factory=dict)  # before each of the last few fetches
    order: States | None = None  # after a resize: as the order was first drawn
    probe: tuple[int, int, int] | None = None  # where in the order the rank's first indices were, how many, their hash
    last: str | None = None  # a fingerprint of the last batch fetched


class LoaderForm:
    """How the loader that Trainer has prepared shares the data out between ranks.

    Attributes:
        base: the torch loader inside it, or itself.
        is_indexed: each rank has a batch sampler, so batches can be skipped without loading them.
        per_batch: the batches of `base` that make one for Trainer.
        place: this rank's among those that share the batch sampler.
        split: the number of ranks, the samples in a batch of `base`, and the samples in a batch of all ranks.
    """

    def __init__(self, loader: Any, ranks: int) -> None:
        self.base = base = dataloaders.base(loader)
        self.is_torchs = isinstance(base, DataLoader)
        self.is_stream = not self.is_torchs or isinstance(base.dataset, IterableDataset)
        self.dispatches = is_a(loader, "accelerate", "DataLoaderDispatcher")
        self.per_batch = kinds.lookahead(loader) if self.dispatches and not loader.submesh_tp else 1
        batcher = getattr(base, "batch_sampler", None)
        self.is_indexed = type(base) is DataLoader and batcher is not None and not (self.is_stream or self.dispatches)
        self._shard: Any = batcher if is_a(batcher, "accelerate", "BatchSamplerShard") else None
        self._batcher: Any = batcher if self._shard is None else self._shard.batch_sampler
        size = getattr(self._batcher, "batch_size", None) or 1
        shares = self.per_batch if self._shard is None or self._shard.split_batches else self._shard.num_processes
        self.split = ranks, size, size * shares
        self.place: int = 0 if self._shard is None else self._shard.process_index
        self._is_prepared = base is not loader

    @property
    def fixed_by(self) -> str | None:
        """Why the rest of a pass cannot be shared out between another number of ranks; None if it can."""
        if self.dispatches:
            return None
        if self.is_stream:
            return "each rank reads its own stream"
        sampler = getattr(self._batcher, "sampler", None)
        if not (self.is_indexed and self._is_prepared and type(self._batcher) is BatchSampler):
            return f"only {type(self.base if self._batcher is None else self._batcher).__name__} knows its split"
        return "its sampler splits the data itself" if isinstance(sampler, DistributedSampler) else None

    def resized(self, record: PassRecord) -> PassRecord:
        """The record of the rest of a pass that was begun with another split."""
        if reason := self.fixed_by:
            raise resize_error(reason)
        if self.dispatches:
            if record.split[1] != self.split[1]:
                raise resize_error("its batches have another size")
            marks = {number: each for number, each in record.marks.items() if number < record.consumed}
            rest = dataclasses.replace(record, split=self.split, first=record.consumed, marks=marks, ahead={})
            rest.fetched, rest.last = min(record.fetched, record.consumed), None
            if (whole := kinds.length(self.base)) is not None:
                rounds, remainder = divmod(max(whole - record.consumed, 0), self.per_batch)
                rest.length = record.done + rounds + bool(remainder and not self._batcher.drop_last)
            return rest
        # A sampler's own generator goes on from its first mark, though a resume marks it again.
        own = {name for name in record.marks.get(0, {}) if name.startswith("order.")}
        if any(number and states.keys() - own for number, states in record.marks.items()):
            raise resize_error("its sampler draws random numbers as it goes")
        seen = record.seen + (record.skipped + record.consumed) * record.split[2]
        order = record.marks.get(0, {}) if record.order is None else record.order
        length = record.done + len(self._batches(range(max(len(self._batcher.sampler) - seen, 0))))
        fields = {"done": record.done, "length": length, "seen": seen, "order": order, "probe": record.probe}
        return PassRecord(record.epoch, self.split, record.inherited, **fields)  # type: ignore[arg-type]

    def rest(self, record: PassRecord) -> Any:
        """This rank's batch sampler for the samples that were not seen before a resize. It draws the pass's order."""
        order = list(self._batcher.sampler)
        if record.probe and hash_index(order[record.probe[0] : record.probe[0] + record.probe[1]]) != record.probe[2]:
            raise resize_error("its sampler now gives another order, as it does if ranks have different seeds")
        return self._batches(order[record.seen :])

    def _batches(self, order: Any) -> Any:
        batcher = BatchSampler(order, self._batcher.batch_size, self._batcher.drop_last)
        if self._shard is None:
            return batcher
        shard = copy.copy(self._shard)
        shard.batch_sampler = batcher
        return shard


def resize_error(reason: str) -> StateError:
    """The error for a loader whose pass cannot go on with another split."""
    return StateError(
        f"the rest of an epoch over Trainer's data cannot be shared out anew after a resize, since {reason}. Keep the "
        "world size and the batch size; or set ignore_data_skip=True, with which a resume begins that epoch again"
    )

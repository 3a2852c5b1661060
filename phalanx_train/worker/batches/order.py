"""The sample indices of a pass's batches from any batch on, and the new split of the rest of a pass after a resize."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from phalanx_train.errors import StateError
from phalanx_train.worker.batches.seeding import RandomStream, derive_seed, handle_of, hash_index, seed_of
from phalanx_train.worker.contents.holdings import GENERATORS
from phalanx_train.worker.contents.rng import is_own
from phalanx_train.worker.loaders.kinds import length as length_of

_CHUNK = 64  # batches whose indices are worked out at a time


@dataclass
class PassProgress:
    """The progress of one pass over one loader. A checkpoint stores these fields by name."""

    label: str  # identifies the loader, by what a resize does not change
    detail: str  # identifies it further, at one world size
    number: int  # the sampler's epoch
    seed: int  # derived from the script's seed
    turn: int  # differs between the loader's passes, and does not depend on the script's seed
    slot: int = 0  # its key among the position's passes
    in_epoch: bool = False  # it ends with its epoch; else the loader's next pass continues it
    nested: bool = False  # it began in the loop of another
    trained: bool = False  # a commit fell inside it
    finished: bool = False
    done: int = 0  # batches yielded
    length: int | None = None
    resized: bool = False  # the world size has changed since its last batch
    order: dict[str, Any] | None = None  # the seeds and counts that reproduce its order
    inherited: dict[str, Any] | None = None  # its samplers' `AttributeChanges` when it began
    state: dict[str, Any] | None = None  # an iterable's state dict, and the batches yielded by then


def resize_error(progress: PassProgress, why: str) -> StateError:
    """The error for a pass whose remaining samples cannot be split among another number of ranks."""
    return StateError(
        f"the job was resized after {progress.done} batches of a pass over {progress.label}, and the rest cannot be "
        f"dealt out anew, since {why}. Resume at the size that saved the checkpoint. To resize in mid-pass, use "
        "DataLoader(data, batch_size=..., sampler=DistributedSampler(data))"
    )


def is_a(candidate: object, package: str, *names: str) -> bool:
    """Whether the object's exact class is one of `names` in `package`, which need not be installed."""
    return type(candidate).__name__ in names and type(candidate).__module__.startswith(f"{package}.")


def samplers_of(loader: Any) -> list[Any]:
    """The loader, and the samplers that it holds at any depth."""
    found = [loader]
    for each in found:
        for name in ("batch_sampler", "sampler", "base_dataloader", "loader", "dataloader"):
            inner = getattr(each, "__dict__", {}).get(name)
            if inner is not None and not any(inner is other for other in found):
                found.append(inner)
    return found


def set_epoch(holders: list[Any], number: int) -> None:
    """Call `set_epoch(number)` on each of the objects that has it."""
    for each in holders:
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(number)


def stream_for(holders: list[Any], progress: PassProgress, others: Sequence[Any] = ()) -> RandomStream:
    """The random stream of a pass: the global generators, those that `holders` have, and `others`.

    The seed of a holder's own generator is derived from the seed that the script gave it, since ranks may rely on
    sharing that seed.
    """
    held = (value for each in holders for value in getattr(each, "__dict__", {}).values())
    found = (each for each in (*held, *others) if isinstance(each, GENERATORS) and is_own(each))
    own = list({id(each): each for each in found}.values())
    progress.order = progress.order or {}
    seeds = progress.order.setdefault("seeds", [derive_seed(seed_of(each), progress.turn) for each in own])
    return RandomStream(progress.seed, list(zip(map(handle_of, own), seeds, strict=False)))


def order_of(loader: Any, progress: PassProgress) -> "PermutationOrder | SamplerOrder":
    """The batch indices of a map-style DataLoader. Until it is iterated, it changes nothing but `progress`."""
    batcher, shard = loader.batch_sampler, None
    if is_a(batcher, "accelerate", "BatchSamplerShard"):
        shard, batcher = batcher, batcher.batch_sampler
    if batcher is None or type(batcher) is BatchSampler or is_a(batcher, "torchdata", "BatchSampler"):
        sampler = loader.sampler if batcher is None else batcher.sampler
        if type(sampler) is SequentialSampler or _shuffles(sampler) or (_distributes(sampler) and shard is None):
            return PermutationOrder(loader, sampler, batcher, shard, progress)
    return SamplerOrder(loader, progress)


def _shuffles(sampler: Any) -> bool:
    known = is_a(sampler, "torchdata", "RandomSampler") or is_a(sampler, "accelerate", "SeedableRandomSampler")
    if not known and type(sampler) is not RandomSampler:
        return False
    return not sampler.replacement and len(sampler) == len(sampler.data_source)


def _distributes(sampler: Any) -> bool:
    return type(sampler) is DistributedSampler or is_a(sampler, "torchdata", "StatefulDistributedSampler")


class PermutationOrder:
    """The order of a pass that goes once through a known permutation of the data set.

    The ranks together have always seen a prefix of the permutation, so a resize splits the rest among the new ranks.
    """

    may_repeat_samples = False

    def __init__(self, loader: Any, sampler: Any, batcher: Any, shard: Any, progress: PassProgress) -> None:
        self._progress, self._batched, self._shard = progress, batcher is not None, shard
        self._size: int = getattr(batcher, "batch_size", 1)
        self._drop_last: bool = getattr(batcher, "drop_last", False)
        self._replicas: int = getattr(sampler, "num_replicas", 1)
        self._rank: int = getattr(sampler, "rank", 0)
        stride = self._size * (self._replicas if shard is None or shard.split_batches else shard.num_processes)
        if progress.order is None or not progress.done:
            count = len(sampler.dataset if _distributes(sampler) else sampler)
            seed = _shuffle_seed(loader, sampler, shard, progress)
            progress.order = {"count": count, "seed": seed, "seen": 0, "batches": 0, "stride": stride}
        elif "stride" not in progress.order:
            raise resize_error(progress, "it was begun with another kind of sampler")
        order = progress.order
        if order["stride"] != stride or progress.resized:
            seen = min(order["count"], order["seen"] + (progress.done - order["batches"]) * order["stride"])
            order = progress.order = order | {"seen": seen, "batches": progress.done, "stride": stride}
        self._order, left = order, order["count"] - order["seen"]
        trims = _distributes(sampler) and sampler.drop_last
        self._share = left // self._replicas if trims else -(-left // self._replicas)
        self.length = order["batches"] + len(self._batcher(range(self._share)))

    def _batcher(self, indices: Any) -> Any:
        batcher = BatchSampler(indices, self._size, self._drop_last)
        if self._shard is None:
            return batcher
        shard = copy.copy(self._shard)
        shard.batch_sampler = batcher
        return shard

    def __iter__(self) -> Iterator[Any]:
        return self._from(self._progress.done - self._order["batches"])

    def _from(self, skipped: int) -> Iterator[Any]:
        order, size = self._order, self._size
        if not self._share:
            return
        if order["seed"] is None:
            whole = torch.arange(order["count"], device="cpu")
        else:
            whole = torch.randperm(order["count"], generator=torch.Generator().manual_seed(order["seed"]), device="cpu")
        rest = whole.numpy()[order["seen"] :]
        if self._shard is not None:
            yield from islice(self._batcher(rest.tolist()), skipped, None)
            return
        # Indices past the end wrap around, which is how DistributedSampler pads.
        places = torch.arange(self._share, device="cpu").numpy() * self._replicas + self._rank
        mine = rest.take(places[: (self.length - order["batches"]) * size], mode="wrap")
        for start in range(skipped * size, len(mine), _CHUNK * size):
            chunk = mine[start : start + _CHUNK * size].tolist()
            yield from [chunk[at : at + size] for at in range(0, len(chunk), size)] if self._batched else chunk


def _shuffle_seed(loader: Any, sampler: Any, shard: Any, progress: PassProgress) -> int | None:
    if _distributes(sampler):
        return sampler.seed + progress.number if sampler.shuffle else None
    if type(sampler) is SequentialSampler:
        return None
    if is_a(sampler, "accelerate", "SeedableRandomSampler"):
        return int(sampler.initial_seed + progress.number)
    made_up = is_a(sampler, "torchdata", "RandomSampler") and loader.generator is None and shard is None
    if sampler.generator is None or made_up:
        return derive_seed(progress.seed)
    return derive_seed(sampler.generator.initial_seed(), progress.turn)


class SamplerOrder:
    """The order of any other sampler. A resume runs the sampler again from its start, with the same random draws."""

    may_repeat_samples = True

    def __init__(self, loader: Any, progress: PassProgress) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._progress = progress
        self.length = length_of(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        progress = self._progress
        stream = stream_for(samplers_of(self._sampler), progress)
        batches = stream.run(iter, self._sampler)

        def take() -> list[Any]:
            return [copy.copy(each) for each in islice(batches, _CHUNK)]  # a sampler may fill one list again

        chunk = stream.run(take)
        assert progress.order is not None
        check = [self.length, hash_index(chunk)]
        if progress.done and progress.order.get("check") != check:
            name = type(getattr(self._sampler, "sampler", self._sampler)).__name__
            if progress.resized:
                raise resize_error(progress, f"only {name} knows how it shares the samples out")
            raise StateError(
                f"{name} gives {progress.label} another order than it did before the checkpoint. Have its order "
                "follow from a seed and from the number that its set_epoch(epoch) is given"
            )
        progress.order["check"] = check

        def whole(chunk: list[Any]) -> Iterator[Any]:
            while chunk:
                yield from chunk
                chunk = stream.run(take)

        return islice(whole(chunk), progress.done, None)

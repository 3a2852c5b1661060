"""What `state.batches` costs: in a resume far into a pass, and in the rate at which it yields."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from benchmarks.common import spread, verdict
from phalanx_train.worker.batches.iterables import Batches
from phalanx_train.worker.batches.position import Position

ROUNDS, BATCH, SKIPPED, ITEM_SECONDS = 25, 32, 10_000, 0.01
RESUME_SECONDS, SHARE_OF_RATE = 1.0, 0.95


class Slow(Dataset[int]):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return 2 * SKIPPED * BATCH

    def __getitem__(self, index: int) -> int:
        if self._seconds:
            time.sleep(self._seconds)
        return index


class Augmented(Dataset[torch.Tensor]):
    """A random crop, flip and noise. Seeding costs the same for any size of image."""

    def __init__(self, side: int, batches: int) -> None:
        self._image, self._side, self._batches = torch.rand(3, side + 8, side + 8), side, batches

    def __len__(self) -> int:
        return self._batches * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        top, left = random.randrange(8), random.randrange(8)
        crop = self._image[:, top : top + self._side, left : left + self._side]
        return (crop.flip(2) if random.random() < 0.5 else crop) + 0.1 * torch.randn_like(crop)


class Rows(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        rows = torch.zeros(500 * BATCH, 16)
        return (rows[index] for index in range(len(rows)))


def position() -> Position:
    return Position(lambda _: None, lambda: lambda: None)


def resuming() -> list[bool]:
    """The time includes the loading of the first batch, which is 0.32 s."""
    kinds: dict[str, Callable[[Slow], dict[str, Any]]] = {
        "shuffle=True": lambda _: {"shuffle": True},
        "DistributedSampler": lambda data: {"sampler": DistributedSampler(data, 1, 0)},
        "DistributedSampler, 2 workers": lambda data: {"sampler": DistributedSampler(data, 1, 0), "num_workers": 2},
    }
    results = []
    for name, options in kinds.items():
        quick, slow, before = Slow(0), Slow(ITEM_SECONDS), position()
        batches = Batches(before, DataLoader(quick, BATCH, **options(quick) | {"num_workers": 0}))
        for _ in range(SKIPPED):
            next(batches)
        before.commit()
        saved, expected, seconds = before.capture(), next(batches), []
        for _ in range(3):
            began, after = time.perf_counter(), position()
            after.reinstate(saved, resized=False)
            resumed = Batches(after, DataLoader(slow, BATCH, **options(slow)))
            assert torch.equal(next(resumed), expected)
            seconds.append(time.perf_counter() - began)
            del resumed
        claim = f"{name}: batch {SKIPPED:,} comes after {spread(seconds, 's')}; the target is {RESUME_SECONDS} s"
        results.append(verdict(claim, statistics.median(seconds) < RESUME_SECONDS))
    return results


def seconds_for(batches: Iterable[Any]) -> float:
    began = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - began


def rate() -> list[bool]:
    """With no training between the batches. Passes of the two take turns, and each pair is compared."""
    datasets: dict[str, Any] = {
        "integers": list(range(1000 * BATCH)),
        "rows of tensors": TensorDataset(torch.zeros(500 * BATCH, 16), torch.zeros(500 * BATCH)),
        "augmented images of 32 by 32": Augmented(32, 100),
        "augmented images of 128 by 128": Augmented(128, 20),
        "an iterable of rows": Rows(),
    }
    results = []
    for name, data in datasets.items():
        for workers in (0, 2):
            loader, ours = DataLoader(data, BATCH, not isinstance(data, Rows), num_workers=workers), position()
            shares = [100 * seconds_for(loader) / seconds_for(Batches(ours, loader)) for _ in range(ROUNDS)]
            claim = f"{name}, {workers} workers: {spread(shares, '%')} of the loader's rate"
            holds = statistics.median(shares) >= 100 * SHARE_OF_RATE
            results.append(verdict(f"{claim}; the target is {SHARE_OF_RATE:.0%}", holds))
    return results


def main() -> int:
    parts = {part.__name__: part for part in (resuming, rate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    torch.set_num_threads(1)  # as under the launcher
    results = [held for name, part in parts.items() if only in (None, name) for held in part()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

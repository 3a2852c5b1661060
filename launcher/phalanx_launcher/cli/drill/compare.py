"""Compares the per-step digests of the two runs: whether they end alike and, if not, where they diverge."""

import fnmatch
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from phalanx_launcher.cli.drill.report import Difference
from phalanx_train.worker.drill.hook import GENERATORS, Digests, Footprint, read_trail


class EpochTrail(NamedTuple):
    """The files of digests of one RRP epoch of a run."""

    trails: Sequence[Path]  # by rank
    restored: int
    restarts: int  # that came before it


@dataclass(frozen=True)
class Divergence:
    """The first place at which the run under faults differs from the clean one."""

    difference: Difference
    epoch: EpochTrail
    generators: list[str]  # those that differ there too
    unseeded: list[str]  # and those that did at the first step


def compare(clean: Sequence[EpochTrail], faulted: Sequence[EpochTrail], ignored: Sequence[str]) -> Divergence | None:
    """The earliest divergence on any rank, or None if every rank ends alike. `ignored` are patterns of entries."""
    patterns = [GENERATORS + "*", *ignored, *(f"{pattern}/*" for pattern in ignored)]

    def counts(path: str) -> bool:
        return not any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)

    divergences = (_divergence(clean, faulted, rank, counts) for rank in range(len(clean[0].trails)))
    return min(filter(None, divergences), key=_order, default=None)


def _order(divergence: Divergence) -> tuple[int, bool, int, bool]:
    difference = divergence.difference
    return divergence.epoch.restarts, difference.step is None, difference.step or 0, difference.clean is None


def _ends(run: Sequence[EpochTrail], rank: int) -> list[Footprint]:
    """The last commit's footprint, and the exit's if there is one."""
    found: list[Footprint] = []
    for epoch in reversed(run):
        last = deque(read_trail(epoch.trails[rank]), 2)
        if epoch is run[-1] and last and last[-1].step is None:
            found.append(last[-1])
        if commits := [footprint for footprint in last if footprint.step is not None]:
            return [commits[-1], *found]
    return []


def _commits(run: Sequence[EpochTrail], rank: int) -> Iterator[tuple[int, Digests]]:
    """Each step once, in order."""
    reached = 0
    for epoch in run:
        for step, digests in read_trail(epoch.trails[rank]):
            if step is not None and step > reached:
                yield (reached := step), digests


def _pairs(clean: Sequence[EpochTrail], epoch: EpochTrail, rank: int) -> Iterator[tuple[Footprint, Footprint]]:
    reference, known = _commits(clean, rank), (0, Digests())
    for step, digests in _commits([epoch], rank):
        while known[0] < step:
            known = next(reference, (2**63, {}))
        if known[0] == step:
            yield Footprint(*known), Footprint(step, digests)


def _divergence(
    clean: Sequence[EpochTrail], faulted: Sequence[EpochTrail], rank: int, counts: Callable[[str], bool]
) -> Divergence | None:
    """None if the rank's two trails end alike."""
    ends = list(zip(_ends(clean, rank), _ends(faulted, rank), strict=False))
    lasting = {path for ours, theirs in ends for path in mismatches(ours.digests, theirs.digests) if counts(path)}
    if not lasting:
        return None

    def candidates() -> Iterator[tuple[EpochTrail, Footprint, Footprint]]:
        for epoch in faulted:
            yield from ((epoch, *pair) for pair in _pairs(clean, epoch, rank))
        yield from ((faulted[-1], *pair) for pair in ends)

    unseeded, noise = None, set()
    for epoch, ours, theirs in candidates():
        differing = mismatches(ours.digests, theirs.digests)
        generators = [path.removeprefix(GENERATORS) for path in differing if path.startswith(GENERATORS)]
        unseeded = generators if unseeded is None else unseeded
        # What differs for a while after a resume can be the cause, as a learning rate that falls a step late is.
        if not epoch.restarts:
            noise |= set(differing) - lasting
        if paths := [path for path in differing if path not in noise and counts(path)]:
            return Divergence(_describe(rank, paths, ours, theirs), epoch, generators, unseeded)
    raise AssertionError("the ends differ")


def mismatches(ours: Digests, theirs: Digests) -> list[str]:
    """The entries whose digests differ, or that only one side has."""
    return [] if ours == theirs else [path for path in ours | theirs if ours.get(path) != theirs.get(path)]


def _describe(rank: int, paths: list[str], ours: Footprint, theirs: Footprint) -> Difference:
    """The most telling of the entries that differ.

    An optimizer's setting comes first, then any other plain value: these say more than the weights that they affect.
    """

    def shown(footprint: Footprint, path: str) -> str | None:
        value = footprint.digests.get(path, "nothing")
        return value if isinstance(value, str) else None

    def is_plain(path: str) -> bool:
        return None not in (shown(ours, path), shown(theirs, path))

    entry = min(paths, key=lambda path: (not is_plain(path), "/param_groups/" not in path))
    values = (shown(ours, entry), shown(theirs, entry)) if is_plain(entry) else (None, None)
    return Difference(rank, entry, theirs.step, *values, dict(Counter(path.partition("/")[0] for path in paths)))

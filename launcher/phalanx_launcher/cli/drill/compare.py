"""Compares the trails of the two runs: whether they end alike and, if not, where they part."""

import fnmatch
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from phalanx_launcher.cli.drill.report import Difference
from phalanx_train.worker.drill.hook import GENERATORS, Digests, Footprint, read_trail


class EpochTrail(NamedTuple):
    """One epoch of a run."""

    trails: Sequence[Path]  # by rank
    restored: int
    restarts: int  # that came before it


@dataclass(frozen=True)
class Parting:
    difference: Difference
    stretch: EpochTrail
    generators: list[str]  # those that differ there too
    unseeded: list[str]  # and those that did at the first step


def compare(clean: Sequence[EpochTrail], faulted: Sequence[EpochTrail], ignored: Sequence[str]) -> Parting | None:
    patterns = [GENERATORS + "*", *ignored, *(f"{pattern}/*" for pattern in ignored)]

    def counts(path: str) -> bool:
        return not any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)

    partings = (_parting(clean, faulted, rank, counts) for rank in range(len(clean[0].trails)))
    return min(filter(None, partings), key=_order, default=None)


def _order(parting: Parting) -> tuple[int, bool, int, bool]:
    difference = parting.difference
    return parting.stretch.restarts, difference.step is None, difference.step or 0, difference.clean is None


def _ends(run: Sequence[EpochTrail], rank: int) -> list[Footprint]:
    """The last commit's footprint, and the exit's if there is one."""
    found: list[Footprint] = []
    for stretch in reversed(run):
        last = deque(read_trail(stretch.trails[rank]), 2)
        if stretch is run[-1] and last and last[-1].step is None:
            found.append(last[-1])
        if commits := [footprint for footprint in last if footprint.step is not None]:
            return [commits[-1], *found]
    return []


def _commits(run: Sequence[EpochTrail], rank: int) -> Iterator[tuple[int, Digests]]:
    """Each step once, in order."""
    reached = 0
    for stretch in run:
        for step, digests in read_trail(stretch.trails[rank]):
            if step is not None and step > reached:
                yield (reached := step), digests


def _pairs(clean: Sequence[EpochTrail], stretch: EpochTrail, rank: int) -> Iterator[tuple[Footprint, Footprint]]:
    reference, known = _commits(clean, rank), (0, Digests())
    for step, digests in _commits([stretch], rank):
        while known[0] < step:
            known = next(reference, (2**63, {}))
        if known[0] == step:
            yield Footprint(*known), Footprint(step, digests)


def _parting(
    clean: Sequence[EpochTrail], faulted: Sequence[EpochTrail], rank: int, counts: Callable[[str], bool]
) -> Parting | None:
    """None if the rank's two trails end alike."""
    ends = list(zip(_ends(clean, rank), _ends(faulted, rank), strict=False))
    lasting = {path for ours, theirs in ends for path in _differing(ours.digests, theirs.digests) if counts(path)}
    if not lasting:
        return None

    def candidates() -> Iterator[tuple[EpochTrail, Footprint, Footprint]]:
        for stretch in faulted:
            yield from ((stretch, *pair) for pair in _pairs(clean, stretch, rank))
        yield from ((faulted[-1], *pair) for pair in ends)

    unseeded, noise = None, set()
    for stretch, ours, theirs in candidates():
        differing = _differing(ours.digests, theirs.digests)
        generators = [path.removeprefix(GENERATORS) for path in differing if path.startswith(GENERATORS)]
        unseeded = generators if unseeded is None else unseeded
        # What differs for a while after a resume can be the cause, as a learning rate that falls a step late is.
        if not stretch.restarts:
            noise |= set(differing) - lasting
        if paths := [path for path in differing if path not in noise and counts(path)]:
            return Parting(_describe(rank, paths, ours, theirs), stretch, generators, unseeded)
    raise AssertionError("the ends differ")


def _differing(ours: Digests, theirs: Digests) -> list[str]:
    return [] if ours == theirs else [path for path in ours | theirs if ours.get(path) != theirs.get(path)]


def _describe(rank: int, paths: list[str], ours: Footprint, theirs: Footprint) -> Difference:
    """A plain value tells more than the weights that it has spoilt; one of an optimizer's settings, most of all."""

    def shown(footprint: Footprint, path: str) -> str | None:
        value = footprint.digests.get(path, "nothing")
        return value if isinstance(value, str) else None

    def is_plain(path: str) -> bool:
        return None not in (shown(ours, path), shown(theirs, path))

    entry = min(paths, key=lambda path: (not is_plain(path), "/param_groups/" not in path))
    values = (shown(ours, entry), shown(theirs, entry)) if is_plain(entry) else (None, None)
    return Difference(rank, entry, theirs.step, *values, dict(Counter(path.partition("/")[0] for path in paths)))

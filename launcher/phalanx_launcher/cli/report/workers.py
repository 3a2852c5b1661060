"""Which workers stayed through a recovery, gathered from each node's events into groups that fared alike."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from phalanx_launcher.observe.events import WorkerStart
from phalanx_launcher.observe.recovery_log import fate

SURVIVOR = "survivor"
_SHOWN_SPANS = 8

Span = tuple[int, int]  # the first rank and the last


class WorkerGroup(Struct, frozen=True):
    """The ranks that came from one place, for one reason."""

    origin: str
    why: str
    ranks: tuple[Span, ...]

    @property
    def size(self) -> int:
        """How many ranks it has."""
        return sum(last - first + 1 for first, last in self.ranks)

    def __str__(self) -> str:
        shown = WorkerGroup("", "", self.ranks[:_SHOWN_SPANS])
        ranks = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown.ranks)
        more = f" and {self.size - shown.size:,} more" if self.size > shown.size else ""
        return f"rank{'s' * (self.size > 1)} {ranks}{more} {fate(self.origin, self.why)}"


class Workers:
    """One RRP epoch's workers. It keeps spans, since a log may have millions of ranks in all."""

    def __init__(self) -> None:
        self._spans: defaultdict[tuple[str, str], set[Span]] = defaultdict(set)

    def add(self, workers: Iterable[WorkerStart]) -> None:
        """Take in one node's."""
        alike = defaultdict(list)
        for each in workers:
            alike[each.origin, each.why].append((each.rank, each.rank))
        for key, spans in alike.items():
            self._spans[key].update(_joined(spans))

    def groups(self) -> tuple[WorkerGroup, ...]:
        """The groups, the largest first."""
        groups = (WorkerGroup(*key, _joined(spans)) for key, spans in self._spans.items())
        return tuple(sorted(groups, key=lambda group: (-group.size, group.ranks, group.origin, group.why)))


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    joined: list[Span] = []
    for first, last in sorted(spans):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return tuple(joined)

"""The order in which waiting gangs are placed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from phalanx_train.planner.cluster import Cluster
from phalanx_train.planner.gang import Layout, Placement
from phalanx_train.planner.placement import place

T = TypeVar("T")
R = TypeVar("R")


@dataclass(eq=False)
class _Waiting(Generic[T]):
    job: T
    layout: Layout
    nodes: int
    overtaken: int = 0


class FairQueue(Generic[T]):
    """First come, first served, but a gang that fits may pass one that does not, `patience` times at most.

    After that none that competes with it is admitted until it fits, so no gang that the cluster can hold is starved.
    """

    def __init__(self, patience: int = 8) -> None:
        self._patience = patience
        self._waiting: list[_Waiting[T]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: T, layout: Layout, nodes: int, overtaken: int = 0) -> None:
        """Queue a gang of `nodes` nodes. `overtaken` restores the count of one that has waited before."""
        self._waiting.append(_Waiting(job, layout, nodes, overtaken))

    def overtaken(self) -> list[tuple[T, int]]:
        """Each waiting gang in order, with how often it has been passed. That is enough to rebuild the queue."""
        return [(entry.job, entry.overtaken) for entry in self._waiting]

    def admit(self, cluster: Cluster) -> Iterator[tuple[T, Placement]]:
        """Place the gangs whose turn it is, and take their nodes."""
        for job, placement in self.serve(lambda _, layout, nodes: place(cluster, layout, nodes, nodes)):
            cluster.take(placement.nodes)
            yield job, placement

    def serve(
        self, fit: Callable[[T, Layout, int], R | None], competes: Callable[[T, T], bool] = lambda *_: True
    ) -> Iterator[tuple[T, R]]:
        """The gangs whose turn it is, each with what `fit` found for it. For gangs that differ in what they can use.

        `competes` says whether an earlier gang has anything to gain from a later one's waiting.
        """
        passed: list[_Waiting[T]] = []
        for entry in list(self._waiting):
            if any(earlier.overtaken >= self._patience and competes(earlier.job, entry.job) for earlier in passed):
                continue
            if found := fit(entry.job, entry.layout, entry.nodes):
                self._waiting.remove(entry)
                for earlier in passed:
                    earlier.overtaken += competes(earlier.job, entry.job)
                yield entry.job, found
            else:
                passed.append(entry)

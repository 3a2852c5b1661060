"""Reads the checkpoint that a worker restores, and chooses the saved rank whose state this worker takes over."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import astuple

from phalanx_train.errors import StateError
from phalanx_train.ipc.link import AgentLink, GetShard, ShardReady
from phalanx_train.shards.gather import Shard
from phalanx_train.shards.layout import ShardLayout
from phalanx_train.worker.snapshot.snapshotter import current_grid


class CheckpointReader:
    """Gets the saved ranks' shards from the agent.

    `home` is the shard that this rank restores from: its own, or at another world size that of a saved rank of the same
    pipeline stage, with the same index in a TP group.
    """

    def __init__(self, link: AgentLink, saved_ranks: int) -> None:
        self._link = link
        self.ranks = saved_ranks
        rank, ranks, (tp, pp) = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), astuple(current_grid())
        own = self.shard(rank) if ranks == saved_ranks else None
        grid = (own.layout if own else self.layout(0)).grid
        self.resized = (ranks, tp) != (saved_ranks, grid.tp)
        if grid.pp != pp:
            raise StateError(f"the checkpoint was saved with --pp {grid.pp}, and cannot be loaded with --pp {pp}")
        stage, index = divmod(rank, ranks // pp)
        self._stage = range(saved_ranks // pp * stage, saved_ranks // pp * (stage + 1))
        self.home_rank = self._stage[index % len(self._stage)]
        self.stage_size = len(self._stage)
        self.inherits_draws = index < self.stage_size and tp == grid.tp
        """Whether it takes over the home's random state. A second rank with the same home would repeat the first
        one's draws, and a new TP group's ranks would not draw alike."""
        self.home = own or self.shard(self.home_rank)
        self.peers = [peer for peer in self._stage[self.home_rank % grid.tp :: grid.tp] if peer != self.home_rank]
        """The saved ranks that were data-parallel with the home."""

    @cached_property
    def others(self) -> list[int]:
        """The saved ranks that may have what the home shard lacks, its peers first."""
        return [*self.peers, *sorted(set(self._stage) - {self.home_rank, *self.peers})]

    def shard(self, rank: int) -> Shard:
        """A saved rank's shard, which the agent may have to fetch."""
        with self._open_shard(rank, header_only=False) as fd:
            return Shard(fd)

    def layout(self, rank: int) -> ShardLayout:
        """The layout of a saved rank's shard, from its header alone if that is enough."""
        with self._open_shard(rank, header_only=True) as fd, contextlib.suppress(StateError):
            return ShardLayout.describe(memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ)))
        return self.shard(rank).layout

    @contextlib.contextmanager
    def _open_shard(self, rank: int, header_only: bool) -> Iterator[int]:
        _, (fd,) = self._link.ask(GetShard(rank, header_only), ShardReady)
        try:
            yield fd
        finally:
            os.close(fd)

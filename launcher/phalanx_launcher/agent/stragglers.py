"""Finds slow ranks: each member tells the first how long its ranks spend outside collectives in a step."""

import asyncio
import contextlib
import logging
import statistics
import time
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.link import Rank
from phalanx_train.net.address import Address
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import Job

log = logging.getLogger(__name__)

RATIO, MARGIN = 1.3, 0.02  # by which a rank must exceed the median of its peers: both, the second in seconds
ROUNDS = 3  # in a row, for a node to be called slow, or well again
_REPORTS_A_SECOND = 100  # that the first member gets at most


class StepTimes(Struct, tag=True):
    """The seconds a step that each of a member's ranks spends outside collectives. Answered by `PeerTimes`."""

    epoch: int
    outside: dict[Rank, float]


class PeerTimes(Struct, tag=True):
    """The first member's answer to `StepTimes`."""

    outside: dict[Rank, float]  # for each of the caller's ranks that straggles: what its peers take


_PEER_TIMES = msgspec.msgpack.Decoder(PeerTimes)


def stragglers(outside: Mapping[int, float], world_size: int, stages: int) -> dict[int, float]:
    """For each rank that straggles, what is usual in its pipeline stage. A stage counts once all of it has reported."""
    found: dict[int, float] = {}
    size = world_size // stages
    for ranks in (range(first, first + size) for first in range(0, world_size, size)):
        if size > 1 and all(rank in outside for rank in ranks):
            usual = statistics.median_low(outside[rank] for rank in ranks)
            found |= {rank: usual for rank in ranks if outside[rank] > max(usual * RATIO, usual + MARGIN)}
    return found


class Stragglers:
    """Reports this node as slow while one of its ranks straggles. On the first member, it compares all ranks."""

    def __init__(self, view: JobView, reporter: Reporter, page: ControlPage) -> None:
        self._view = view
        self._reporter = reporter
        self._page = page
        self._job: Job | None = None
        self._outside: dict[int, float] = {}
        self._usual: dict[int, float] = {}  # what `stragglers` last found
        self._usual_until = 0.0

    def serve(self, peers: PeerServer) -> None:
        """Answer the members' `StepTimes`."""
        peers.route(StepTimes, self._answer)

    async def run(self, job: Job) -> None:
        """Send this node's times and act on the answers, for one epoch."""
        ranks = job.ranks(self._view.me)
        self._job, self._outside, self._usual_until, rounds = job, {}, 0.0, 0
        with contextlib.closing(Pool(self._view.key)) as pool:
            while job.world_size > 1:
                await asyncio.sleep(_interval(job))
                outside = {rank: self._page.counters(index).outside for index, rank in enumerate(ranks)}
                if all(outside.values()) and (usual := await self._ask(pool, job, outside)) is not None:
                    rounds = rounds + 1 if bool(usual) != bool(self._view.record.slow) else 0
                    if rounds >= ROUNDS:
                        self._report(outside, usual)
                        rounds = 0

    def _report(self, outside: dict[int, float], usual: dict[int, float]) -> None:
        detail = ""
        if slowest := sorted(usual.keys() & outside.keys(), key=outside.__getitem__)[-1:]:
            (rank,) = slowest
            detail = (
                f"rank {rank} takes {outside[rank]:.3g} s a step outside collectives, and its peers {usual[rank]:.3g} s"
            )
        log.warning("%s", f"straggler: {detail}" if detail else "this node keeps pace again")
        self._reporter.slow(detail)

    async def _ask(self, pool: Pool, job: Job, outside: dict[int, float]) -> dict[int, float] | None:
        first = job.members[0]
        with contextlib.suppress(OSError):
            async with pool.connection(Address(first.host, first.port), first.incarnation) as connection:
                await connection.send(StepTimes(job.epoch, outside))
                return (await connection.receive(_PEER_TIMES)).outside
        return None

    async def _answer(self, connection: Connection, times: StepTimes) -> None:
        usual: dict[int, float] = {}
        if (job := self._job) and job.epoch == times.epoch:
            self._outside |= times.outside
            if (now := time.monotonic()) >= self._usual_until:
                self._usual = stragglers(self._outside, job.world_size, job.spec.pp)
                self._usual_until = now + _interval(job) / 2
            usual = self._usual
        await connection.send(PeerTimes({rank: usual[rank] for rank in times.outside if rank in usual}))


def _interval(job: Job) -> float:
    return max(1.0, len(job.members) / _REPORTS_A_SECOND)

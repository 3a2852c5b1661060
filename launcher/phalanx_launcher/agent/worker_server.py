"""The Unix socket on which the agent answers the requests of its workers' `State` objects."""

import asyncio
import contextlib
import hashlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from phalanx_launcher.agent.snapshot_timing import SnapshotTimer
from phalanx_launcher.observe.recovery_log import Milestone
from phalanx_launcher.workers.pool import ProcessPool
from phalanx_train.checkpoint.epoch import EpochCheckpointer
from phalanx_train.checkpoint.vault import Slot
from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.ipc import link
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.serving import receive, send
from phalanx_train.protocol.records import Job
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.aio import Tasks


@dataclass
class EpochContext:
    """What the `WorkerServer` needs for one epoch: its ranks, its checkpointer, and callbacks into the agent."""

    epoch: int
    ranks: range
    checkpoints: EpochCheckpointer
    passed: Callable[[int, Milestone], None]  # a rank has passed a milestone
    fatal: Callable[[str], None]
    crashed: Callable[[int, str], None]  # a rank counts as having crashed, though its process lives
    snapshot_timer: SnapshotTimer
    job: Job
    present: set[int] = field(default_factory=set)  # the ranks that have made a State
    restored: set[int] = field(default_factory=set)
    first_step: int = 0  # that the epoch restores
    admit: Callable[[bool], Awaitable[bool]] | None = None  # whether a worker at the gate may go on
    raised: Callable[[int, str | None], None] | None = None  # a local rank's error; None when that process has ended


class WorkerServer:
    """Serves the workers of the epoch in `context`, and refuses those of any other."""

    def __init__(
        self, name: str, page: ControlPage, pool: ProcessPool, snapshot_every: int | None, fence: bool
    ) -> None:
        self.context: EpochContext | None = None
        self._page = page
        self._pool = pool
        self._snapshot_every = snapshot_every
        self._fence = fence
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(link.socket_address(name))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    async def run(self, tasks: Tasks) -> None:
        """Accept connections until cancelled, and serve each in one of `tasks`."""
        with self._listener:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                tasks.spawn(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError, BlockingIOError, msgspec.DecodeError, UnicodeError):
            if link.is_own_user(connection):
                try:
                    await self._dispatch(connection)
                except StaleEpochError as error:
                    send(connection, link.Refused(str(error)))

    async def _dispatch(self, connection: socket.socket) -> None:
        request, context = await receive(connection), self.context
        if isinstance(request, link.Hello | link.WatchHello):
            if context is None or context.epoch != request.epoch or request.rank not in context.ranks:
                raise StaleEpochError(f"this node has no rank {request.rank} in RRP epoch {request.epoch}")
            if isinstance(request, link.WatchHello):
                welcome = link.Welcome(context.ranks.index(request.rank), None, self._fence, 0)
                send(connection, welcome, [self._page.fd])
                return
            await self._welcome(connection, context, request.rank)
            await self._serve_state(connection, context, request.rank)
        elif isinstance(request, link.Reads | link.Waiting):
            await self._pool.serve(connection, request)
        elif isinstance(request, link.Fatal) and context:
            context.fatal(request.message)
        elif isinstance(request, link.Failed) and context:
            await _follow_failed(connection, context, request)

    async def _welcome(self, connection: socket.socket, context: EpochContext, rank: int) -> None:
        if rank in context.present:
            raise StaleEpochError(f"another process has made rank {rank}'s State in RRP epoch {context.epoch}")
        context.present.add(rank)
        self._pool.notifier.notify()
        context.passed(rank, "start")
        cache = await context.checkpoints.restore_cache()
        context.first_step, saved_ranks = (cache.source.step, cache.source.ranks) if cache else (0, 0)
        spec = context.job.spec
        welcome = link.Welcome(
            local_rank=context.ranks.index(rank),
            snapshot_every=self._snapshot_every,
            fence=self._fence,
            saved_ranks=saved_ranks,
            launch_id=hashlib.sha256(f"run {context.job.key}".encode()).hexdigest()[:16],
            resizable=spec.min_nodes < spec.max_nodes,
            has_cold_tier=spec.cold_every is not None,
        )
        send(connection, welcome, [self._page.fd])

    async def _serve_state(self, connection: socket.socket, context: EpochContext, rank: int) -> None:
        slot: Slot | None = None
        cache = await context.checkpoints.restore_cache()
        while True:
            try:
                match await receive(connection):
                    case link.GetShard(saved_rank, header_only) if cache and saved_rank < cache.source.ranks:
                        await _send_shard(connection, cache.get(saved_rank, header_only))
                    case link.CheckRoom(size):
                        context.checkpoints.check_room(size)
                        send(connection, link.Granted(0))
                    case link.Reserve(step, size):
                        slot = await context.checkpoints.reserve(rank, step, size)
                        serial, fds = (slot.buffer.serial, [slot.buffer.fd]) if slot else (0, [])
                        send(connection, link.Granted(serial), fds)
                    case link.Written(final) if slot:
                        context.checkpoints.written(slot, final)
                        slot = None
                    case link.Dropped() if slot:
                        context.checkpoints.dropped(slot)
                        slot = None
                    case link.Diverged(message):
                        context.crashed(rank, message)
                    case link.AwaitDue():
                        await context.snapshot_timer.chosen()
                        send(connection, link.Granted(0))
                    case link.Admit(halted) if context.admit:
                        if await context.admit(halted):  # or else it is about to be killed, and an error would be noise
                            send(connection, link.Granted(0))
                    case link.Passed(milestone):
                        context.passed(rank, milestone)
                        context.restored.add(rank)
                        if milestone == "first step":
                            context.snapshot_timer.begin()
                        if cache and len(context.restored) == len(context.ranks):
                            cache.forget()
                    case link.Fatal(message):
                        context.fatal(f"rank {rank}: {message}")
            except StateError as error:
                send(connection, link.Refused(str(error), stale=False))


async def _follow_failed(connection: socket.socket, context: EpochContext, failed: link.Failed) -> None:
    if context.raised and context.epoch == failed.epoch and failed.rank in context.ranks:
        context.raised(context.ranks.index(failed.rank), failed.message)
        with contextlib.suppress(ConnectionError):
            await receive(connection)
        context.raised(context.ranks.index(failed.rank), None)


async def _send_shard(connection: socket.socket, fetching: Awaitable[Buffer]) -> None:
    buffer = await fetching  # here, so that the connection's loop holds no reference that keeps its memory
    send(connection, link.ShardReady(), [buffer.fd])

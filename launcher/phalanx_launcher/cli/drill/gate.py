"""The drill's end of the workers' hook: it receives each commit, and pauses the workers at a chosen step."""

import asyncio
import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from phalanx_train.ipc.link import credentials, is_own_user, socket_address
from phalanx_train.util.aio import Notifier, Tasks
from phalanx_train.worker.drill.hook import Committed, DrillOrder, Leaked, Opened, Reached, Stop


@dataclass
class Worker:
    """What the drill knows of one worker of one RRP epoch."""

    epoch: int
    pid: int
    trail: Path
    restored: int  # the checkpoint's step; 0 at the start
    first: Committed | None = None
    step: int = 0  # of its last commit
    waiting: bool = False
    stopped: bool = False  # between two commits, where it was told to


class Gate:
    """A server that each worker asks, at each commit, whether it may go on."""

    def __init__(
        self, folder: Path, ranks: int, stop_after: int | None, notifier: Notifier, is_over: Callable[[int], bool]
    ) -> None:
        """`is_over` says whether an RRP epoch has ended. Its paused workers are then told to leave it."""
        self.leaks: list[Leaked] = []
        self.commits: dict[int, Committed] = {}  # rank 0's, by step
        self.snapshots: set[int] = set()  # the steps at which the workers are asked for a snapshot
        self.name = f"phalanx-drill-{secrets.token_hex(8)}"
        self.epochs: defaultdict[int, dict[int, Worker]] = defaultdict(dict)  # and by rank
        self._folder = folder
        self._ranks = ranks
        self._notifier = notifier
        self._is_over = is_over
        self._end = stop_after or math.inf
        self._hold: tuple[int, float] = 0, math.inf
        self._stop: tuple[int, Stop] | None = None

    def hold(self, step: int | None, after_epoch: int, stop: tuple[int, Stop] | None = None) -> None:
        """Release the workers of `after_epoch`, and pause those of later epochs at `step`.

        `stop` names a rank, and the place before that step's commit at which it is to pause.
        """
        self._hold, self._stop = (after_epoch, step or math.inf), stop
        self._notifier.notify()

    def gangs(self) -> list[list[Worker]]:
        """The workers by rank, for each RRP epoch in which every rank has made its State, in order."""
        whole = (workers for _, workers in sorted(self.epochs.items()) if len(workers) == self._ranks)
        return [[worker for _, worker in sorted(workers.items())] for workers in whole]

    def held(self) -> list[Worker] | None:
        """The newest gang, if all its workers are paused at their commit, or one is paused at its stop."""
        gangs = self.gangs()
        if gangs and gangs[-1][0].epoch > self._hold[0] and any(each.stopped for each in gangs[-1]):
            return gangs[-1]
        return gangs[-1] if gangs and all(each.waiting and self._holds(each) for each in gangs[-1]) else None

    @contextlib.asynccontextmanager
    async def serving(self, tasks: Tasks) -> AsyncIterator[None]:
        """Accept workers on the Unix socket called `name`, from this user only."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.spawn(self._serve_worker(reader, writer))

        with contextlib.closing(await asyncio.start_unix_server(accept, socket_address(self.name))):
            yield

    def _holds(self, worker: Worker) -> bool:
        after_epoch, step = self._hold
        return worker.step >= self._end or (worker.epoch > after_epoch and worker.step >= step)

    async def _serve_worker(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid, *_ = credentials(connection := writer.get_extra_info("socket"))
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, msgspec.DecodeError):
            if not is_own_user(connection):
                return
            opened = msgspec.json.decode(await reader.readline(), type=Opened | Leaked)
            if isinstance(opened, Leaked):
                self.leaks.append(opened)
                return
            trail = self._folder / f"epoch-{opened.epoch}-rank-{opened.rank}.digests"
            trail.touch()
            self.epochs[opened.epoch][opened.rank] = worker = Worker(opened.epoch, pid, trail, opened.step)
            self._notifier.notify()
            writer.write(bytes(trail).hex().encode() + b"\n")
            async for line in reader:
                committed = msgspec.json.decode(line, type=Committed | Reached)
                if isinstance(committed, Reached):
                    worker.stopped = True
                    self._notifier.notify()
                    await self._notifier.until(lambda: self._is_over(worker.epoch))
                    worker.stopped = False
                    writer.write(msgspec.json.encode(DrillOrder(is_over=True)) + b"\n")
                    continue
                if opened.rank == 0:
                    self.commits[committed.step] = committed
                worker.first, worker.step, worker.waiting = worker.first or committed, committed.step, True
                self._notifier.notify()
                await self._notifier.until(lambda: not self._holds(worker) or self._is_over(worker.epoch))
                worker.waiting = False
                order = DrillOrder(worker.step in self.snapshots, is_over=self._holds(worker))
                if self._stop and self._stop[0] == opened.rank and worker.epoch > self._hold[0]:
                    order.stop = self._stop[1] if worker.step + 1 == self._hold[1] else None
                writer.write(msgspec.json.encode(order) + b"\n")

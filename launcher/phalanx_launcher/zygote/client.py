"""The agent's client of its zygote, through which it starts, signals and kills workers."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Coroutine, Iterable

import psutil

from phalanx_launcher.util.processes import adopt_orphans, descendants, is_stopped, kill_all
from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import Exited, Preloaded, Raised, TraceEntry, WorkerLaunch, ZygoteConfig
from phalanx_launcher.zygote.starter import Starter
from phalanx_train.errors import InfrastructureError
from phalanx_train.ipc.link import SOCKET_VARIABLE
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

_SWEEP_TIMEOUT = 60.0  # a process that frees much GPU memory is slow to die
_GPU_POLL = 0.5  # seconds between checks of the GPUs, while workers are slow to die
_SPAWN_TIMEOUT = 120.0  # other nodes' workers wait for these meanwhile, under NCCL for ten minutes at most
_MAX_IMPORT_TRACE, _MAX_NAME = 50_000, 256
_MAX_LINE_BYTES = 1 << 24


class Zygote:
    """Keeps a zygote running, and holds what it has reported of the current workers."""

    def __init__(self, notifier: Notifier, starter: Starter, config: ZygoteConfig) -> None:
        self.ready = False
        self.pids: list[int] = []  # of the current workers, by local rank
        self.exits: dict[int, Exited] = {}
        self.raised: dict[int, Raised] = {}
        self.import_trace: dict[TraceEntry, None] = {}  # an ordered set
        self.preloaded = Preloaded(0, [], {})
        self._notifier = notifier
        self._starter = starter
        self._config = config
        self._writer: asyncio.StreamWriter | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0
        self._expected = 0  # how many workers have been asked for and not swept
        self._swept_by: float | None = None  # while workers that were killed are not yet dead: the deadline
        self._cold_because: str | None = None
        self._standby: int | None = None  # the answer to the last `StandBy`
        self._leaders: list[psutil.Process] = []  # workers and standbys, until they have been reaped
        adopt_orphans()

    async def run(self) -> None:
        """Keep a zygote alive. Its workers die with it, and are reported as killed."""
        while True:
            _, process, channel = self._starter.start(self._config)
            self._process, self._pid = process, process.pid
            try:
                await self._listen(channel)
            finally:
                was_ready, self.ready, self.preloaded = self.ready, False, Preloaded(0, [], {})
                await self._clean_up(process)
            if not was_ready and process.returncode != -signal.SIGKILL:
                raise InfrastructureError(f"the zygote could not start (exit code {process.returncode})")
            log.warning("the zygote died (exit code %d); starting another", process.returncode)

    async def kill_if_stopped(self, timeout: float) -> None:
        """Kill a zygote that stays stopped, since no worker can be started or killed without it."""
        was_stopped = False
        while True:
            await asyncio.sleep(timeout / 2)
            if (stopped := is_stopped(self._pid)) and was_stopped and self._process:
                self._process.kill()
            was_stopped = stopped

    def forget_workers(self) -> None:
        """Clear what is known of the last epoch's workers."""
        self.pids, self.exits, self.raised = [], {}, {}

    async def spawn(self, epoch: int, launches: list[WorkerLaunch], adopt: Callable[[], list[int]]) -> None:
        """Start the workers, and return once they are forked. `adopt` gives those that are there: `Spawn.adopted`.

        A zygote that hangs in an import is replaced. The next one forks before it preloads the script's packages.
        """
        await self._wait_for_sweep(math.inf)
        while True:
            await self._notifier.until(lambda: self.ready)
            self.forget_workers()
            self._expected = len(launches)
            self._send(messages.Spawn(epoch, launches, adopt()))
            if await self._notifier.until(lambda: self.pids, _SPAWN_TIMEOUT):
                return
            log.warning("the zygote has started no workers in %g s, as when an import hangs", _SPAWN_TIMEOUT)
            self.ready, self._expected = False, 0  # so that its death is no failure of the workers
            assert self._process
            self._process.kill()

    async def stand_by(self, launch: WorkerLaunch) -> int:
        """Start a process that has no rank yet, and return its pid; 0 if the zygote cannot do that now."""
        self._standby = None
        self._send(messages.StandBy(launch))
        await self._notifier.until(lambda: self._standby is not None or not self.ready)
        return self._standby or 0

    def note_child(self, process: psutil.Process) -> None:
        """Note a worker or a standby, which this process must reap if the zygote dies."""
        self._leaders = [process, *(each for each in self._leaders if each.is_running())]

    @property
    def running(self) -> bool:
        """Whether any worker that was asked for has not yet exited."""
        return len(self.exits) < self._expected

    def signal(self, number: int) -> None:
        """Send a signal to each worker's process group."""
        self._send(messages.Signal(number))

    def forward(self, number: int) -> None:
        """Send a signal to the workers that have a handler for it."""
        self._send(messages.Forward(number))

    async def sweep(self, gpu_fault: Callable[[], Coroutine[None, None, str]], keep: Collection[int]) -> None:
        """Kill the workers and everything that they started, but for `keep`, and return when they are dead.

        A broken GPU's driver may never let them die. So given a `gpu_fault`, it is enough that they have had SIGKILL
        and will run no more of their code: the job goes on, and only this node's next workers wait.
        """
        if self._expected:
            self._swept_by = time.monotonic() + _SWEEP_TIMEOUT
            self._send(messages.Sweep(list(keep)))
            while not await self._wait_for_sweep(_GPU_POLL):
                fault = await self._notifier.unless(lambda: not self._expected, gpu_fault())  # a busy driver is slow
                if fault and self._expected:
                    kill_all(self.worker_processes(keep))  # in case it is the zygote that is held up
                    log.warning("the workers are not dead after SIGKILL, and are not waited for: %s", fault)
                    self._expected = 0
                    break
        self.pids = []

    async def _wait_for_sweep(self, timeout: float) -> bool:
        if self._swept_by is not None:
            left = max(self._swept_by - time.monotonic(), 0)
            if not await self._notifier.until(lambda: self._swept_by is None, min(left, timeout)) and left <= timeout:
                raise InfrastructureError(f"this node's workers are not dead {_SWEEP_TIMEOUT:g} s after SIGKILL")
        return self._swept_by is None

    def worker_processes(self, but: Collection[int] = ()) -> list[psutil.Process]:
        """The workers, standbys and what they have started: all but the session of the zygote and its trial imports."""
        found = []
        for process in self._ours(but):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) != self._pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def extend_trace(self, entries: Iterable[TraceEntry]) -> None:
        """Add entries to the import trace, from this node's workers or from another's."""
        if len(self.import_trace) < _MAX_IMPORT_TRACE:
            self.import_trace |= dict.fromkeys(
                entry for entry in entries if len(entry.name) <= _MAX_NAME and entry.name.isprintable()
            )
            self._notifier.notify()

    async def preload(self) -> Preloaded:
        """Have the zygote preload what it can of the import trace, and return the result."""
        before = self.preloaded
        self._send(messages.Preload(list(self.import_trace)))
        await self._notifier.until(lambda: self.preloaded is not before or not self.ready)
        return self.preloaded

    def _send(self, command: messages.Command) -> None:
        if self.ready and self._writer:
            self._writer.write(messages.encode(command))

    async def _listen(self, channel: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=channel, limit=_MAX_LINE_BYTES)
        with contextlib.closing(self._writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                match event := messages.decode(await reader.readuntil(), messages.Event):
                    case messages.Ready():
                        self.ready = True
                    case messages.Spawned(pids, cold_because):
                        self.pids = pids
                        self._warn_cold(cold_because, "workers start cold")
                    case messages.StandingBy(pid):
                        self._standby = pid
                    case messages.Reported(local_rank, reports):
                        self._take_reports(local_rank, reports)
                    case Exited() if self._expected:
                        self.exits[event.local_rank] = event
                    case messages.Swept():
                        self._expected, self._swept_by = 0, None
                    case Preloaded():
                        self.preloaded = event
                self._notifier.notify()

    def _take_reports(self, local_rank: int | None, reports: list[messages.Report]) -> None:
        for report in reports:
            match report:
                case messages.ImportsSeen(entries):
                    self.extend_trace(entries)
                case Raised() if self._expected and local_rank is not None:
                    self.raised[local_rank] = report
                case messages.Mismatch(reason, True):
                    self._warn_cold(reason, "workers start again, cold, so their first lines run twice")
                case messages.Mismatch(reason, False):
                    self._warn_cold(reason, "too late for these workers, but their successors start cold")

    def _warn_cold(self, reason: str | None, what: str) -> None:
        if reason and reason != self._cold_because:
            log.warning("%s: %s", what, reason)
        self._cold_because = reason

    async def _clean_up(self, process: subprocess.Popen[bytes]) -> None:
        """Kill a zygote and its orphans, which become our children. Our other children are left alone."""
        if self._expected:
            kill_all(self._ours())
        process.kill()
        await asyncio.to_thread(process.wait)
        for _ in range(10):
            if not (orphans := self._ours()):
                break
            kill_all(orphans)
            await asyncio.to_thread(psutil.wait_procs, orphans, 1.0)
        for local_rank in range(self._expected):
            self.exits.setdefault(local_rank, Exited(local_rank, -signal.SIGKILL, time.time()))
        self._expected, self._swept_by = 0, None
        self._notifier.notify()

    def _ours(self, but: Collection[int] = ()) -> list[psutil.Process]:
        sessions = {self._pid, *self.pids, *(each.pid for each in self._leaders if each.is_running())}

        def is_ours(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error, OSError):
                in_our_sessions = os.getsid(process.pid) in sessions  # the dead have no environment
                return in_our_sessions or process.environ().get(SOCKET_VARIABLE) == self._starter.socket_name
            return False

        return list(filter(is_ours, descendants(but=but)))

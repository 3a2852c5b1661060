"""The agent's hold on its zygote, and through it on the workers."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

import psutil

from phalanx_launcher.processes import adopt_orphans, descendants, kill_all
from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import Exited, Launch, Ready, Signal, Spawn, Spawned, Sweep, Swept
from phalanx_train.aio import Bell
from phalanx_train.errors import InfrastructureError
from phalanx_train.worker.control import ControlPage
from phalanx_train.worker.link import SOCKET_VARIABLE

log = logging.getLogger(__name__)

# The working directory must not shadow what the zygote imports.
_BOOT = (
    "import sys; sys.path[:] = [folder for folder in sys.path if folder]; "
    "from phalanx_launcher.zygote.server import main; main()"
)
_SWEEP_TIMEOUT = 60.0  # a process that frees much GPU memory is slow to die


class Zygote:
    def __init__(self, bell: Bell, page: ControlPage, socket_name: str, warm: bool, fence: bool) -> None:
        self.ready = False
        self.pids: list[int] = []  # of the current workers, by local rank
        self.exits: dict[int, int] = {}  # their exit codes, in the order in which they ended
        self._bell = bell
        self._arguments = [str(page.fd), str(int(warm)), str(int(fence))]
        self._page = page
        self._socket_name = socket_name
        self._writer: asyncio.StreamWriter | None = None
        self._expected = 0  # how many workers have been asked for and not swept
        adopt_orphans()

    async def run(self) -> None:
        """Keep a zygote alive. Its workers die with it, and are reported as killed."""
        while True:
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *self._arguments],
                    env=os.environ | {SOCKET_VARIABLE: self._socket_name},
                    pass_fds=(theirs.fileno(), self._page.fd),
                    start_new_session=True,
                )
            try:
                await self._listen(ours)
            finally:
                was_ready, self.ready = self.ready, False
                await self._bury(process)
            if not was_ready and process.returncode != -signal.SIGKILL:
                raise InfrastructureError(f"the zygote could not start (exit code {process.returncode})")
            log.warning("the zygote died (exit code %d); starting another", process.returncode)

    async def spawn(self, epoch: int, launches: list[Launch]) -> None:
        await self._bell.until(lambda: self.ready)
        self.pids, self.exits, self._expected = [], {}, len(launches)
        self._send(Spawn(epoch, launches))
        await self._bell.until(lambda: self.pids)

    @property
    def running(self) -> bool:
        return len(self.exits) < self._expected

    def signal(self, number: int) -> None:
        self._send(Signal(number))

    async def sweep(self) -> None:
        """Return when the workers, and everything that they started, are dead."""
        if self._expected:
            self._send(Sweep())
            if not await self._bell.until(lambda: not self._expected, _SWEEP_TIMEOUT):
                raise InfrastructureError(f"this node's workers are not dead {_SWEEP_TIMEOUT:g} s after SIGKILL")
        self.pids, self.exits = [], {}

    def _send(self, command: messages.Command) -> None:
        if self.ready and self._writer:
            self._writer.write(messages.encode(command))

    async def _listen(self, channel: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=channel)
        with contextlib.closing(self._writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                match messages.decode(await reader.readuntil(), messages.Event):
                    case Ready(cold_because):
                        self.ready = True
                        if cold_because:
                            log.warning("workers will start cold: %s", cold_because)
                    case Spawned(pids):
                        self.pids = pids
                    case Exited(local_rank, code):
                        self.exits[local_rank] = code
                    case Swept():
                        self._expected = 0
                self._bell.ring()

    async def _bury(self, process: subprocess.Popen[bytes]) -> None:
        """With the zygote gone, its orphans are our children. Other children of this process are left alone."""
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
            self.exits.setdefault(local_rank, -signal.SIGKILL)
        self._expected = 0
        self._bell.ring()

    def _ours(self) -> list[psutil.Process]:
        def is_ours(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error, OSError):
                in_a_workers_session = os.getsid(process.pid) in self.pids
                return in_a_workers_session or process.environ().get(SOCKET_VARIABLE) == self._socket_name
            return False

        return list(filter(is_ours, descendants()))

"""The zygote's process. It has one thread, and is the last to die: it kills what the agent leaves behind."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from phalanx_launcher.processes import adopt_orphans, descendants, die_with, kill_all
from phalanx_launcher.zygote import messages, worker
from phalanx_launcher.zygote.messages import Exited, Launch, Ready, Signal, Spawn, Spawned, Sweep, Swept
from phalanx_train.worker.control import ControlPage

# DDP imports torch._dynamo on first use, and that alone takes longer than the rest of a recovery.
PRELOADED = ("torch", "torch._dynamo", "phalanx_train.worker.state")

# Slurm and Kubernetes signal every process of a job. It is the agent's part to act on that.
_LEFT_TO_THE_AGENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def main() -> None:
    channel, page_fd, warm, fence = map(int, sys.argv[1:])
    os.set_inheritable(page_fd, False)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_AGENT)
    adopt_orphans()
    cold_because = _preload(bool(fence)) if warm else None
    zygote = _Zygote(socket.socket(fileno=channel))
    zygote.send(Ready(cold_because))
    epoch, launch = zygote.serve()

    # From here on, this is a worker.
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    worker.prepare(launch)
    if not warm or cold_because:
        worker.execute(launch.command)
    if fence:
        importlib.import_module("phalanx_train.worker.fence").arm(ControlPage(page_fd), epoch)
    worker.interpret(launch.command)


def _preload(fence: bool) -> str | None:
    """Do the slow imports. Returns why workers must start cold after all, if they must."""
    # Asking the CUDA runtime whether there is a GPU would make it unusable in a fork; asking NVML does not.
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    gc.disable()
    try:
        for name in PRELOADED:
            importlib.import_module(name)
        if fence:
            importlib.import_module("phalanx_train.worker.fence").install()
    except Exception as error:
        return f"preloading failed ({error!r})"
    finally:
        gc.freeze()  # so that a worker's collector does not touch, and so copy, the pages that it shares
        gc.enable()
        if not was_set:
            del os.environ[variable]
    return "importing torch started CUDA" if sys.modules["torch"].cuda.is_initialized() else None


class _Zygote:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._workers: dict[int, int] = {}  # local ranks by pid
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def send(self, event: messages.Event) -> None:
        try:
            self._channel.sendall(messages.encode(event))
        except ConnectionError:
            self._die()

    def serve(self) -> tuple[int, Launch]:
        """Returns only in a forked worker."""
        pending = b""
        while True:
            readable, _, _ = select.select([self._channel.fileno(), self._woken], [], [])
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._reap()
            if self._channel.fileno() in readable:
                *lines, pending = (pending + self._receive()).split(b"\n")
                for line in lines:
                    match messages.decode(line, messages.Command):
                        case Spawn(epoch, launches):
                            if launch := self._spawn(launches):
                                return epoch, launch
                        case Signal(number):
                            self._signal(number)
                        case Sweep():
                            self._sweep()
                            self.send(Swept())

    def _receive(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            if data := self._channel.recv(1 << 16):
                return data
        return self._die()

    def _spawn(self, launches: list[Launch]) -> Launch | None:
        zygote = os.getpid()
        for local_rank, launch in enumerate(launches):
            pid = os.fork()
            if pid == 0:
                os.setsid()
                die_with(zygote)
                self._let_go()
                return launch
            self._workers[pid] = local_rank
        self.send(Spawned(list(self._workers)))
        return None

    def _let_go(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._woken)
        os.close(self._waker)
        self._channel.close()

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any remain."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._workers:
                    self.send(Exited(self._workers.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
        except ChildProcessError:
            return False
        return True

    def _signal(self, number: int) -> None:
        for pid in self._workers:  # not reaped, so each pid is still ours
            try:
                os.killpg(pid, number)
            except ProcessLookupError:  # it has not made its session yet
                os.kill(pid, number)

    def _sweep(self) -> None:
        self._signal(signal.SIGKILL)
        self._workers.clear()
        while self._reap():
            # Whatever a dying process forks in the meantime comes to us, and is found on the next round.
            kill_all(descendants())
            if select.select([self._woken], [], [], 0.1)[0]:
                os.read(self._woken, 4096)

    def _die(self) -> NoReturn:
        self._sweep()
        os._exit(0)

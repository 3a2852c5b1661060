"""How a worker leaves its `recoverable` function, so that nothing that it began in one epoch reaches the next."""

import contextlib
import gc
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import psutil
import torch

from phalanx_train.compat import cuda, dataloaders, default_group, groups, libraries, reentry
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.link import SOCKET_VARIABLE, AgentLink, CannotStay, Caught, CleansUp, Leave, socket_address
from phalanx_train.worker import resets
from phalanx_train.worker.recovery import processes
from phalanx_train.worker.recovery.set_up import SetUp

MAX_MESSAGE = 300  # characters of a reason or an error that the agent is told
_INTERVAL = 0.01  # seconds between rounds of shutting sockets down, since a group that is forming makes more
_STORE_PAUSE = 0.5  # seconds before the store's connection is shut down too, at which torch prints a long warning
_NCCL_INTERVAL = 1.0  # seconds
_FREE_TIMEOUT = 0.05  # seconds for Gloo's threads to end, after which the worker goes on beside them
_THREAD_TIMEOUT = 1.5  # seconds for the threads of loaders and groups to end


class Entry:
    """One call of the function. A thread waits for the end of the epoch, and then frees a blocked collective."""

    def __init__(self, link: AgentLink, set_up: SetUp) -> None:
        self.is_over = False  # the agent has asked the worker to leave
        self._link = link
        self._set_up = set_up
        self._sockets = set(_sockets())
        self._threads = set(threading.enumerate())
        self._children = processes.children()
        self._compiles = reentry.compiles()
        self._groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._obstacle = ""
        self._lock, self._has_heard, self._has_ended = threading.Lock(), threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, name="phalanx-leave", daemon=True)
        self._listener.start()

    def wait(self) -> None:
        """Wait until the agent has asked the worker to leave, or will never do so."""
        self._has_heard.wait()

    def end(self, has_returned: bool = False) -> bool:
        """Note that the function has ended, and return whether the worker is to leave it for another epoch."""
        with self._lock:
            self._has_ended.set()
            if not self.is_over:
                if has_returned or self._set_up.cleans_up:
                    with contextlib.suppress(StaleEpochError):
                        self._link.tell(CleansUp())
                self._link.shut_down()
        self._listener.join()
        return self.is_over

    def clean_up(self) -> str:
        """End all that the call has begun, and put the set-up's objects back. Returns why the worker cannot stay."""
        if obstacle := self._obstacle or libraries.forget():
            return obstacle
        self._groups.update([*groups.existing(), *default_group.formed])
        backends = groups.cpu_backends(self._groups)
        dataloaders.end_workers({child.pid for child in processes.children() - self._children})
        resets.run()
        groups.destroy_all()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # which raises a sticky error
        reentry.forget_meshes()
        if obstacle := self._set_up.put_back():
            return obstacle
        gc.collect()  # which takes DDP's hooks off the parameters
        self._set_up.settings.put_back_tracing()
        reentry.allow_recompiles(self._compiles)
        if obstacle := self._left_running():
            return obstacle
        libraries.forget_defaults(default_group.formed)
        for forget in (reentry.forget_compiled, reentry.forget_leaked_specs):  # each may refer to a group
            if self._groups:
                forget()
                gc.collect()
        if self._groups:
            return "a process group outlived the function, so something outside the script's objects holds it"
        _free(backends)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the next groups allocate outside torch's cache
        return ""

    def _listen(self) -> None:
        try:
            self._watch_nccl()
            self._link.receive(Leave)
            with self._lock:
                if self._has_ended.is_set():
                    return
                self._groups.update(groups.existing())
                self.is_over = True
        except StaleEpochError:
            return
        finally:
            self._has_heard.set()
        self._free_main_thread()

    def _free_main_thread(self) -> None:
        """Fail whatever collective the function waits in, or goes on to, until it has ended."""
        launched = default_group.launched
        agent, store_port = socket_address(launched[SOCKET_VARIABLE]).encode(), int(launched["MASTER_PORT"])
        self._shut_sockets(lambda peer: peer == agent)  # first, since an abort lets the GPU go on with partial sums
        try:
            if cuda.nccl_backends():
                self._obstacle = cuda.abort_obstacle()
                if not self._obstacle:
                    groups.abort_all()
        except Exception as error:
            self._obstacle = f"aborting NCCL raised {type(error).__name__}: {error}"
        if self._obstacle:  # the main thread may be blocked for good
            with contextlib.suppress(StaleEpochError):
                self._link.tell(CannotStay(self._obstacle.partition("\n")[0][:MAX_MESSAGE]))
        # Gloo's `abort` does nothing, but a collective fails at once when its sockets do.
        self._shut_sockets(lambda peer: isinstance(peer, tuple) and peer[1] != store_port)
        pause = _STORE_PAUSE
        while not self._has_ended.wait(pause):
            self._shut_sockets(lambda peer: isinstance(peer, tuple) or peer == agent)
            pause = _INTERVAL

    def _watch_nccl(self) -> None:
        """Until the agent has news, look for an error. NCCL's watchdog has been told not to kill for one."""
        while not self._link.has_news(_NCCL_INTERVAL):
            with contextlib.suppress(RuntimeError, ValueError):  # the script is making or destroying a group
                if error := cuda.watchdog_error():
                    self._link.tell(Caught(time.time(), error, ""))
                    return

    def _shut_sockets(self, is_wanted: Callable[[object], bool]) -> None:
        """Shut down connections that the call has made, chosen by the address of their other end."""
        for inode, fd in _sockets().items():
            if inode not in self._sockets:
                with contextlib.suppress(OSError), processes.socket_of(fd, inode) as each:
                    if is_wanted(each.getpeername()):
                        each.shutdown(socket.SHUT_RDWR)

    def _left_running(self) -> str:
        """Which thread or process that the call has started is still there."""
        deadline = time.monotonic() + _THREAD_TIMEOUT
        for thread in set(threading.enumerate()) - self._threads:
            if not processes.is_helper_thread(thread):
                thread.join(max(deadline - time.monotonic(), 0))
                if thread.is_alive():
                    return f"the function left the thread {thread.name!r} running"
        for child in processes.children() - self._children:
            with contextlib.suppress(psutil.Error):
                if not processes.is_helper_process(child):
                    return f"the function left the process {child.name()} ({child.pid}) running"
        return ""


def _free(backends: list[Any]) -> None:
    """Free Gloo's backends, which waits for their threads, in a thread of our own.

    A receive that was cut off in the middle of a message waits until its group's timeout, and nothing can wake it.
    Its socket is shut down, so it writes nothing more.
    """
    thread = threading.Thread(target=backends.clear, name="phalanx-free", daemon=True)
    thread.start()
    thread.join(_FREE_TIMEOUT)


def _sockets() -> dict[int, int]:
    """A descriptor of each of this process's sockets, by inode."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:["):
                found[int(target[len("socket:[") : -1])] = int(name)
    return found

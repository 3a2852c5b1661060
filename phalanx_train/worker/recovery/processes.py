"""A worker's threads, children and sockets, and which of them belong to no epoch."""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path
from types import FrameType

import psutil

# Libraries start these on first use and keep them. They run none of the script's code, and hold no group.
_HELPER_THREADS = ("phalanx-signals", "phalanx-free", "torch._inductor.", "tqdm.", "concurrent.futures.")
_HELPER_PROCESSES = ("compile_worker", "resource_tracker", "multiprocessing.forkserver", "torch_shm_manager")


def children() -> set[psutil.Process]:
    """This process's children."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # which saves a walk of all the machine's processes
        return set()
    return set(psutil.Process().children())


def is_helper_process(child: psutil.Process) -> bool:
    """Whether a child may outlive an epoch."""
    command = " ".join(child.cmdline())
    return child.status() == psutil.STATUS_ZOMBIE or any(name in command for name in _HELPER_PROCESSES)


def is_helper_thread(thread: threading.Thread) -> bool:
    """Whether a thread may outlive an epoch. One that native code has started is known only by a stand-in."""
    target = getattr(thread, "_target", None)
    names = thread.name, type(thread).__module__, str(getattr(target, "__module__", ""))
    is_native = type(thread).__name__ == "_DummyThread"
    return is_native or (any(name.startswith(_HELPER_THREADS) for name in names) and not _runs_task(thread))


def has_one_thread() -> bool:
    """Whether it has no other, apart from that of pyarrow's allocator, which is made to be forked."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            names.append((task / "comm").read_bytes())
    return sum(name != b"jemalloc_bg_thd\n" for name in names) <= 1


def frame_of(thread: threading.Thread) -> FrameType | None:
    """The frame that a thread is running."""
    return sys._current_frames().get(thread.ident or 0)  # noqa: SLF001


def _runs_task(thread: threading.Thread) -> bool:
    """Whether it is a pool's thread, and busy."""
    frame = frame_of(thread)
    while frame and not (frame.f_code.co_name == "run" and frame.f_globals["__name__"] == "concurrent.futures.thread"):
        frame = frame.f_back
    return frame is not None


def socket_of(fd: int, inode: int) -> socket.socket:
    """A copy of the socket at this descriptor. Raises `OSError` if another thread has closed it since."""
    copy = os.dup(fd)
    if os.fstat(copy).st_ino != inode:
        os.close(copy)
        raise OSError
    return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)  # which leaves its flags alone

"""A standby for nothing: a fork of a worker at the call of its function. It is used only once that worker is dead."""

import contextlib
import fcntl
import os
import stat
import time

from phalanx_train.compat import linux
from phalanx_train.worker.recovery import processes
from phalanx_train.worker.recovery.set_up import SetUp, private_bytes, share_of_memory


def can_fork(set_up: SetUp) -> bool:
    """Whether a fork would lack nothing and share nothing. It would have neither the threads nor the children."""
    return processes.has_one_thread() and not processes.children() and not set_up.shares_memory


def has_room() -> bool:
    """Whether there is memory for a fork, if the worker comes to write to all that they share."""
    return private_bytes() <= share_of_memory()


def fork() -> bool:
    """Fork a child of the zygote, in a session of its own as a worker is. Returns True in the fork."""
    zygote = os.getppid()
    try:
        if between := os.fork():
            os.waitpid(between, 0)
            return False
    except OSError:
        return False
    between = os.getpid()
    try:
        if os.fork():
            os._exit(0)
    except OSError:
        os._exit(0)
    os.setsid()
    while os.getppid() == between:
        time.sleep(0.005)
    linux.die_with(zygote)
    return True


def seek(offsets: dict[int, int]) -> None:
    """Go back to what `read_offsets` returned."""
    for fd, offset in offsets.items():
        with contextlib.suppress(OSError):
            os.lseek(fd, offset, os.SEEK_SET)


def read_offsets() -> dict[int, int]:
    """The position in each file that is open for reading. A fork shares it with the worker."""
    offsets = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets

"""System calls that Python's own modules do not offer as Phalanx needs them.

conda's builds of Python also leave some out of `os`, since they are built against an old glibc.
"""

import ctypes
import os
import signal
from pathlib import Path

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PIDFD_OPEN = 434  # on every architecture that torch runs on. glibc has had a function for it only since 2.36
_SIGACTION_BYTES = 512  # more than any platform's `struct sigaction`
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """A descriptor of a new anonymous file in memory, which is closed on exec."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """A descriptor of the process, which becomes readable when that ends."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def madvise(address: int, size: int, advice: int) -> None:
    """Advise the kernel about a range of memory. Unlike `mmap.madvise`, it releases the GIL."""
    _checked(_libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice))


def differs(first: int, second: int, size: int) -> bool:
    """Whether the memory at two addresses differs."""
    return bool(_libc.memcmp(ctypes.c_void_p(first), ctypes.c_void_p(second), ctypes.c_size_t(size)))


def shared_mappings() -> dict[range, bytes]:
    """The addresses that this process can write to and a fork would share, with the name of each one's file."""
    found = {}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, _, *name = line.split(maxsplit=5)
        if permissions.startswith(b"rw") and permissions.endswith(b"s"):
            found[range(*(int(each, 16) for each in span.split(b"-")))] = b"".join(name)
    return found


def prctl(option: int, value: int) -> None:
    """Set an attribute of this process, as prctl(2) does. No build of Python has this call."""
    _checked(_libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0))


def die_with(parent: int) -> None:
    """Have this process killed when its parent, whose pid is given, ends."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died first
        os.kill(os.getpid(), signal.SIGKILL)


def reset_signal_handler(number: int) -> None:
    """Give a signal its default action. Unlike `signal.signal`, it works in any thread."""
    _libc.signal(number, None)


def copy_signal_handler(source: int, target: int) -> None:
    """Give the signal `target` the handler that `source` has, which may have been set in C."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(source, None, action)
    _libc.sigaction(target, action, None)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result

"""Finding, signalling and killing processes on Linux, so that none outlives the one that started it."""

import contextlib
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path

import psutil

from phalanx_train.compat import linux

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that none can escape by forking."""
    linux.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Have this process killed when its parent, whose pid is given, ends."""
    linux.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died first
        os.kill(os.getpid(), signal.SIGKILL)


def descendants() -> list[psutil.Process]:
    """This process's children, their children, and so on."""
    return psutil.Process().children(recursive=True)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to each process that still exists."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process. A stop by a debugger does not count."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" T")
    return False


def names_of(processes: Iterable[psutil.Process]) -> str:
    """The name and pid of each process that still exists, for a message."""
    names = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            names.append(f"{process.name()} ({process.pid})")
    return ", ".join(names)


def signal_if_handled(pid: int, number: int) -> None:
    """Signal the process if it has a handler; or else, as under a shell script, its nearest descendants that do."""
    with contextlib.suppress(OSError, psutil.Error):
        caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.MULTILINE)
        if caught and int(caught[1], 16) >> (number - 1) & 1:
            os.kill(pid, number)
        else:
            for child in psutil.Process(pid).children():
                signal_if_handled(child.pid, number)

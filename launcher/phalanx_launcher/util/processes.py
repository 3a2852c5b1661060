"""Finding, signalling and killing processes on Linux, so that none outlives the one that started it."""

import concurrent.futures
import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

from phalanx_train.compat import linux

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that none can escape by forking."""
    linux.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants(parent: int | None = None, but: Collection[int] = ()) -> list[psutil.Process]:
    """A process's descendants, or this one's; without the sessions of the leaders in `but`, and all below them."""
    found, spared = [], set[int]()
    for process in psutil.Process(parent).children(recursive=True):  # each comes after its parent
        with contextlib.suppress(psutil.Error, OSError):
            if but and (os.getsid(process.pid) in but or process.pid in but or process.ppid() in spared):
                spared.add(process.pid)
            else:
                found.append(process)
    return found


def is_child(pid: int) -> bool:
    """Whether the process is a child of this one, and has not been reaped."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to each process that still exists."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_tree(process: psutil.Process) -> None:
    """Send SIGKILL to a process and its descendants."""
    kill_all(_tree(process))


def is_alive(process: psutil.Process) -> bool:
    """Whether the process has not ended."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def set_idle(process: psutil.Process, is_idle: bool) -> None:
    """Lower the priority of a process and its descendants, or make it this one's again."""
    policy = _low_policy() if is_idle else os.sched_getscheduler(0)
    with contextlib.suppress(OSError):  # where the kernel shares the CPUs between sessions first
        if os.getsid(process.pid) == process.pid:  # or else it would be its parent's session
            Path(f"/proc/{process.pid}/autogroup").write_text("19" if is_idle else "0")
    for each in _tree(process):
        with contextlib.suppress(psutil.Error, OSError):
            for thread in each.threads():
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(thread.id, policy, os.sched_param(0))


@functools.cache
def _low_policy() -> int:
    """The lowest scheduling policy that can be undone. Leaving SCHED_IDLE takes a privilege."""

    def try_idle() -> None:
        for policy in (os.SCHED_IDLE, os.SCHED_OTHER):
            os.sched_setscheduler(0, policy, os.sched_param(0))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return os.SCHED_BATCH if thread.submit(try_idle).exception() else os.SCHED_IDLE


def _tree(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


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

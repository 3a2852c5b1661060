"""For the monitor: a fork of the zygote that watches and kills the workers while the zygote is busy importing.

Only the zygote can reap them. Until it does, their pids cannot be reused, and /proc has their exit codes.
"""

import contextlib
import functools
import os
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from phalanx_launcher.util.processes import descendants, kill_all

POLL_INTERVAL = 0.02
_STATE, _THREADS, _EXIT_STATUS = 0, 17, 49  # in /proc/PID/stat, after the name


def exit_code(pid: int) -> int | None:
    """The exit code of an ended, unreaped process; None if it runs, or if its code cannot be read."""
    with contextlib.suppress(OSError, IndexError, psutil.Error):
        if has_ended(pid):
            status = int(_stat(pid)[_EXIT_STATUS])
            # Another user's process shows 0, and under gVisor every process does.
            if status or (_shows_exit_codes() and _is_same_user(psutil.Process(pid))):
                return os.waitstatus_to_exitcode(status)
    return None


def kill_workers(zygote: int, workers: Collection[int], keep: Collection[int] = ()) -> None:
    """Kill the workers but for `keep`, and all that they have started, and wait. The zygote's import is spared."""

    def is_alive(process: psutil.Process) -> bool:
        with contextlib.suppress(OSError):
            return (process.pid in workers or os.getsid(process.pid) != zygote) and not has_ended(process.pid)
        return False

    while alive := list(filter(is_alive, descendants(zygote, keep))):
        kill_all(alive)
        time.sleep(POLL_INTERVAL)


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def has_ended(pid: int) -> bool:
    """Whether all of a process's threads have ended. It shows as a zombie as soon as its first has."""
    fields = _stat(pid)
    return fields[_STATE] == b"Z" and int(fields[_THREADS]) <= 1


def _is_same_user(process: psutil.Process) -> bool:
    return (tuple(process.uids()), tuple(process.gids())) == (os.getresuid(), os.getresgid())


@functools.cache
def _shows_exit_codes() -> bool:
    if (child := os.fork()) == 0:
        os._exit(1)
    try:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        return int(_stat(child)[_EXIT_STATUS]) != 0
    finally:
        os.waitpid(child, 0)

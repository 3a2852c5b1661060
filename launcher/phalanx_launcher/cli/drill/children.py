"""The processes that a drill starts. None outlives it, and it signals no others."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from phalanx_launcher.util.processes import descendants, kill_all
from phalanx_train.compat import linux
from phalanx_train.compat.linux import die_with
from phalanx_train.util.aio import Notifier

_TAIL_BYTES = 8192


def entry_point(name: str) -> list[str]:
    """The command line of one of our commands, run by this interpreter whatever is on the PATH or in the directory."""
    return [sys.executable, "-P", "-c", f"from phalanx_launcher.commands import {name}; raise SystemExit({name}())"]


class Child:
    """A process that the drill starts, with its output in `log`. Its exit wakes the notifier."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path, notifier: Notifier) -> None:
        self.log = log
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the drill alone
                preexec_fn=functools.partial(die_with, os.getpid()),
            )
        self._process = psutil.Process(self._popen.pid)
        self._pidfd = linux.pidfd_open(self._popen.pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_exit, notifier)

    @property
    def code(self) -> int | None:
        """The exit code, or None while it runs."""
        return self._popen.returncode

    def tail(self) -> list[str]:
        """The last lines of its output."""
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - _TAIL_BYTES, 0))
            return log.read().decode(errors="replace").splitlines()

    def send(self, number: signal.Signals) -> None:
        """Signal an agent and its workers, but not the zygote, which kills what remains once the agent has gone."""
        with contextlib.suppress(psutil.NoSuchProcess):
            zygotes = self._process.children()
            _send([self._process, *(each for each in self._process.children(True) if each not in zygotes)], number)

    def _on_exit(self, notifier: Notifier) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self._popen.wait()
        notifier.notify()


def signal_descendant(pid: int, number: signal.Signals) -> None:
    """Signal `pid` only if it descends from this process."""
    _send((process for process in descendants() if process.pid == pid), number)


def _send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def killing_descendants() -> Iterator[None]:
    """On exit, kill every descendant that was started within the block."""
    inherited = psutil.Process().children()  # as from a shell that has become the drill by `exec`
    try:
        yield
    finally:
        _kill_descendants(inherited)


def _kill_descendants(spared: Sequence[psutil.Process]) -> None:
    """Kill all descendants but the `spared` and theirs. It repeats, since a dying process may fork in the meantime."""
    for _ in range(100):  # one that is stuck in a driver cannot be killed
        kept = set(spared)
        for process in spared:
            with contextlib.suppress(psutil.NoSuchProcess):
                kept.update(process.children(recursive=True))
        if not (left := [process for process in descendants() if process not in kept]):
            return
        kill_all(left)
        psutil.wait_procs(left, 0.1)

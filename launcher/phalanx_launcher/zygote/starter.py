"""Starts zygotes. It imports no torch, so that the first can do its imports while the agent does its own."""

import os
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.messages import ZygoteConfig
from phalanx_launcher.zygote.source import ScriptSource
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.link import SOCKET_VARIABLE

# The working directory must not shadow what the zygote imports.
_BOOT = "import sys; sys.flags.safe_path or sys.path.pop(0); from phalanx_launcher.zygote.server import main; main()"


class Started(NamedTuple):
    """A zygote's process, and the agent's end of its socket."""

    config: ZygoteConfig
    process: subprocess.Popen[bytes]
    channel: socket.socket


class Starter:
    """Starts a node's zygotes, and owns the control page and socket name that they all share with the agent."""

    def __init__(self) -> None:
        self.page = ControlPage.create()
        self.socket_name = f"phalanx-{secrets.token_hex(8)}"
        self._early: Started | None = None

    def start_early(self, argv: Sequence[str]) -> None:
        """Start the zygote that this command line most likely asks for. Only torch can parse it for sure."""
        line = " ".join(argv)
        entries = (argv[at:] for at, word in enumerate(argv) if _is_script(word) or (word == "-m" and argv[at + 1 :]))
        if (entry := next(entries, None)) and not re.search(r"--no.(warm|python)", line):
            given = re.search(r"--nproc[\w-]*[= ](\S+)", line)
            several = (given[1] if given else os.environ.get("PET_NPROC_PER_NODE", "1")) != "1"
            omp_threads = os.environ.get("OMP_NUM_THREADS", "1" if several else None)
            fence = not re.search(r"--no.fence", line)
            prologue = ScriptSource(entry).prologue()
            self._early = self._start(ZygoteConfig(warm=True, fence=fence, omp_threads=omp_threads, prologue=prologue))

    def start(self, config: ZygoteConfig) -> Started:
        """Return the early zygote if it has this config, and otherwise a new one."""
        if self._early and self._early.config == config:
            started, self._early = self._early, None
            return started
        self.close()
        return self._start(config)

    def close(self) -> None:
        """Kill the early zygote, if it was never used."""
        if self._early:
            self._early.process.kill()
            self._early.process.wait()
            self._early.channel.close()
            self._early = None

    def _start(self, config: ZygoteConfig) -> Started:
        env = os.environ | {SOCKET_VARIABLE: self.socket_name}
        if config.omp_threads is not None:
            env["OMP_NUM_THREADS"] = config.omp_threads
        ours, theirs = socket.socketpair()
        with theirs:
            fds = theirs.fileno(), self.page.fd
            command = [sys.executable, "-u", "-c", _BOOT, *map(str, fds)]
            process = subprocess.Popen(command, env=env, pass_fds=fds, start_new_session=True)
            ours.sendall(messages.encode(config))
        return Started(config, process, ours)


def _is_script(word: str) -> bool:
    return word.endswith(".py") and os.path.isfile(word)

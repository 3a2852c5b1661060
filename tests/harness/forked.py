"""Starts `phalanx-run` as a fork of a process that has done its imports, which saves six CPU seconds each time."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from unittest import mock

from phalanx_launcher.commands import phalanx_run
from phalanx_launcher.zygote.preloaded import CORE
from tests.harness import forked_zygote

# Linux shares the CPU out by session, so agents that are all in the test's own can be starved by a single worker.
OWN_SESSION = "TEST_OWN_SESSION"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", __name__, "phalanx_launcher.agent.loop", *CORE])


def can_stand_in(env):
    """Whether a fork would behave as a new process does, with these variables added."""
    return not any(name.startswith(("PYTHON", "LD_", "TORCH_")) for name in env)


class Forked:
    """As much of `subprocess.Popen` as the harness uses."""

    def __init__(self, command, env, log_path):
        _start_the_server()
        self._command = command
        self._process = _context.Process(target=_become, args=(command, env, log_path))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self.poll()


@functools.cache
def _start_the_server():
    with mock.patch.dict(os.environ, forked_zygote.SERVERS_ENV):
        multiprocessing.forkserver.ensure_running()


def _become(command, env, log_path):
    os.environ.clear()
    os.environ.update(env)
    if env.get(OWN_SESSION):
        os.setsid()
    os.chdir(log_path.parent)
    tempfile.tempdir = None
    with open(os.devnull) as nothing, open(log_path, "ab") as log:
        for stream, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), stream)
    sys.argv = command
    forked_zygote.stand_in()
    sys.exit(phalanx_run())

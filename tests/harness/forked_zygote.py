"""Has a forked agent fork its first zygote too, which saves four CPU seconds of imports. Later zygotes start anew."""

import atexit
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

from phalanx_launcher.zygote import server, starter

_ROOM = "TEST_ROOM_FOR_THE_ENVIRONMENT"
# What the process that does the imports must start with, to be as a zygote would.
SERVERS_ENV = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", _ROOM: "-" * 65536}

_getenv = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
_room_at = _getenv(_ROOM.encode())


def stand_in():
    starter.subprocess = SimpleNamespace(Popen=_start)


def _start(command, env, pass_fds, start_new_session):
    starter.subprocess = subprocess
    if threading.active_count() > 1 or env.get("OMP_NUM_THREADS") != "1":
        return subprocess.Popen(command, env=env, pass_fds=pass_fds, start_new_session=start_new_session)
    if pid := os.fork():
        return _Child(pid)
    try:
        _forget_the_agent(env, pass_fds)
        sys.argv = ["-c", *map(str, pass_fds)]
        server.main()  # only a worker returns
        code = 0
    except SystemExit as error:
        code = error.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__.tb_next)
        code = 1
    return ctypes.pythonapi.Py_Exit(code)  # as at the end of a script, without unwinding the agent's frames


class _Child(subprocess.Popen):
    def __init__(self, pid):
        self._forked = pid
        super().__init__(["zygote"])

    def _execute_child(self, *_):
        self.pid, self._child_created = self._forked, True


def _forget_the_agent(env, kept_fds):
    os.setsid()
    with open(os.devnull) as nothing:  # in place, since objects that the agent made still own these numbers
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, nothing.fileno(), *kept_fds}:
            os.dup2(nothing.fileno(), fd, inheritable=False)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    for name in ("phalanx_train", "phalanx_launcher"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:  # or they count as the script's
        del sys.modules[name]
    multiprocessing.set_start_method(None, force=True)
    atexit.register(weakref.finalize._exitfunc)  # from Python 3.13 on, multiprocessing clears a child's exit handlers
    os.environ.clear()
    os.environ.update(env)
    # The agent and the check for orphans both know their processes by /proc/PID/environ, which `os.environ` leaves be.
    block = b"".join(b"\0" + name + b"=" + value for name, value in os.environb.items()) + b"\0"
    assert len(block) < len(SERVERS_ENV[_ROOM])
    ctypes.memmove(_room_at, block, len(block))

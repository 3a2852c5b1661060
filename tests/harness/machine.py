"""Ports, tools, waits and processes of the machine that the tests run on."""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 60  # seconds: the bound on every wait, generous enough for a loaded machine

# Below the kernel's ephemeral range, so that no outgoing connection takes a port between its choice and its use.
_ports = iter([20000 + (os.getpid() * 97 + n) % 9000 for n in range(9000)])
_reservations = []

_MODULES = {
    "phalanx-run": ["-m", "phalanx_launcher"],
    "phalanx": ["-c", "import sys; from phalanx_launcher.commands import phalanx; sys.exit(phalanx())"],
    "torchrun": ["-m", "torch.distributed.run"],
}


def free_port():
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            # Other test processes keep off a port for as long as this name is bound.
            _reservations.append(socket.socket(socket.AF_UNIX))
            _reservations[-1].bind(f"\0phalanx-test-port-{port}")
            return port
    raise RuntimeError("no free port")


def free_ports(count):
    while True:
        ports = [free_port() for _ in range(count)]
        if ports == list(range(ports[0], ports[0] + count)):
            return ports


@functools.cache
def _uninstalled(name):
    """A command that runs what this Python can import, as from a checkout on PYTHONPATH."""
    path = Path(tempfile.mkdtemp(dir=os.environ["TEST_HOME"]), name)
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, *_MODULES[name]])} "$@"\n')
    path.chmod(0o755)
    return str(path)


def tool(name):
    if name in _MODULES:  # never from PATH, where another Python's may be
        return shutil.which(name, path=str(Path(sys.executable).parent)) or _uninstalled(name)
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), str(ROOT / ".tools" / "bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not installed; `make test` sets it up"
    return found


def eventually(probe, what, timeout=TIMEOUT, interval=0.02):
    """The first true result of `probe`, for what gives no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(interval)
    return result


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def freeze_tree(root):
    """Stop a process and all its descendants, even as they fork."""
    frozen = []
    while fresh := [process for process in [root, *root.children(recursive=True)] if process not in frozen]:
        send(fresh, signal.SIGSTOP)
        frozen += fresh
    return frozen


def marked(variable, value):
    """The live processes that have inherited a marker in their environment: the ones that we started."""

    def has_marker(process):
        with contextlib.suppress(psutil.Error):
            return process.environ().get(variable) == value and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(has_marker, psutil.process_iter()))

"""A pod's last words, which `kubectl describe pod` shows."""

import contextlib
import os

from phalanx_launcher.util.text import printable

MAX_BYTES = 4096  # the kubelet keeps only the end of a longer one
_MAX_HEADLINE_BYTES = 1024
_GAP = b"[...]\n"


def message(headline: str, trace: str = "") -> bytes:
    """The end of a traceback says the most."""
    head = printable(headline).encode()[:_MAX_HEADLINE_BYTES] + b"\n"
    tail = "".join(printable(line) + "\n" for line in trace.splitlines()).encode()
    if len(head + tail) > MAX_BYTES:
        tail = tail[len(head + _GAP) - MAX_BYTES :]
        tail = _GAP + (tail.partition(b"\n")[2] or tail)
    return (head + tail).decode(errors="ignore").encode()


def write(headline: str, trace: str = "") -> None:
    """Only to a file that is there already: the kubelet reads no other."""
    path = os.environ.get("PHALANX_TERMINATION_LOG") or "/dev/termination-log"
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(message(headline, trace))

"""`phalanx-run` as a container's main process: being process 1, and leaving a termination message."""

import contextlib
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from phalanx_train.errors import ExitCode, InfrastructureError, PhalanxError, UnfitError
from phalanx_train.util.escaping import printable

log = logging.getLogger(__name__)

_SI_KERNEL = 0x80
_MAX_MESSAGE_BYTES = 4096  # the kubelet keeps only the end of a longer one
_MAX_HEADLINE_BYTES = 1024
_GAP = b"[...]\n"
_CONTINUATION = bytes(range(0x80, 0xC0))  # UTF-8's bytes that do not begin a character


def fork_from_init() -> None:
    """If this is process 1, stay behind as an init, and return in a child.

    Process 1 inherits every orphan, and gets no signal that it has no handler for.
    """
    if os.getpid() == 1:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if agent := os.fork():
            _run_init(agent)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run_init(agent: int) -> NoReturn:
    while True:
        received = signal.sigwaitinfo(signal.valid_signals())
        if received.si_signo != signal.SIGCHLD and received.si_code != _SI_KERNEL:  # a terminal signals both of us
            os.kill(agent, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == agent:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)


@contextlib.contextmanager
def reporting_exit(clean_up: Callable[[], None]) -> Iterator[None]:
    """Give the pod the right exit code and termination message if it ends before its agent can report."""

    def leave(*_: object) -> NoReturn:  # an exception might be caught by the import that it interrupts
        log.error("stopped by SIGTERM")
        write_termination_message("stopped by SIGTERM")
        clean_up()
        os._exit(ExitCode.INFRASTRUCTURE)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    except PhalanxError as error:
        write_termination_message(f"error: {error}")
        if isinstance(error, UnfitError):  # 1 or 2 would fail the whole Job, for one pod's trouble
            raise InfrastructureError(str(error)) from None
        raise
    except Exception:
        write_termination_message("the agent has failed", traceback.format_exc())
        traceback.print_exc()
        raise InfrastructureError("the agent has failed") from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def termination_message(headline: str, trace: str = "") -> bytes:
    """The headline and the end of the traceback, as UTF-8 that fits the kubelet's limit."""
    head = printable(headline).encode()
    if len(head) > _MAX_HEADLINE_BYTES:
        # Without the character that crosses the limit.
        head = head[: _MAX_HEADLINE_BYTES + 1].rstrip(_CONTINUATION)[:-1]
    head += b"\n"
    tail = "".join(printable(line) + "\n" for line in trace.splitlines()).encode()
    if len(head + tail) > _MAX_MESSAGE_BYTES:
        tail = tail[len(head + _GAP) - _MAX_MESSAGE_BYTES :]
        tail = _GAP + (tail.partition(b"\n")[2] or tail.lstrip(_CONTINUATION))
    return head + tail


def write_termination_message(headline: str, trace: str = "") -> None:
    """Leave the message that `kubectl describe pod` shows, if the kubelet has made a file for it."""
    path = os.environ.get("PHALANX_TERMINATION_LOG") or "/dev/termination-log"
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(termination_message(headline, trace))

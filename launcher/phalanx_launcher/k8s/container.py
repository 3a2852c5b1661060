"""`phalanx-run` as a container's first process."""

import contextlib
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from phalanx_launcher.k8s import termination
from phalanx_train.errors import ExitCode, InfrastructureError, PhalanxError, UnfitError

log = logging.getLogger(__name__)

_SI_KERNEL = 0x80


def fork_from_init() -> None:
    """Process 1 inherits every orphan, and gets no signal that it has no handler for. So the agent is its child."""
    if os.getpid() == 1:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if agent := os.fork():
            _be_init(agent)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _be_init(agent: int) -> NoReturn:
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
    """However the pod ends before its agent can speak, it has the right exit code and says why."""

    def leave(*_: object) -> NoReturn:  # an exception might be caught by the import that it interrupts
        log.error("stopped by SIGTERM")
        termination.write("stopped by SIGTERM")
        clean_up()
        os._exit(ExitCode.INFRASTRUCTURE)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    except PhalanxError as error:
        termination.write(f"error: {error}")
        if isinstance(error, UnfitError):  # 1 or 2 would fail the whole Job, for one pod's trouble
            raise InfrastructureError(str(error)) from None
        raise
    except Exception:
        termination.write("the agent has failed", traceback.format_exc())
        traceback.print_exc()
        raise InfrastructureError("the agent has failed") from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

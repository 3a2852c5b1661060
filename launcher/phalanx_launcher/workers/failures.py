"""Why a worker failed, from what it left behind, and the report of a job's root cause."""

import contextlib
import json
import logging
import os
import signal
from pathlib import Path

from phalanx_launcher.util.text import SURROGATE
from phalanx_launcher.zygote.messages import MAX_MESSAGE, MAX_TRACE, Raised
from phalanx_train.compat.collective_errors import mentions_lost_peer, mentions_timeout
from phalanx_train.errors import StaleEpochError
from phalanx_train.protocol.records import Failure

log = logging.getLogger(__name__)

_MAX_ERROR_FILE_BYTES = 16 << 20


def recorded(path: str) -> Raised | None:
    """What `@record` wrote, if the script uses it and the file is whole."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        status = os.stat(path)
        if status.st_size <= _MAX_ERROR_FILE_BYTES:
            error = json.loads(Path(path).read_bytes())["message"]
            if isinstance(error, str):  # an older format
                return Raised(status.st_mtime, 1, error[:MAX_MESSAGE], "")
            trace = str(error["extraInfo"]["py_callstack"])
            return Raised(status.st_mtime, 1, str(error["message"])[:MAX_MESSAGE], trace[-MAX_TRACE:])
    return None


def failure_of(rank: int, raised: Raised) -> Failure:
    """A worker's error as the job's record holds it."""
    message, trace = SURROGATE.sub("?", raised.message), SURROGATE.sub("?", raised.trace)
    # The message begins with the error's type, which is all that `@record` keeps of it.
    echo = mentions_lost_peer(message) or StaleEpochError.__name__ in message
    return Failure(rank=rank, code=raised.code, at=raised.at, echo=echo, message=message, trace=trace)


def may_be_timeout(failure: Failure) -> bool:
    """Whether the error allows for a collective's timeout. A script may wrap one, or catch it and just exit."""
    return not failure.trace or mentions_timeout(failure.message + failure.trace)


def how_it_ended(code: int) -> str:
    """An exit code in words. It is negative for a signal."""
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" if code < 0 else f"exited with code {code}"


def describe(failure: Failure) -> str:
    """How a worker ended, in one line."""
    return f"rank {failure.rank} {how_it_ended(failure.code)}" + (f" ({failure.message})" if failure.message else "")


def report(failure: Failure) -> None:
    """Show the traceback, and write the error file that a scheduler may have asked this agent for."""
    for line in failure.trace.splitlines():
        log.error("rank %d | %s", failure.rank, line)
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": failure.trace, "timestamp": str(int(failure.at))}
        error = {"message": failure.message or describe(failure), "extraInfo": extra, "errorCode": failure.code}
        try:
            Path(path).write_text(json.dumps({"message": error}))
        except OSError as problem:
            log.warning("cannot write TORCHELASTIC_ERROR_FILE: %s", problem)

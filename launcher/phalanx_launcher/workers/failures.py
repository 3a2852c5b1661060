"""Why a worker failed, from what it left behind; and the job's root cause, for whoever started this agent."""

import contextlib
import json
import logging
import os
import re
import signal
from pathlib import Path

from phalanx_launcher.zygote.messages import MAX_MESSAGE, MAX_TRACE, Raised
from phalanx_train.protocol.records import Failure

log = logging.getLogger(__name__)

_MAX_ERROR_FILE_BYTES = 16 << 20
# How Gloo, NCCL, the worker store and our fence say that another rank has gone.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Connection (refused|was likely closed)|Broken pipe|Read error \["
    r"|Socket unexpectedly closed|remote process exited|ncclRemoteError|DistNetworkError|StaleEpochError"
)
# How they say that they have waited too long. Any error of NCCL's may follow its watchdog's abort.
_TIMEOUT = re.compile(
    r"Timed out waiting|Application timeout|Operation timed out!|[Ww]ait timeout|monitoredBarrier"
    r"|NCCL|DistBackendError|DistStoreError"
)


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
    message, trace = (text.encode(errors="replace").decode() for text in (raised.message, raised.trace))
    return Failure(rank, raised.code, raised.at, bool(_ECHO.search(message)), message, trace)


def may_be_timeout(failure: Failure) -> bool:
    """As far as its words tell. A script may wrap the error, or catch it and exit with none."""
    return not failure.trace or bool(_TIMEOUT.search(failure.message + failure.trace))


def describe(failure: Failure) -> str:
    name = next((each.name for each in signal.Signals if each == -failure.code), f"signal {-failure.code}")
    how = f"was killed by {name}" if failure.code < 0 else f"exited with code {failure.code}"
    return f"rank {failure.rank} {how}" + (f" ({failure.message})" if failure.message else "")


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

"""The process in which one check, or one rank of it, runs. It writes each report as a line of JSON."""

import json
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from phalanx_launcher.cli.doctor.findings import CheckError, CheckStage, Finding, Report, Reports
from phalanx_train.compat.linux import die_with
from phalanx_train.errors import PhalanxError


class CheckRequest(msgspec.Struct, frozen=True):
    """What the doctor gives a check's process on its standard input."""

    function: str  # as module:name
    arguments: dict[str, Any]
    stage: CheckStage  # until the function names its own
    reports: str  # the file
    parent: int


def main() -> None:
    """Run the check that standard input names. Exits with 1 if it raised."""
    request = msgspec.convert(json.load(sys.stdin), CheckRequest)
    die_with(request.parent)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a check removes what it has written
    with open(request.reports, "w", buffering=1) as file:
        succeeded = _run(request, lambda report: print(json.dumps(msgspec.to_builtins(report)), file=file))
    sys.stdout.flush()
    os._exit(not succeeded)  # taking down the interpreter would wait for threads and process groups that may be stuck


def _run(request: CheckRequest, emit: Callable[[Report], None]) -> bool:
    stage = request.stage
    try:
        check: Callable[..., Reports] = pkgutil.resolve_name(request.function)
        for report in check(**request.arguments):
            stage = report if isinstance(report, CheckStage) else stage
            emit(report)
    except Exception as error:
        traceback.print_exc()
        has_clear_message = isinstance(error, PhalanxError | CheckError | OSError) and str(error)
        cause = str(error) if has_clear_message else f"{type(error).__name__}: {error}"
        emit(Finding(stage.check, stage.status, f"{stage.doing}: {cause}", stage.fix))
        return False
    return True


if __name__ == "__main__":
    main()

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
from phalanx_launcher.util.processes import die_with
from phalanx_train.errors import PhalanxError


class CheckRequest(msgspec.Struct, frozen=True):
    function: str  # as module:name
    arguments: dict[str, Any]
    stage: CheckStage  # until the function names its own
    reports: str  # the file
    parent: int


def main() -> None:
    order = msgspec.convert(json.load(sys.stdin), CheckRequest)
    die_with(order.parent)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a check removes what it has written
    with open(order.reports, "w", buffering=1) as file:
        succeeded = _run(order, lambda report: print(json.dumps(msgspec.to_builtins(report)), file=file))
    sys.stdout.flush()
    os._exit(not succeeded)  # taking down the interpreter would wait for threads and process groups that may be stuck


def _run(order: CheckRequest, tell: Callable[[Report], None]) -> bool:
    stage = order.stage
    try:
        check: Callable[..., Reports] = pkgutil.resolve_name(order.function)
        for report in check(**order.arguments):
            stage = report if isinstance(report, CheckStage) else stage
            tell(report)
    except Exception as error:
        traceback.print_exc()
        speaks_for_itself = isinstance(error, PhalanxError | CheckError | OSError) and str(error)
        cause = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
        tell(Finding(stage.check, stage.status, f"{stage.doing}: {cause}", stage.fix))
        return False
    return True


if __name__ == "__main__":
    main()

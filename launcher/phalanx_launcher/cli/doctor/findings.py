"""What a check reports: a line of the output, or the stage that it has come to."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

REPORT_IT = "send the output of `phalanx doctor --json` with a bug report"


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"  # a job would run, and lack something
    FAILED = "failed"  # a job could not run
    SKIPPED = "skipped"  # nothing is known


class Finding(Struct, frozen=True, tag=True):
    check: str
    status: CheckStatus
    detail: str
    fix: str = ""
    output: str = ""  # of the process that failed


class CheckStage(Struct, frozen=True, tag=True):
    """What a check does next, and what it means if its process raises, dies or hangs there."""

    check: str
    doing: str
    fix: str = REPORT_IT
    status: CheckStatus = CheckStatus.FAILED


class Fact(Struct, frozen=True, tag=True):
    """For the checks that follow."""

    name: str
    value: int | bool


Report = Finding | CheckStage | Fact
Reports = Iterator[Report]


class CheckError(Exception):
    """Something ran to its end, with the wrong result."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)

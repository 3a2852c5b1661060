"""What a check yields: findings for the user, facts for later checks, and the stage that it has reached."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

REPORT_IT = "send the output of `phalanx doctor --json` with a bug report"


class CheckStatus(StrEnum):
    """The outcome of a check."""

    OK = "ok"
    WARNING = "warning"  # a job would run, and lack something
    FAILED = "failed"  # a job could not run
    SKIPPED = "skipped"  # nothing is known


class Finding(Struct, frozen=True, tag=True):
    """One line of the doctor's output, with the fix if there is one."""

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
    """A value that one check finds for those that follow, such as the number of GPUs."""

    name: str
    value: int | bool


Report = Finding | CheckStage | Fact
Reports = Iterator[Report]


class CheckError(Exception):
    """A step of a check ran to its end, with the wrong result."""


def require(condition: object, problem: str) -> None:
    """Raise `CheckError` with `problem` unless `condition` holds."""
    if not condition:
        raise CheckError(problem)

"""What a drill has found, and how it is shown."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from phalanx_launcher.cli.drill.faults import Aim, Kind
from phalanx_launcher.cli.terminal import columns
from phalanx_train.util.escaping import printable
from phalanx_train.worker.drill.hook import Place

_SHOWN_FILES = _SHOWN_LEAKS = 10


class Verdict(StrEnum):
    """The outcome of a drill."""

    IDENTICAL = "identical"
    DIFFERENT = "different"  # from a resume on
    NOT_REPEATABLE = "not-repeatable"  # the runs differ without a fault
    FAILED = "failed"  # under the faults
    BROKEN = "broken"  # the clean run failed
    REFUSED = "refused"  # by State, in the clean run
    NO_STATE = "no-state"
    TOO_SHORT = "too-short"


@dataclass
class DrillRecovery:
    """A fault that the drill caused, and the job's recovery from it."""

    fault: Kind
    victim: str
    step: int
    seconds: float | None = None  # from the fault to the first new step on all ranks
    resumed_from: int | None = None
    lost_steps: int | None = None
    aim: Aim | None = None
    epoch: int | None = None  # the RRP epoch that it led to
    stayed: int | None = None  # workers that kept their process; None unless the script has a `recoverable` function
    replaced: list[str] = field(default_factory=list)  # why others did not, though the fault had spared them


@dataclass(frozen=True)
class DrillLeak:
    """What one call of a `recoverable` function has left for the next."""

    variable: str
    place: Place
    ranks: list[int]
    fix: str


@dataclass(frozen=True)
class Difference:
    """The first entry of State that differs between the two runs."""

    rank: int
    entry: str
    step: int | None  # None if it came after the last commit
    clean: str | None  # the two values, if they are plain
    faulted: str | None
    objects: dict[str, int]  # how many entries of each differ at that step


@dataclass(frozen=True)
class FileDifference:
    """A file that differs between the two runs."""

    file: str
    entry: str | None  # None if only one run wrote the file
    clean: str | None  # the two values, if they are plain; of a whole file, "written" and "nothing"
    faulted: str | None
    entries: int  # how many of the file's differ


@dataclass(frozen=True)
class RunFailure:
    """Why a run failed, with the last lines of its output."""

    reason: str
    output: list[str]


@dataclass
class DrillReport:
    """All that a drill has found, as `phalanx drill --json` prints it."""

    nodes: int
    ranks: int
    verdict: Verdict = Verdict.BROKEN
    summary: str = ""
    steps: int | None = None
    clean_seconds: float | None = None
    recoveries: list[DrillRecovery] = field(default_factory=list)
    difference: Difference | None = None
    leaks: list[DrillLeak] = field(default_factory=list)
    files: list[FileDifference] = field(default_factory=list)
    files_compared: list[str] = field(default_factory=list)
    files_not_compared: list[str] = field(default_factory=list)
    failure: RunFailure | None = None
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    logs: str | None = None

    def conclude(self, verdict: Verdict, summary: str, *hints: str) -> None:
        """Set the verdict, with its summary and hints."""
        self.verdict, self.summary, self.hints = verdict, summary, list(hints)


def as_json(report: DrillReport) -> str:
    """The report for --json."""
    return json.dumps(dataclasses.asdict(report), indent=2)


def as_text(report: DrillReport) -> str:
    """The report for a terminal. Names and messages are users' text, so escape sequences in them are escaped."""
    return "\n".join(map(printable, _lines(report)))


def _lines(report: DrillReport) -> Iterator[str]:
    if report.recoveries:
        yield from _table(report.recoveries, report.ranks)
        yield ""
    yield report.summary
    if failure := report.failure:
        yield f"  {failure.reason}"
        yield from (f"  | {line}" for line in failure.output)
    if difference := report.difference:
        when = "after the last commit" if difference.step is None else f"at step {difference.step}"
        values = f": {difference.faulted}, and {difference.clean} in the clean run" if difference.clean else ""
        yield f"  first, {when} on rank {difference.rank}: {difference.entry}{values}"
        yield "  entries that differ there: " + ", ".join(f"{n} of {name}" for name, n in difference.objects.items())
    yield from map(_file_line, report.files[:_SHOWN_FILES])
    if len(report.files) > _SHOWN_FILES:
        yield f"  and {len(report.files) - _SHOWN_FILES} more files"
    for leak in report.leaks[:_SHOWN_LEAKS]:
        where = f"rank {leak.ranks[0]}" if len(leak.ranks) == 1 else f"{len(leak.ranks)} ranks"
        yield f"leak: `{leak.variable}` was not as the first call found it, on {where}. {leak.fix}"
    if len(report.leaks) > _SHOWN_LEAKS:
        yield f"leak: and {len(report.leaks) - _SHOWN_LEAKS} more"
    yield from (f"hint: {hint}" for hint in report.hints)
    yield from (f"note: {note}" for note in report.notes)
    if report.logs:
        yield f"logs: {report.logs}"


def _file_line(difference: FileDifference) -> str:
    if difference.entry is None:
        which = "the clean run" if difference.clean == "written" else "the run under faults"
        return f"  {difference.file}: only {which} wrote it"
    values = f": {difference.faulted}, and {difference.clean} in the clean run" if difference.clean else ""
    more = f" ({difference.entries} entries differ)" if difference.entries > 1 else ""
    return f"  {difference.file}: {difference.entry}{values}{more}"


def _table(recoveries: list[DrillRecovery], ranks: int) -> list[str]:
    aim = "aimed at" if any(each.aim for each in recoveries) else ""
    in_place = any(each.stayed is not None for each in recoveries)
    rows = [["fault", "on", "at step", "recovered in", "from step", "steps lost", *["stayed"] * in_place, aim]]
    for each in recoveries:
        took = None if each.seconds is None else f"{each.seconds:.2f} s"
        stayed = [None if each.stayed is None else f"{each.stayed} of {ranks}"] * in_place
        cells = (each.fault, each.victim, each.step, took, each.resumed_from, each.lost_steps, *stayed, each.aim or "")
        rows.append(["-" if cell is None else str(cell) for cell in cells])
    return columns(rows)

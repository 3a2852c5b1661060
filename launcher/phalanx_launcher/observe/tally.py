"""Effective training time: the share of a run's time that went into steps that were kept. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from phalanx_train.protocol.records import Job, Phase, Record, RecordError, decode
from phalanx_train.store.types import Entry

PERIOD = 3.0  # seconds between two writes of the tally
MAX_MARKS = 32

Mark = tuple[int, float]  # a step, and the seconds that went into it and into the kept steps before it
Marks = tuple[Mark, ...]


class Tally(Record, frozen=True, kw_only=True):
    """The run's training time, as the first member stores it. `marks` tell how much a rollback to a step keeps."""

    run: int
    epoch: int
    began: float  # on the wall clock, as is `at`
    at: float
    ran: float = 0.0  # seconds in which workers ran; all that is known of a script without a State
    marks: Marks = ()


@dataclass(frozen=True)
class EpochTime:
    """One epoch's part of a tally."""

    began: float  # when its State was restored or, without one, when its workers were started
    ran: float
    marks: Marks  # from (the restored step, 0)


@dataclass(frozen=True)
class EffectiveTime:
    """The seconds since training began, and how many of them were of use."""

    elapsed: float
    kept: float | None  # None without a State
    ran: float | None  # None with one

    @property
    def share(self) -> float | None:
        """The part of the elapsed time that went into kept steps; None without a State."""
        return None if self.kept is None else self.kept / self.elapsed


def tally_in(entries: Iterable[Entry], run: int) -> Tally | None:
    """The tally among the store's entries; None if there is none, or it is of another run or version."""
    for entry in entries:
        try:
            tally = decode(entry.key, entry.value, Tally)
        except RecordError:
            return None
        return tally if tally.run == run else None
    return None


def extend(before: Tally | None, epoch_time: EpochTime, job: Job, now: float) -> Tally:
    """Add an epoch to the tally of those before it, less the steps that it rolled back."""
    if not epoch_time.marks:
        began, ran = (before.began, before.ran) if before else (epoch_time.began, 0.0)
        return Tally(run=job.run, epoch=job.epoch, began=began, at=now, ran=ran + epoch_time.ran)
    if not before or not before.marks:
        return Tally(run=job.run, epoch=job.epoch, began=epoch_time.began, at=now, marks=epoch_time.marks)
    step = epoch_time.marks[0][0]
    kept = seconds_to(before, step, epoch_time.began)
    marks = (*(mark for mark in before.marks if mark[0] < step), *((s, kept + took) for s, took in epoch_time.marks))
    return Tally(run=job.run, epoch=job.epoch, began=before.began, at=now, marks=thin(marks))


def seconds_to(tally: Tally, step: int, now: float) -> float:
    """The time that went into the steps up to `step`."""
    marks = tally.marks
    if step <= marks[0][0]:
        return marks[0][1]
    for earlier, later in pairwise(marks):
        if step <= later[0]:
            return _between(earlier, later, step)
    # The tally's writer died before it could add these steps. It had less than a period in which to see them.
    (first, start), (last, end) = marks[0], marks[-1]
    pace = (end - start) / max(last - first, 1)
    return end + min(pace * (step - last), pace + min(max(now - tally.at, 0), PERIOD))


def thin(marks: Marks) -> Marks:
    """Drop the marks that their neighbours imply best. Recent ones count for more, since most rollbacks are short."""
    left = list(marks)

    def worth(index: int) -> float:
        step, seconds = left[index]
        return abs(_between(left[index - 1], left[index + 1], step) - seconds) / (1 + left[-1][1] - seconds)

    while len(left) > MAX_MARKS:
        del left[min(range(1, len(left) - 1), key=worth)]
    return tuple(left)


def effective(tally: Tally, job: Job, sealed: int, now: float) -> EffectiveTime | None:
    """The effective time: as of the tally while its epoch runs, and then as of `now`, counting only sealed steps."""
    current = tally.epoch == job.epoch and (job.phase.active or job.phase is Phase.SUCCEEDED)
    elapsed = (tally.at if current or job.phase.final else max(now, tally.at)) - tally.began
    if elapsed <= 0:
        return None
    if not tally.marks:
        return None if job.stateful or sealed else EffectiveTime(elapsed, None, min(tally.ran, elapsed))
    kept = tally.marks[-1][1] if current else seconds_to(tally, sealed, now)
    return EffectiveTime(elapsed, min(kept, elapsed), None)


def _between(earlier: Mark, later: Mark, step: int) -> float:
    return earlier[1] + (later[1] - earlier[1]) * (step - earlier[0]) / (later[0] - earlier[0])

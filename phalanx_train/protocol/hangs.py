"""Whether the job has hung, and on which rank."""

from msgspec.structs import replace

from phalanx_train.protocol.records import Cause, Failure, Fault, Job
from phalanx_train.protocol.view import View

DEFAULT_TIMEOUT = 600.0  # seconds
_ABORTED = -6  # by SIGABRT, which is how NCCL's watchdog ends a process
_NO_LAGGARD = ", and no rank is behind the others: they wait for the network, or all for one thing"

Marks = dict[int, tuple[int, int]]  # by rank, as in a `Stall`


def hang(view: View) -> Cause | None:
    """The cause, if every member has stalled. While any node makes progress, the others may rightly wait for it."""
    job, marks, first = view.job, Marks(), 0
    for member in job.members:
        report = view.report(member) if member.node in view.live else None  # no guard covers what the accused says
        if report and report.stall and report.stall.epoch == job.epoch and report.done != job.epoch:
            marks |= enumerate(report.stall.marks, first)
        # A node that has finished may leave another to save or upload, which only a chosen timeout limits.
        elif not (report and report.done == job.epoch and job.spec.hang_timeout):
            return None
        first += member.workers
    if not marks:
        return None
    detail = f"no progress for {job.spec.hang_timeout or DEFAULT_TIMEOUT:g} s"
    if (rank := _laggard(job, marks)) is None:
        return Cause(Fault.HANG, job.epoch, job.members[0].node, detail + _NO_LAGGARD)
    return _blame(job, marks, rank, detail)


def behind_timeout(view: View, cause: Cause | None) -> Cause | None:
    """A collective's timeout ends the ranks that wait in it. Give the cause that names the rank that they waited for.

    Sound once every member has answered. Any other cause is returned as it is.
    """
    failure, job, marks, first = cause.failure if cause else None, view.job, Marks(), 0
    if not (cause and failure and cause.fault is Fault.CRASH and failure.overdue and not failure.echo):
        return cause
    if failure.code < 0 and failure.code != _ABORTED:
        return cause
    for member in job.members:
        report = view.report(member)
        if not (report and report.last_marks and report.last_marks.epoch == job.epoch):
            return cause
        marks |= enumerate(report.last_marks.marks, first)
        first += member.workers
    detail = f"{cause.detail} after a long wait"
    if (rank := _laggard(job, marks)) is None:  # so no node gets a strike
        if failure.code == _ABORTED:
            cause = replace(cause, fault=Fault.HANG, detail=detail + _NO_LAGGARD)
        return replace(cause, failure=replace(failure, echo=True))
    return cause if marks[rank] == marks.get(failure.rank) else _blame(job, marks, rank, detail)


def _blame(job: Job, marks: Marks, rank: int, detail: str) -> Cause:
    step, issued = marks[rank]
    where = "is stuck" if len(marks) == 1 else "never arrived where the others wait"
    detail += f": rank {rank} {where}, {issued} collectives after " + (f"step {step}" if step else "its start")
    node = next(member.node for member in job.members if rank in job.ranks(member))
    return Cause(Fault.HANG, job.epoch, node, detail, Failure(rank, 1, 0.0, message=detail))


def _laggard(job: Job, marks: Marks) -> int | None:
    """Only the ranks of one pipeline stage issue the same collectives; between stages, steps alone compare."""
    size = job.world_size // job.spec.pp
    stages = [{rank: mark for rank, mark in marks.items() if rank // size == stage} for stage in range(job.spec.pp)]
    for group in (*stages, {rank: (step, 0) for rank, (step, _) in marks.items()}):
        if len(set(group.values())) > 1:
            return min(group, key=group.__getitem__)
    return min(marks) if len(marks) == 1 else None

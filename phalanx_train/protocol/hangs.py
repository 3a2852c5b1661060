"""Whether the job has hung, and on which rank."""

from phalanx_train.protocol.records import Cause, Failure, Fault, Job
from phalanx_train.protocol.view import View

DEFAULT_TIMEOUT = 600.0  # seconds

Marks = dict[int, tuple[int, int]]  # by rank, as in a `Stall`


def hang(view: View) -> Cause | None:
    """While any node makes progress, the others may rightly be waiting for it."""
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
        detail += ", and no rank is behind the others: they wait for the network, or all for one thing"
        return Cause(Fault.HANG, job.epoch, job.members[0].node, detail)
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

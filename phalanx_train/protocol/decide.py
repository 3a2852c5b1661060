"""The engine: the one next thing to write, given a view. Any agent may run it (rule 1)."""

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.decision import Decision, conclude, rewrite
from phalanx_train.protocol.faults import first_loss, reported
from phalanx_train.protocol.records import Fault, Phase
from phalanx_train.protocol.reform import reform
from phalanx_train.protocol.upkeep import upkeep
from phalanx_train.protocol.view import View

_FATAL = {Fault.ABORT: ExitCode.FAILURE, Fault.CUT_OFF: ExitCode.INFRASTRUCTURE}


def decide(view: View) -> Decision | None:
    if view.job.phase.final:
        return None
    advance = supervise if view.job.phase.active else reform
    return _abort(view) or advance(view) or upkeep(view)


def _abort(view: View) -> Decision | None:
    for cause in reported(view):
        if cause.fault in _FATAL:
            return conclude(view, replace(view.job, cause=cause), _FATAL[cause.fault], str(cause))
    return None


def supervise(view: View) -> Decision | None:
    """Detect, in Restore as in Run (rule 3); or note that the epoch runs, or has finished."""
    job = view.job
    reports = [view.report(member) for member in job.members]
    if all(report and report.done == job.epoch for report in reports):
        return conclude(view, job, ExitCode.SUCCESS)
    if loss := first_loss(view):
        member, cause = loss
        return rewrite(view, replace(job, phase=Phase.PLAN, cause=cause), f"Detect: {cause}", [view.evidence(member)])
    if causes := reported(view):
        return rewrite(view, replace(job, phase=Phase.PLAN, cause=causes[0]), f"Detect: {causes[0]}")
    if job.phase is Phase.RESTORE and all(report and report.ready == job.epoch for report in reports):
        return rewrite(view, replace(job, phase=Phase.RUN), f"Run: epoch {job.epoch}")
    return None

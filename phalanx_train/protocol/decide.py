"""The engine: the one next thing to write, given a view. Any agent may run it (rule 1)."""

from collections.abc import Iterable

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.decision import Decision, conclude, rewrite
from phalanx_train.protocol.faults import first_loss, reported
from phalanx_train.protocol.hangs import hang
from phalanx_train.protocol.moves import plan_move
from phalanx_train.protocol.partitions import bar_unreachable
from phalanx_train.protocol.quarantine import FORGOTTEN_AFTER
from phalanx_train.protocol.records import Cause, Fault, Peer, Phase
from phalanx_train.protocol.reform import reform
from phalanx_train.protocol.stops import plan_stop
from phalanx_train.protocol.trials import accept, cut_short
from phalanx_train.protocol.upkeep import upkeep
from phalanx_train.protocol.view import View

_FATAL = {Fault.ABORT: ExitCode.FAILURE, Fault.CUT_OFF: ExitCode.INFRASTRUCTURE}


def decide(view: View) -> Decision | None:
    """The engine's next transaction; None if the job needs nothing now."""
    if view.job.phase.final:
        return None
    advance = supervise if view.job.phase.active else reform
    return _abort(view) or accept(view) or bar_unreachable(view) or plan_stop(view) or advance(view) or upkeep(view)


def _abort(view: View) -> Decision | None:
    for cause in reported(view):
        if cause.fault in _FATAL:
            return conclude(view, replace(view.job, cause=cause), _FATAL[cause.fault], str(cause))
    return None


def supervise(view: View) -> Decision | None:
    """While an epoch is active: detect a fault (rule 3), note that it runs or has finished, or plan its end."""
    job = view.job
    reports = [view.report(member) for member in job.members]
    if all(report and report.done == job.epoch for report in reports):
        return conclude(view, job, ExitCode.SUCCESS)
    if loss := first_loss(view):
        member, cause = loss
        return _detect(view, cause, [member])
    if causes := reported(view):
        return _detect(view, causes[0])
    if hung := hang(view):
        return _detect(view, hung, job.members)
    if job.phase is Phase.RESTORE and all(report and report.ready == job.epoch for report in reports):
        return rewrite(view, replace(job, phase=Phase.RUN), f"Run: epoch {job.epoch}")
    return cut_short(view) or plan_move(view)


def _detect(view: View, cause: Cause, witnesses: Iterable[Peer] = ()) -> Decision:
    strikes = view.job.strikes if view.waited < FORGOTTEN_AFTER else ()
    job = replace(view.job, phase=Phase.PLAN, cause=cause, strikes=strikes)
    return rewrite(view, job, f"Detect: {cause}", map(view.evidence, witnesses))

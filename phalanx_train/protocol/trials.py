"""`phalanx restart`: a planned move after which the code on disk starts afresh, and is on trial until it seals.

A failure of code that is on trial costs no restart. The job holds its checkpoint, and waits for another order.
"""

from msgspec.structs import replace

from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.obstacles import Short
from phalanx_train.protocol.records import Cause, Checkpoint, Fault, Job, Move, Phase
from phalanx_train.protocol.view import View

_MOVE = Move("phalanx restart", "the workers start afresh")


def ask(view: View, now: bool) -> Decision:
    """Ask for a restart. A move that is under way keeps its step; with `now`, no step is waited for."""
    job = replace(view.job, move=replace(view.job.move or _MOVE, restart=True))
    return _end_epoch(view, job) if now and job.phase.active else rewrite(view, job, f"Ask: {_MOVE.node}")


def cut_short(view: View) -> Decision | None:
    """End an epoch that is to be restarted and has committed no step: its workers may never come to one."""
    job = view.job
    if not (job.move and job.move.restart) or job.move.step or job.stop:  # a named step may be under way
        return None
    bids = [(report := view.live.get(member.node)) and report.bid for member in job.members]
    is_idle = all(bid and bid.epoch == job.epoch and bid.step <= job.restore.step + 1 for bid in bids)
    return _end_epoch(view, job) if is_idle else None


def accept(view: View) -> Decision | None:
    """End the trial of code that has sealed a step or, having no `State`, has run for a while."""
    job = view.job
    has_sealed = view.seals and view.seals[0].checkpoint.epoch == job.epoch
    if job.on_trial and (has_sealed or view.now >= view.trial_ends()):
        accepted = replace(job, on_trial=False, stateful=job.stateful or bool(has_sealed))
        return rewrite(view, accepted, f"Accept: generation {job.generation}")
    return None


def is_excused(job: Job) -> bool:
    """Whether the epoch has ended in a failure of code that is on trial, or that is to be replaced anyway."""
    return bool(job.cause and job.cause.fault.counted) and (job.on_trial or job.is_restarting)


def has_failed(job: Job) -> bool:
    """Whether the cause is a failure of the code on trial, and no other try has been ordered."""
    return is_excused(job) and not job.is_restarting


def is_held(job: Job) -> bool:
    """Whether the job waits for another try. It does so whatever becomes of its nodes meanwhile."""
    return job.phase is Phase.WAITING and has_failed(job)


def hold(restore: Checkpoint, staffing: object) -> Short:
    """What a job whose new code has failed waits for. If `staffing` is `Short`, it lacks nodes as well."""
    held = f"step {restore.step}" if restore.step else "its nodes"
    also = f"; {staffing.reason}" if isinstance(staffing, Short) else ""
    return Short(f"the new code has failed, and the job holds {held} for another `phalanx restart`{also}")


def _end_epoch(view: View, job: Job) -> Decision:
    cause = Cause(Fault.MOVE, job.epoch, _MOVE.node, _MOVE.detail)
    return rewrite(view, replace(job, phase=Phase.PLAN, cause=cause), f"Detect: {cause}")

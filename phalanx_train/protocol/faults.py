"""What ended an epoch, and whether the job may restart after it."""

from phalanx_train.protocol.records import START, Cause, Fault, Job, Peer, Restarts
from phalanx_train.protocol.view import Liveness, View

MAX_FUTILE_RESTARTS = 3


def reported(view: View) -> list[Cause]:
    """Why members want the job's epoch to end, in the order in which the store heard."""
    job = view.job
    heard = [view.agents[member.node] for member in job.members if view.report(member)]
    causes = (seen.record.cause for seen in sorted(heard, key=lambda seen: seen.revision))
    # An agent that lags by an epoch still means it when it asks for the whole job to stop.
    return [cause for cause in causes if cause and (cause.epoch == job.epoch or cause.fault is Fault.ABORT)]


def is_gone(view: View, member: Peer) -> bool:
    """Whether a member is lost, or another job has taken its node."""
    # A job that runs owns its members, so a rival's claim on one is old news from the other watch.
    return view.is_lost(member) or (view.job.phase.forming and member.shared and member.node in view.taken)


def first_loss(view: View) -> tuple[Peer, Cause] | None:
    """The first member that is gone, and the cause that says how."""
    member = next((member for member in view.job.members if is_gone(view, member)), None)
    if member is None:
        return None
    if view.liveness(member) is Liveness.SILENT:
        detail = "the node fell silent and its lease expired"
    elif accusation := view.accusations.get(member.incarnation):
        detail = f"the node died ({accusation.record.evidence})"
    elif view.is_lost(member):
        detail = "the node's agent was started again"
    else:
        detail = "another job has taken the node"
    return member, Cause(Fault.LOSS, view.job.epoch, member.node, detail)


def root_cause(view: View) -> Cause | None:
    """Why the epoch ended. This is sound once every member has answered or is gone.

    A node's loss explains the crashes around it. Of crashes, it is the earliest that is not an echo of another.
    """
    recorded = view.job.cause
    if recorded and recorded.fault is Fault.LOSS:
        return recorded
    loss = first_loss(view)
    if loss and not (recorded and (recorded.fault, recorded.node) == (Fault.MOVE, loss[0].node)):  # it left as planned
        return loss[1]
    if view.leavers:  # the signal may have reached its workers too
        node = view.leavers[0].peer.node
        return Cause(Fault.MOVE, view.job.epoch, node, view.concerns[node].account)
    causes = reported(view)
    if recorded and recorded.fault in (Fault.MOVE, Fault.HANG):  # the hung rank's agent adds its stack
        return next(
            (cause for cause in causes if (cause.fault, cause.node) == (recorded.fault, recorded.node)), recorded
        )
    if refused := [cause for cause in causes if cause.fault is Fault.REFUSAL]:  # the other ranks fail for lack of it
        return refused[0]
    crashes = [cause for cause in causes if cause.fault.counted]
    if all(cause.failure and cause.failure.echo for cause in crashes):  # of workers that their agent has stopped
        crashes = [cause for cause in causes if cause.fault is Fault.MOVE or cause.spoilt] or crashes
    crashes.sort(key=lambda cause: not recorded or cause.node != recorded.node)  # in a tie, the one first heard of
    return min(crashes, key=lambda cause: cause.failure.order if cause.failure else (True, 0.0), default=recorded)


def count_restart(view: View) -> Restarts:
    """The job's restart counts after one more failure."""
    before = view.job.restarts
    sealed = view.seals[0].checkpoint if view.seals else START
    return Restarts(before.count + 1, 0 if sealed > before.sealed else before.futile + 1, sealed)


def refusal(job: Job, restarts: Restarts) -> str | None:
    """Why the restart that would bring the count to `restarts` is not allowed, if it is not."""
    limit = job.spec.max_restarts
    if limit is not None:
        return f"--max-restarts {limit} is used up" if restarts.count > limit else None
    if not job.stateful:
        return "without a State or --max-restarts, a job is not restarted"
    if restarts.futile >= MAX_FUTILE_RESTARTS:
        return f"that is {restarts.futile} failures in a row with no new checkpoint sealed"
    return None

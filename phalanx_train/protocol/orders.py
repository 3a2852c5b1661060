"""An operator's transactions: to drain a node or take that back, to tighten a placement, to restart or stop a job."""

from msgspec.structs import replace

from phalanx_train.protocol import stops, trials
from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.moves import Tightening, barring, can_spare, tighter
from phalanx_train.protocol.records import Concern, Phase, Standing
from phalanx_train.protocol.view import View


def drain(view: View, node: str) -> Decision | None:
    """Bar a node as drained; None if the job has nowhere else to go."""
    job = barring(view.job, Concern(node, Standing.DRAINED))
    members = {member.node for member in job.members}
    earlier = [each.node for each in view.job.barred if each.standing is Standing.DRAINED and each.node in members]
    promised = [other for other in earlier if can_spare(view, view.job, other)]  # their spares are spoken for
    if node in members and not all(can_spare(view, job, each) for each in (node, *promised)):
        return None
    return rewrite(view, job, f"Bar: {job.barred[-1]}")


def pardon(view: View, node: str) -> Decision:
    """Let the job use a node again, and forget its strikes."""
    barred = tuple(concern for concern in view.job.barred if concern.node != node)
    strikes = tuple(replace(strike, node="") if strike.node == node else strike for strike in view.job.strikes)
    return rewrite(view, replace(view.job, barred=barred, strikes=strikes), f"Pardon: {node}")


def stop(view: View) -> Decision:
    """Ask the job to stop. One that is stopping already goes on as it was."""
    return rewrite(view, view.job, "Ask: again") if view.job.stop else stops.ask(view, "", stops.BY_OPERATOR)


def restart(view: View, now: bool = False) -> Decision | None:
    """Ask the job to go on with the code that is on disk; None if it is stopping."""
    return None if view.job.stop else trials.ask(view, now)


def tightening(view: View) -> Tightening | None:
    """The move to a narrower domain that the job could make now."""
    return None if view.job.phase is not Phase.RUN or view.job.move else tighter(view, view.live)

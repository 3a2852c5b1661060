"""Planned moves: off a node that is leaving, drained, sick or slow, and onto nodes that have come.

The engine asks; each member bids the first step that its workers have not passed; the engine names the greatest.
Once that step is sealed the first member ends the epoch, and the rest is as after any fault.
"""

from dataclasses import replace as with_fields

from msgspec.structs import replace

from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.obstacles import Short, names
from phalanx_train.protocol.records import Concern, Job, Move, Standing
from phalanx_train.protocol.succession import Gang, successor
from phalanx_train.protocol.view import View


def plan_move(view: View) -> Decision | None:
    """Ask for a planned move if one is due, or name the step of the one that was asked for."""
    job = view.job
    reports = [view.live.get(member.node) for member in job.members]
    if job.move:
        bids = [report.bid.step for report in reports if report and report.bid and report.bid.epoch == job.epoch]
        if job.move.step is None and len(bids) == len(reports):
            step = max(*bids, job.restore.step + 1)  # workers that have yet to commit have not said where they are
            return rewrite(view, replace(job, move=replace(job.move, step=step)), f"Halt: after step {step}")
        return None
    if not all(report and report.done != job.epoch for report in reports):  # a fault, or the job's end, is near
        return None
    if view.now >= view.notices_close() and (move := _escape(view) or _growth(view)):
        return rewrite(view, replace(job, move=move), f"Ask: {move.node}: {move.detail}", view.claims_are_known())
    return _bar_straggler(view)


def barring(job: Job, concern: Concern) -> Job:
    """The job's record with this concern barring its node, in place of any earlier one."""
    return replace(job, barred=(*(each for each in job.barred if each.node != concern.node), concern))


def can_spare(view: View, job: Job, node: str) -> bool:
    """Whether the next epoch would do without the node, if the job's record were `job`."""
    gang = successor(with_fields(view, job=job), view.hopefuls)
    return isinstance(gang, Gang) and not gang.has(node)


def _escape(view: View) -> Move | None:
    if view.leavers:
        concern = view.concerns[view.leavers[0].peer.node]
        return Move(concern.node, concern.account)
    concerns = [view.concerns[member.node] for member in view.job.members if member.node in view.concerns]
    if concerns and isinstance(gang := successor(view, view.live), Gang):
        for concern in concerns:
            if not gang.has(concern.node):
                return Move(concern.node, concern.account)
    return None


def _growth(view: View) -> Move | None:
    members = {member.node for member in view.job.members}
    if len(members) == view.job.spec.max_nodes:
        return None
    steady = {node: agent for node, agent in view.live.items() if node in members or view.now >= view.steady_from(node)}
    gang = successor(view, steady)
    if isinstance(gang, Short) or len(gang.members) <= len(members):
        return None
    newcomers = names(member.node for member in gang.members if member.node not in members)
    return Move(newcomers, f"the job grows from {len(members)} to {len(gang.members)} nodes")


def _bar_straggler(view: View) -> Decision | None:
    """Bar a slow node, once for each place in the gang: if its replacement is slow too, the work is to blame."""
    job = view.job
    tried = {concern.place for concern in job.barred if concern.standing is Standing.SLOW}
    for place, member in enumerate(job.members if job.spec.replace_stragglers else ()):
        if (slow := view.live[member.node].slow) and place not in tried and member.node not in view.concerns:
            barred = barring(job, Concern(member.node, Standing.SLOW, slow, place))
            if can_spare(view, barred, member.node):
                return rewrite(view, barred, f"Bar: {barred.barred[-1]}")
    return None

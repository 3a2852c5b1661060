"""Planned moves: off a node that is leaving, drained, sick or slow, onto nodes that have come, and closer together.

The engine asks; each member bids the first step that its workers have not passed; the engine names the greatest.
Once that step is sealed the first member ends the epoch, and the rest is as after any fault.
"""

from collections.abc import Mapping
from dataclasses import replace as with_fields
from typing import NamedTuple

from msgspec.structs import replace

from phalanx_train.planner import Placement
from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.obstacles import Short, names
from phalanx_train.protocol.records import AgentRecord, Checkpoint, Concern, Job, Move, Phase, Standing
from phalanx_train.protocol.succession import Gang, successor, tree_of
from phalanx_train.protocol.view import STRIKES, View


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
    if view.now >= view.notices_close() and (move := _escape(view) or _growth(view) or _tightening(view)):
        return _ask(view, move)
    return _bar_straggler(view)


def _ask(view: View, move: Move) -> Decision:
    return rewrite(view, replace(view.job, move=move), f"Ask: {move.node}: {move.detail}", view.claims_are_known())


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
    gang = successor(view, _steady(view))
    if isinstance(gang, Short) or len(gang.members) <= len(members):
        return None
    newcomers = names(member.node for member in gang.members if member.node not in members)
    return Move(newcomers, f"the job grows from {len(members)} to {len(gang.members)} nodes")


def _steady(view: View) -> dict[str, AgentRecord]:
    members = {member.node for member in view.job.members}
    return {node: agent for node, agent in view.live.items() if node in members or view.now >= view.steady_from(node)}


def wants_to_tighten(job: Job, sealed: Checkpoint | None) -> bool:
    """Whether a widened gang would take nearer nodes now. A seal of this epoch shows that the move loses no step."""
    return job.widened and job.phase is Phase.RUN and not job.move and sealed is not None and sealed.epoch == job.epoch


def _tightening(view: View) -> Move | None:
    job = view.job
    if not wants_to_tighten(job, view.seals[0].checkpoint if view.seals else None):
        return None
    members = {member.node for member in job.members}
    # Each pod on a Node has a new name, so quarantine does not keep the job off that Node.
    steady = {node: each for node, each in _steady(view).items() if node in members or view.strikes_of(node) < STRIKES}
    found = tighter(view, steady) if len(steady) > len(job.members) else None
    return found.move if found else None


class Tightening(NamedTuple):
    """A move to a narrower domain: what it changes, and the decision that asks for it."""

    before: Placement
    after: Placement
    ranks: int  # that change their node
    size: int  # of their shards, in bytes at most
    move: Move
    decision: Decision


def tighter(view: View, agents: Mapping[str, AgentRecord]) -> Tightening | None:
    """The move to a narrower domain that these agents allow."""
    job = view.job
    move = Move(job.members[0].node, "", tighten=True)
    gang = successor(with_fields(view, job=replace(job, move=move)), agents)
    if not isinstance(gang, Gang) or len(gang.members) != len(job.members) or gang.members == job.members:
        return None
    tree = tree_of([*job.members, *(agent.peer for agent in agents.values())])
    before, after = (Placement(tree, tuple(peer.node for peer in peers)) for peers in (job.members, gang.members))
    if after.level >= before.level:
        return None
    left = [old for old, new in zip(job.members, gang.members, strict=True) if old != new]
    onto = tuple(node for node in after.nodes if node not in before.nodes)
    detail = f"the job is defragmented, from {before.span} into {after.span}"
    move = replace(move, node=left[0].node, detail=detail, onto=onto)
    ranks, shard = sum(peer.workers for peer in left), view.seals[0].largest if view.seals else 0
    return Tightening(before, after, ranks, ranks * shard, move, _ask(view, move))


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

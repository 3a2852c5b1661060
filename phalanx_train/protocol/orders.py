"""An operator's transactions: to drain a node or take that back, to tighten a placement, to restart or stop a job."""

from dataclasses import replace as with_fields
from typing import NamedTuple

from msgspec.structs import replace

from phalanx_train.planner import Placement
from phalanx_train.protocol import stops, trials
from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.moves import barring, can_spare
from phalanx_train.protocol.records import Concern, Move, Phase, Standing
from phalanx_train.protocol.succession import Gang, successor, tree_of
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


class Tightening(NamedTuple):
    """A move to a narrower domain: what it changes, and the decision that asks for it."""

    before: Placement
    after: Placement
    ranks: int  # that change their node
    size: int  # of their shards, in bytes at most
    decision: Decision


def tightening(view: View) -> Tightening | None:
    """The move to a narrower domain that the job could make now."""
    job = view.job
    if job.phase is not Phase.RUN or job.move:
        return None
    move = Move(job.members[0].node, "", tighten=True)
    gang = successor(with_fields(view, job=replace(job, move=move)), view.live)
    if not isinstance(gang, Gang) or len(gang.members) != len(job.members):
        return None
    tree = tree_of([*job.members, *(agent.peer for agent in view.live.values())])
    before, after = (Placement(tree, tuple(peer.node for peer in peers)) for peers in (job.members, gang.members))
    if after.level >= before.level:
        return None
    left = [old for old, new in zip(job.members, gang.members, strict=True) if old != new]
    move = replace(move, node=left[0].node, detail=f"the job is defragmented, from {before.span} into {after.span}")
    ranks, shard = sum(peer.workers for peer in left), view.seals[0].largest if view.seals else 0
    return Tightening(
        before, after, ranks, ranks * shard, rewrite(view, replace(job, move=move), f"Ask: {move.detail}")
    )

"""What an engine does when the job needs nothing of it. None of this ends the job's epoch."""

import math
from collections.abc import Iterable
from itertools import islice, zip_longest

from msgspec.structs import replace

from phalanx_train.protocol.amendment import publish
from phalanx_train.protocol.decision import Decision, rewrite
from phalanx_train.protocol.records import Cause, Fault, Peer, Phase
from phalanx_train.protocol.view import View
from phalanx_train.store.types import Delete, Put, Span, Txn, absent, unchanged

ENGINES = 3


def upkeep(view: View) -> Decision | None:
    """Appoint engines and keepers, free a deserted job's nodes, or delete an old accusation."""
    return _appoint(view) or _free_deserted(view) or _forget_accusation(view)


def choose_keepers(view: View, members: tuple[Peer, ...]) -> tuple[Peer, ...]:
    """The spares that make up the number of replicas. Those in another rack go first.

    A keeper stays one until it is lost, unfit or promoted, or the gang has grown and needs fewer.
    """
    wanted = view.job.spec.replicas - len(members)
    if wanted <= 0:
        return ()
    unfit = {node for node, concern in view.concerns.items() if not concern.standing.is_guess}
    kept = [peer for peer in view.job.keepers if not view.is_lost(peer)]
    spares = (view.live[node].peer for node in sorted(view.live))
    candidates = dict.fromkeys([*kept, *sorted(spares, key=lambda peer: peer.rack == members[0].rack)])
    return tuple(islice((peer for peer in candidates if peer not in members and peer.node not in unfit), wanted))


def choose_engines(view: View) -> tuple[str, ...]:
    """Live agents that are as far apart as can be, so that one failed rack or switch does not take them all.

    An engine stays one unless another agent is further from the rest.
    """
    able = {node: agent for node, agent in view.live.items() if view.job.members or not agent.guest}
    kept = [node for node in view.job.engines if node in able]
    racks = {node: able[node].peer.rack for node in (*kept, *sorted(able))}
    chosen: dict[str, tuple[str, ...]] = {}
    while racks and len(chosen) < ENGINES:
        shared = {rack: _shared_domains(rack, chosen.values()) for rack in set(racks.values())}
        node = min(racks, key=lambda node: shared[racks[node]])
        chosen[node] = racks.pop(node)
    return tuple(chosen)


def _shared_domains(rack: tuple[str, ...], others: Iterable[tuple[str, ...]]) -> list[float]:
    """How many domains a rack shares with each of the others, the most first. A rack shares all with itself."""
    levels = (enumerate(zip_longest(rack, other)) for other in others)
    return sorted((next((depth for depth, (a, b) in each if a != b), math.inf) for each in levels), reverse=True)


def _appoint(view: View) -> Decision | None:
    job = view.job
    engines = choose_engines(view) or job.engines
    keepers = choose_keepers(view, job.members) if job.phase.active else job.keepers
    if (engines, keepers) == (job.engines, job.keepers):
        return None
    return rewrite(view, replace(job, engines=engines, keepers=keepers), f"Appoint: engines {', '.join(engines)}")


def _free_deserted(view: View) -> Decision | None:
    """Free the nodes of a job with no live agent, and end its epoch in case its agents were only cut off."""
    for deserted in view.deserted:
        keys, seen = deserted.keys, deserted.job
        if (claim := view.claims.get(keys.job_id)) is None:
            continue
        guards = (
            absent(keys.agents),
            unchanged(keys.claim, claim.revision),
            unchanged(keys.job, seen.revision if seen else 0),
        )
        writes: list[Put | Delete] = [Delete(Span(keys.claim))]
        if seen and not seen.record.phase.final:
            cause = Cause(Fault.LOSS, seen.record.epoch, claim.record.nodes[0], "every node of the job fell silent")
            writes += publish(keys, seen, replace(seen.record, phase=Phase.PLAN, reason="", cause=cause))
        return Decision(f"Free: job {keys.job_id} has no live agent", Txn(guards, tuple(writes)))
    return None


def _forget_accusation(view: View) -> Decision | None:
    """An accusation is the record of a death, and is kept for as long as anything names the dead."""
    job = view.job
    if not view.accusations:
        return None
    named = (*job.holders, *(seen.record.peer for seen in view.agents.values()))
    for incarnation in sorted(view.accusations.keys() - {peer.incarnation for peer in named}):
        delete = Delete(Span(view.keys.accusation(incarnation)))
        return Decision("Forget: an accusation", Txn((unchanged(view.keys.job, view.revision),), (delete,)))
    return None

"""From the end of one epoch to the start of the next. The first placement takes this path too."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.planner import place, replan
from phalanx_train.protocol.decision import Decision, conclude, rewrite
from phalanx_train.protocol.faults import count_restart, is_gone, refusal, root_cause
from phalanx_train.protocol.lineage import describe_missing, sources_of
from phalanx_train.protocol.records import START, Agent, Checkpoint, Claim, Fault, Job, Peer, Phase, Source, encode
from phalanx_train.protocol.upkeep import choose_keepers
from phalanx_train.protocol.view import SPARE_WINDOW, Health, View
from phalanx_train.store.types import Delete, Put, Span
from phalanx_train.topology import Node, Tree


@dataclass(frozen=True)
class _Pending:
    """An answer is on its way. That is no reason to leave Plan."""

    reason: str


@dataclass(frozen=True)
class _Short:
    """Something is missing that may yet come."""

    reason: str


@dataclass(frozen=True)
class _Lost:
    reason: str


def reform(view: View) -> Decision | None:
    """Plan, and then commit, wait or give up."""
    answered = {node: agent for node, agent in view.live.items() if agent.stopped >= view.job.epoch}
    for member in view.job.members:
        if member.node not in answered and not is_gone(view, member):
            return _hold(view, view.job, _Pending(f"{member.node} has not said that its workers have stopped"))

    reports = [report for member in view.job.members if (report := view.report(member))]
    job = replace(
        view.job,
        cause=root_cause(view),
        stateful=view.job.stateful or bool(view.seals) or any(report.stateful for report in reports),
    )
    restarts = job.restarts
    if job.cause and job.cause.fault is Fault.CRASH:
        restarts = count_restart(view)
        if why := refusal(job, restarts):
            return conclude(view, job, ExitCode.FAILURE, f"{job.cause}; {why}")

    checkpoint = _choose_checkpoint(view, answered)
    if not isinstance(checkpoint, tuple):
        return _hold(view, job, checkpoint)
    members = _repair(view, answered) if job.members else _place(view, answered)
    if not isinstance(members, tuple):
        return _hold(view, job, members)
    if job.phase is Phase.WAITING:
        return rewrite(view, replace(job, phase=Phase.PLAN, reason=""), "Plan: what was missing has come")

    restore, sources = checkpoint
    successor = replace(
        job,
        epoch=job.epoch + 1,
        phase=Phase.RESTORE,
        members=members,
        keepers=choose_keepers(view, members),
        silent=_still_silent(view),
        worker_port=answered[members[0].node].worker_port,
        restore=restore,
        sources=sources,
        reached=_reached(job, restore, [report for report in reports if report.stopped >= job.epoch]),
        restarts=restarts,
    )
    return _commit(view, successor)


def _reached(job: Job, restore: Checkpoint, survivors: list[Agent]) -> int | None:
    if job.members and not survivors:
        return None
    # An epoch that died before its first step leaves the mark of the one before it.
    earlier = job.reached if restore == job.restore else None
    return max(earlier or 0, restore.step, *(survivor.reached for survivor in survivors))


def _commit(view: View, job: Job) -> Decision:
    """Free, claim, raise the epoch and name the checkpoint, in one transaction (rule 2)."""
    keys = view.keys
    writes: list[Put | Delete] = [Delete(keys.seals_after(job.restore))]  # rule 6
    if shared := tuple(member.node for member in job.members if member.shared):
        writes.append(Put(keys.claim, encode(Claim(nodes=shared))))
    else:
        writes.append(Delete(Span(keys.claim)))
    before, after = set(view.job.members), set(job.members)
    newcomers_first = sorted(job.members, key=lambda member: member in before)
    guards = map(view.evidence, [*(member for member in view.job.members if member not in after), *newcomers_first])
    return rewrite(view, job, f"Commit: epoch {job.epoch} from step {job.restore.step}", guards, writes)


def _hold(view: View, job: Job, obstacle: _Pending | _Short | _Lost) -> Decision | None:
    timeout = job.spec.join_timeout
    after = f" (after {job.cause})" if job.cause else ""
    if isinstance(obstacle, _Lost) or view.waited >= timeout:
        waited = "" if isinstance(obstacle, _Lost) else f"gave up waiting after {timeout:g} s: "
        evidence = view.no_news() if isinstance(obstacle, _Lost) else list(map(view.evidence, job.members))
        return conclude(view, job, ExitCode.INFRASTRUCTURE, waited + obstacle.reason + after, evidence)
    waiting = replace(job, phase=Phase.WAITING, reason=obstacle.reason)
    if isinstance(obstacle, _Short) and waiting != view.job:
        return rewrite(view, waiting, f"Waiting: {obstacle.reason}")
    return None


def _choose_checkpoint(
    view: View, answered: dict[str, Agent]
) -> tuple[Checkpoint, tuple[Source, ...]] | _Pending | _Short | _Lost:
    """The newest sealed checkpoint that can be had (rule 5), or the start if none was sealed (rule 4)."""
    if not view.seals:
        return START, ()
    job = view.job
    holders = (*job.members, *job.keepers, *job.silent)
    for seal in view.seals:
        if sources := sources_of(seal, answered.values()):
            return seal.checkpoint, sources
        unheard = [node for node in view.live if node not in answered]
        unheard += [peer.node for peer in holders if view.health(peer) is Health.IN_DOUBT]
        if unheard:
            return _Pending(f"{unheard[0]} has not said which shards it holds")
    missing = describe_missing(view.seals[0], answered.values())
    if silent := [peer.node for peer in holders if view.health(peer) is Health.SILENT]:
        return _Short(f"{missing}; silent {_names(silent)} may return with it")
    return _Lost(f"the checkpoint is lost: {missing}; a higher --replicas survives more at once")


def _place(view: View, answered: dict[str, Agent]) -> tuple[Peer, ...] | _Short:
    spec = view.job.spec
    free = _free(view, answered)
    least = spec.min_nodes if view.now >= view.last_call() else spec.max_nodes
    if gang := place(_tree(view, answered), free, least, spec.max_nodes):
        return tuple(answered[node].peer for node in gang)
    return _Short(f"{_roll_call(free, least, spec.max_nodes)}{_owned_elsewhere(view, answered)}")


def _roll_call(free: dict[str, Agent], least: int, most: int) -> str:
    here = {node: agent.position for node, agent in free.items() if (agent.position or 0) < most}
    count = f"{len(here)} of {least} nodes are here ({_names(here)})"
    if not here or None in here.values():
        return count
    missing = [str(position) for position in range(most) if position not in here.values()]
    return f"{count}; missing are those of --node-rank {', '.join(missing[:8])}{', ...' * (len(missing) > 8)}"


def _repair(view: View, answered: dict[str, Agent]) -> tuple[Peer, ...] | _Pending | _Short:
    """Survivors keep their ranks, and a spare takes those of the node that it replaces (rule 7)."""
    job = view.job
    lost = {member.node for member in job.members if is_gone(view, member)}
    if not lost:
        return job.members
    if len(answered) < len(view.live) and view.waited < SPARE_WINDOW:
        return _Pending("a spare has not answered")
    free = _free(view, answered)
    # A node whose agent was started again takes its own place back.
    back = {m.node for m in job.members if m.node in free and free[m.node].peer.workers == m.workers}
    lost -= back
    # A sealed checkpoint is restored at the world size that wrote it.
    least = len(job.members) if view.seals else job.spec.min_nodes
    warm = {node for node, agent in answered.items() if agent.warm}
    if gang := replan(_tree(view, answered), tuple(m.node for m in job.members), lost, free, least, warm):
        return tuple(answered[node].peer for node in gang)
    return _Short(f"no spare can replace {_names(lost)}{_owned_elsewhere(view, answered)}")


def _free(view: View, answered: dict[str, Agent]) -> dict[str, Agent]:
    return {node: agent for node, agent in answered.items() if not (agent.peer.shared and node in view.taken)}


def _tree(view: View, answered: dict[str, Agent]) -> Tree:
    nodes = {node: Node(node, agent.peer.workers, agent.position) for node, agent in answered.items()}
    nodes |= {member.node: Node(member.node, member.workers) for member in view.job.members}
    return Tree(nodes.values())


def _still_silent(view: View) -> tuple[Peer, ...]:
    """Who may hold the newest checkpoint and has not been heard from. A new seal clears the list."""
    job = view.job
    earlier = () if view.seals and view.seals[0].checkpoint.epoch == job.epoch else job.silent
    holders = dict.fromkeys((*earlier, *job.members, *job.keepers))
    return tuple(peer for peer in holders if view.seals and view.health(peer) in (Health.SILENT, Health.IN_DOUBT))


def _owned_elsewhere(view: View, answered: dict[str, Agent]) -> str:
    taken = answered.keys() - _free(view, answered).keys()
    return f"; other jobs own {_names(taken)}" if taken else ""


def _names(nodes: Iterable[str]) -> str:
    names = sorted(nodes)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "") or "none"

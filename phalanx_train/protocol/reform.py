"""From the end of one epoch to the start of the next. The first placement takes this path too."""

from collections.abc import Iterable
from dataclasses import replace as with_fields

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol import trials
from phalanx_train.protocol.amendment import Ring
from phalanx_train.protocol.commands import with_commands
from phalanx_train.protocol.decision import Decision, conclude, rewrite
from phalanx_train.protocol.faults import count_restart, is_gone, refusal, reported, root_cause
from phalanx_train.protocol.hangs import behind_timeout
from phalanx_train.protocol.moves import can_spare
from phalanx_train.protocol.obstacles import Lost, Pending, Short, names
from phalanx_train.protocol.quarantine import judge
from phalanx_train.protocol.records import (
    START,
    AgentRecord,
    Cause,
    Checkpoint,
    Claim,
    Fault,
    Job,
    Peer,
    Phase,
    Seal,
    Source,
    Standing,
    encode,
    manifest_hash,
)
from phalanx_train.protocol.staffing import staff
from phalanx_train.protocol.succession import Gang, is_wider
from phalanx_train.protocol.upkeep import choose_keepers
from phalanx_train.protocol.view import Liveness, View
from phalanx_train.store.types import Delete, Put, Span

_REASONS_PER_SECOND = 500  # that reach agents, in all: while a job gathers, each newcomer changes why it waits


def reform(view: View) -> Decision | None:
    """Plan, and then commit, wait or give up."""
    answered = {node: agent for node, agent in view.live.items() if agent.stopped >= view.job.epoch}
    for member in view.job.members:
        if member.node not in answered and not is_gone(view, member):
            return _hold(view, view.job, Pending(f"{member.node} has not said that its workers have stopped"))

    reports = [report for member in view.job.members if (report := view.report(member))]
    job = replace(
        view.job,
        cause=view.job.cause if trials.is_held(view.job) else _excused(view, behind_timeout(view, root_cause(view))),
        stateful=view.job.stateful or bool(view.seals) or any(report.stateful for report in reports),
    )
    restarts = job.restarts
    if not trials.is_excused(job):
        if job.cause and job.cause.fault.counted:
            restarts = count_restart(view)
            if why := refusal(job, restarts):
                return conclude(view, job, ExitCode.FAILURE, f"{job.cause}; {why}")
        job = judge(job, restarts)
    if job.barred != view.job.barred:
        return rewrite(view, job, f"Judge: {job.cause}")

    checkpoint = _choose_checkpoint(view, answered)
    if not isinstance(checkpoint, tuple):
        return _hold(view, job, checkpoint)
    gang = staff(view, answered)
    if trials.has_failed(job):
        return _hold(view, job, trials.hold(checkpoint[0], gang), ExitCode.FAILURE)
    if not isinstance(gang, Gang):
        return _hold(view, job, gang)
    if job.phase is Phase.WAITING:
        return rewrite(view, replace(job, phase=Phase.PLAN, reason=""), "Plan: what was missing has come")

    restore, sources = checkpoint
    successor = replace(
        job,
        epoch=job.epoch + 1,
        phase=Phase.RESTORE,
        members=gang.members,
        placed=gang.placed,
        moved=gang.moved,
        widened=job.widened or (bool(job.members) and is_wider(gang.members, job.members)),
        move=None,
        generation=job.generation + job.is_restarting,
        on_trial=job.on_trial or job.is_restarting,
        keepers=choose_keepers(view, gang.members),
        silent=_still_silent(view),
        worker_port=answered[gang.members[0].node].worker_port,
        restore=restore,
        sources=Ring(job.members).arrange(sources),
        reached=_reached(job, restore, [report for report in reports if report.stopped >= job.epoch]),
        restarts=restarts,
        progressed=job.progressed or bool(view.seals),
        spoilt=tuple(sorted({*job.spoilt, *(cause.spoilt for cause in reported(view) if cause.spoilt)})),
    )
    return _commit(view, with_commands(successor, (answered[member.node] for member in gang.members)))


def _excused(view: View, cause: Cause | None) -> Cause | None:
    """A failure on a sick node is a node's loss, if the next try is to be on another."""
    concern = view.concerns.get(cause.node) if cause and cause.fault.counted else None
    if cause and concern and concern.standing is Standing.SUSPECT and can_spare(view, view.job, cause.node):
        return replace(cause, fault=Fault.LOSS, detail=f"{cause.detail}, and {concern.account}")
    return cause


def _reached(job: Job, restore: Checkpoint, survivors: list[AgentRecord]) -> int | None:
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


def _hold(
    view: View, job: Job, obstacle: Pending | Short | Lost, exit_code: ExitCode = ExitCode.INFRASTRUCTURE
) -> Decision | None:
    timeout = job.spec.join_timeout
    after = f" (after {job.cause})" if job.cause else ""
    if isinstance(obstacle, Lost) or view.waited >= timeout:
        waited = "" if isinstance(obstacle, Lost) else f"gave up waiting after {timeout:g} s: "
        evidence = view.no_news() if isinstance(obstacle, Lost) else list(map(view.evidence, job.members))
        return conclude(view, job, exit_code, waited + obstacle.reason + after, evidence)
    waiting = replace(job, phase=Phase.WAITING, reason=obstacle.reason)
    if isinstance(obstacle, Short) and waiting != view.job:
        delay = len(view.agents) / _REASONS_PER_SECOND if view.job.phase is Phase.WAITING else 0.0
        return with_fields(rewrite(view, waiting, f"Waiting: {obstacle.reason}"), delay=delay)
    return None


def _choose_checkpoint(
    view: View, answered: dict[str, AgentRecord]
) -> tuple[Checkpoint, tuple[Source, ...]] | Pending | Short | Lost:
    """The newest sealed checkpoint that can be had (rule 5), or else the cold tier or the start (rule 4)."""
    if not view.seals:
        return START, ()
    holders = view.job.holders
    for seal in view.seals:
        if sources := sources_of(seal, answered.values()):
            return seal.checkpoint, sources
        unheard = [node for node in view.live if node not in answered]
        unheard += [peer.node for peer in holders if view.liveness(peer) is Liveness.IN_DOUBT]
        if unheard:
            return Pending(f"{unheard[0]} has not said which shards it holds")
    missing = describe_missing(view.seals[0], answered.values())
    if silent := [peer.node for peer in holders if view.liveness(peer) is Liveness.SILENT]:
        return Short(f"{missing}; silent {names(silent)} may return with it")
    if view.job.spec.cold_every is not None:
        return START, ()
    return Lost(f"the checkpoint is lost: {missing}; a higher --replicas survives more at once")


def _still_silent(view: View) -> tuple[Peer, ...]:
    """Who may hold the newest checkpoint and has not been heard from. A new seal clears the list."""
    job = view.job
    superseded = view.seals and view.seals[0].checkpoint.epoch == job.epoch
    holders = (*job.members, *job.keepers) if superseded else job.holders
    return tuple(peer for peer in holders if view.seals and view.liveness(peer) in (Liveness.SILENT, Liveness.IN_DOUBT))


def sources_of(seal: Seal, agents: Iterable[AgentRecord]) -> tuple[Source, ...] | None:
    """Who has the checkpoint's shards, or None unless together they have just what was sealed (rules 4 and 5)."""
    sources = []
    checksums: dict[int, str] = {}
    for agent in agents:
        for holding in agent.holdings:
            if holding.checkpoint == seal.checkpoint:
                sources.append(Source(agent.peer, tuple(sorted(holding.checksums))))
                checksums |= holding.checksums
    return tuple(sources) if manifest_hash(checksums) == seal.manifest else None


def describe_missing(seal: Seal, agents: Iterable[AgentRecord]) -> str:
    """Say which shards of a sealed checkpoint the agents lack."""
    holdings = (holding for agent in agents for holding in agent.holdings)
    held = {rank for holding in holdings if holding.checkpoint == seal.checkpoint for rank in holding.checksums}
    missing = [rank for rank in range(seal.ranks) if rank not in held]
    checkpoint = f"the checkpoint of step {seal.checkpoint.step}"
    if not missing:
        return f"the shards of {checkpoint} do not match its seal"
    ranks = ", ".join(map(str, missing[:8])) + (f" and {len(missing) - 8} more" if len(missing) > 8 else "")
    return f"no live node has a good copy of {checkpoint} for rank {ranks}"

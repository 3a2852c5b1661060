"""The transactions that an agent makes for itself: to join, to report, to accuse, to answer and to seal."""

from collections.abc import Mapping

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.amendment import publish
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    Checkpoint,
    Job,
    Peer,
    Phase,
    Seal,
    Spec,
    encode,
    manifest_hash,
)
from phalanx_train.protocol.view import Seen
from phalanx_train.store.types import Delete, Put, Span, Txn, absent, unchanged


def new_run(previous: Job | None, spec: Spec, key: str, founder: str, fingerprint: str = "") -> Job:
    """The record of a launch that found no live agent. Epochs go on rising (rule 10)."""
    run, epoch = (previous.run + 1, previous.epoch) if previous else (1, 0)
    return Job(run=run, key=key, spec=spec, epoch=epoch, engines=(founder,), fingerprint=fingerprint)


def verdict_stands(previous: Job, spec: Spec) -> bool:
    """Whether a new agent takes the last run's verdict, and starts no new run (rule 10).

    In a JobSet the verdict outlives the pods, unless it is one that another try may mend.
    """
    same_launch = bool(spec.launch) and previous.spec.launch == spec.launch
    return same_launch and previous.phase.final and previous.exit_code is not ExitCode.INFRASTRUCTURE


def found(keys: Keys, previous: Seen[Job] | None, job: Job, founder: AgentRecord, lease: int) -> Txn:
    """Start `job` and register its first agent, unless any other agent has come first."""
    return Txn(
        (unchanged(keys.job, previous.revision if previous else 0), absent(keys.agents)),
        (
            *publish(keys, None, job),
            Put(keys.agent(founder.peer.node), encode(founder), lease),
            Delete(keys.seals),
            Delete(keys.accusations),
            Delete(Span(keys.claim)),
        ),
    )


def disagreement(job: Spec, mine: Spec) -> str | None:
    """The first setting on which a latecomer differs from the job, with both values."""

    def settings(spec: Spec) -> dict[str, object]:
        return {
            "the Phalanx version": spec.version,
            "--nnodes": f"{spec.min_nodes}:{spec.max_nodes}",
            "--tp": spec.tp,
            "--pp": spec.pp,
            "--nproc-per-node": spec.workers,
            "--replicas": spec.replicas,
            "--snapshot-every": spec.snapshot_every or "auto",
            "--max-restarts": "not set" if spec.max_restarts is None else spec.max_restarts,
            "--lease-ttl": spec.lease_ttl,
            "--cold-dir": "not set" if spec.cold_every is None else "set",
            "--cold-every": spec.cold_every,
            "--hang-timeout": "not set" if spec.hang_timeout is None else spec.hang_timeout,
            "--replace-stragglers": "set" if spec.replace_stragglers else "not set",
        }

    theirs = settings(job)
    for name, value in settings(mine).items():
        if value != theirs[name]:
            return f"{name} is {value} here, but {theirs[name]} in the job"
    return None


def report(keys: Keys, agent: AgentRecord, revision: int, lease: int) -> Txn:
    """Write an agent's record over the one at `revision`, so that a late write cannot undo a newer one."""
    key = keys.agent(agent.peer.node)
    return Txn((unchanged(key, revision),), (Put(key, encode(agent), lease),))


def accuse(keys: Keys, accused: Peer, accusation: Accusation) -> Txn:
    """Say that a peer is dead (rule 9). Only the first accusation counts, so a second does not restart its clock."""
    key = keys.accusation(accused.incarnation)
    return Txn((absent(Span(key)),), (Put(key, encode(accusation)),))


def answer(keys: Keys, accused: Peer) -> Txn:
    """Delete the accusation against an agent, which shows that it is alive (rule 9)."""
    return Txn((), (Delete(Span(keys.accusation(accused.incarnation))),))


def seal(
    keys: Keys,
    job: Seen[Job],
    checkpoint: Checkpoint,
    checksums: Mapping[int, str],
    previous: Checkpoint,
    largest: int = 0,
) -> Txn | None:
    """Seal a checkpoint whose shards are all acknowledged, or None if its epoch is not the one that runs.

    The guard on the job's record is the fence. Seals older than `previous` are deleted, and the other
    guard keeps an attempt that was long under way from bringing one of them back.
    """
    if (job.record.epoch, job.record.phase) != (checkpoint.epoch, Phase.RUN):
        return None
    key = keys.seal(checkpoint)
    record = Seal(checkpoint=checkpoint, ranks=len(checksums), manifest=manifest_hash(checksums), largest=largest)
    return Txn(
        (unchanged(keys.job, job.revision), absent(Span(key, keys.seals.end))),
        (Put(key, encode(record)), Delete(keys.seals_before(previous))),
    )

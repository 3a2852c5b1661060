"""Fills a vault with the shards of the checkpoint that an epoch restores."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable

from phalanx_train.checkpoint.transfer import ShardClient, verified
from phalanx_train.checkpoint.vault import Slot, Vault
from phalanx_train.planner.placement import replica_holders
from phalanx_train.protocol.records import Fault, Job, Peer
from phalanx_train.protocol.succession import tree_of
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

RETRY_INTERVAL = 0.05


class CheckpointError(Exception):
    """Checkpointing cannot go on in this epoch. `fault` is what the agent then proposes.

    `spoilt` names a cold checkpoint that has turned out to be damaged.
    """

    def __init__(self, fault: Fault, detail: str, spoilt: str = "") -> None:
        super().__init__(detail)
        self.spoilt = spoilt
        self.fault = fault


def holders_of(job: Job, owner: int) -> list[Peer]:
    """The other nodes that hold a copy of the shards of the job's `owner`-th member."""
    return _holders((*job.members, *job.keepers), job.spec.replicas)[owner]


def replicated_ranks(job: Job, holder: Peer) -> list[int]:
    """The other nodes' ranks of which `holder` keeps a copy."""
    holders = _holders((*job.members, *job.keepers), job.spec.replicas)
    return [
        rank for member, its in zip(job.members, holders, strict=False) if holder in its for rank in job.ranks(member)
    ]


def inherited_ranks(job: Job, holder: Peer) -> list[int]:
    """The shards of the checkpoint to restore that `holder` is to have, its own first.

    At another world size they go to the new ranks in turn, and copied as those ranks' own will be.
    """
    ranks = [*(job.ranks(holder) if holder in job.members else ()), *replicated_ranks(job, holder)]
    saved, world_size = job.saved_ranks, job.world_size
    return [shard for rank in ranks for shard in range(rank, saved, world_size)]


def peers_to_ask(job: Job, me: Peer, rank: int) -> list[Peer]:
    """The peers to ask for a saved rank's shard, with unreachable nodes last.

    They are those that had it at Commit, and then the member that inherits it, since a node that has handed over may
    have gone.
    """
    peers = [source.peer for source in job.sources if rank in source.ranks]
    if job.saved_ranks != job.world_size:
        owners = [member for member in job.members for _ in range(member.workers)]
        peers.append(owners[rank % len(owners)])
    unreachable = job.unreachable
    return sorted((peer for peer in dict.fromkeys(peers) if peer != me), key=lambda peer: peer.node in unreachable)


@functools.lru_cache(2)
def _holders(peers: tuple[Peer, ...], copies: int) -> list[list[Peer]]:
    tree = tree_of(peers)
    paths = [tree.home[peer.node].path for peer in peers]
    return [[peers[index] for index in holders] for holders in replica_holders(paths, copies)]


async def get_shards(
    vault: Vault, notifier: Notifier, job: Job, me: Peer, get: Callable[[int], Awaitable[object]]
) -> None:
    """Call `get` for each of a member's shards: its own first, since workers wait for them; then the replicas (rule 5).

    Checksumming a replica would take CPU time from the fetches that this node is serving, for which other nodes'
    workers wait. So those go first, for a lease's time at most, since a peer may have frozen.
    """
    own, deadline = job.ranks(me), time.monotonic() + job.spec.lease_ttl
    for rank in inherited_ranks(job, me):
        if rank % job.world_size not in own and vault.find(rank, job.restore):
            await notifier.until(lambda: not vault.serving, max(deadline - time.monotonic(), 0))
        await get(rank)


async def obtain(vault: Vault, client: ShardClient, job: Job, me: Peer, rank: int) -> Slot:
    """A good copy of one shard: ours, or else that of the first peer that has one."""
    async with client.fetch_locks[rank]:  # a second fetch would take the first one's slot
        return await _obtain(vault, client, job, me, rank)


async def _obtain(vault: Vault, client: ShardClient, job: Job, me: Peer, rank: int) -> Slot:
    if slot := await verified(vault, rank, job.restore):
        return slot
    shard = f"rank {rank}'s shard of step {job.restore.step}"
    peers = peers_to_ask(job, me, rank)
    # A holder that has died is found by planning again. If that did not help, it is the link that is broken.
    replanned = job.cause is not None and job.cause.fault is Fault.RETRY
    deadline = time.monotonic() + (job.spec.join_timeout if replanned else job.spec.lease_ttl)
    while True:
        # The deadline is tested only between rounds, since one silent holder can take all of the time to fail.
        errors: dict[Peer, OSError] = {}
        for peer in peers:
            began = time.monotonic()
            try:
                if slot := await client.fetch(peer, job.epoch, rank, job.restore):
                    log.debug("has fetched %s from %s in %.3f s", shard, peer.node, time.monotonic() - began)
                    return slot
            except OSError as error:
                errors[peer] = error
        if not errors:
            raise CheckpointError(Fault.RETRY, f"no good copy of {shard} could be had")
        if time.monotonic() > deadline:
            tried = " or ".join(f"{peer.node} ({error!r})" for peer, error in errors.items())
            raise CheckpointError(Fault.CUT_OFF if replanned else Fault.RETRY, f"cannot fetch {shard} from {tried}")
        peers = list(errors)
        await asyncio.sleep(RETRY_INTERVAL)

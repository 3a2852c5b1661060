"""Each of the four fences, with live peers and a stale token. `make mutants` removes each and sees its test fail."""

import contextlib

import pytest

from phalanx_train import StaleEpochError
from phalanx_train.checkpoint.transfer import ShardClient
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.net.peers import Pool
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.records import START, Checkpoint, Phase
from phalanx_train.protocol.view import Seen
from phalanx_train.store.endpoint import Endpoint
from tests.conftest import checked_job
from tests.harness.history import changes_of
from tests.harness.machine import TIMEOUT, free_ports
from tests.specs.trace import History


def test_a_worker_of_an_old_epoch_cannot_join_the_new_epochs_group(job):
    zombie = job.points.hold("start", epoch=1, rank=1)
    rightful = job.points.hold("start", epoch=2, rank=1)
    ports = free_ports(12)
    job.conf = f"worker_ports={ports[0]}-{ports[-1]}"
    job.configure("count.py", 2, nnodes=2, lease_ttl=3, no_warm_start=True, no_fence=True)
    a, b, c = job.gang("ab", spares="c")
    zombie.reached()
    b.freeze(whole=False)
    rightful.reached()
    job.points.wait("start", epoch=2, rank=0)

    zombie.release("hurry")  # while the new rank 0 waits for a rank 1
    assert not job.points.wait("formed", epoch=1, rank=1)[0].succeeded
    rightful.release()
    b.kill()
    assert (a.exit_code(), c.exit_code()) == (0, 0)
    assert {point.epoch for point in job.points.seen("finished")} == {2}


@pytest.mark.parametrize(
    ("flags", "outcome"), [({}, "StaleEpochError"), ({"no_fence": True}, "ran")], ids=["on", "off"]
)
def test_every_collective_of_an_old_epoch_raises(job, flags, outcome):
    bystander = job.points.hold("bystander")
    job.configure("outlive.py", nproc_per_node=3, max_restarts=1, **flags)
    node = job.start("a")
    before = job.points.wait("before", 2)
    bystander.release()

    assert node.exit_code() == 0
    assert [point.outcomes for point in before] == [dict.fromkeys(before[0].outcomes, "ran")] * 2
    assert [point.outcomes for point in job.points.seen("after")] == [dict.fromkeys(before[0].outcomes, outcome)] * 2


@pytest.fixture(scope="module", params=["embedded", "etcd"])
def second_epoch(request, etcd, histories, tmp_path_factory):
    """A live job that stands still in its second epoch, and the view that a zombie of the first would have."""
    endpoint = etcd.endpoint if request.param == "etcd" else None
    with checked_job(tmp_path_factory.mktemp("fences") / "job", endpoint) as job:
        first, second = job.points.hold("step", epoch=1, step=3), job.points.hold("step", epoch=2, step=3)
        job.configure("count.py", 4, nnodes=2, snapshot_every=1, no_warm_start=True)
        nodes = job.gang("ab")
        first.reached(2)
        old = job.sealed(2)
        job.kill_worker(first)
        second.reached(2)
        job.until(lambda view: view.job.phase is Phase.RUN, "the second epoch to run")
        yield job, old
        second.release()
        assert [node.exit_code() for node in nodes] == [0, 0]
    if endpoint:
        histories["second_epoch"] = History(changes_of([job]))


async def test_a_vault_takes_no_shard_with_an_old_token(second_epoch):
    job, old = second_epoch
    vault = Vault()
    slot = vault.reserve(1, 0, Checkpoint(1, 3), 4096)
    vault.fill(1, slot, await slot.buffer.checksum())
    with contextlib.closing(Pool(job.vault_key(old))) as pool:
        shard_client, peer = ShardClient(vault, pool), old.job.members[1]
        with pytest.raises(StaleEpochError):
            await shard_client.put(peer, slot)
        assert await shard_client.fetch(peer, 2, 0, slot.checkpoint) is None


async def test_a_vault_gives_no_shard_for_an_old_token(second_epoch):
    job, old = second_epoch
    with contextlib.closing(Pool(job.vault_key(old))) as pool:
        shard_client, peer, sealed = ShardClient(Vault(), pool), old.job.members[1], old.seals[0].checkpoint
        with pytest.raises(StaleEpochError):
            await shard_client.fetch(peer, 1, 0, sealed)
        assert await shard_client.fetch(peer, 2, 0, sealed)


async def test_a_vault_serves_nobody_without_the_jobs_key(second_epoch):
    _, old = second_epoch
    with contextlib.closing(Pool("a guess")) as pool, pytest.raises(ConnectionError):
        await ShardClient(Vault(), pool).fetch(old.job.members[1], 2, 0, old.seals[0].checkpoint)


async def test_the_store_takes_no_seal_with_an_old_token(second_epoch):
    job, old = second_epoch
    seal = actions.seal(old.keys, Seen(old.job, old.revision), Checkpoint(1, 3), {0: "x", 1: "y"}, START)
    store = Endpoint.parse(job.endpoint).client(TIMEOUT)
    try:
        before = await store.read(old.keys.seals)
        assert await store.transact(seal) is None
        assert (await store.read(old.keys.seals)).entries == before.entries
    finally:
        await store.close()

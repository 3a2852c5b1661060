"""The planner within the protocol, and a gang of the largest size on a real etcd."""

import hashlib

import pytest

from phalanx_train.checkpoint.fetch import holders_of
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import (
    AgentRecord,
    Checkpoint,
    Holding,
    Job,
    Peer,
    Phase,
    Seal,
    Spec,
    encode,
    manifest_hash,
)
from phalanx_train.protocol.view import RecordCache
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import MAX_OPERATIONS, Delete, Put, Span, Txn
from tests.harness.machine import TIMEOUT
from tests.protocol.stage import Stage, running


def test_the_first_placement_waits_for_a_quiet_second_so_that_the_best_nodes_win():
    stage = Stage("ax", racks={"a": "1", "x": "2", "b": "1"})
    stage.wait(0.9)
    stage.join("b")
    stage.wait(0.9)
    stage.run()
    assert stage.job.phase is Phase.WAITING
    stage.wait(0.2)
    stage.run()
    assert (stage.gang, stage.job.placed) == ("ab", "in 1, by the narrowest domain that had room")


def test_replicas_and_keepers_go_to_another_rack():
    racks = {"a": "1", "b": "1", "c": "2", "d": "2"}
    for size, holders in ((4, "cdab"), (1, "c")):
        stage = Stage("abcd", size, racks=racks)
        stage.wait(1)
        stage.run()
        assert "".join(holders_of(stage.job, index)[0].node for index in range(size)) == holders


def test_replicas_leave_their_nvlink_domain_where_each_host_has_a_label_of_its_own():
    members = tuple(
        Peer(f"n{i}", "", "", 1, 1, path=("block", f"host{7 * i % 32}"), nvlink="ab"[i < 18]) for i in range(32)
    )
    job = Job(run=1, key="", spec=Spec("0", 32, 32), epoch=1, members=members)
    assert sum(holders_of(job, i)[0].nvlink != member.nvlink for i, member in enumerate(members)) == 2 * 14


def test_a_job_that_has_moved_waits_for_the_silent_node_that_it_left_with_its_checkpoint():
    stage = Stage("abxy", racks={"a": "1", "b": "1", "x": "2", "y": "2"})
    stage.wait(1)
    stage.run()
    stage.checkpoint(5, ["ab", "ab"])
    stage.kill("b")
    stage.run(until="Run")
    assert (stage.gang, stage.job.moved) == ("xy", True)
    stage.expire("a")
    stage.crash("x")
    stage.say("x", stateful=True)
    stage.run()
    assert stage.job.phase is Phase.WAITING and "silent a may return" in stage.job.reason


@pytest.mark.slow
async def test_commits_for_16384_gpus_go_through_a_stock_etcd(etcd):
    """4,096 nodes of four GPUs and one spare, with names and labels as long as a cloud's. The test plays the agents."""
    keys, size, sealed = Keys("largest"), 4096, Checkpoint(1, 10)

    def label(*what):
        return hashlib.md5(repr(what).encode()).hexdigest()

    def peer(i):
        path = label("block", i // 288), label("subblock", i // 18), label("host", i)
        return Peer(
            f"gke-a4x-pool-{label(i)}", label("life", i)[:16], "10.0.0.1", 1, 4, True, "default", path, label(i // 18)
        )

    async def put(records):
        puts = [Put(key, encode(record)) for key, record in records]
        for first in range(0, len(puts), MAX_OPERATIONS):
            assert await store.transact(Txn((), tuple(puts[first : first + MAX_OPERATIONS])))

    async def advance(now):
        while True:
            await mirror.refresh()
            decision = decide(record_cache.view(now))
            assert await store.transact(decision.txn), decision.says
            if decision.says.startswith("Commit"):
                await mirror.refresh()
                return record_cache.job.record

    store, record_cache, peers = (
        Endpoint.parse(etcd.endpoint).client(TIMEOUT),
        RecordCache(keys),
        list(map(peer, range(size + 1))),
    )
    mirror = Mirror(store, Span.prefix("/phalanx/"), lambda changes: record_cache.apply(changes, 0))
    try:
        await put([(keys.job, actions.new_run(None, Spec("0", size, size), "key", "none"))])
        await put((keys.agent(each.node), AgentRecord(run=1, peer=each, stopped=0)) for each in peers)
        first = await advance(2)
        assert first.world_size == 16_384

        checksums = {rank: label(rank)[:16] for rank in range(first.world_size)}
        held = [{rank % 16_384: checksums[rank % 16_384] for rank in range(4 * i, 4 * i + 8)} for i in range(size)]
        holdings = {member: (Holding(sealed, each),) for member, each in zip(first.members, held, strict=True)}
        await put([(keys.seal(sealed), Seal(checkpoint=sealed, ranks=16_384, manifest=manifest_hash(checksums)))])
        await put(
            (keys.agent(p.node), AgentRecord(run=1, peer=p, stopped=1, holdings=holdings.get(p, ()))) for p in peers
        )
        await store.transact(Txn((), (Delete(Span(keys.agent(first.members[7].node))),)))
        second = await advance(3)
        assert (second.epoch, second.restore, len(second.sources)) == (2, sealed, size - 1)
        assert [i for i in range(size) if first.members[i] != second.members[i]] == [7]
    finally:
        await store.transact(Txn((), (Delete(keys.everything), Delete(Span(keys.claim)))))
        await store.close()


def test_a_gang_that_moves_whole_grows_onto_the_survivors_that_it_left_in_the_same_epoch():
    stage = running("ab", size=3, least=2, racks={"a": "1", "b": "1", "x": "2", "y": "2"})
    stage.join("x")
    stage.join("y")
    stage.kill("a")
    stage.run()
    assert (stage.gang, stage.job.epoch, stage.job.moved) == ("xyb", 2, True)

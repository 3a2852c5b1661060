"""Shards that take several connections, between real agent ports on loopback. Parts are made small."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import threading
import weakref
from types import SimpleNamespace

import psutil
import pytest
import xxhash
from msgspec.structs import replace

from phalanx_train.checkpoint import transfer
from phalanx_train.checkpoint.fetch import get_shards
from phalanx_train.checkpoint.messages import REPLY, Attach, FetchHeader, FetchShard, PutShard
from phalanx_train.checkpoint.transfer import ShardClient, VaultService, fenced
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.errors import StaleEpochError, UsageError
from phalanx_train.net import replica_network, streams
from phalanx_train.net.address import Address, listen, port_of
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.net.replica_network import ReplicaNetwork, best_address
from phalanx_train.protocol.records import START, Checkpoint, Job, Peer, Source, Spec
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.aio import Notifier, Tasks
from tests.harness.machine import TIMEOUT

KEY, STEP, PART = "key", Checkpoint(1, 5), 1 << 16
SIZE = 40 * PART + 7


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(streams, "PART", PART)
    monkeypatch.setattr(streams, "_BYTES_A_STREAM", 4 * PART)
    monkeypatch.setattr(streams, "_cores", lambda: 4)


@pytest.fixture
async def pair():
    """Our vault and its client, and a peer's vault behind its port."""
    errors, listener, ours, theirs, notifier = [], listen("127.0.0.1", 0), Vault(), Vault(), Notifier()
    tasks, service, attached = Tasks(errors.append), VaultService(theirs, notifier), []

    async def attach(connection, request):
        attached.append(connection.socket.getpeername()[0])
        await service.attach(connection, request)

    server = PeerServer(listener, "life", tasks)
    server.set_key(KEY)
    handlers = {PutShard: service.put, FetchShard: service.fetch, FetchHeader: service.fetch_header, Attach: attach}
    for request, handler in handlers.items():
        server.route(request, fenced(handler))
    for vault in (ours, theirs):
        vault.begin(1, START)
    peer = Peer("node", "life", "127.0.0.1", port_of(listener), 1)
    with contextlib.closing(Pool(KEY)) as pool:
        parts = {"ours": ours, "theirs": theirs, "notifier": notifier, "server": server, "attached": attached}
        yield SimpleNamespace(**parts, peer=peer, pool=pool, shard_client=ShardClient(ours, pool))
    await tasks.close()
    assert not errors


def store(vault, size=SIZE, rank=0):
    slot = vault.reserve(1, rank, STEP, size)
    slot.buffer.view[:] = os.urandom(size)
    vault.fill(1, slot, xxhash.xxh3_64_hexdigest(slot.buffer.view))
    return slot


async def until(condition):
    """For a change that notifies nobody."""
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (PART, 1), (PART + 1, 1), (8 * PART, 2), (SIZE, 4)])
async def test_a_shard_goes_and_comes_whole_over_as_many_connections_as_its_size_is_worth(pair, size, count):
    sent, held = store(pair.ours, size), store(pair.theirs, size, rank=1)
    pair.ours.prefaulted.append(Buffer(2 * size))
    await pair.shard_client.put(pair.peer, sent)
    fetched = await pair.shard_client.fetch(pair.peer, 1, 1, STEP)
    assert pair.theirs.find(0, STEP).buffer.view == sent.buffer.view
    assert os.pread(fetched.buffer.fd, 2 * size, 0) == held.buffer.view
    assert len(pair.attached) == 2 * (count - 1)


async def test_a_small_shard_takes_no_thread(pair, monkeypatch):
    monkeypatch.setattr(streams, "_threads", None)
    await pair.shard_client.put(pair.peer, store(pair.ours, PART))
    assert pair.theirs.find(0, STEP)


async def test_a_header_of_many_parts_is_fetched(pair):
    view = store(pair.theirs).buffer.view
    view[:8] = (3 * PART).to_bytes(8, "little")
    assert (await pair.shard_client.fetch_header(pair.peer, 1, 0, STEP)).view == view[: 8 + 3 * PART]


async def test_more_transfers_than_threads_all_end_and_leave_no_connection_but_the_pools(pair):
    ranks, me = range(streams.MAX_THREADS), psutil.Process()
    before = {connection.fd for connection in me.net_connections()}
    await asyncio.gather(*(pair.shard_client.put(pair.peer, store(pair.ours, rank=rank)) for rank in ranks))
    assert pair.theirs.holdings() == pair.ours.holdings()
    assert sum(thread.name.startswith("phalanx-stream") for thread in threading.enumerate()) <= streams.MAX_THREADS
    pair.pool.close()
    await until(lambda: {connection.fd for connection in me.net_connections()} <= before)


@pytest.mark.parametrize("place", [0, 3 * PART + 1, SIZE - 1])
async def test_a_flipped_bit_in_any_stream_is_refused_and_its_holder_drops_it(pair, place):
    sent, held = store(pair.ours), store(pair.theirs, rank=1)
    for slot in (sent, held):
        slot.buffer.view[place] ^= 1
    with pytest.raises(ConnectionError):
        await pair.shard_client.put(pair.peer, sent)
    assert await pair.shard_client.fetch(pair.peer, 1, 1, STEP) is None
    assert (pair.ours.nbytes, pair.theirs.nbytes) == (SIZE, 0)


async def test_every_part_but_the_first_waits_for_the_pacer(pair):
    go, paced = asyncio.Event(), []

    async def pace(size):
        paced.append(size)
        await go.wait()

    putting = asyncio.create_task(pair.shard_client.put(pair.peer, store(pair.ours), pace))
    await until(lambda: len(paced) == 4 and pair.theirs.resident >= PART)
    assert pair.theirs.resident == PART
    go.set()
    await putting
    assert sum(paced) == SIZE - SIZE % PART


@pytest.mark.parametrize("end", ["fence", "cancel", "stall"])
async def test_a_transfer_that_ends_halfway_stores_nothing_and_frees_its_buffer_at_once(pair, monkeypatch, end):
    """At once: with no help from the garbage collector, which an agent may not run for hours."""
    go, slot = asyncio.Event(), store(pair.ours)
    if end == "stall":
        monkeypatch.setattr(streams, "STALL_TIMEOUT", 0.5)
    putting = asyncio.create_task(pair.shard_client.put(pair.peer, slot, lambda _: go.wait()))
    await until(lambda: pair.theirs.resident >= PART)
    mapping = weakref.ref(pair.theirs._all()[0].buffer.view.obj)
    gc.disable()
    try:
        if end == "fence":
            pair.theirs.fence(1)
            pair.notifier.notify()
        elif end == "cancel":
            putting.cancel()
        await until(lambda: mapping() is None)
    finally:
        gc.enable()
    go.set()
    with pytest.raises(asyncio.CancelledError if end == "cancel" else ConnectionError):
        await putting
    assert not pair.theirs.nbytes
    with pytest.raises(StaleEpochError) if end == "fence" else contextlib.nullcontext():
        await pair.shard_client.put(pair.peer, slot)
    assert bool(pair.theirs.find(0, STEP)) == (end != "fence")


async def test_a_silent_peer_is_given_up_long_before_the_time_that_a_large_shard_is_allowed(pair, monkeypatch):
    monkeypatch.setattr(transfer, "_TIMEOUT", 0.1)
    monkeypatch.setattr(transfer, "_SLOWEST_RATE", 1)
    pair.server.route(PutShard, lambda *_: asyncio.Event().wait())
    putting = asyncio.create_task(pair.shard_client.put(pair.peer, store(pair.ours)))
    await until(putting.done)
    assert isinstance(putting.exception(), TimeoutError)


async def test_a_failed_transfer_does_not_keep_the_senders_buffer(pair):
    slot = store(pair.ours)
    mapping = weakref.ref(slot.buffer.view.obj)

    async def fence(_):
        pair.theirs.fence(1)
        pair.notifier.notify()
        await asyncio.sleep(0.005)

    gc.disable()
    try:
        with contextlib.suppress(ConnectionError):
            await pair.notifier.unless(lambda: False, pair.shard_client.put(pair.peer, slot, fence))
        assert not pair.theirs.nbytes
        pair.ours.discard(slot)
        del slot
        await until(lambda: mapping() is None)
    finally:
        gc.enable()


async def test_a_cancelled_receiver_ends_only_once_its_thread_has_let_go_of_the_buffer():
    entered, may_leave, view = threading.Event(), threading.Event(), memoryview(bytearray(2 * PART))

    def consume(_):
        entered.set()
        may_leave.wait(TIMEOUT)

    with (
        listen("127.0.0.1", 0) as listener,
        contextlib.closing(Connection(socket.create_connection(listener.getsockname()))) as sender,
        contextlib.closing(Connection(listener.accept()[0])) as receiver,
    ):
        receiving = asyncio.create_task(streams.receive([receiver], view, consume))
        await sender.send_bytes(b"x" * (PART + 100))
        await until(entered.is_set)
        for _ in range(20):
            receiving.cancel()
            await asyncio.sleep(0)
        assert not receiving.done()
        may_leave.set()
        with pytest.raises(asyncio.CancelledError):
            await receiving
    assert view[PART:] == bytes(PART)


async def test_a_receiver_that_has_waited_for_a_batch_hears_of_a_single_byte_afterwards(monkeypatch):
    monkeypatch.setattr(streams, "_LINGER", TIMEOUT)
    monkeypatch.setattr(streams, "_TURN", TIMEOUT)
    with (
        listen("127.0.0.1", 0) as listener,
        contextlib.closing(Connection(socket.create_connection(listener.getsockname()))) as sender,
        contextlib.closing(Connection(listener.accept()[0])) as receiver,
    ):

        def awaited():
            return receiver.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)

        receiving = asyncio.create_task(streams.receive([receiver], memoryview(bytearray(PART + 100)), lambda _: None))
        await sender.send_bytes(bytes(PART + 30))
        await until(lambda: awaited() == 70)  # no more than is still to come
        await sender.send_bytes(bytes(70))
        await receiving
        assert awaited() == 1


@pytest.mark.parametrize("fetcher", ["ends", "freezes"])
async def test_a_holder_checks_its_own_shard_at_once_and_its_replica_after_the_fetch_that_it_serves(pair, fetcher):
    store(pair.theirs), store(pair.theirs, rank=1)
    members, checked = (pair.peer, Peer("spare", "spare", "127.0.0.1", 0, 1)), []
    spec = Spec("0", 2, 2, lease_ttl=1 if fetcher == "freezes" else 2 * TIMEOUT)
    job = Job(run=1, key=KEY, spec=spec, epoch=2, members=members, restore=STEP, sources=(Source(pair.peer, (0, 1)),))

    async def check(rank):
        checked.append((rank, pair.theirs.serving))

    address = Address(pair.peer.host, pair.peer.port)
    async with asyncio.timeout(TIMEOUT), pair.pool.connection(address, "life") as first:
        await first.send(FetchShard(1, STEP, 1))
        wanted = (await first.receive(REPLY)).streams
        getting = asyncio.create_task(get_shards(pair.theirs, pair.notifier, job, pair.peer, check))
        await until(lambda: checked)
        if fetcher == "ends":
            route = transfer.Route(address)
            async with pair.shard_client._streams(route, pair.peer, first, wanted) as connections:
                await streams.receive(connections, memoryview(bytearray(SIZE)), lambda _: None)
        await getting
    assert checked == [(0, 1), (1, int(fetcher == "freezes"))]


@pytest.mark.parametrize(("ticket", "stream"), [(99, 1), (1, 0), (1, -1), (1, 4)])
async def test_a_connection_that_belongs_to_no_transfer_is_closed(pair, ticket, stream):
    store(pair.theirs)
    address = Address(pair.peer.host, pair.peer.port)
    async with asyncio.timeout(TIMEOUT), pair.pool.connection(address, "life") as first:
        await first.send(FetchShard(1, STEP, 0))
        assert (await first.receive(REPLY)).streams.ticket == 1
        with contextlib.closing(await pair.pool.dial(address, "life")) as stray:
            await stray.send(Attach(ticket, stream))
            with pytest.raises(ConnectionResetError):
                await stray.receive_into(memoryview(bytearray(1)))


async def test_a_peer_is_tried_again_on_the_replica_network_after_pauses_that_grow(pair, monkeypatch, caplog):
    now, failures = [0.0], []
    monkeypatch.setattr(replica_network, "time", SimpleNamespace(monotonic=lambda: now[0]))
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(logging.getLogger("phalanx_train"), "propagate", True)
    store(pair.theirs)
    shard_client = ShardClient(pair.ours, pair.pool, failures.append, ReplicaNetwork("fast", "127.0.0.3"))

    async def source_after(pauses):
        now[0] += pauses * replica_network.FIRST_PAUSE
        assert await shard_client.fetch(peer, 1, 0, STEP)
        return pair.attached[-1]

    with socket.socket() as second:
        second.bind(("127.0.0.2", 0))
        peer = replace(pair.peer, replica_address=second.getsockname())
        assert [await source_after(pauses) for pauses in (0, 1)] == ["127.0.0.1"] * 2
        second.listen()
        pair.server.listen(second.dup())
        assert [await source_after(pauses) for pauses in (1, 1)] == ["127.0.0.1", "127.0.0.3"]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"] and not failures


async def test_a_peer_that_answers_only_on_the_replica_network_gives_its_shard(pair):
    store(pair.theirs)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        peer = replace(pair.peer, port=port_of(refusing), replica_address=(pair.peer.host, pair.peer.port))
        assert await ShardClient(pair.ours, pair.pool, network=ReplicaNetwork("fast", "127.0.0.3")).fetch(
            peer, 1, 0, STEP
        )
        with pytest.raises(ConnectionError):  # a node that names no interface keeps to the agents' own network
            await pair.shard_client.fetch(peer, 1, 0, STEP)


def test_an_unknown_interface_is_refused_and_so_is_loopback_in_a_job_that_is_not_on_it():
    with pytest.raises(UsageError, match=r"nowhere is not an interface of this machine; .* lo \(127.0.0.1\)"):
        ReplicaNetwork.on("nowhere")
    ReplicaNetwork.on("lo").check_beside("localhost")
    with pytest.raises(UsageError, match="lo is loopback"):
        ReplicaNetwork.on("lo").check_beside("192.0.2.1")


@pytest.mark.parametrize(
    ("addresses", "best"),
    [
        (["fe80::1%ib0", "2001:db8::1", "192.0.2.7", "192.0.2.1"], "192.0.2.7"),
        (["169.254.0.1", "2001:db8::1"], "2001:db8::1"),
        (["fe80::1%ib0"], None),
    ],
)
def test_an_interfaces_address_is_one_that_peers_can_dial(addresses, best):
    assert best_address(addresses) == best

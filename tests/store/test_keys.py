"""Without the embedded store's secret or the job's key, nothing is read and nothing is written."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import msgspec
import pytest

from phalanx_train.checkpoint.messages import FetchShard, PutShard
from phalanx_train.checkpoint.transfer import ShardClient, VaultService
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.net.address import Address, listen, port_of
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerGoneError, PeerServer, Pool, dial
from phalanx_train.protocol.records import START, Checkpoint, Peer
from phalanx_train.store.types import Delete, Put, Span, StoreError, Txn
from phalanx_train.util.aio import Notifier, Tasks
from tests.harness.machine import TIMEOUT, free_port
from tests.store.conftest import embedded

KEY = "the job's key"
HELD, OFFERED = Checkpoint(1, 1), Checkpoint(1, 2)
ANY = msgspec.msgpack.Decoder(dict)


@pytest.mark.parametrize("offered", ["", "a guess"])
async def test_no_call_of_the_embedded_store_works_without_its_secret(connect, offered):
    async with embedded(secret="sesame") as address:
        owner, other = connect(address, secret="sesame"), connect(address, secret=offered)
        lease, everything = await owner.grant(60), Span.prefix("/")
        revision = await owner.transact(Txn((), (Put("/key", b"value", lease),)))
        before = await owner.read(everything)
        for call in (
            lambda: other.read(everything),
            lambda: anext(other.watch(everything, 0)),
            lambda: other.transact(Txn((), (Put("/new", b""), Delete(Span("/key"))))),
            lambda: other.grant(60),
            lambda: other.renew(lease),
            lambda: other.revoke(lease),
            lambda: other.compact(revision),
        ):
            with pytest.raises(StoreError, match="PHALANX_SECRET"):
                await call()
        assert await owner.read(everything) == before


def test_an_agent_without_the_secret_is_told_so_and_the_job_goes_on(job):
    job.configure("witness.py", nnodes=2, no_warm_start=True)
    host = job.start("a", "--rdzv-conf=is_host=1", PHALANX_SECRET="sesame")
    for secret in (None, "a guess"):
        assert "PHALANX_SECRET is missing, or is not" in job.start(
            "x", "--rdzv-conf=is_host=0", PHALANX_SECRET=secret
        ).says("error")
    guest = job.start("b", "--rdzv-conf=is_host=0", PHALANX_SECRET="sesame")
    assert (host.exit_code(), guest.exit_code()) == (0, 0)
    assert not any("sesame" in node.log for node in job.nodes)


async def vault_with(checkpoint):
    vault = Vault()
    vault.begin(1, START)
    slot = vault.reserve(1, 0, checkpoint, 4096)
    vault.fill(1, slot, await slot.buffer.checksum())
    return vault, slot


@pytest.fixture
async def served():
    """A vault that holds one shard, behind an agent's port."""
    errors, listener = [], listen("127.0.0.1", 0)
    tasks, (vault, _) = Tasks(errors.append), await vault_with(HELD)
    server, service = PeerServer(listener, "life", tasks), VaultService(vault, Notifier())
    server.set_key(KEY)
    server.route(PutShard, service.put)
    server.route(FetchShard, service.fetch)
    address = Address("127.0.0.1", port_of(listener))
    yield SimpleNamespace(vault=vault, address=address, peer=Peer("node", "life", *address, 1))
    await tasks.close()
    assert not errors


@contextlib.asynccontextmanager
async def raw(address):
    """A connection on which nothing has been proved."""
    with contextlib.closing(Connection(socket.create_connection(address))) as connection:
        async with asyncio.timeout(TIMEOUT):
            yield connection


class Proof(msgspec.Struct, tag="_Proof"):
    answer: bytes
    challenge: bytes = b""


class Greeting(msgspec.Struct, tag="_Greeting"):
    incarnation: str
    challenge: bytes


async def test_the_jobs_key_reads_and_writes_a_vault(served):
    vault, slot = await vault_with(OFFERED)
    with contextlib.closing(Pool(KEY)) as pool:
        assert await ShardClient(vault, pool).fetch(served.peer, 1, 0, HELD)
        await ShardClient(vault, pool).put(served.peer, slot)
    assert served.vault.find(0, OFFERED)


@pytest.mark.parametrize("opening", [(), (Proof(b""),), (Proof(bytes(32)),)], ids=["no proof", "empty", "wrong"])
async def test_a_caller_without_the_key_is_told_nothing_and_stores_nothing(served, opening):
    vault, slot = await vault_with(OFFERED)
    for request in (FetchShard(1, HELD, 0), PutShard(OFFERED, 0, 4096, slot.checksum, vault.keep)):
        async with raw(served.address) as connection:
            await connection.receive(ANY)
            with pytest.raises(ConnectionError):
                for message in (*opening, request):
                    await connection.send(message)
                await connection.send_bytes(slot.buffer.view)
                await connection.receive_into(memoryview(bytearray(1)))
    assert not served.vault.find(0, OFFERED)


@contextlib.asynccontextmanager
async def stand_in(converse):
    """Something else at an agent's address, and the outcome of its one conversation."""

    async def accept():
        sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        with sock:
            return await converse(Connection(sock))

    with listen("127.0.0.1", 0) as listener:
        listener.setblocking(False)
        task = asyncio.create_task(accept())
        try:
            async with asyncio.timeout(TIMEOUT):
                yield Address("127.0.0.1", port_of(listener)), task
        finally:
            task.cancel()


async def test_no_shard_goes_to_a_server_without_the_key():
    async def echo_the_proof(connection):
        await connection.send(Greeting("life", b"challenge"))
        await connection.send(Proof((await connection.receive(ANY))["answer"]))
        with contextlib.suppress(ConnectionError):
            return await connection.receive(ANY)

    vault, slot = await vault_with(OFFERED)
    async with stand_in(echo_the_proof) as (address, heard):
        with contextlib.closing(Pool(KEY)) as pool, pytest.raises(ConnectionError, match="does not hold the job's key"):
            await ShardClient(vault, pool).put(Peer("node", "life", *address, 1), slot)
        assert await heard is None


async def test_a_proof_for_one_agent_opens_no_other(served):
    async def pass_it_on(caller):
        async with raw(served.address) as vault:
            await caller.send(Greeting("a dead agent", (await vault.receive(ANY))["challenge"]))
            await vault.send(Proof((await caller.receive(ANY))["answer"]))
            with contextlib.suppress(ConnectionError):
                return await vault.receive(ANY)

    async with stand_in(pass_it_on) as (address, heard):
        with pytest.raises(ConnectionError):
            await dial(address, "a dead agent", KEY)
        assert await heard is None


async def test_a_dead_or_replaced_agent_is_gone_but_one_with_another_key_is_not(served):
    with pytest.raises(PeerGoneError, match="refused the connection"):
        await dial(Address("127.0.0.1", free_port()), "life", KEY)
    with pytest.raises(PeerGoneError, match="another agent answers"):
        await dial(served.address, "an earlier life", "an earlier key")
    with pytest.raises(ConnectionError) as refusal:
        await dial(served.address, "life", "a guess")
    assert not isinstance(refusal.value, PeerGoneError)

"""Moving shards between vaults, checked against their checksums at the receiving end."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import xxhash

from phalanx_train.checkpoint.messages import (
    REPLY,
    Abandon,
    Acknowledge,
    AskRestoreSource,
    Attach,
    Chosen,
    FetchHeader,
    FetchShard,
    Finish,
    Finished,
    Greatest,
    Proceed,
    PutShard,
    Sending,
    Settled,
    ShardMissing,
    Stale,
    Stored,
    Streams,
    Vote,
)
from phalanx_train.checkpoint.vault import Slot, Vault, VaultFullError
from phalanx_train.errors import StaleEpochError
from phalanx_train.net import streams
from phalanx_train.net.address import Address
from phalanx_train.net.frames import BadMessageError, Connection
from phalanx_train.net.peers import HANDSHAKE_TIMEOUT, Pool
from phalanx_train.net.replica_network import ReplicaNetwork
from phalanx_train.protocol.records import Checkpoint, Peer
from phalanx_train.protocol.sealing import Retention
from phalanx_train.shards.buffer import MAX_HEADER_BYTES, Buffer
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

T = TypeVar("T")
M = TypeVar("M", bound=msgspec.Struct)
Handler = Callable[[Connection, M], Awaitable[None]]

_TIMEOUT = 30.0  # seconds that any transfer gets
_SLOWEST_RATE = 10e6  # bytes a second, at which a transfer gets more time for its size


class _CorruptError(ConnectionError):
    """What arrived does not match its checksum."""


class Route(NamedTuple):
    """The address at which to reach a peer, and the local address to dial from."""

    address: Address
    source: str | None = None  # this node's end; None leaves it to the kernel


def transfer_timeout(size: int, least: float = _TIMEOUT) -> float:
    """The seconds that a transfer of `size` bytes may take."""
    return least + size / _SLOWEST_RATE


def _time_limit(size: int) -> asyncio.Timeout:
    return asyncio.timeout(transfer_timeout(size))


def fenced(handler: Handler[M]) -> Handler[M]:
    """Wrap a handler, so that its `StaleEpochError` is sent to the caller as `Stale`."""

    async def answer(connection: Connection, request: M) -> None:
        try:
            await handler(connection, request)
        except StaleEpochError:
            await connection.send(Stale())

    return answer


async def is_intact(slot: Slot) -> bool:
    """Whether a slot still matches its checksum. A warning is logged if not."""
    if not (intact := await slot.buffer.checksum() == slot.checksum):
        log.warning("this node's copy of rank %d's shard of step %d is corrupt", slot.rank, slot.checkpoint.step)
    return intact


async def verified(vault: Vault, rank: int, checkpoint: Checkpoint) -> Slot | None:
    """The vault's copy of a shard. One that no longer matches its checksum is dropped."""
    slot = vault.find(rank, checkpoint)
    if slot and not await is_intact(slot):
        vault.discard(slot)
    return vault.find(rank, checkpoint)


async def _receive(buffer: Buffer, connections: Sequence[Connection], checksum: str) -> None:
    digest = xxhash.xxh3_64()
    await streams.receive(connections, buffer.view, digest.update)
    if digest.hexdigest() != checksum:
        raise _CorruptError("the shard arrived corrupt")
    await buffer.trim()


@contextlib.contextmanager
def _filling(vault: Vault, token: int, slot: Slot, checksum: str) -> Iterator[None]:
    """The slot is filled if the block ends well. Otherwise it is given up, and its buffer is never used again."""
    try:
        yield
        vault.fill(token, slot, checksum)
    except BaseException:
        vault.discard(slot)
        raise


class VaultService:
    """Serves a vault to the job's other agents."""

    def __init__(self, vault: Vault, notifier: Notifier) -> None:
        self._vault = vault
        self._notifier = notifier
        self._tickets = itertools.count(1)
        self._transfers: dict[int, list[Connection | None]] = {}  # by ticket: its streams, as they are attached

    async def put(self, connection: Connection, request: PutShard) -> None:
        """Take a shard from a peer, unless the vault has it already."""
        vault, token = self._vault, request.checkpoint.epoch
        if not await self._notifier.until(lambda: max(vault.epoch, vault.over) >= token, _TIMEOUT):
            raise TimeoutError  # the sender heard of its epoch first, and we have still not
        vault.check(token)
        vault.settle(request.keep)
        if not vault.find(request.rank, request.checkpoint):
            # A frozen sender must not hold our memory past its epoch.
            is_stored = await self._notifier.unless(lambda: vault.over >= token, self._take(connection, request))
            if not is_stored:
                raise ConnectionAbortedError
        await connection.send(Stored())

    async def fetch(self, connection: Connection, request: FetchShard) -> None:
        """Send a shard. The caller tests the checksum as the bytes come, so it is tested here only on request."""
        self._vault.check(request.token)
        slot = self._vault.find(request.rank, request.checkpoint)
        if request.verify:
            slot = await verified(self._vault, request.rank, request.checkpoint)
        if slot is None or slot.checksum is None:
            await connection.send(ShardMissing())
            return
        buffer, sending = slot.buffer, functools.partial(Sending, slot.buffer.size, slot.checksum)
        self._vault.serving += 1
        try:
            async with _time_limit(buffer.size), self._streams(connection, buffer.size, sending) as connections:
                await streams.send(connections, buffer.view, buffer.fd)
        finally:
            self._vault.serving -= 1
            self._notifier.notify()

    async def attach(self, connection: Connection, request: Attach) -> None:
        """Add a connection to a transfer, and keep it open, and unread here, until that ends."""
        attached = self._transfers.get(request.ticket, [])
        if 0 < request.stream < len(attached) and attached[request.stream] is None:
            attached[request.stream] = connection
            self._notifier.notify()
            await self._notifier.until(lambda: request.ticket not in self._transfers)
        raise ConnectionAbortedError

    async def fetch_header(self, connection: Connection, request: FetchHeader) -> None:
        """Send a shard's header."""
        self._vault.check(request.token)
        if (slot := self._vault.find(request.rank, request.checkpoint)) is None:
            await connection.send(ShardMissing())
            return
        header = slot.buffer.view[: min(8 + int.from_bytes(slot.buffer.view[:8], "little"), MAX_HEADER_BYTES)]
        async with _time_limit(len(header)):
            await connection.send(Sending(len(header), ""))
            await streams.send([connection], header, slot.buffer.fd)

    async def _take(self, connection: Connection, request: PutShard) -> bool:
        token, size = request.checkpoint.epoch, request.size
        slot = self._vault.reserve(token, request.rank, request.checkpoint, size)
        with contextlib.suppress(TimeoutError), _filling(self._vault, token, slot, request.checksum):
            async with _time_limit(size), self._streams(connection, size, Proceed) as connections:
                await _receive(slot.buffer, connections, request.checksum)
        return slot.checksum is not None

    @contextlib.asynccontextmanager
    async def _streams(
        self, first: Connection, size: int, reply: Callable[[Streams], msgspec.Struct]
    ) -> AsyncIterator[list[Connection]]:
        """Tell the caller how many connections `size` bytes are to take, and wait for them."""
        if (count := streams.count_for(size)) == 1:
            await first.send(reply(Streams()))
            yield [first]
            return
        ticket = next(self._tickets)
        attached = self._transfers[ticket] = [first, *[None] * (count - 1)]
        try:
            await first.send(reply(Streams(count, ticket)))
            if not await self._notifier.until(lambda: all(attached), 2 * HANDSHAKE_TIMEOUT):
                raise TimeoutError
            yield [connection for connection in attached if connection]
        finally:
            del self._transfers[ticket]
            self._notifier.notify()


class ShardClient:
    """Makes requests of other agents. Each raises OSError if it fails, or `StaleEpochError`."""

    def __init__(
        self,
        vault: Vault,
        pool: Pool,
        on_failure: Callable[[Peer], None] = lambda _: None,
        network: ReplicaNetwork | None = None,
    ) -> None:
        self._on_failure = on_failure
        self._vault = vault
        self._pool = pool
        self._network = network
        self.fetch_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)  # by rank

    async def put(self, peer: Peer, slot: Slot, pace: streams.Pace | None = None) -> None:
        """Copy a shard into a peer's vault."""
        assert slot.checksum
        buffer = slot.buffer
        request = PutShard(slot.checkpoint, slot.rank, buffer.size, slot.checksum, self._vault.keep)

        async def attempt(route: Route) -> None:
            async with _time_limit(buffer.size), self._asking_by(route, peer, request) as connection:
                async with asyncio.timeout(_TIMEOUT):
                    reply = await _reply(connection, peer, Proceed, Stored)
                if isinstance(reply, Proceed):
                    async with self._streams(route, peer, connection, reply.streams) as connections:
                        await streams.send(connections, buffer.view, buffer.fd, pace)
                        async with asyncio.timeout(_TIMEOUT):  # only what the sockets hold is still on its way
                            await _reply(connection, peer, Stored)

        await self._by_best_route(peer, attempt)

    async def fetch(self, peer: Peer, token: int, rank: int, checkpoint: Checkpoint) -> Slot | None:
        """Copy a shard into our vault; None if the peer has no good copy."""

        async def ask(route: Route, verify: bool) -> Slot | None:
            async with self._asking_by(route, peer, FetchShard(token, checkpoint, rank, verify)) as connection:
                async with asyncio.timeout(_TIMEOUT):
                    reply = await _reply(connection, peer, Sending, ShardMissing)
                if not isinstance(reply, Sending):
                    return None
                slot = self._vault.reserve(token, rank, checkpoint, reply.size)
                with _filling(self._vault, token, slot, reply.checksum):
                    async with _time_limit(reply.size), self._streams(route, peer, connection, reply.streams) as each:
                        await _receive(slot.buffer, each, reply.checksum)
                return slot

        async def attempt(route: Route) -> Slot | None:
            with contextlib.suppress(_CorruptError):
                return await ask(route, verify=False)
            return await ask(route, verify=True)

        return await self._by_best_route(peer, attempt)

    async def fetch_header(self, peer: Peer, token: int, rank: int, checkpoint: Checkpoint) -> Buffer | None:
        """A shard's header; None if the peer does not have the shard."""
        request = FetchHeader(token, checkpoint, rank)

        async def attempt(route: Route) -> Buffer | None:
            async with asyncio.timeout(_TIMEOUT), self._asking_by(route, peer, request) as connection:
                if not isinstance(reply := await _reply(connection, peer, Sending, ShardMissing), Sending):
                    return None
                if reply.size > MAX_HEADER_BYTES:
                    raise BadMessageError(f"{peer.node} sends a header of {reply.size} bytes")
                header = Buffer(reply.size)
                await streams.receive([connection], header.view, lambda _: None)
                return header

        return await self._by_best_route(peer, attempt)

    async def acknowledge(self, sealer: Peer, request: Acknowledge | Abandon) -> Retention:
        """Report a snapshot to the sealer, and return its answer once the snapshot is settled."""
        async with self._asking(sealer, request) as connection:
            return (await _reply(connection, sealer, Settled)).keep

    async def vote(self, first: Peer, request: Vote) -> tuple[float, ...]:
        """Vote, and return the round's greatest value."""
        async with self._asking(first, request) as connection:
            return (await _reply(connection, first, Greatest)).value

    async def finish(self, first: Peer, request: Finish) -> str:
        """Report that the node's workers have succeeded. Returns why the last step cannot be sealed, or ""."""
        async with self._asking(first, request) as connection:
            return (await _reply(connection, first, Finished)).problem

    async def ask_restore_source(self, first: Peer, token: int) -> str:
        """The cold checkpoint that the first member has chosen to restore; "" for the start."""
        async with self._asking(first, AskRestoreSource(token)) as connection:
            return (await _reply(connection, first, Chosen)).folder

    async def _by_best_route(self, peer: Peer, attempt: Callable[[Route], Awaitable[T]]) -> T:
        """Move a shard by the replica network, and failing that by the agents' own, so that seals go on."""
        network, problem = self._network, ""
        with self._reporting(peer):
            if network and peer.replica_address and network.is_worth_trying(peer.incarnation):
                route = Route(Address(*peer.replica_address), network.ip)
                try:
                    result = await attempt(route)
                except VaultFullError:
                    raise
                except OSError as error:
                    problem = f"{route.address}: {error!r}"
                else:
                    network.reached(peer.incarnation, peer.node)
                    return result
            result = await attempt(_own_route(peer))
        if network and problem:  # only now is it known that the fault is the network's, and not the peer's
            network.missed(peer.incarnation, peer.node, problem)
        return result

    @contextlib.asynccontextmanager
    async def _streams(
        self, route: Route, peer: Peer, first: Connection, wanted: Streams
    ) -> AsyncIterator[list[Connection]]:
        """Open a transfer's other connections. They are not pooled: a handshake costs little beside a shard."""
        with contextlib.ExitStack() as stack:

            async def attach(stream: int) -> Connection:
                connection = await self._pool.dial(route.address, peer.incarnation, route.source)
                stack.callback(connection.close)
                await connection.send(Attach(wanted.ticket, stream))
                return connection

            yield [first, *await streams.together(map(attach, range(1, wanted.count)))]

    @contextlib.asynccontextmanager
    async def _asking(self, peer: Peer, request: msgspec.Struct) -> AsyncIterator[Connection]:
        with self._reporting(peer):
            async with self._asking_by(_own_route(peer), peer, request) as connection:
                yield connection

    @contextlib.asynccontextmanager
    async def _asking_by(self, route: Route, peer: Peer, request: msgspec.Struct) -> AsyncIterator[Connection]:
        async with self._pool.connection(route.address, peer.incarnation, route.source) as connection:
            await connection.send(request)
            yield connection

    @contextlib.contextmanager
    def _reporting(self, peer: Peer) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._on_failure(peer)
            raise


def _own_route(peer: Peer) -> Route:
    return Route(Address(peer.host, peer.port))


async def _reply(connection: Connection, peer: Peer, *expected: type[M]) -> M:
    reply = await connection.receive(REPLY)
    if isinstance(reply, Stale):
        raise StaleEpochError(f"{peer.node} says that the RRP epoch is over")
    if not isinstance(reply, expected):
        raise BadMessageError(f"{peer.node} answered out of turn")
    return reply

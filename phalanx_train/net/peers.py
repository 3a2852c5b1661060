"""The port on which an agent serves the other agents of its job.

The server speaks first and names its incarnation, so an agent that has been replaced is told without a key.
Then each side proves that it holds the job's key, the caller first, before anything else is said.
"""

import asyncio
import contextlib
import functools
import hmac
import logging
import operator
import secrets
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from phalanx_train.net.address import Address, family_of, resolve
from phalanx_train.net.frames import BadMessageError, Connection
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

M = TypeVar("M", bound=msgspec.Struct)

HANDSHAKE_TIMEOUT = 5.0


class _Greeting(msgspec.Struct, tag=True):
    incarnation: str
    challenge: bytes


class _Proof(msgspec.Struct, tag=True):
    answer: bytes
    challenge: bytes = b""  # the caller's


_GREETING = msgspec.msgpack.Decoder(_Greeting)
_PROOF = msgspec.msgpack.Decoder(_Proof)


class PeerGoneError(ConnectionError):
    """The address refused the connection, or another incarnation answered there."""


def _answer(key: str, side: str, incarnation: str, challenge: bytes) -> bytes:
    """A proof of the key. It names the side and the server, so that an impostor cannot relay another's challenge."""
    return hmac.digest(key.encode(), msgspec.msgpack.encode((side, incarnation, challenge)), "sha256")


async def _connect(
    address: Address, incarnation: str, stack: contextlib.ExitStack, source: str | None = None
) -> tuple[Connection, _Greeting]:
    ip = await asyncio.to_thread(resolve, address.host)
    sock = stack.enter_context(socket.socket(family_of(ip)))
    connection = Connection(sock)
    if source:
        sock.bind((source, 0))
    try:
        await asyncio.get_running_loop().sock_connect(sock, (ip, address.port))
    except ConnectionRefusedError:
        raise PeerGoneError(f"{address} refused the connection") from None
    greeting = await connection.receive(_GREETING)
    if greeting.incarnation != incarnation:
        raise PeerGoneError(f"another agent answers at {address}")
    return connection, greeting


async def ping(address: Address, incarnation: str) -> None:
    """Return if this incarnation of an agent answers. It needs no key."""
    with contextlib.ExitStack() as stack:
        await _connect(address, incarnation, stack)


async def dial(address: Address, incarnation: str, key: str, source: str | None = None) -> Connection:
    """Connect to one incarnation of an agent, which has proved that it holds the key. `source` is our end's IP."""
    with contextlib.ExitStack() as on_failure:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            connection, greeting = await _connect(address, incarnation, on_failure, source)
            challenge = secrets.token_bytes(16)
            await connection.send(_Proof(_answer(key, "caller", incarnation, greeting.challenge), challenge))
            proof = await connection.receive(_PROOF)
            if not hmac.compare_digest(proof.answer, _answer(key, "server", incarnation, challenge)):
                raise BadMessageError(f"what answers at {address} does not hold the job's key")
        on_failure.pop_all()
    return connection


class Pool:
    """Connections to peers, reused for as long as each exchange on them ends cleanly."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._idle: defaultdict[tuple[Address, str], list[Connection]] = defaultdict(list)

    async def dial(self, address: Address, incarnation: str, source: str | None = None) -> Connection:
        """Open a connection outside the pool. The caller closes it."""
        return await dial(address, incarnation, self._key, source)

    @contextlib.asynccontextmanager
    async def connection(
        self, address: Address, incarnation: str, source: str | None = None
    ) -> AsyncIterator[Connection]:
        """An idle connection, or a new one. It is closed if the block raises, and otherwise kept."""
        idle = self._idle[address, incarnation]
        connection = idle.pop() if idle else await self.dial(address, incarnation, source)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        idle.append(connection)

    def close(self) -> None:
        """Close the idle connections."""
        for idle in self._idle.values():
            while idle:
                idle.pop().close()


class PeerServer:
    """Accepts and authenticates other agents' connections, and passes each request to its type's handler."""

    def __init__(self, listener: socket.socket, incarnation: str, tasks: Tasks) -> None:
        self._key = ""
        self._has_key = asyncio.Event()
        self._incarnation = incarnation
        self._tasks = tasks
        self._routes: dict[type, Callable[[Connection, Any], Awaitable[None]]] = {}
        self._requests: msgspec.msgpack.Decoder[Any] = _PROOF
        self._warned = False
        self.listen(listener)

    def listen(self, listener: socket.socket) -> None:
        """Serve on this socket too."""
        self._tasks.spawn(self._accept(listener))

    def set_key(self, key: str) -> None:
        """Set the job's key. Until then, callers wait after the greeting."""
        self._key = key
        self._has_key.set()

    def route(self, request: type[M], handler: Callable[[Connection, M], Awaitable[None]]) -> None:
        """Have `handler` answer requests of one type. If it raises OSError, the caller is cut off."""
        self._routes[request] = handler
        self._requests = msgspec.msgpack.Decoder(functools.reduce(operator.or_, self._routes, _Proof))

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    sock, remote = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # out of descriptors, or the caller has gone already
                    await asyncio.sleep(0.1)
                else:
                    self._tasks.spawn(self._serve(sock, remote[0]))

    async def _serve(self, sock: socket.socket, remote: str) -> None:
        with sock, contextlib.suppress(OSError):
            try:
                await self._answer_requests(Connection(sock))
            except BadMessageError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("dropped a connection from %s: %s; others will go unreported", remote, error)

    async def _answer_requests(self, connection: Connection) -> None:
        challenge = secrets.token_bytes(16)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            await connection.send(_Greeting(self._incarnation, challenge))
            proof = await connection.receive(_PROOF)
            await self._has_key.wait()
        if not hmac.compare_digest(proof.answer, _answer(self._key, "caller", self._incarnation, challenge)):
            raise BadMessageError("it does not hold the job's key")
        await connection.send(_Proof(_answer(self._key, "server", self._incarnation, proof.challenge)))
        while True:
            request = await connection.receive(self._requests)
            if (handler := self._routes.get(type(request))) is None:
                raise BadMessageError("it sent a request that this agent does not serve")
            await handler(connection, request)


async def closed(connection: Connection) -> None:
    """Return when the other side closes a connection on which nothing was asked."""
    with contextlib.suppress(OSError):
        await connection.receive_into(memoryview(bytearray(1)))

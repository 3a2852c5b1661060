"""Typed messages over TCP. Bulk bytes go straight between a socket and the caller's buffer."""

import asyncio
import socket
import struct
from typing import TypeVar

import msgspec

T = TypeVar("T")

MAX_MESSAGE_BYTES = 1 << 16
_LENGTH = struct.Struct("<I")


class BadMessageError(ConnectionError):
    """The other side sent something that is not one of our messages."""


class Connection:
    """A TCP connection that carries MessagePack messages, each after its length, and raw bytes."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A link that drops packets must end in an error, even while we only wait for an answer.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        self.socket = sock
        self._loop = asyncio.get_running_loop()

    async def send(self, message: msgspec.Struct) -> None:
        """Send one message."""
        body = msgspec.msgpack.encode(message)
        await self.send_bytes(_LENGTH.pack(len(body)) + body)

    async def send_bytes(self, data: bytes | memoryview) -> None:
        """Send raw bytes, whose number the other side knows."""
        await self._loop.sock_sendall(self.socket, data)

    async def receive(self, decoder: "msgspec.msgpack.Decoder[T]") -> T:
        """Receive one message. Raises `BadMessageError` if `decoder` does not take it."""
        prefix = bytearray(_LENGTH.size)
        await self.receive_into(memoryview(prefix))
        (length,) = _LENGTH.unpack(prefix)
        if length > MAX_MESSAGE_BYTES:
            raise BadMessageError(f"a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        body = bytearray(length)
        await self.receive_into(memoryview(body))
        try:
            return decoder.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadMessageError(f"not a Phalanx message ({error})") from None

    async def receive_into(self, view: memoryview) -> None:
        """Fill `view` with raw bytes."""
        while view:
            count = await self._loop.sock_recv_into(self.socket, view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            if view := view[count:]:
                # A read that finds data does not yield, and a long transfer must not starve the lease.
                await asyncio.sleep(0)

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()

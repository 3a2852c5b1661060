"""The agent's end of a worker's connection."""

import asyncio
import socket
from collections.abc import Sequence

import msgspec

from phalanx_train.ipc.link import MAX_PACKET_BYTES, Request

_REQUEST: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)


async def receive(connection: socket.socket) -> Request:
    """The worker's next message. Raises `ConnectionResetError` once it has closed the connection."""
    if packet := await asyncio.get_running_loop().sock_recv(connection, MAX_PACKET_BYTES):
        return _REQUEST.decode(packet)
    raise ConnectionResetError


def send(connection: socket.socket, message: msgspec.Struct, fds: Sequence[int] = ()) -> None:
    """Send the worker a message, with copies of these descriptors."""
    socket.send_fds(connection, [msgspec.msgpack.encode(message)], fds)

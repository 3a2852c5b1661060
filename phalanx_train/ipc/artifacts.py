"""How a process hands its agent the entries of torch's compile caches, and gets those of other nodes.

Each request has a connection of its own, so that nothing here belongs to an epoch.
"""

import os
import socket
import struct
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from phalanx_train.ipc import link

MAX_BYTES = 512 << 20  # of all the artifacts that an agent holds
CATCH_UP_TIME = 10.0  # seconds for which a new member's first compile waits for the other members' artifacts
LENGTH = struct.Struct("<Q")  # comes before a request, and before each artifact of an answer; 0 ends the answer

Folder = Annotated[bytes, Meta(max_length=4096)]


class Name(Struct, frozen=True, array_like=True):
    """What makes two ranks' artifacts the same one, although their bytes differ."""

    kind: Annotated[str, Meta(max_length=64)]
    key: Annotated[str, Meta(max_length=256)]
    variant: int  # a key has one for each set of guards


class Offer(Struct, tag=True):
    """An artifact that this process has compiled, or found in its cache. Its bytes follow."""

    name: Name
    folder: Folder  # the cache's; empty for torch's default
    size: Annotated[int, Meta(gt=0)]


class Ask(Struct, tag=True):
    """A request for the other nodes' artifacts that a folder lacks. One byte back says that they are loaded."""

    folder: Folder


def address(agent: str) -> str:
    """The address of the agent's socket for artifacts."""
    return link.socket_address(f"{agent}-compiled")


def offer(agent: str, name: Name, folder: str, data: bytes) -> None:
    """Give the agent an artifact. Raises `OSError` if it has gone, or does not want the bytes."""
    with _request(agent, Offer(name, os.fsencode(folder), len(data))) as connection:
        connection.sendall(data, socket.MSG_NOSIGNAL)
        connection.recv(1)  # it closes once it has them, so that they keep their order


def ask(agent: str, folder: str, load: Callable[[bytes], object]) -> None:
    """Call `load` with each artifact that the folder lacks. Raises `OSError` if the agent has gone."""
    with _request(agent, Ask(os.fsencode(folder))) as connection, connection.makefile("rb") as answer:

        def read(size: int) -> bytes:
            if len(data := answer.read(size)) < size:
                raise ConnectionResetError("the agent closed the connection")
            return data

        while size := LENGTH.unpack(read(LENGTH.size))[0]:
            load(read(size))
        connection.sendall(b"\0", socket.MSG_NOSIGNAL)
        connection.recv(1)


def _request(agent: str, request: Offer | Ask) -> socket.socket:
    connection, body = socket.socket(socket.AF_UNIX), msgspec.msgpack.encode(request)
    try:
        connection.settimeout(CATCH_UP_TIME + 5)
        connection.connect(address(agent))
        if not link.is_own_user(connection):
            raise ConnectionRefusedError("another user listens in the agent's place")
        connection.sendall(LENGTH.pack(len(body)) + body, socket.MSG_NOSIGNAL)
    except BaseException:
        connection.close()
        raise
    return connection

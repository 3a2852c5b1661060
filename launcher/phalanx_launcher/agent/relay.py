"""Lets a script reach its epoch's worker store at the launcher's own port, which is where torchrun serves it."""

import asyncio
import contextlib
import logging

import msgspec
import psutil
from msgspec import Struct

from phalanx_launcher.zygote.client import Zygote
from phalanx_train.engine.job_view import JobView
from phalanx_train.net.address import Address
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import HANDSHAKE_TIMEOUT, PeerServer, dial
from phalanx_train.protocol.records import Peer
from phalanx_train.store.server import EmbeddedServer
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)


class FindCaller(Struct, tag=True):
    """Asks whether one of the agent's workers has the TCP connection between these ports."""

    local_port: int
    remote_port: int


class CallerFound(Struct, tag=True):
    """The answer to `FindCaller`."""

    store: Address | None  # of that worker's epoch; None if there is no such worker


_FOUND = msgspec.msgpack.Decoder(CallerFound)


class Relay:
    """Forwards TCPStore clients from the embedded store's port to their epoch's worker store.

    The port is the same in every epoch, so a caller is connected only if a member says that it is its worker. Otherwise
    a worker of an earlier epoch could join the new group.
    """

    def __init__(self, view: JobView, server: EmbeddedServer | None, tasks: Tasks, zygote: Zygote) -> None:
        self._view = view
        self._server = server
        self._tasks = tasks
        self._zygote = zygote
        self._warned = False

    def serve(self, peers: PeerServer) -> None:
        """Answer `FindCaller`, and take the embedded store's TCPStore clients if this agent hosts it."""
        peers.route(FindCaller, self._answer)
        if self._server:
            self._server.on_torch_client = self._accept

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.spawn(self._relay(reader, writer))

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """torch's client dials again when its connection is closed, so a member that is slow to answer costs little."""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if not (caller := writer.get_extra_info("peername")):
                return
            request = FindCaller(caller[1], writer.get_extra_info("sockname")[1])
            if store := await self._find(request, caller[0].removeprefix("::ffff:")):
                store_reader, store_writer = await asyncio.open_connection(*store)
                await asyncio.gather(_copy(reader, store_writer), _copy(store_reader, writer))

    async def _find(self, request: FindCaller, host: str) -> Address | None:
        members = self._view.job.members
        for member in sorted(members, key=lambda member: member.host != host):
            with contextlib.suppress(OSError):
                if store := await self._ask(member, request):
                    return store
        if not self._warned:
            self._warned = True
            log.warning("refused a TCPStore client at %s that is no current worker; others will go unreported", host)
        return None

    async def _ask(self, member: Peer, request: FindCaller) -> Address | None:
        connection = await dial(Address(member.host, member.port), member.incarnation, self._view.key)
        with contextlib.closing(connection):
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await connection.send(request)
                return (await connection.receive(_FOUND)).store

    async def _answer(self, connection: Connection, request: FindCaller) -> None:
        view, store = self._view, None
        if (job := view.job).phase.active and job.epoch == view.epoch:
            is_ours = await asyncio.to_thread(self._has_connection, request)
            store = Address(job.members[0].host, job.worker_port) if is_ours else None
        await connection.send(CallerFound(store))

    def _has_connection(self, request: FindCaller) -> bool:
        for process in self._zygote.worker_processes():
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections("tcp"):
                    if each.laddr and each.raddr and FindCaller(each.laddr.port, each.raddr.port) == request:
                        return True
        return False


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()

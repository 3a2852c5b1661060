"""Has the zygote preload what the script imports: on a member from its own workers, on a spare from a member."""

import asyncio
import contextlib
import logging
import zlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from phalanx_launcher.zygote.client import Zygote
from phalanx_launcher.zygote.messages import Refusal, TraceEntry
from phalanx_launcher.zygote.preloaded import CORE
from phalanx_train.engine.job_view import JobView
from phalanx_train.net.address import Address
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, closed, dial
from phalanx_train.protocol.records import Peer

log = logging.getLogger(__name__)

_SETTLE_TIME = 2.0  # seconds without a new import, after which the script is taken to have started
_PAGE = 50  # entries that fit one message


class AskImportTrace(Struct, tag=True):
    """A request for the entries after the first `known`. Answered by `ImportTrace` once there are any."""

    known: Annotated[int, Meta(ge=0)]


class ImportTrace(Struct, tag=True):
    """The next entries of a member's import trace."""

    entries: list[TraceEntry]


_IMPORT_TRACE = msgspec.msgpack.Decoder(ImportTrace)


def _describe(package: str, refusal: Refusal) -> str:
    if refusal.in_part:
        return f"warm, now with part of {package}; each restart imports {refusal.module}, which {refusal.why}"
    return f"{package} is not preloaded, so each restart imports it: it {refusal.why}"


class Preloader:
    """Feeds the import trace to the zygote, and shares it between members and spares."""

    def __init__(self, view: JobView, zygote: Zygote) -> None:
        self._view = view
        self._zygote = zygote
        self._notifier = view.notifier

    def serve(self, peers: PeerServer) -> None:
        """Answer spares that ask for this node's import trace."""
        peers.route(AskImportTrace, self._answer)

    async def preload(self) -> None:
        """Whenever the import trace has grown and then settled, preload it and log the result."""
        zygote, logged = self._zygote, set[tuple[str, bool]]()
        while True:
            await self._notifier.until(lambda: zygote.ready and zygote.preloaded.length < len(zygote.import_trace))
            length = 0
            while length < len(zygote.import_trace):
                length = len(zygote.import_trace)
                await asyncio.sleep(_SETTLE_TIME)
            preloaded = await zygote.preload()
            for package, refusal in sorted(preloaded.refused.items()):
                if (package, refusal.in_part) not in logged:
                    logged.add((package, refusal.in_part))
                    log.info("%s", _describe(package, refusal))
            if packages := sorted(
                {module.partition(".")[0] for module in preloaded.modules} - {*CORE, *preloaded.refused}
            ):
                log.info("warm, now with %s", ", ".join(packages))

    async def follow_member(self) -> None:
        """While this node is a spare, copy one member's import trace."""
        view = self._view
        while True:
            await self._notifier.until(lambda: view.job.members and not view.is_member)
            members = view.job.members
            member = members[zlib.crc32(view.me.incarnation.encode()) % len(members)]
            await self._notifier.unless(lambda: view.job.members != members, self._follow(member))  # noqa: B023

    async def _follow(self, member: Peer) -> None:
        known, job = 0, self._view.job
        while True:
            with contextlib.suppress(OSError):
                address = Address(member.host, member.port)
                with contextlib.closing(await dial(address, member.incarnation, self._view.key)) as connection:
                    while True:
                        await connection.send(AskImportTrace(known))
                        entries = (await connection.receive(_IMPORT_TRACE)).entries
                        known += len(entries)
                        self._zygote.extend_trace(entries)
            await asyncio.sleep(job.spec.lease_ttl)

    async def _answer(self, connection: Connection, request: AskImportTrace) -> None:
        await self._notifier.unless(lambda: len(self._zygote.import_trace) > request.known, closed(connection))
        await connection.send(ImportTrace(list(self._zygote.import_trace)[request.known : request.known + _PAGE]))

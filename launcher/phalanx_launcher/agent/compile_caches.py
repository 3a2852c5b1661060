"""Carries torch's compile caches from the members to spares and replacements.

An artifact holds pickles and code, which torch will run; to an agent it is only bytes. The key of the agents' ports is
too weak a warrant for that: guests get it over the network, and without a secret it lies in etcd. So each artifact is
signed with the secret itself, and an agent that lacks the secret neither gives nor takes any.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from phalanx_train.engine.job_view import JobView
from phalanx_train.ipc import artifacts, link
from phalanx_train.ipc.artifacts import LENGTH, Ask, Folder, Name, Offer
from phalanx_train.net.address import Address
from phalanx_train.net.frames import BadMessageError, Connection
from phalanx_train.net.peers import PeerServer, closed, dial
from phalanx_train.protocol.records import Peer
from phalanx_train.store import secret

log = logging.getLogger(__name__)

_FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_SOURCES = 32  # members that a spare follows. One is too few: a pipeline's stages compile different graphs
_SETTLE_TIME = 1.0  # seconds without a new artifact, after which a spare loads what it has
_FETCH_TIMEOUT = 60.0
_VECTOR_FLAG = re.compile(rb"\b(?:avx|amx|sve|asimd|bf16|vsx|vx)\w*")
_PAGE = 10  # labels that fit one message


class Label(Struct, frozen=True):
    """What an artifact is, and the proof that it comes from a holder of the secret."""

    name: Name
    folder: Folder  # the script's own choice; empty if it made none
    size: Annotated[int, Meta(gt=0)]
    digest: bytes
    cpu: int  # a checksum of the vector instructions that it was compiled for
    signature: str = ""


class AskLabels(Struct, tag=True):
    """A request for the labels after the first `known`. Answered by `Labels`; with `wait`, once there are any."""

    known: Annotated[int, Meta(ge=0)]
    wait: bool


class Labels(Struct, tag=True):
    """The next labels of an agent's artifacts."""

    labels: list[Label]


class FetchArtifact(Struct, tag=True):
    """A request for an artifact. Answered by its raw bytes."""

    name: Name


_LABELS = msgspec.msgpack.Decoder(Labels)
_REQUEST = msgspec.msgpack.Decoder(Offer | Ask)


class CompileCaches:
    """Holds the artifacts of this node's workers and those fetched from members, and serves each to the other side."""

    def __init__(self, view: JobView, socket_name: str, job_secret: str) -> None:
        """`job_secret` is "" if this agent does not have it."""
        self._view = view
        self._notifier = view.notifier
        self._socket_name = socket_name
        self._secret = job_secret
        self._cpu = _vector_instructions()
        self._labels: list[Label] = []
        self._data: dict[Name, bytes] = {}
        self._room = artifacts.MAX_BYTES
        self._fetched: list[Label] = []
        self._loaded: dict[bytes, int] = {}  # by folder, how many of the fetched are in it
        self._fetching = asyncio.Lock()  # or each member would send its copy of one artifact
        self._catching_up = asyncio.Lock()
        self._has_caught_up = False
        self._said: set[str] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(artifacts.address(socket_name))
        self._listener.listen(socket.SOMAXCONN)

    def serve(self, peers: PeerServer) -> None:
        """Answer other agents that ask for this node's artifacts."""
        peers.route(AskLabels, self._list)
        peers.route(FetchArtifact, self._send)

    async def run(self) -> None:
        """Serve this node's workers; and while it is a spare, fetch the members' artifacts and have them loaded."""
        server = await asyncio.start_unix_server(self._serve_worker, sock=self._listener, backlog=socket.SOMAXCONN)
        with contextlib.closing(server):
            await asyncio.gather(self._follow_members(), self._load_ahead())

    def _signature(self, label: Label) -> str:
        signed = msgspec.msgpack.encode(msgspec.structs.replace(label, signature=""))
        return secret.derive(self._secret, "compile cache", self._view.job.key, signed.hex())

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.info("%s", line)

    def _wants(self, name: Name, size: int) -> bool:
        if name in self._data:
            return False
        if not self._secret:
            self._say_once(f"compile caches stay on this node, since it lacks the job's secret: set {secret.VARIABLE}")
        elif size > self._room:
            self._say_once(f"compile caches are over {artifacts.MAX_BYTES >> 20} MiB, and the rest does not travel")
        return bool(self._secret) and size <= self._room

    def _keep(self, label: Label, data: bytes, is_fetched: bool) -> None:
        if self._wants(label.name, label.size):  # another may have come meanwhile
            self._labels.append(label)
            self._data[label.name] = data
            self._room -= label.size
            self._fetched += [label] * is_fetched
            self._notifier.notify()

    async def _serve_worker(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        failures = OSError, EOFError, msgspec.DecodeError, asyncio.CancelledError  # asyncio would log the last
        with contextlib.closing(writer), contextlib.suppress(*failures):
            if not link.is_own_user(writer.get_extra_info("socket")):
                return
            (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
            match _REQUEST.decode(await reader.readexactly(length)):
                case Offer(name, folder, size) if self._wants(name, size):
                    data = await reader.readexactly(size)
                    chosen = b"" if folder == _launchers_folder() else folder
                    label = Label(name, chosen, size, await _digest(data), self._cpu)
                    self._keep(msgspec.structs.replace(label, signature=self._signature(label)), data, False)
                case Ask(folder):
                    await self._catch_up()
                    count = len(self._fetched)
                    for label in self._fetched[self._loaded.get(folder, 0) : count]:
                        writer.write(LENGTH.pack(label.size) + self._data[label.name])
                        await writer.drain()
                    writer.write(LENGTH.pack(0))
                    await reader.readexactly(1)
                    self._loaded[folder] = count

    async def _list(self, connection: Connection, request: AskLabels) -> None:
        if request.wait:
            await self._notifier.unless(lambda: len(self._labels) > request.known, closed(connection))
        await connection.send(Labels(self._labels[request.known : request.known + _PAGE]))

    async def _send(self, connection: Connection, request: FetchArtifact) -> None:
        if request.name not in self._data:
            raise BadMessageError("it asked for a compile cache that this agent does not have")
        await connection.send_bytes(self._data[request.name])

    def _sources(self) -> list[Peer]:
        me = self._view.me
        others = [member for member in self._view.job.members if member != me and self._secret]
        return sorted(others, key=lambda each: zlib.crc32(f"{each.incarnation}{me.incarnation}".encode()))[:_SOURCES]

    async def _catch_up(self) -> None:
        """At a member's first compile, fetch what the job has compiled before this node had ranks."""
        async with self._catching_up:
            if self._has_caught_up or not self._view.is_member:
                return
            self._has_caught_up = True
            if self._view.job.epoch > 1:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(artifacts.CATCH_UP_TIME):
                        await asyncio.gather(*(self._fetch(member, wait=False) for member in self._sources()))

    async def _follow_members(self) -> None:
        view = self._view

        async def follow(index: int, member: Peer) -> None:
            # One member tells whether the script compiles at all. Until then the others are spared a connection.
            await self._notifier.until(lambda: index == 0 or self._labels)
            while True:
                await self._fetch(member, wait=True)
                await asyncio.sleep(view.job.spec.lease_ttl)

        async def follow_all() -> None:
            await asyncio.gather(*(follow(*each) for each in enumerate(self._sources())))

        while self._secret:
            await self._notifier.until(lambda: view.job.members and not view.is_member)
            members = view.job.members
            await self._notifier.unless(lambda: view.job.members != members, follow_all())  # noqa: B023

    async def _fetch(self, member: Peer, wait: bool) -> None:
        """Fetch what a member has and this node lacks; with `wait`, also what it gets, until the connection fails."""
        address, known = Address(member.host, member.port), 0
        with (
            contextlib.suppress(OSError),
            contextlib.closing(await dial(address, member.incarnation, self._view.key)) as connection,
        ):
            while True:
                await connection.send(AskLabels(known, wait))
                if not (labels := (await connection.receive(_LABELS)).labels):
                    return
                known += len(labels)
                for label in labels:
                    await self._take(connection, member, label)

    async def _take(self, connection: Connection, member: Peer, label: Label) -> None:
        if label.cpu != self._cpu:
            self._say_once(f"took no compile caches from {member.node}, since its CPU has other vector instructions")
            return
        if secret.matches(label.signature, self._signature(label)):
            async with self._fetching, asyncio.timeout(_FETCH_TIMEOUT):
                if not self._wants(label.name, label.size):
                    return
                await connection.send(FetchArtifact(label.name))
                await connection.receive_into(memoryview(data := bytearray(label.size)))
                if await _digest(data) == label.digest:
                    self._keep(label, bytes(data), True)
                    return
        self._say_once(f"refused compile caches from {member.node}, which are not signed with the job's secret")

    async def _load_ahead(self) -> None:
        count = 0
        while True:
            await self._notifier.until(lambda: len(self._fetched) > count and not self._view.is_member)  # noqa: B023
            while count < len(self._fetched):
                count = len(self._fetched)
                await asyncio.sleep(_SETTLE_TIME)
            if self._view.is_member:
                continue
            if error := await self._run_loader(self._fetched[0].folder):
                log.info("could not load all the compile caches ahead, so a worker will do the rest: %s", error)
            elif count == len(self._fetched):
                log.info("loaded the compile caches, %.1f MiB", sum(each.size for each in self._fetched) / (1 << 20))

    async def _run_loader(self, folder: bytes) -> str:
        """Returns its error, if any. It runs on if this node gets ranks, whose workers then wait for its kernels."""
        env = os.environ | ({_FOLDER_VARIABLE: os.fsdecode(folder)} if folder else {})
        command = [sys.executable, "-P", "-m", f"{__package__}.compile_ahead", str(os.getpid()), self._socket_name]
        try:
            with tempfile.TemporaryFile() as output:  # not a pipe, which a compiler that it starts would hold open
                process = await asyncio.create_subprocess_exec(
                    *command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
                try:
                    code = await process.wait()
                finally:
                    if process.returncode is None:
                        with contextlib.suppress(ProcessLookupError):
                            os.killpg(process.pid, signal.SIGKILL)
                        await process.wait()
                output.seek(0)
                last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        except OSError as error:
            return str(error)
        return (last_line[:200] or f"exit code {code}") if code else ""


def _launchers_folder() -> bytes:
    """The folder that this node's environment names. Another node's may name another."""
    named = os.environ.get(_FOLDER_VARIABLE)
    return os.fsencode(os.path.abspath(named)) if named else b""


def _vector_instructions() -> int:
    """torch generates C++ for one vector width, which is not in its caches' keys. At another, results are wrong."""
    flags = sorted(set(_VECTOR_FLAG.findall(Path("/proc/cpuinfo").read_bytes())))
    return zlib.crc32(repr((platform.machine(), flags, os.environ.get("ATEN_CPU_CAPABILITY"))).encode())


async def _digest(data: bytes | bytearray) -> bytes:
    return (await asyncio.to_thread(hashlib.sha256, data)).digest()

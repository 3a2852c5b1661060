"""An agent's part in owning the cold folder.

The first member claims it for the job. Each other agent then shows that it can see that claim, and write beside it.
From then on all of them answer other launches' pings, and stop if another job has taken the folder over.
"""

import asyncio
import contextlib
import errno
import hashlib
import logging
import random
import secrets
import time
from typing import TypeVar

import msgspec
from msgspec import Struct
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from phalanx_train.checkpoint.cold.launch import Launch, Request
from phalanx_train.checkpoint.cold.registry import OwnerStatus
from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.checkpoint.cold.takeover import await_vacancy, take
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import InfrastructureError, PhalanxError, UnfitError, UsageError
from phalanx_train.net.address import Address
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import START, Fault, Job, Peer
from phalanx_train.util.aio import Tasks, in_background
from phalanx_train.util.command import Command, describe

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Struct)

_POLLS_PER_SECOND = 2  # of the folder, by all of a job's agents together
_MIN_SILENCE = 4.0  # seconds without an answer, after which an owner counts as dead
_MAX_DIALS = 64
_PERMANENT = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)
_FULL = (errno.ENOSPC, errno.EDQUOT)


class AskCommand(Struct, tag=True):
    """The first member asks each member this before it claims the folder. Answered by `Intent`."""

    salt: str


class Intent(Struct, tag=True):
    """A member's command and cold flags, and whether it has seen the job's claim already."""

    command: Command
    flags: str  # that the members must agree on
    sees_claim: bool


class AwaitClaim(Struct, tag=True):
    """Asks the first member to say when the folder is the job's. Answered by `Claimed`."""


class Claimed(Struct, tag=True):
    """Says that the job owns the cold folder, and where that is on the first member."""

    location: str


_INTENT = msgspec.msgpack.Decoder(Intent)
_CLAIMED = msgspec.msgpack.Decoder(Claimed)


class Ownership:
    """Claims or verifies the cold folder for one agent, and then watches that the job still owns it."""

    def __init__(self, view: JobView, reporter: Reporter, cold: ColdStore, request: Request) -> None:
        self._view = view
        self._reporter = reporter
        self._cold = cold
        self._request = request
        self._flags = f"--cold-resume {request.resume or '(none)'} and --cold-keep {request.keep or '(none)'}"
        self._task: asyncio.Task[None] | None = None
        self.refused = False  # this agent has stopped the job, for a fault in its command line

    def serve(self, peers: PeerServer) -> None:
        """Answer the other agents' requests about the folder."""
        peers.route(AskCommand, self._tell_command)
        peers.route(AwaitClaim, self._tell_claim)

    def start(self, tasks: Tasks) -> None:
        """Begin in the background."""
        self._task = tasks.spawn(self._run())

    async def confirmed(self, job: Job) -> None:
        """Return once workers may start. A job that restores from RAM does not wait for the cold tier."""
        await self._view.notifier.until(lambda: self._cold.launch or job.restore != START)

    async def catch_up(self) -> None:
        """Read the claim before the last write, if this agent came as the job ended and has not read it."""
        if not self._cold.launch:
            with contextlib.suppress(OSError, PhalanxError):  # the write says so, if there is anything to write
                if (last := await in_background(self._cold.registry.last_launch)) and last.id == self._id:
                    self._cold.launch = last

    async def release(self) -> None:
        """Unregister, after the last write. Otherwise a launch on another machine has to wait for a timeout."""
        if self._task:
            self._task.cancel()
            with contextlib.suppress(OSError, TimeoutError):
                async with asyncio.timeout(self._view.job.spec.lease_ttl):
                    await asyncio.wait([self._task])
                    await in_background(self._cold.registry.unregister, self._id)

    @property
    def _id(self) -> str:
        return hashlib.sha256(f"cold {self._view.job.key}".encode()).hexdigest()[:16]

    async def _run(self) -> None:
        view = self._view
        try:
            launch = await self._enter()
        except PhalanxError as error:
            if not self._is_needed():
                raise (UnfitError(str(error)) if isinstance(error, UsageError) else error) from None
            self.refused = isinstance(error, UsageError)
            await view.notifier.until(lambda: view.epoch)  # a proposal is about this node's epoch
            self._reporter.propose(Fault.CUT_OFF if isinstance(error, InfrastructureError) else Fault.ABORT, str(error))
            return
        self._cold.launch = launch
        view.notifier.notify()
        if view.job.members[0] == view.me:
            with contextlib.suppress(OSError, PhalanxError):
                await in_background(self._cold.registry.tidy, launch)
        await self._watch()

    def _is_needed(self) -> bool:
        """Whether the job cannot begin without this agent. Any other that is refused leaves, and the job goes on."""
        job = self._view.job
        return self._view.me in job.members and job.restore == START and not job.progressed

    async def _enter(self) -> Launch:
        """Claim or verify the folder. Outages are waited out; up to the join timeout, if workers wait for this."""
        view, backend = self._view, self._cold.backend
        failing_since, pause = 0.0, 0.0
        while True:
            await view.notifier.until(lambda: view.job.phase.active)
            job = view.job
            try:
                if launch := await self._attempt(job):
                    return launch
            except OSError as error:
                is_full = error.errno in _FULL and self._is_needed()
                if isinstance(error, PermissionError) or error.errno in _PERMANENT or is_full:
                    raise UsageError(f"--cold-dir {backend} cannot be written to ({error})") from None
                if not failing_since:
                    failing_since = time.monotonic()
                    log.warning("cannot reach the cold tier (%s); trying again", error)
                is_awaited = view.me in job.members and job.restore == START
                if is_awaited and time.monotonic() - failing_since > job.spec.join_timeout:
                    raise InfrastructureError(f"cannot reach the cold tier: {error}") from None
            await asyncio.sleep(pause := min(2 * pause + 0.1, 5.0))

    async def _attempt(self, job: Job) -> Launch | None:
        """One try at `_enter`; None if the epoch ended first."""
        view, cold, first = self._view, self._cold, job.members[0]

        def is_over() -> bool:
            return view.job.epoch != job.epoch or not view.job.phase.active

        last = await in_background(cold.registry.last_launch)
        if last and last.id == self._id:
            return await self._adopt(last)
        if first != view.me:
            claimed = await view.notifier.unless(is_over, self._ask(job, first, AwaitClaim(), _CLAIMED))
            return await self._verify(f"{first.node} has written to {claimed.location}") if claimed else None
        salt = last.salt if last else secrets.token_hex(16)
        if (intents := await view.notifier.unless(is_over, self._gather(job, salt))) is None:
            return None
        if job.progressed or any(intent.sees_claim for intent in intents):
            return await self._verify("the job's other nodes have written")
        for member, intent in zip(job.members, intents, strict=True):
            if intent.flags != self._flags:
                raise UsageError(f"{first.node} has {self._flags}, but {member.node} has {intent.flags}")
        silence = max(job.spec.lease_ttl, _MIN_SILENCE)
        number = await view.notifier.unless(is_over, await_vacancy(cold, self._id, silence, job.spec.join_timeout))
        if number is None or await in_background(cold.registry.last_launch) != last:  # its salt may be another
            return None
        commands = [intent.command for intent in intents]
        return await in_background(take, cold, self._id, number, self._request, commands, salt)

    async def _verify(self, witness: str) -> Launch:
        """Wait until the job's claim shows here. A network file system may take a moment to show a new file."""
        deadline = time.monotonic() + self._view.job.spec.lease_ttl
        while not (last := await in_background(self._cold.registry.last_launch)) or last.id != self._id:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"--cold-dir {self._cold.backend} is not shared: {self._view.me.node} cannot see "
                    f"there what {witness}. Give a folder on a file system that all nodes mount, or a bucket"
                )
            await asyncio.sleep(0.2)
        return await self._adopt(last)

    async def _adopt(self, launch: Launch) -> Launch:
        await in_background(self._cold.registry.register, self._id)
        return launch

    async def _gather(self, job: Job, salt: str) -> list[Intent]:
        dials = asyncio.Semaphore(_MAX_DIALS)

        async def ask(member: Peer) -> Intent:
            async with dials:
                if member == self._view.me:
                    return await self._intent(salt)
                return await self._ask(job, member, AskCommand(salt), _INTENT)

        return await asyncio.gather(*map(ask, job.members))

    async def _ask(self, job: Job, peer: Peer, request: Struct, reply: "msgspec.msgpack.Decoder[M]") -> M:
        """Ask a peer, retrying up to the join timeout. A dead peer ends the epoch, and the caller cancels this."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(OSError),
            wait=wait_fixed(0.2),
            stop=stop_after_delay(job.spec.join_timeout),
            reraise=True,
        )

        async def ask(pool: Pool) -> M:
            async with pool.connection(Address(peer.host, peer.port), peer.incarnation) as connection:
                await connection.send(request)
                return await connection.receive(reply)

        with contextlib.closing(Pool(self._view.key)) as pool:
            try:
                return await retrying(ask, pool)
            except OSError as error:
                problem = f"cannot reach {peer.node} at {peer.host}, port {peer.port} ({error!r})"
                raise InfrastructureError(problem) from None

    async def _intent(self, salt: str) -> Intent:
        command = await in_background(describe, self._view.settings.script, salt)
        return Intent(command, self._flags, self._cold.launch is not None)

    async def _tell_command(self, connection: Connection, request: AskCommand) -> None:
        await connection.send(await self._intent(request.salt))

    async def _tell_claim(self, connection: Connection, request: AwaitClaim) -> None:
        await self._view.notifier.until(lambda: self._cold.launch)
        await connection.send(Claimed(str(self._cold.backend)))

    async def _watch(self) -> None:
        """Answer pings. Raises `SupersededError` if another job takes the folder over while this one runs."""
        view, registry = self._view, self._cold.registry

        def is_ending() -> bool:
            lost_store = view.outage and view.settings.endpoint.embedded
            return bool(view.job.phase.final or view.error or lost_store)

        while True:
            if is_ending():
                await asyncio.sleep(1.0)
            else:
                interval = max(1.0, len(view.job.members) / _POLLS_PER_SECOND)
                await view.notifier.until(is_ending, interval * random.uniform(0.5, 1.5))
            with contextlib.suppress(OSError):  # the next write reports it
                await in_background(registry.answer_pings, OwnerStatus.ENDING if is_ending() else OwnerStatus.RUNNING)
                if not is_ending():
                    await in_background(registry.check, self._id)

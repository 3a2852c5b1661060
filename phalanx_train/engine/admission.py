"""Joining a job: its current run if any agent of it lives, and otherwise a new one (rule 10)."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple, TypeVar

from tenacity import AsyncRetrying, RetryError, retry_if_result, stop_before_delay, wait_fixed

from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.settings import SMALL_JOB, Settings
from phalanx_train.errors import InfrastructureError, UnfitError, UsageError
from phalanx_train.net.address import Address
from phalanx_train.net.peers import PeerGoneError, ping
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol import commands
from phalanx_train.protocol.keys import JOBS, Keys
from phalanx_train.protocol.records import AgentRecord, Job, Peer, Record, decode
from phalanx_train.protocol.view import RecordCache, Seen
from phalanx_train.store.mirror import RETRY_INTERVAL, Mirror
from phalanx_train.store.secret import VARIABLE, fingerprint
from phalanx_train.store.types import LeaseLostError, Span, Store, StoreUnavailableError

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)

_PROBES = 4
_PROBE_TIMEOUT = 1.0
_EXPIRY_SLACK = 1.0  # etcd deletes a lease's keys up to half a second late


class Registration(NamedTuple):
    """An agent's first record, as the store has taken it."""

    job: Job
    record: AgentRecord
    revision: int
    lease: int


class Admission:
    """One agent's attempts to register with its job."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        lease: AgentLease,
        introduce: Callable[[Job], AgentRecord],
        secret: str | None,
        check_command: Callable[[Job, bool], None],
    ) -> None:
        """`introduce` makes this agent's first record for a run. `secret` is None for a guest of the embedded store.

        `check_command` is told whether the place of this agent's --node-rank is vacant.
        """
        self._secret = secret
        self._check_command = check_command
        self._store = store
        self._settings = settings
        self._lease = lease
        self._introduce = introduce
        self._keys = Keys(settings.job_id)
        self._records = RecordCache(self._keys)
        self._mirror = Mirror(store, self._keys.everything, lambda cs: self._records.apply(cs, time.monotonic()))
        self._started = time.monotonic()
        self._obstacle = "the agents that it lists neither answer nor expire"

    async def join(self) -> Registration:
        """Register with the job, trying until the records of killed agents must have expired."""
        retrying = AsyncRetrying(
            retry=retry_if_result(lambda registration: registration is None),
            wait=wait_fixed(RETRY_INTERVAL),
            stop=stop_before_delay(self._settings.read_timeout + 3 * self._settings.spec.lease_ttl),
        )
        try:
            registration: Registration = await retrying(self._attempt)
        except RetryError:
            raise InfrastructureError(f"could not join {self._keys.title}: {self._obstacle}") from None
        return registration

    async def _attempt(self) -> Registration | None:
        try:
            if self._settings.spec.max_nodes > SMALL_JOB and (registration := await self._attempt_by_engine()):
                return registration
            await self._mirror.refresh()
            return await self._attempt_by_all_records()
        except (StoreUnavailableError, LeaseLostError) as error:
            self._obstacle = str(error)
            return None

    async def _attempt_by_engine(self) -> Registration | None:
        """The usual case, without reading every agent's record: an engine answers, and this node's name is free."""
        job = await self._read(self._keys.job, Job)
        if job is None or not job.engines or self._disagreement(job) or self._may_replace(job):
            return None
        engine = await self._read(self._keys.agent(secrets.choice(job.engines)), AgentRecord)
        if engine and engine.run == job.run and await _probe(engine.peer):
            self._check_command(job, False)
            return await self._register(job, self._introduce(job), 0)
        return None

    def _may_replace(self, job: Job) -> bool:
        """Whether this agent has a command of its own, and a --node-rank that may excuse it."""
        record = self._introduce(job)
        return record.position is not None and bool(commands.mismatch(job, record.command, record.command_digest, None))

    async def _read(self, key: str, kind: type[R]) -> R | None:
        entries = (await self._store.read(Span(key))).entries
        return decode(key, entries[0].value, kind) if entries else None

    async def _attempt_by_all_records(self) -> Registration | None:
        seen = self._records.job
        if not self._records.agents:
            return await self._found(seen)
        if seen is None:
            return None
        job, record = seen.record, self._introduce(seen.record)
        same_name = self._records.agents.get(self._keys.agent(record.peer.node))
        if same_name and same_name.record.peer == record.peer:  # an earlier attempt's answer was lost
            return await self._register(job, record, same_name.revision)
        if same_name and (lives := await self._lives(job, same_name)) is not False:
            if lives:
                raise UsageError(f"{self._keys.title} already has a live agent named {record.peer.node}")
            return None
        others = (other for other in self._records.agents.values() if other.record.run == job.run)
        newest_first = sorted(others, key=lambda other: -other.revision)
        answers = await asyncio.gather(*(self._lives(job, other) for other in islice(newest_first, _PROBES)))
        if not any(answers) and not any(self._outlived_a_lease(job, other) for other in newest_first):
            return None
        self._check_fit(job)
        holders = commands.holders(job, (other.record for other in newest_first), record.position)
        holding = [other for other in newest_first if other.record in holders] if self._may_replace(job) else []
        alive = await asyncio.gather(*(self._lives(job, other) for other in holding))
        if None in alive:
            return None
        self._check_command(job, not any(alive))
        return await self._register(job, record, same_name.revision if same_name else 0)

    def _check_fit(self, job: Job) -> None:
        if difference := self._disagreement(job):
            raise UnfitError(f"cannot join {self._keys.title}: {difference}")

    def _disagreement(self, job: Job) -> str | None:
        if self._secret is None or fingerprint(self._secret, job.key) == job.fingerprint:
            return actions.disagreement(job.spec, self._settings.spec)
        if not job.fingerprint:
            return f"{VARIABLE} is set here, and the job was launched without it; set it on every node, or on none"
        return f"{VARIABLE} is missing, or is not the job's: set it to the value that it has on the job's other nodes"

    async def _register(self, job: Job, record: AgentRecord, over: int) -> Registration | None:
        lease = self._lease.id
        if revision := await self._store.transact(actions.report(self._keys, record, over, lease)):
            return Registration(job, record, revision, lease)
        return None

    async def _found(self, previous: Seen[Job] | None) -> Registration | None:
        before = previous.record if previous else None
        if before and actions.verdict_stands(before, self._settings.spec):
            return await self._register(before, self._introduce(before), 0)
        if before and before.phase.final and await self._is_store_closing():
            self._check_fit(before)
            self._check_command(before, False)
            return await self._register(before, self._introduce(before), 0)
        # Rule 8: after an outage, a running job is without agents until they register again.
        if before and not before.phase.final and time.monotonic() < self._started + before.spec.lease_ttl:
            return None
        key, spec = secrets.token_hex(16), self._settings.spec
        job = actions.new_run(before, spec, key, self._settings.node, fingerprint(self._secret or "", key))
        record, lease = self._introduce(job), self._lease.id
        revision = await self._store.transact(actions.found(self._keys, previous, job, record, lease))
        if revision is None:
            return None
        if before and job.spec.cold_every is None:
            log.warning("no agent of the last launch of %s is left, so the job runs from the start", self._keys.title)
        return Registration(job, record, revision, lease)

    async def _is_store_closing(self) -> bool:
        """Whether this is an embedded store with no agent of any job, which only the leases of latecomers keep open.

        Its run ended while they were joining. A new one there would run the script again, or wait for nodes in vain.
        """
        if not self._settings.endpoint.embedded:
            return False
        keys = (entry.key for entry in (await self._store.read(JOBS)).entries)
        return not any(Keys.of(key).agents.holds(key) for key in keys)

    async def _lives(self, job: Job, other: Seen[AgentRecord]) -> bool | None:
        """Whether an agent is alive; None while its record may be one that a killed agent left behind."""
        answers = await _probe(other.record.peer)
        return True if self._outlived_a_lease(job, other) and answers is None else answers

    def _outlived_a_lease(self, job: Job, other: Seen[AgentRecord]) -> bool:
        return time.monotonic() > other.since + 2 * job.spec.lease_ttl + _EXPIRY_SLACK


async def _probe(peer: Peer) -> bool | None:
    with contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                await ping(Address(peer.host, peer.port), peer.incarnation)
        except PeerGoneError:
            return False
        return True
    return None

"""What an agent knows of its job, and how it keeps that current."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

from tenacity import retry, retry_if_exception_type, wait_fixed

from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.reporter import Reporter
from phalanx_train.engine.settings import Settings
from phalanx_train.errors import InfrastructureError, SupersededError, UnfitError
from phalanx_train.net.replica_network import ReplicaNetwork
from phalanx_train.protocol.amendment import amend
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Accusation, AgentRecord, Job, Peer
from phalanx_train.protocol.view import RecordCache, Seen
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.mirror import RETRY_INTERVAL, Mirror
from phalanx_train.store.types import Change, Span, Store, StoreLostError, StoreUnavailableError, Txn, unchanged
from phalanx_train.util.aio import Notifier, Runtime, Tasks


class JobWatcher:
    """Keeps the job's record and the accusations current in a `RecordCache`.

    It follows the record by its amendments. The copy is always a record that the store has held, with that revision.
    """

    def __init__(self, store: Store, records: RecordCache, audit_every: float, on_change: Callable[[], None]) -> None:
        """`on_change` is first called once the record has been read."""
        self._store = store
        self._records = records
        self._keys = records.keys
        self._audit_every = audit_every
        self._on_change = on_change
        self._mirror = Mirror(store, self._keys.notices, self._apply)
        self._notifier = Notifier()
        self._read_at = 0  # the store's revision when the whole record was last read
        self._missed = 0  # the revision of the latest amendment that could not be applied

    def start(self, tasks: Tasks) -> None:
        """Begin to watch, until `tasks` are closed."""
        tasks.spawn(self._mirror.run())
        tasks.spawn(self._catch_up())

    def _apply(self, changes: list[Change]) -> None:
        now = time.monotonic()
        self._records.apply(changes, now)
        for change in changes:
            seen = self._records.job
            if change.key != self._keys.amendment or (seen and seen.revision >= change.revision):
                continue
            if seen and change.value and (job := amend(seen, change.value)):
                self._records.adopt(job, change.revision, now)
            else:
                self._missed = change.revision
                self._notifier.notify()
        if self._read_at:
            self._on_change()

    def _is_behind(self) -> bool:
        seen = self._records.job
        return seen is None or self._missed > max(self._read_at, seen.revision)

    async def _catch_up(self) -> None:
        while True:
            try:
                if await self._notifier.until(self._is_behind, self._audit_every) or not await self._audit():
                    await self._read()
            except StoreUnavailableError:
                await asyncio.sleep(RETRY_INTERVAL)

    async def _audit(self) -> bool:
        """Whether the copy is current. It is not if the watch has stalled, or if a writer made no amendment."""
        if await self._is_current():
            return True
        await self._mirror.refresh()  # more likely, the amendment is on its way
        return await self._is_current()

    async def _is_current(self) -> bool:
        seen = self._records.job
        assert seen
        holds = await self._store.transact(Txn((unchanged(self._keys.job, seen.revision),), ()))
        return bool(holds) or self._records.job is not seen

    async def _read(self) -> None:
        snapshot = await self._store.read(Span(self._keys.job))
        seen, now = self._records.job, time.monotonic()
        if not snapshot.entries:
            self._records.apply([Change(self._keys.job, None, snapshot.revision)], now)
        for entry in snapshot.entries:
            if seen is None or entry.revision > seen.revision:  # amendments may have overtaken the read
                self._records.apply([Change(entry.key, entry.value, entry.revision)], now)
        self._read_at = snapshot.revision
        self._on_change()


class JobFollower:
    """Follows one run of the job. A record that has members is shown only once this agent has the vaults' key."""

    def __init__(
        self,
        store: GatewayStore,
        settings: Settings,
        runtime: Runtime,
        joined: Job,
        key: str,
        check_command: Callable[[Job, bool], None],
    ) -> None:
        """`key` is "" for a guest, which is given it only once it is in the first gang."""
        self.seen: Seen[Job] | None = None
        self.key = key
        self.records = RecordCache(Keys(settings.job_id))
        self._store = store
        self._settings = settings
        self._runtime = runtime
        self._run = joined.run
        self._has_seen_gang = bool(joined.members)
        self._check_command = check_command

    def start(self) -> None:
        """Begin to watch the store."""
        if not self.key:
            self._runtime.tasks.spawn(self._fetch_key())
        JobWatcher(self._store, self.records, self._settings.spec.lease_ttl, self._on_change).start(self._runtime.tasks)

    def _on_change(self) -> None:
        seen, title = self.records.job, self.records.keys.title
        if seen is None:
            raise StoreLostError(f"the record of {title} has been deleted from the store")
        job = seen.record
        if job.run != self._run:
            raise SupersededError(f"{title} was launched again while this agent was cut off")
        if self.key or not job.members:  # otherwise `_fetch_key` comes back here
            self.seen = seen
            if job.members and not self._has_seen_gang:  # the agent may have come in time, and been given no ranks
                self._has_seen_gang = True
                try:
                    self._check_command(job, (self._settings.position or 0) >= len(job.members))
                except UnfitError as error:
                    self._runtime.fail(error)
        self._runtime.notifier.notify()

    async def _fetch_key(self) -> None:
        """If the first gang is formed without this guest, the store refuses its next request."""
        records, timeout = self.records, self._settings.spec.join_timeout + self._settings.read_timeout
        if not await self._runtime.notifier.until(lambda: records.job and records.job.record.members, timeout):
            raise InfrastructureError(f"{records.keys.title} has not formed within {timeout:g} s")
        self.key = await self._ask_for_key()
        self._on_change()

    @retry(retry=retry_if_exception_type(StoreUnavailableError), wait=wait_fixed(RETRY_INTERVAL))
    async def _ask_for_key(self) -> str:
        return await self._store.vault_key()


class JobView:
    """A live, read-only view of the job and of this agent's place in it. `notifier` is told of each change."""

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        follower: JobFollower,
        lease: AgentLease,
        reporter: Reporter,
        replica_network: ReplicaNetwork | None,
    ) -> None:
        self.settings: Final = settings
        self.keys: Final = follower.records.keys
        self.me: Final[Peer] = reporter.record.peer
        self.notifier: Final = runtime.notifier
        self.replica_network: Final = replica_network
        self._runtime = runtime
        self._follower = follower
        self._lease = lease
        self._reporter = reporter

    @property
    def seen(self) -> Seen[Job]:
        """The job's record, with its revision and the time at which this agent learnt of it."""
        assert self._follower.seen
        return self._follower.seen

    @property
    def job(self) -> Job:
        """The job's record."""
        return self.seen.record

    @property
    def record(self) -> AgentRecord:
        """This agent's own record, which the store's copy may lag."""
        return self._reporter.record

    @property
    def key(self) -> str:
        """What agents prove that they hold when they connect to each other; "" for a guest before the first gang."""
        return self._follower.key

    @property
    def epoch(self) -> int:
        """The last epoch in which this node was given ranks; 0 if there was none."""
        return self._reporter.epoch

    @property
    def is_member(self) -> bool:
        """Whether the job's record gives this node ranks."""
        return self.me in self.job.members

    @property
    def is_over(self) -> bool:
        """Whether the store has ended this node's epoch, in order to form another."""
        return self.job.over >= self.epoch

    @property
    def has_accused_member(self) -> bool:
        """Whether some agent says that a member is dead."""
        accused = self._follower.records.accusations
        return bool(accused) and any(self.keys.accusation(each.incarnation) in accused for each in self.job.members)

    @property
    def accusation(self) -> Seen[Accusation] | None:
        """A peer's claim that this agent is dead, while it is unanswered."""
        accused = self._follower.records.accusations
        return accused.get(self.keys.accusation(self.me.incarnation)) if accused else None

    @property
    def outage(self) -> StoreUnavailableError | None:
        """Why the store does not answer; None while it does."""
        return self._lease.outage

    @property
    def silence(self) -> float:
        """Seconds since the store last renewed this agent's lease."""
        return self._lease.silence

    @property
    def error(self) -> BaseException | None:
        """Why this agent cannot go on; None while it can."""
        return self._runtime.error

    async def changed(self, job: Job, timeout: float | None = None) -> bool:
        """Wait until the job's record is another than `job`, and say whether that came in time."""
        return await self.notifier.until(lambda: self.job is not job, timeout)

"""What an agent knows of its job."""

from collections.abc import Callable
from typing import Final

from tenacity import retry, retry_if_exception_type, wait_fixed

from phalanx_train.engine.job_watcher import JobWatcher
from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.reporter import Reporter
from phalanx_train.engine.runtime import Runtime
from phalanx_train.engine.settings import Settings
from phalanx_train.errors import InfrastructureError, SupersededError, UnfitError
from phalanx_train.net.replica_network import ReplicaNetwork
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Accusation, AgentRecord, Job, Peer
from phalanx_train.protocol.view import RecordCache, Seen
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import StoreLostError, StoreUnavailableError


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
        return self._follower.records.accusations.get(self.keys.accusation(self.me.incarnation))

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

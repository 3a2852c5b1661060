"""What the embedded store lets an agent without its secret do: join a job's first gang, as under torchrun.

Until that gang is committed, a guest can read the job's records and write its own, and has no key to the vaults.
A guest that is in the gang is then trusted like any other agent. Every other guest is refused from then on.
"""

from collections.abc import Collection
from dataclasses import dataclass

from phalanx_train.protocol.keys import JOBS, Keys
from phalanx_train.protocol.records import AgentRecord, Job, RecordError, decode
from phalanx_train.store.access import PING, Guest, SecretError, how_to_give
from phalanx_train.store.secret import Secret, vault_key
from phalanx_train.store.types import Put, Span, StoreUnavailableError, Txn


@dataclass(frozen=True)
class _KnownRun:
    job_key: str
    first_gang: frozenset[str]  # incarnations; none until it is committed
    one_node: bool
    ended: bool


class Guests:
    """The embedded store's rules for guests, which are agents that lack its secret."""

    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._runs: dict[str, _KnownRun] = {}  # the latest, by job id

    def observe(self, txn: Txn) -> bool:
        """Note a transaction that the store has applied. Returns whether it changes what any guest may do."""
        changed = False
        for write in txn.writes:
            if isinstance(write, Put) and JOBS.holds(write.key) and write.key == (keys := Keys.of(write.key)).job:
                try:
                    job, before = decode(write.key, write.value, Job), self._runs.get(keys.job_id)
                except RecordError:  # the job's agents report it
                    continue
                gang = before.first_gang if before and before.job_key == job.key else None
                gang = gang or frozenset(member.incarnation for member in job.members)
                self._runs[keys.job_id] = _KnownRun(job.key, gang, job.spec.max_nodes == 1, job.phase.final)
                changed = changed or self._runs[keys.job_id] != before
        return changed

    def is_member(self, guest: Guest) -> bool:
        """Whether the guest is in its job's first gang."""
        run = self._runs.get(guest.job_id)
        return run is not None and guest.incarnation in run.first_gang

    def is_refused(self, guest: Guest) -> bool:
        """Whether the guest's job has its nodes without it."""
        run = self._runs.get(guest.job_id)
        return run is not None and bool(run.first_gang or run.one_node) and not self.is_member(guest)

    def check_entry(self, guest: Guest, lease_holders: Collection[Guest]) -> None:
        """Raise unless the guest may use the store now."""
        run, remedy = self._runs.get(guest.job_id), how_to_give(self._secret)
        title = Keys(guest.job_id).title
        # After a verdict, those who were waiting may read it. A newcomer is early for the next launch.
        if run is None or (run.ended and guest not in lease_holders):
            raise StoreUnavailableError(
                f"{title} has not been started by an agent with the secret; if none is coming, {remedy}"
            )
        if self.is_refused(guest):
            raise SecretError(f"{title} has its nodes, and a spare or a latecomer needs its secret: {remedy}")

    def check_read(self, guest: Guest, span: Span) -> None:
        """Raise unless the span is within the guest's own job."""
        own, title = Keys(guest.job_id).everything, Keys(guest.job_id).title
        if span != PING and not (own.holds(span.start) and span.end <= own.end):
            raise StoreUnavailableError(f"an agent without the secret can read only the records of {title}")

    def check_txn(self, guest: Guest, txn: Txn) -> None:
        """Raise unless the transaction writes only the guest's own record."""
        for guard in txn.guards:
            self.check_read(guest, guard.span)
        if not all(isinstance(write, Put) and _is_own_record(guest, write) for write in txn.writes):
            raise StoreUnavailableError("an agent without the secret can write only its own record")

    def key(self, guest: Guest) -> str:
        """The key to the vaults of the guest's job."""
        return vault_key(self._secret.value, self._runs[guest.job_id].job_key)


def _is_own_record(guest: Guest, put: Put) -> bool:
    try:
        peer = decode(put.key, put.value, AgentRecord).peer
    except RecordError:
        return False
    return bool(put.lease) and peer.incarnation == guest.incarnation and put.key == Keys(guest.job_id).agent(peer.node)

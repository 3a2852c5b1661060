"""An agent's connection to its job: how it joins and leaves, and when it gives up on the store."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from phalanx_train.engine.admission import Admission
from phalanx_train.engine.guests import Guests
from phalanx_train.engine.job_view import JobFollower, JobView
from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.membership import EmptyHolder, Holder, Membership, WorkerPort
from phalanx_train.engine.reporter import Reporter
from phalanx_train.engine.settings import Settings
from phalanx_train.errors import UnfitError
from phalanx_train.net.address import EVERY_INTERFACE, listen_in, listening_address, port_of
from phalanx_train.net.identity import own_address
from phalanx_train.net.peers import PeerServer
from phalanx_train.net.replica_network import ReplicaNetwork
from phalanx_train.protocol import commands
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import AgentRecord, Job, Peer
from phalanx_train.protocol.view import STEADY_TTLS
from phalanx_train.store.access import Guest
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.endpoint import StoreLink
from phalanx_train.store.failures import RefusedError
from phalanx_train.store.secret import vault_key
from phalanx_train.store.types import StoreError, StoreLostError
from phalanx_train.util.aio import Runtime, in_background
from phalanx_train.util.command import describe

log = logging.getLogger(__name__)

_COOLDOWN_GROWTH = 4
_FORGOTTEN_AFTER = 3600.0  # seconds without another failed probe


class HealthCooldown:
    """Keeps a node suspect for a while after its probes pass again, and longer after each relapse.

    A node that fails only under load looks healthy as soon as its workers have gone, and would get them back.
    """

    def __init__(self, first_cooldown: float) -> None:
        self._first_cooldown = first_cooldown
        self._verdict = ""
        self._cooldown = 0.0
        self._well_since: float | None = 0.0

    def judge(self, finding: str, has_ranks: bool, now: float) -> str:
        """Why the node is suspect, given what its probes have just found; "" if it is not."""
        if finding:
            if not self._verdict and self._well_since is not None:
                if now > self._well_since + self._cooldown + _FORGOTTEN_AFTER:
                    self._cooldown = 0.0
                if has_ranks:
                    self._cooldown = _COOLDOWN_GROWTH * self._cooldown or self._first_cooldown
            self._verdict, self._well_since = finding, None
        elif self._verdict:
            self._well_since = now if self._well_since is None else self._well_since
            if now >= self._well_since + self._cooldown:
                self._verdict = ""
        return self._verdict


class JobClient:
    """Joins a job and leaves it. It holds what exists before the agent has joined, and runs on one event loop."""

    def __init__(
        self, settings: Settings, holder: Holder | None = None, examine: Callable[[], Awaitable[str]] | None = None
    ) -> None:
        """`examine` says what is wrong with the node, if anything. It is asked before the node can be given ranks."""
        self.settings = settings
        self.runtime = Runtime()
        self._guest = Guest.new(settings.job_id)  # used if the embedded store does not take this agent's secret
        self.link = StoreLink(settings.endpoint, self._guest, Guests)
        self._keys = Keys(settings.job_id)
        self._holder = holder or EmptyHolder()
        self._examine = examine
        self._cooldown = HealthCooldown(STEADY_TTLS * settings.spec.lease_ttl)
        self._suspect = self._cordoned = ""  # as in the agent's record, which may not exist yet
        self._command = self._command_digest = ""
        self._held = contextlib.AsyncExitStack()  # what `leave` gives up, however far `join` came
        self._membership: Membership | None = None

    def view(self) -> JobView | None:
        """The job, for the parts that also run before the agent has joined; None until then."""
        return self._membership.view if self._membership else None

    async def join(self) -> Membership:
        """Register with the job. Call `start` on the result, and `leave` in the end, even if this raises."""
        await self.runtime.notifier.unless(lambda: self.runtime.error, self._join())
        await self.runtime.until(lambda: self._membership)
        assert self._membership
        return self._membership

    async def leave(self, linger: float | None) -> None:
        """Give up the lease. The embedded store's host then serves the others for up to `linger` seconds."""
        await self.runtime.tasks.close()
        try:
            await self._held.aclose()
            if self.link.server:
                await self.link.server.until_no_leases(linger)
        finally:
            await self.link.close()

    def suspect(self, finding: str) -> None:
        """Say what the health probes have found wrong with this node; "" if nothing."""
        view = self.view()
        verdict = self._cooldown.judge(finding, bool(view and view.is_member), time.monotonic())
        if verdict != self._suspect:
            log.warning("%s", f"suspect: {verdict}" if verdict else "the health probes pass again")
            self._suspect = verdict
            self._report_standing()

    def cordon(self, reason: str) -> None:
        """Say why the node's scheduler wants it cleared; "" if it does not."""
        if reason != self._cordoned:
            log.warning("%s", f"cordoned: {reason}" if reason else "no longer cordoned")
            self._cordoned = reason
            self._report_standing()

    def _report_standing(self) -> None:
        if self._membership:
            self._membership.reporter.standing(self._suspect, self._cordoned)

    async def _probe(self) -> None:
        if self._examine:
            self.suspect(await self._examine())

    async def _join(self) -> None:
        settings, runtime = self.settings, self.runtime
        network = ReplicaNetwork.on(settings.replica_interface) if settings.replica_interface else None
        if settings.script:
            command = await in_background(describe, settings.script, f"store {settings.job_id}")
            self._command, self._command_digest = str(command), command.typed_digest
        timeout = min(settings.read_timeout, settings.spec.join_timeout)
        store = await self.link.open(settings.is_host, settings.request_timeout, timeout)
        host = await own_address(settings.local_addr, self.link.endpoint.members, timeout)
        address = await asyncio.to_thread(listening_address, host)
        me, peers = self._listen(host, address, network)

        lease = AgentLease(store, settings.spec.lease_ttl, runtime.notifier)
        self._held.push_async_callback(_revoke, store, lease)
        worker_port = WorkerPort(address, settings.worker_ports)
        self._held.callback(worker_port.close)
        worker_port.renew()
        runtime.tasks.spawn(lease.keep_alive())
        runtime.tasks.spawn(self._watch_store(lease))
        await runtime.until(lambda: lease.id)
        await self._probe()

        def introduce(job: Job) -> AgentRecord:
            return AgentRecord(
                run=job.run,
                peer=me,
                position=settings.position,
                command=self._command,
                command_digest=self._command_digest,
                guest=store.is_guest,
                stopped=job.over,
                worker_port=worker_port.number,
                suspect=self._suspect,
                cordoned=self._cordoned,
            )

        secret = None if store.is_guest else self.link.secret.value
        registration = await Admission(store, settings, lease, introduce, secret, self._check_command).join()
        key = "" if secret is None else vault_key(secret, registration.job.key)
        follower = JobFollower(store, settings, runtime, registration.job, key, self._check_command)
        follower.start()
        await runtime.until(lambda: follower.seen)
        reporter = Reporter(store, self._keys, lease, runtime, registration)
        self._membership = Membership(
            view=JobView(settings, runtime, follower, lease, reporter, network),
            reporter=reporter,
            store=store,
            lease=lease,
            runtime=runtime,
            peers=peers,
            worker_port=worker_port,
            holder=self._holder,
            probe=self._probe,
        )
        self._report_standing()  # it may have changed meanwhile

    def _listen(self, host: str, address: str, network: ReplicaNetwork | None) -> tuple[Peer, PeerServer]:
        """Open the port for other agents at `address`, and on the replica network if there is one."""
        settings = self.settings
        if network:
            network.check_beside(host)
        listener = listen_in(address, settings.agent_ports)
        peers = PeerServer(listener, self._guest.incarnation, self.runtime.tasks)
        replica_listener = listener
        if network and address not in (network.ip, EVERY_INTERFACE):
            peers.listen(replica_listener := listen_in(network.ip, settings.agent_ports))
        me = Peer(
            node=settings.node,
            incarnation=self._guest.incarnation,
            host=host,
            port=port_of(listener),
            workers=settings.workers,
            shared=settings.shared,
            role=settings.role,
            path=settings.path,
            nvlink=settings.nvlink,
            replica_address=(network.ip, port_of(replica_listener)) if network else None,
            rails=settings.rails or None,
        )
        return me, peers

    def _check_command(self, job: Job, is_vacant: bool) -> None:
        # With --node-rank 0 and the store's port taken, this is the first node of another launch.
        is_rival = self.settings.position == 0 and self.link.port_taken
        replaces = self.settings.position if is_vacant and not is_rival else None
        if difference := commands.mismatch(job, self._command, self._command_digest, replaces):
            raise UnfitError(f"cannot join {self._keys.title}: {difference}")

    async def _watch_store(self, lease: AgentLease) -> None:
        """Log when the store comes and goes, and give it up when waiting longer has no point."""
        notifier, endpoint = self.runtime.notifier, self.link.endpoint
        while True:
            await notifier.until(lambda: lease.outage)
            if not endpoint.embedded:
                log.warning("etcd does not answer (%s); workers go on, and seals pause", lease.outage)
            await notifier.until(lambda: not lease.outage or self._is_store_lost(lease))
            if lease.outage:
                what = "the embedded store's host" if endpoint.embedded else "etcd"
                advice = "; with etcd://, a job survives any node" if endpoint.embedded else ""
                raise StoreLostError(f"lost {what}: {lease.outage}{advice}")
            if not endpoint.embedded:
                log.info("etcd answers again")

    def _is_store_lost(self, lease: AgentLease) -> bool:
        if self.link.endpoint.embedded:  # it never comes back once its process has gone
            return isinstance(lease.outage, RefusedError) or lease.silence > self.settings.read_timeout
        if not (view := self.view()):
            return lease.silence > self.settings.read_timeout
        training = view.epoch > max(view.record.stopped, view.record.done)  # rule 8: etcd alone never stops workers
        return not training and lease.silence > view.job.spec.join_timeout


async def _revoke(store: GatewayStore, lease: AgentLease) -> None:
    if lease.id and not lease.outage:
        with contextlib.suppress(StoreError):
            await store.revoke(lease.id)

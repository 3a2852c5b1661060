"""One agent's part in the protocol: it joins, follows the job's record, and answers each change."""

import asyncio
import contextlib
import logging
import random
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec.structs import replace

from phalanx_train.engine.admission import Admission
from phalanx_train.engine.cooldown import HealthCooldown
from phalanx_train.engine.detector import Detector
from phalanx_train.engine.engine import Engine
from phalanx_train.engine.guests import Guests
from phalanx_train.engine.job_watcher import JobWatcher
from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.settings import Settings
from phalanx_train.errors import InfrastructureError, SupersededError, UnfitError
from phalanx_train.net.address import EVERY_INTERFACE, listen_in, listening_address, port_of
from phalanx_train.net.identity import own_address
from phalanx_train.net.peers import PeerServer
from phalanx_train.net.replica_network import ReplicaNetwork
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol import commands
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import (
    Accusation,
    AgentRecord,
    BrokenLink,
    Cause,
    Checkpoint,
    Failure,
    Fault,
    Holding,
    Job,
    Peer,
)
from phalanx_train.protocol.view import STEADY_TTLS, RecordCache, Seen
from phalanx_train.store.access import Guest
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.endpoint import StoreLink
from phalanx_train.store.failures import RefusedError
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.secret import vault_key
from phalanx_train.store.types import Span, StoreError, StoreLostError, StoreUnavailableError, Txn
from phalanx_train.util.aio import Notifier, Tasks, in_background
from phalanx_train.util.command import describe

log = logging.getLogger(__name__)


class Holder(Protocol):
    """What the protocol needs of the node's vault."""

    def fence(self, epoch: int) -> None: ...
    def begin(self, epoch: int, restore: Checkpoint) -> None: ...
    def holdings(self) -> tuple[Holding, ...]: ...


class Membership:
    """All of it runs on one event loop. `bell` rings at every change that a caller could wait for."""

    # Set by `join`.
    me: Peer
    store: GatewayStore
    agent_lease: AgentLease
    peers: PeerServer
    watcher: Seen[Job]

    def __init__(
        self, settings: Settings, holder: Holder | None = None, examine: Callable[[], Awaitable[str]] | None = None
    ) -> None:
        """`examine` says what is wrong with the node, if anything. It is asked before the node can be given ranks."""
        self.settings = settings
        self.keys = Keys(settings.job_id)
        self._guest = Guest.new(settings.job_id)  # used if the embedded store does not take this agent's secret
        self.link = StoreLink(settings.endpoint, self._guest, Guests)
        self.key = ""  # to the vaults. A guest gets it only once it is in the first gang
        self.notifier = Notifier()
        self.tasks = Tasks(self.fail)
        self.error: BaseException | None = None  # why this agent cannot go on
        self.joined = False
        self.epoch = 0  # the last that it was given ranks in
        self.replica_network: ReplicaNetwork | None = None
        self._holder = holder
        self._examine = examine
        self._cooldown = HealthCooldown(STEADY_TTLS * settings.spec.lease_ttl)
        self._standing = {"suspect": "", "cordoned": ""}  # as in the agent's record, which may not exist yet
        self._record_cache = RecordCache(self.keys)
        self._worker_listener: socket.socket | None = None
        self._worker_port = 0
        self._command = self._command_digest = ""
        self._has_seen_gang = False

    @property
    def job(self) -> Job:
        return self.watcher.record

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.notifier.ring()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or raise what has made this agent unable to go on."""
        await self.notifier.until(lambda: self.error or condition())
        if self.error:
            raise self.error

    async def join(self, serve: Callable[[PeerServer], None] | None = None) -> None:
        """Register with the job. `serve` adds routes to the agent's port before any peer can know of it."""
        settings = self.settings
        if settings.replica_interface:
            self.replica_network = ReplicaNetwork.on(settings.replica_interface)
        if settings.script:
            command = await in_background(describe, settings.script, f"store {settings.job_id}")
            self._command, self._command_digest = str(command), command.typed_digest
        timeout = min(settings.read_timeout, settings.spec.join_timeout)
        self.store = await self.link.open(settings.is_host, settings.request_timeout, timeout)
        host = await own_address(settings.local_addr, self.link.endpoint.members, timeout)
        self._listening_address = await asyncio.to_thread(listening_address, host)
        if self.replica_network:
            self.replica_network.check_beside(host)
        listener = listen_in(self._listening_address, settings.agent_ports)
        self.peers = PeerServer(listener, self._guest.incarnation, self.tasks)
        port = port_of(listener)
        about = settings.workers, settings.shared, settings.role, settings.path, settings.nvlink
        self.me = Peer(settings.node, self._guest.incarnation, host, port, *about, self._listen_for_shards(port))
        if serve:
            serve(self.peers)
        self._listen_for_workers()
        self.agent_lease = AgentLease(self.store, self.keys, settings.spec.lease_ttl, self.notifier)
        self.tasks.spawn(self.agent_lease.keep_alive())
        self.tasks.spawn(self._mind_the_store())
        await self.until(lambda: self.agent_lease.lease)
        await self._probe()
        secret = None if self.store.is_guest else self.link.secret.value
        job = await Admission(
            self.store, settings, self.agent_lease, self._introduce, secret, self._check_command
        ).join()
        self._has_seen_gang = bool(job.members)
        if secret is None:
            self.tasks.spawn(self._fetch_key())
        else:
            self._set_key(vault_key(secret, job.key))
        self._detector = Detector(self.me, self.tasks, self._accuse, self._report_links)
        self.tasks.spawn(self.agent_lease.publish())
        JobWatcher(self.store, self._record_cache, settings.spec.lease_ttl, self._on_watcher).start(self.tasks)
        await self.until(lambda: self.joined)
        self.agent_lease.update(**self._standing)  # it may have changed meanwhile
        self.tasks.spawn(self._answer_accusations())
        self.tasks.spawn(self._run_engine_when_due())

    async def next_epoch(self) -> Job:
        """Say that no worker runs here, and return the job once it has ranks for this node, or a verdict."""
        if self.epoch and not self.is_over:
            self.propose(Fault.RETRY, "its agent stopped the workers")
        while True:
            job = self.job
            if job.phase.final:
                return job
            if (over := max(job.over, self.epoch)) > self.agent_lease.record.stopped:
                await self._probe()
                self._stopped(over)
                continue
            if job.phase.active and job.epoch > over:
                if self._holder:
                    self._holder.begin(job.epoch, job.restore)
                if self.me in job.members:
                    self.epoch = job.epoch
                    return job
            await self.until(lambda: self.job is not job)  # noqa: B023

    @property
    def is_over(self) -> bool:
        """Whether the store has ended this node's epoch, in order to form another."""
        return self.job.over >= self.epoch

    @property
    def has_accused_member(self) -> bool:
        accused = self._record_cache.accusations
        return any(self.keys.accusation(member.incarnation) in accused for member in self.job.members)

    def propose(self, fault: Fault, detail: str, spoilt: str = "") -> None:
        """Ask for this node's epoch to end. The first reason stands, unless a later one stops the job."""
        self._propose(Cause(fault, self.epoch, self.me.node, detail, spoilt=spoilt))

    def hand_over(self, node: str, detail: str) -> None:
        """Ask for this node's epoch to end as planned, on account of `node`."""
        self._propose(Cause(Fault.MOVE, self.epoch, node, detail))

    def suspect(self, verdict: str) -> None:
        """Say what is wrong with this node; "" if nothing is."""
        verdict = self._cooldown.judge(verdict, self.joined and self.me in self.job.members, time.monotonic())
        self._declare("suspect", verdict, "the health probes pass again")

    def check_link(self, peer: Peer) -> None:
        """A request to `peer` has failed: test the link, and report it for as long as it is broken."""
        self._detector.check(peer)

    def cordon(self, reason: str) -> None:
        """Say why the node's scheduler wants it cleared; "" if it does not."""
        self._declare("cordoned", reason, "no longer cordoned")

    def blame(self, failure: Failure, detail: str, fault: Fault = Fault.CRASH) -> None:
        """Report a worker's failure in this node's epoch, or put a better account in place of the last."""
        earlier = self.agent_lease.record.cause
        stands = earlier and (earlier.fault is Fault.ABORT or earlier.epoch == self.epoch)
        if not (earlier and stands) or earlier.fault in (Fault.CRASH, fault):
            self.agent_lease.update(cause=Cause(fault, self.epoch, self.me.node, detail, failure))

    def take_worker_listener(self) -> socket.socket:
        """The socket that the job's record names as this epoch's worker store, if this node is first."""
        listener, self._worker_listener = self._worker_listener, None
        assert listener is not None
        return listener

    async def leave(self, linger: float | None) -> None:
        """Give up the lease. The embedded store's host then serves the others for up to `linger` seconds."""
        await self.tasks.close()
        if self._worker_listener:
            self._worker_listener.close()
        try:
            with contextlib.suppress(StoreError):
                if hasattr(self, "agent_lease") and self.agent_lease.lease and not self.agent_lease.outage:
                    await self.store.revoke(self.agent_lease.lease)
            if self.link.server:
                await self.link.server.deserted(linger)
        finally:
            await self.link.close()

    def _propose(self, cause: Cause) -> None:
        earlier = self.agent_lease.record.cause
        stands = earlier and earlier.epoch == self.epoch and cause.fault is not Fault.ABORT
        if not (stands or (earlier and earlier.fault is Fault.ABORT)):
            self.agent_lease.update(cause=cause)

    def _declare(self, field: str, text: str, relief: str) -> None:
        if text != self._standing[field]:
            log.warning("%s", f"{field}: {text}" if text else relief)
            self._standing[field] = text
            if self.joined:
                self.agent_lease.update(**self._standing)

    async def _probe(self) -> None:
        if self._examine:
            self.suspect(await self._examine())

    def _introduce(self, job: Job) -> AgentRecord:
        position, port = self.settings.position, self._worker_port
        agent = AgentRecord(run=job.run, peer=self.me, position=position, stopped=job.over, worker_port=port)
        agent = replace(agent, command=self._command, command_digest=self._command_digest)
        return replace(agent, guest=self.store.is_guest, **self._standing)

    def _stopped(self, epoch: int) -> None:
        # The fence comes first: a shard that arrived after the report could be sealed and yet unknown.
        if self._holder:
            self._holder.fence(epoch)
        self._listen_for_workers()
        holdings = self._holder.holdings() if self._holder else ()
        self.agent_lease.update(stopped=epoch, holdings=holdings, worker_port=self._worker_port)

    def _listen_for_shards(self, agent_port: int) -> tuple[str, int] | None:
        """Where this agent answers on the replica network, if it is on one."""
        if self.replica_network is None:
            return None
        if self._listening_address in (ip := self.replica_network.ip, EVERY_INTERFACE):
            return ip, agent_port
        self.peers.listen(listener := listen_in(ip, self.settings.agent_ports))
        return ip, port_of(listener)

    def _listen_for_workers(self) -> None:
        """Take a new port, since a worker of an epoch that is over may still dial the last one."""
        old = self._worker_listener
        self._worker_listener = listen_in(self._listening_address, self.settings.worker_ports, after=self._worker_port)
        self._worker_port = port_of(self._worker_listener)
        if old:
            old.close()

    def _on_watcher(self) -> None:
        if self._record_cache.job is None:
            raise StoreLostError(f"the record of {self.keys.title} has been deleted from the store")
        if self._record_cache.job.record.run != self.agent_lease.record.run:
            raise SupersededError(f"{self.keys.title} was launched again while this agent was cut off")
        lacks_key = self._record_cache.job.record.members and not self.key  # `_fetch_key` comes back here
        if not lacks_key and (not self.joined or self._record_cache.job is not self.watcher):
            self.watcher, self.joined = self._record_cache.job, True
            self._detector.follow(self.job, self.key)
            if self.job.members and not self._has_seen_gang:  # it may have come in time, and been given no ranks
                self._has_seen_gang = True
                try:
                    self._check_command(self.job, (self.settings.position or 0) >= len(self.job.members))
                except UnfitError as error:
                    self.fail(error)
        self.notifier.ring()

    def _check_command(self, job: Job, is_vacant: bool) -> None:
        # With --node-rank 0 and the store's port taken, this is the first node of another launch.
        is_rival = self.settings.position == 0 and self.link.port_taken
        replaces = self.settings.position if is_vacant and not is_rival else None
        if difference := commands.mismatch(job, self._command, self._command_digest, replaces):
            raise UnfitError(f"cannot join {self.keys.title}: {difference}")

    def _set_key(self, key: str) -> None:
        self.key = key
        self.peers.set_key(key)

    async def _fetch_key(self) -> None:
        """As a guest. If the first gang is formed without this agent, the store refuses its next request."""
        record_cache, timeout = self._record_cache, self.settings.spec.join_timeout + self.settings.read_timeout
        if not await self.notifier.until(lambda: record_cache.job and record_cache.job.record.members, timeout):
            raise InfrastructureError(f"{self.keys.title} has not formed within {timeout:g} s")
        while not self.key:
            try:
                self._set_key(await self.store.vault_key())
            except StoreUnavailableError:
                await asyncio.sleep(RETRY_INTERVAL)
        self._on_watcher()

    async def _retry(self, txn: Txn) -> None:
        while True:
            with contextlib.suppress(StoreUnavailableError):
                await self.store.transact(txn)
                return
            await asyncio.sleep(RETRY_INTERVAL)

    async def _accuse(self, peer: Peer, evidence: str) -> None:
        await self._retry(actions.accuse(self.keys, peer, Accusation(accuser=self.me.node, evidence=evidence)))

    def _report_links(self, links: tuple[BrokenLink, ...]) -> None:
        self.agent_lease.update(broken_links=links)

    async def _answer_accusations(self) -> None:
        key, answered = self.keys.accusation(self.me.incarnation), None
        while True:
            await self.notifier.until(lambda: self._record_cache.accusations.get(key) not in (None, answered))  # noqa: B023
            answered = self._record_cache.accusations[key]
            await self._retry(actions.answer(self.keys, self.me))
            log.warning(
                "link fault: %s could not reach this node (%s)", answered.record.accuser, answered.record.evidence
            )

    async def _run_engine_when_due(self) -> None:
        """Run the engine while the job names this node, or while none that it names is alive (rule 1)."""
        await self.notifier.until(lambda: self.key)  # a guest may not write the job's record before that
        while True:
            if await self.notifier.until(self._is_named, self._fallback_interval()) or await self._engines_gone():
                engine = self.tasks.spawn(Engine(self.store, self.keys, self.agent_lease, self.notifier).run())
                while self._is_named() or await self._engines_gone():
                    named = self.job.engines
                    interval = None if self._is_named() else self._fallback_interval()
                    await self.notifier.until(lambda: self.job.engines != named, interval)  # noqa: B023
                engine.cancel()

    def _is_named(self) -> bool:
        return self.me.node in self.job.engines

    def _fallback_interval(self) -> float:
        """Seconds between looks at the named engines. It is random, so that the agents do not all step in at once."""
        return self.job.spec.lease_ttl * random.uniform(0.5, 1.0)

    async def _engines_gone(self) -> bool:
        with contextlib.suppress(StoreUnavailableError):
            for node in self.job.engines:
                if (await self.store.read(Span(self.keys.agent(node)))).entries:
                    return False
            return True
        return False

    async def _mind_the_store(self) -> None:
        """Say when the store comes and goes, and give it up when waiting longer has no point."""
        agent_lease, endpoint = self.agent_lease, self.link.endpoint
        while True:
            await self.notifier.until(lambda: agent_lease.outage)
            if not endpoint.embedded:
                log.warning("etcd does not answer (%s); workers go on, and seals pause", agent_lease.outage)
            await self.notifier.until(lambda: not agent_lease.outage or self._store_is_lost())
            if agent_lease.outage:
                what = "the embedded store's host" if endpoint.embedded else "etcd"
                advice = "; with etcd://, a job survives any node" if endpoint.embedded else ""
                raise StoreLostError(f"lost {what}: {agent_lease.outage}{advice}")
            if not endpoint.embedded:
                log.info("etcd answers again")

    def _store_is_lost(self) -> bool:
        agent_lease, settings = self.agent_lease, self.settings
        if self.link.endpoint.embedded:  # it never comes back once its process has gone
            return isinstance(agent_lease.outage, RefusedError) or agent_lease.silence > settings.read_timeout
        if not self.joined:
            return agent_lease.silence > settings.read_timeout
        record = agent_lease.record
        training = self.epoch > max(record.stopped, record.done)  # rule 8: then etcd alone never stops workers
        return not training and agent_lease.silence > self.job.spec.join_timeout

"""An agent's part in a job that it has joined: it drives `protocol.lifecycle`, and runs the engine when due."""

import contextlib
import logging
import random
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from phalanx_train.engine.engine import Engine
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import SupersededError, UnfitError
from phalanx_train.net.address import listen_in, port_of
from phalanx_train.net.peers import PeerServer
from phalanx_train.protocol import lifecycle
from phalanx_train.protocol.lifecycle import Action, AgentError, NodeView, Signals, WorkersView
from phalanx_train.protocol.records import Accusation, Checkpoint, Holding, Job
from phalanx_train.protocol.view import Seen
from phalanx_train.store.client import GatewayStore
from phalanx_train.store.types import Span, StoreUnavailableError
from phalanx_train.util.aio import Runtime

log = logging.getLogger(__name__)


class Holder(Protocol):
    """What the protocol needs of the node's vault."""

    epoch: int  # the newest that has begun
    over: int  # the newest that is fenced

    def fence(self, epoch: int) -> None:
        """Refuse every request of this epoch and of earlier ones."""

    def begin(self, epoch: int, restore: Checkpoint) -> None:
        """Accept the requests of this epoch, which starts from `restore`."""

    def holdings(self) -> tuple[Holding, ...]:
        """The shards that the vault has."""


class EmptyHolder:
    """The `Holder` of a node that keeps no checkpoints, as under torch's own agent."""

    def __init__(self) -> None:
        self.epoch = self.over = 0

    def fence(self, epoch: int) -> None:
        """Note that the epoch is over."""
        self.over = epoch

    def begin(self, epoch: int, restore: Checkpoint) -> None:
        """Note that the epoch has begun."""
        self.epoch = epoch

    def holdings(self) -> tuple[Holding, ...]:
        """No shards."""
        return ()


class WorkerPort:
    """The socket that this node offers for the next epoch's worker store."""

    def __init__(self, address: str, ports: range) -> None:
        self.number = 0
        self._address = address
        self._ports = ports
        self._listener: socket.socket | None = None

    def renew(self) -> None:
        """Take a new port, since a worker of an epoch that is over may still dial the last one."""
        listener = listen_in(self._address, self._ports, after=self.number)
        self.close()
        self._listener, self.number = listener, port_of(listener)

    def take(self) -> socket.socket:
        """Give the socket to the caller, who serves the worker store on it and closes it."""
        listener, self._listener = self._listener, None
        assert listener is not None
        return listener

    def close(self) -> None:
        """Close the socket, unless it was taken."""
        if self._listener:
            self._listener.close()


@dataclass(frozen=True)
class Membership:
    """What `JobClient.join` returns. The agent keeps it, and hands each of its parts only what that part needs."""

    view: JobView
    reporter: Reporter
    store: GatewayStore
    lease: AgentLease
    runtime: Runtime
    peers: PeerServer
    worker_port: WorkerPort
    holder: Holder
    probe: Callable[[], Awaitable[None]]  # runs the health probes, and reports what they find

    def start(self) -> None:
        """Begin to report, and to answer peers, who have waited until now. Add the routes to `peers` first."""
        for work in (self.reporter.publish, self._watch_peers, self._answer_accusations, self._run_engine_when_due):
            self.runtime.tasks.spawn(work())

    async def next_action(self, local: Callable[[], tuple[WorkersView | None, Signals]]) -> Action:
        """Wait until the lifecycle has an action for this node. `local` gives the state of its workers and signals."""
        while (action := self._decide(*local())) is None:
            await self.view.notifier.until(lambda: self._decide(*local()))
        return action

    async def perform(self, action: Action) -> None:
        """Do the vault's and the store's part of an action. The workers' part is the caller's."""
        match action:
            case lifecycle.OpenVault(epoch, restore):
                self.holder.begin(epoch, restore)
            case lifecycle.StartWorkers(job):
                self.reporter.epoch = job.epoch
            case lifecycle.Fence(epoch):
                self.holder.fence(epoch)
            case lifecycle.Propose(fault, detail):
                self.reporter.propose(fault, detail)
            case lifecycle.ReportStopped(epoch):
                await self.probe()
                self.worker_port.renew()
                self.reporter.stopped(epoch, self.holder.holdings(), self.worker_port.number)
            case lifecycle.Exit(has_verdict=False):
                assert self.view.error
                raise self.view.error

    async def next_epoch(self) -> Job:
        """Return the job once it has ranks for this node, or a verdict.

        This is the driver for a caller that stops its workers by itself, and has done so.
        """
        while True:
            action = await self.next_action(lambda: (None, Signals()))
            await self.perform(action)
            if isinstance(action, lifecycle.StartWorkers | lifecycle.Exit):
                return self.view.job

    def _decide(self, workers: WorkersView | None, signals: Signals) -> Action | None:
        view = self.view
        node = NodeView(
            job=view.job,
            record=view.record,
            epoch=view.epoch,
            vault_epoch=self.holder.epoch,
            vault_over=self.holder.over,
            workers=workers,
            signals=signals,
            error=_kind_of(view.error) if view.error else None,
        )
        return lifecycle.next_action(node)

    async def _watch_peers(self) -> None:
        await self.view.notifier.until(lambda: self.view.key)
        self.peers.set_key(self.view.key)
        while True:
            self.reporter.detector.follow(job := self.view.job, self.view.key)
            await self.view.changed(job)

    async def _answer_accusations(self) -> None:
        answered = None
        while True:
            answered = await self._next_accusation(answered)
            await self.reporter.answer_accusation()
            log.warning(
                "link fault: %s could not reach this node (%s)", answered.record.accuser, answered.record.evidence
            )

    async def _next_accusation(self, answered: Seen[Accusation] | None) -> Seen[Accusation]:
        await self.view.notifier.until(lambda: self.view.accusation not in (None, answered))
        assert self.view.accusation
        return self.view.accusation

    async def _run_engine_when_due(self) -> None:
        """Run the engine while the job names this node, or while none that it names is alive (rule 1)."""
        view = self.view
        await view.notifier.until(lambda: view.key)  # a guest may not write the job's record before that
        while True:
            if await view.notifier.until(self._is_named, self._fallback_interval()) or await self._engines_gone():
                engine = self.runtime.tasks.spawn(Engine(self.store, view, self.lease).run())
                while self._is_named() or await self._engines_gone():
                    await self._engines_changed(None if self._is_named() else self._fallback_interval())
                engine.cancel()

    async def _engines_changed(self, timeout: float | None) -> None:
        named = self.view.job.engines
        await self.view.notifier.until(lambda: self.view.job.engines != named, timeout)

    def _is_named(self) -> bool:
        return self.view.me.node in self.view.job.engines

    def _fallback_interval(self) -> float:
        """Seconds between looks at the named engines. It is random, so that the agents do not all step in at once."""
        return self.view.job.spec.lease_ttl * random.uniform(0.5, 1.0)

    async def _engines_gone(self) -> bool:
        with contextlib.suppress(StoreUnavailableError):
            for node in self.view.job.engines:
                if (await self.store.read(Span(self.view.keys.agent(node)))).entries:
                    return False
            return True
        return False


def _kind_of(error: BaseException) -> AgentError:
    if isinstance(error, SupersededError):
        return AgentError.SUPERSEDED
    return AgentError.UNFIT if isinstance(error, UnfitError) else AgentError.OTHER

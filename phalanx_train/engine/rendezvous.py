"""RRP as a torch `RendezvousHandler`."""

import asyncio
import socket
import threading
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from phalanx_train import __version__
from phalanx_train.compat.torchrun import serve_store
from phalanx_train.engine.membership import Membership
from phalanx_train.engine.settings import Settings, parse_conf
from phalanx_train.protocol.records import Fault, Job, Peer, Spec
from phalanx_train.store.endpoint import Endpoint

T = TypeVar("T")

BACKEND = "rrp"


class Epoch(RendezvousInfo):
    """A node's place in one epoch, and that epoch's own worker store: no group can span two epochs."""

    def __init__(self, job: Job, me: Peer, listener: socket.socket | None) -> None:
        self.job = job
        self.ranks = job.ranks(me)
        self.master = RendezvousStoreInfo(job.members[0].host, job.worker_port)
        self._rank = job.members.index(me)
        self._connected: Store | None = None
        if listener:
            self._connected = serve_store(me.host, job.worker_port, listener)

    @property
    def store(self) -> Store:
        """Dialled on first use, since a dial cannot be interrupted if the first member has just died."""
        if self._connected is None:
            timeout = timedelta(seconds=self.job.spec.join_timeout)
            self._connected = TCPStore(self.master.master_addr, self.master.master_port, timeout=timeout)
        return self._connected

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return len(self.job.members)

    @property
    def bootstrap_store_info(self) -> RendezvousStoreInfo:
        return self.master

    def close(self) -> None:
        self._connected = None  # a TCPStore stops with its last reference


class RRPRendezvousHandler(RendezvousHandler):
    """A blocking face on a `Membership`, whose event loop runs on another thread than the caller's."""

    def __init__(self, membership: Membership, loop: asyncio.AbstractEventLoop) -> None:
        self._membership = membership
        self._loop = loop
        self._epoch: Epoch | None = None

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._membership.settings.job_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> Epoch:
        """Call this once the node's workers have stopped. A spare waits here until it is needed."""
        self._end_epoch()
        job, listener = self._call(self._next_epoch())
        self._epoch = Epoch(job, self._membership.me, listener)
        return self._epoch

    def is_closed(self) -> bool:
        return self._membership.joined and self._membership.job.phase.final

    def set_closed(self) -> None:
        self._call(self._close())

    def num_nodes_waiting(self) -> int:
        """Not zero when the workers must restart. Spares are not waiting in this sense."""
        return int(self._epoch is not None and self._membership.is_over)

    def shutdown(self) -> bool:
        self._end_epoch()
        self._call(self._membership.leave(linger=self._membership.settings.read_timeout))
        return True

    def _end_epoch(self) -> None:
        if self._epoch:
            self._epoch.close()
            self._epoch = None

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _next_epoch(self) -> tuple[Job, socket.socket | None]:
        membership = self._membership
        if not membership.joined:
            await membership.join()
        job = await membership.next_epoch()
        if job.phase.final:
            raise RendezvousClosedError(f"{membership.keys.title} has {job.phase.lower()}. {job.reason}".strip())
        return job, membership.take_worker_listener() if job.members[0] == membership.me else None

    async def _close(self) -> None:
        membership = self._membership
        if membership.joined and membership.me in membership.job.members:
            membership.propose(Fault.ABORT, "its agent closed the rendezvous")
            await membership.notifier.until(lambda: membership.job.phase.final, membership.settings.read_timeout)


class _UnattendedHandler(RRPRendezvousHandler):
    """For torch's own agent, which tells a handler nothing of its workers and counts its own restarts."""

    def __init__(self, settings: Settings) -> None:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="phalanx-rrp", daemon=True).start()
        super().__init__(Membership(settings), loop)

    def next_rendezvous(self) -> Epoch:
        epoch = super().next_rendezvous()
        self._loop.call_soon_threadsafe(lambda: self._membership.agent_lease.update(ready=epoch.job.epoch))
        return epoch

    def shutdown(self) -> bool:
        if self._loop.is_running():
            self._call(self._finish())
            super().shutdown()
            self._loop.call_soon_threadsafe(self._loop.stop)
        return True

    async def _finish(self) -> None:
        """After torch's exit barrier every member comes here at once; one that comes alone has failed."""
        membership = self._membership
        if self._epoch:
            membership.agent_lease.update(done=membership.epoch)
            if not await membership.notifier.until(lambda: membership.job.phase.final, membership.job.spec.lease_ttl):
                await self._close()


def create_handler(params: RendezvousParameters) -> RendezvousHandler:
    """The creator to register with torch's `rendezvous_handler_registry` under the name `rrp`."""
    for_spec, for_settings, _ = parse_conf(params.config)
    spec = Spec(__version__, params.min_nodes, params.max_nodes, replicas=1, **for_spec)
    endpoint = Endpoint.parse(params.endpoint or "localhost", params.config)
    return _UnattendedHandler(Settings(endpoint, params.run_id, spec, local_addr=params.local_addr, **for_settings))

"""RRP as a torch `RendezvousHandler`."""

import asyncio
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
from phalanx_train.engine.client import JobClient
from phalanx_train.engine.membership import Membership, WorkerPort
from phalanx_train.engine.settings import Settings, parse_conf
from phalanx_train.protocol.records import Fault, Job, Peer, Spec
from phalanx_train.store.endpoint import Endpoint

T = TypeVar("T")

BACKEND = "rrp"


class Epoch(RendezvousInfo):
    """A node's place in one epoch, and that epoch's own worker store: no group can span two epochs."""

    def __init__(self, job: Job, me: Peer, worker_port: WorkerPort) -> None:
        self.job = job
        self.ranks = job.ranks(me)
        self.master = RendezvousStoreInfo(job.members[0].host, job.worker_port)
        self._rank = job.members.index(me)
        self._connected: Store | None = None
        if self._rank == 0:
            self._connected = serve_store(me.host, job.worker_port, worker_port.take())

    @property
    def store(self) -> Store:
        """The workers' store. It is dialled on first use, since a dial to a dead member cannot be interrupted."""
        if self._connected is None:
            timeout = timedelta(seconds=self.job.spec.join_timeout)
            self._connected = TCPStore(self.master.master_addr, self.master.master_port, timeout=timeout)
        return self._connected

    @property
    def rank(self) -> int:
        """The node's place among the members."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of members, which are nodes and not workers."""
        return len(self.job.members)

    @property
    def bootstrap_store_info(self) -> RendezvousStoreInfo:
        """The address of the workers' store."""
        return self.master

    def close(self) -> None:
        """Stop serving the workers' store, or disconnect from it."""
        self._connected = None  # a TCPStore stops with its last reference


class RRPRendezvousHandler(RendezvousHandler):
    """The backend `rrp` for torch's own agent, which says nothing of its workers and counts its own restarts.

    Its methods block, while a `JobClient` runs on a thread of its own.
    """

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="phalanx-rrp", daemon=True).start()
        self._settings = settings
        self._client = JobClient(settings)
        self._membership: Membership | None = None
        self._epoch: Epoch | None = None

    def get_backend(self) -> str:
        """The name that `--rdzv-backend` takes."""
        return BACKEND

    def get_run_id(self) -> str:
        """The job's `--rdzv-id`."""
        return self._settings.job_id

    @property
    def use_agent_store(self) -> bool:
        """True: the first member's agent serves the workers' store, so rank 0 does not."""
        return True

    def next_rendezvous(self) -> Epoch:
        """Wait for ranks in a new epoch, once the node's workers have stopped. A spare waits until it is needed."""
        self._end_epoch()
        membership = self._membership = self._membership or self._call(self._join())
        job = self._call(membership.next_epoch())
        if job.phase.final:
            raise RendezvousClosedError(f"{membership.view.keys.title} has {job.phase.lower()}. {job.reason}".strip())
        self._epoch = Epoch(job, membership.view.me, membership.worker_port)
        self._loop.call_soon_threadsafe(membership.reporter.ready, job.epoch)
        return self._epoch

    def is_closed(self) -> bool:
        """Whether the job has its verdict."""
        return bool(self._membership and self._membership.view.job.phase.final)

    def set_closed(self) -> None:
        """Fail the job, if this node has ranks in it."""
        self._call(self._close())

    def num_nodes_waiting(self) -> int:
        """Not zero when the workers must restart. Spares are not waiting in this sense."""
        return int(bool(self._epoch and self._membership and self._membership.view.is_over))

    def shutdown(self) -> bool:
        """Say that this node's workers are done, and leave the job."""
        if self._loop.is_running():
            self._call(self._finish())
            self._end_epoch()
            self._call(self._client.leave(linger=self._settings.read_timeout))
            self._loop.call_soon_threadsafe(self._loop.stop)
        return True

    def _end_epoch(self) -> None:
        if self._epoch:
            self._epoch.close()
            self._epoch = None

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _join(self) -> Membership:
        membership = await self._client.join()
        membership.start()
        return membership

    async def _close(self) -> None:
        if self._membership and (view := self._membership.view).is_member:
            self._membership.reporter.propose(Fault.ABORT, "its agent closed the rendezvous")
            await view.notifier.until(lambda: view.job.phase.final, self._settings.read_timeout)

    async def _finish(self) -> None:
        """After torch's exit barrier every member comes here at once; one that comes alone has failed."""
        if self._membership and self._epoch:
            view = self._membership.view
            self._membership.reporter.done(view.epoch)
            if not await view.notifier.until(lambda: view.job.phase.final, view.job.spec.lease_ttl):
                await self._close()


def create_handler(params: RendezvousParameters) -> RendezvousHandler:
    """Make the handler. This is registered with torch's `rendezvous_handler_registry` under the name `rrp`."""
    for_spec, for_settings, _ = parse_conf(params.config)
    spec = Spec(__version__, params.min_nodes, params.max_nodes, replicas=1, **for_spec)
    endpoint = Endpoint.parse(params.endpoint or "localhost", params.config)
    return RRPRendezvousHandler(Settings(endpoint, params.run_id, spec, local_addr=params.local_addr, **for_settings))

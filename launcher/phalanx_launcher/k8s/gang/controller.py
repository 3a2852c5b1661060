"""Runs `decide` against the store and the API server. It holds no policy, and no state that safety needs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable
from dataclasses import replace
from http import HTTPStatus

from phalanx_launcher.config.gang_api import CLAIM_LABEL
from phalanx_launcher.k8s.gang import objects
from phalanx_launcher.k8s.gang.allocation import QUEUE, Queue, read_claim, salvage
from phalanx_launcher.k8s.gang.api_server import (
    FAILURES,
    ApiServer,
    Claims,
    DeviceClasses,
    Nodes,
    OptionalReflector,
    Pods,
    Policies,
    Reflector,
    Sets,
    Slices,
    code_of,
    explain,
)
from phalanx_launcher.k8s.gang.decide import Evict, Pin, Release, decide, pod_actions
from phalanx_launcher.k8s.gang.jobs import job_id_of, progress_of, read_job, wide_job
from phalanx_launcher.k8s.gang.model import GangClaim, JobProgress, PodStage, WideJob
from phalanx_launcher.k8s.gang.nodes import NodeInventory, RailReader
from phalanx_launcher.k8s.gang.status import WARNING_PHASES, status_of
from phalanx_launcher.k8s.gang.world import GangState, World
from phalanx_train.protocol.keys import CLAIMS
from phalanx_train.protocol.records import Claim, RecordError, decode
from phalanx_train.protocol.view import Seen
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import Change, Span, Store, StoreUnavailableError
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

_MIN_PAUSE = 0.05  # seconds between rounds at the least, in which changes accumulate
_MAX_PAUSE = 1.0  # and at the most, for timeouts and for what failed
_RETRY = 2.0  # seconds before a write that has changed nothing is sent again
_MAX_CONCURRENT_WRITES = 8
_OUTDATED = HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND  # the watch brings what has changed


def _read_queue(value: bytes) -> Queue:
    try:
        return decode(QUEUE, value, Queue)
    except RecordError as error:
        log.warning("%s. The queue's counts start again", error)
        return Queue()


def _read_owner(key: str, value: bytes) -> Claim:
    try:
        return read_claim(key, value)
    except RecordError as error:
        claim = salvage(value)
        log.warning("%s. Gangs keep off the %d nodes that it names", error, len(claim.nodes))
        return claim


class Controller:
    """Admits, pins and repairs gangs, and keeps their claims' statuses current. Several replicas may run."""

    def __init__(self, server: ApiServer, store: Store, progress_every: float) -> None:
        self._server, self._store, self._progress_every = server, store, progress_every
        self._notifier, self._has_changes = Notifier(), False
        self._nodes = Reflector(server, Nodes, objects.kube_node, self._wake)
        self._pods = Reflector(server, Pods, objects.pod_info, self._wake)
        self._claims = Reflector(server, Claims, objects.claim, self._wake)
        self._policies = Reflector(server, Policies, objects.policy, self._wake)
        self._classes = OptionalReflector(server, DeviceClasses, objects.device_class, self._wake)
        self._sets = OptionalReflector(server, Sets, objects.leader_worker_set, self._wake)
        self._slices = OptionalReflector(server, Slices, objects.resource_slice, self._wake)
        optional = self._classes, self._sets, self._slices
        self._reflectors = self._nodes, self._pods, self._claims, self._policies, *optional
        self._mirrors = Mirror(store, CLAIMS, self._apply), Mirror(store, Span(QUEUE), self._apply)
        self._owners: dict[str, Seen[Claim]] = {}
        self._queue = Seen(Queue(), 0)
        self._inventory, self._inventory_at, self._rails = NodeInventory(()), 0, RailReader()
        self._wide: dict[str, WideJob] = {}
        self._sent: dict[tuple[str, ...], float] = {}  # by purpose, uid and version: when the round that sent it ended
        self._refused: set[str] = set()  # the uids of the pods whose pins were refused
        self._stuck_since: dict[str, float] = {}
        self._creating_since: dict[str, float] = {}
        self._write_slots = asyncio.Semaphore(_MAX_CONCURRENT_WRITES)
        self._last_warning = ""

    async def run(self) -> None:
        """Watch the cluster and the store, and act on them, until cancelled."""
        loops = [*(each.run() for each in self._reflectors), *(each.run() for each in self._mirrors)]
        tasks = [asyncio.create_task(loop) for loop in (*loops, self._rounds(), self._follow_jobs())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _wake(self) -> None:
        self._has_changes = True
        self._notifier.notify()

    def _apply(self, changes: list[Change]) -> None:
        for change in changes:
            key, value, revision = change.key, change.value, change.revision
            if key == QUEUE:
                self._queue = Seen(Queue(), 0) if value is None else Seen(_read_queue(value), revision)
            elif value is None:
                self._owners.pop(key, None)
            else:
                self._owners[key] = Seen(_read_owner(key, value), revision)
        self._wake()

    def _is_synced(self) -> bool:
        return all(each.current for each in self._reflectors) and all(each.revision for each in self._mirrors)

    def _world(self) -> World:
        if self._inventory_at != (changes := self._nodes.changes + self._slices.changes):
            rails = self._rails.read(self._slices.items.values())
            self._inventory, self._inventory_at = NodeInventory(self._nodes.items.values(), rails), changes
        infos, now = self._pods.items.values(), time.time()
        pods = [each.pod for each in infos if each.pod]
        self._refused &= {pod.uid for pod in pods if pod.stage is PodStage.WAITING}
        stuck = self._refused | {pod.uid for pod in pods if pod.stage is PodStage.PINNED and pod.unschedulable}
        stuck |= {pod.uid for pod in pods if pod.stalled}
        self._stuck_since = {uid: self._stuck_since.get(uid, now) for uid in stuck}
        # A pull that fails and is tried again goes back and forth between the two, and must not start the clock anew.
        creating = (pod.uid for pod in pods if pod.creating or pod.stalled)
        self._creating_since = {uid: self._creating_since.get(uid, now) for uid in creating}
        return World(
            inventory=self._inventory,
            claims=list(self._claims.items.values()),
            pods=pods,
            loads=[each.load for each in infos if each.load],
            policies={policy.name: policy for policy in self._policies.items.values()},
            owners=dict(self._owners),
            revision=self._mirrors[0].revision,
            queue=self._queue,
            stuck_since=self._stuck_since,
            now=now,
            creating_since=self._creating_since,
            dra=frozenset().union(*self._classes.items.values()),
            sets={(each.namespace, each.name): each for each in self._sets.items.values()},
            wide=self._wide,
        )

    async def _rounds(self) -> None:
        while not await self._notifier.until(self._is_synced, _RETRY):
            try:
                await self._mirrors[0].refresh()
            except StoreUnavailableError as error:
                self._warn_once(f"the store does not answer: {error}")
        log.info("following %d nodes and %d claims", len(self._nodes.items), len(self._claims.items))
        while True:
            await self._notifier.until(self._is_synced)
            began, self._has_changes = time.process_time(), False
            await self._round(self._world())
            now = time.monotonic()
            self._sent = {key: min(sent, now) for key, sent in self._sent.items() if now < sent + _RETRY}
            # On a busy cluster something has always changed, and the watches need their share of the time.
            await asyncio.sleep(min(max(_MIN_PAUSE, time.process_time() - began), _MAX_PAUSE))
            await self._notifier.until(lambda: self._has_changes, _MAX_PAUSE)

    async def _round(self, world: World) -> None:
        await asyncio.gather(*(self._act(gang, action) for gang in world.gangs for action in pod_actions(gang)))
        for gang, _ in decide(world):
            try:
                if await self._commit(world, gang):
                    return  # this world is now out of date, so its statuses are not written
            except (StoreUnavailableError, *FAILURES) as error:
                self._warn_once(f"cannot decide for {gang}, and will try again: {explain(error)}")
                break
        await asyncio.gather(*(self._update_status(world, claim) for claim in world.claims))

    async def _commit(self, world: World, gang: GangState) -> bool:
        """Read the gang afresh, decide again, and write the decision. Returns whether there was one.

        The watches may be behind what another replica has recorded.
        """
        where = {"namespace": gang.namespace}
        claims, _ = await self._server.read(Claims, objects.claim, fields={"metadata.name": gang.name}, **where)
        infos, _ = await self._server.read(Pods, objects.pod_info, labels={CLAIM_LABEL: gang.name}, **where)
        if gang.claim and gang.uid in world.wide:  # its idle spare may have become a member since the last poll
            found = await read_job(self._store, gang, job_id_of(gang, gang.claim))
            world = replace(world, wide={gang.uid: job} if found and (job := wide_job(gang, *found)) else {})
        name = gang.namespace, gang.name
        reread = {pod.uid for pod in world.pods_naming(*name)} | infos.keys()
        world = replace(
            world,
            claims=[*(each for each in world.claims if (each.namespace, each.name) != name), *claims.values()],
            pods=[
                *(each for each in world.pods if (each.namespace, each.claim) != name),
                *(each.pod for each in infos.values() if each.pod),
            ],
            # Or a pod that has just gone would keep its replacement off its node.
            loads=[
                *(each for each in world.loads if each.pod not in reread),
                *(each.load for each in infos.values() if each.load and each.load.pod),
            ],
        )
        if not (decision := next((decision for each, decision in decide(world) if each.uid == gang.uid), None)):
            return False
        landed = await self._store.transact(decision.txn)
        log.log(logging.INFO if landed else logging.DEBUG, "%s%s", decision.says, "" if landed else " (aborted)")
        for mirror in self._mirrors:
            await mirror.refresh()
        self._last_warning = ""
        return True

    async def _act(self, gang: GangState, action: Pin | Evict | Release) -> None:
        pod = action.pod
        if not self._is_due(type(action).__name__, pod.uid, pod.version):
            return
        if isinstance(action, Release):
            await self._send(f"the gate of {pod.name} cannot be lifted", self._server.release(pod))
            return
        if isinstance(action, Pin):
            reason, message = "PinRefused", f"{pod.name} cannot be pinned to {action.node}"
            refusal = await self._send(message, self._server.pin(pod, action.node, action.levels))
            if not refusal:
                return
            self._refused.add(pod.uid)
            message += f": {refusal}"
        else:
            reason, message = _why_evicted(action)
            await self._send(f"{pod.name} cannot be evicted", self._server.evict(pod))
        if gang.claim:
            await self._emit_event(gang.claim, pod.uid, reason, message, warning=reason != "Tightening")

    async def _update_status(self, world: World, claim: GangClaim) -> None:
        status = status_of(world, claim, _timestamp())
        if status == claim.status or not self._is_due("status", claim.uid, claim.version):
            return
        if status.phase != claim.status.phase:  # first, so that no kill can come between and lose it
            await self._emit_event(
                claim, claim.version, status.phase, status.conditions[0].message, status.phase in WARNING_PHASES
            )
        await self._send(
            f"the status of {claim.namespace}/{claim.name} cannot be set", self._server.set_status(claim, status)
        )

    async def _emit_event(self, claim: GangClaim, key: str, reason: str, message: str, warning: bool) -> None:
        event = self._server.create_event(claim, key, reason, message, warning, _timestamp())
        await self._send(f"no Event can be made in {claim.namespace}", event)

    async def _follow_jobs(self) -> None:
        """Copy each job's progress to its claim. This polls, since a job may seal many times a second."""
        while True:
            await asyncio.sleep(self._progress_every)
            wide = {}
            for gang in self._world().gangs if self._is_synced() else ():
                if (claim := gang.claim) and (job_id := job_id_of(gang, claim)):
                    with contextlib.suppress(StoreUnavailableError):
                        if found := await read_job(self._store, gang, job_id):
                            wide[gang.uid] = wide_job(gang, *found)
                            await self._update_progress(claim, progress_of(job_id, *found))
            self._wide = {uid: job for uid, job in wide.items() if job}

    async def _update_progress(self, claim: GangClaim, progress: JobProgress) -> None:
        if progress != claim.progress:
            await self._send(
                f"the status of {claim.name} cannot be set", self._server.set_status(claim, {"job": progress})
            )

    def _is_due(self, *key: str) -> bool:
        """Whether to send a write: once for each version of its object, and again if that version stays."""
        if key in self._sent:
            return False
        self._sent[key] = math.inf
        return True

    async def _send(self, failure: str, request: Awaitable[None]) -> str:
        """Send a write. Returns the API server's reason if it refused, and otherwise ""."""
        try:
            async with self._write_slots:
                await request
        except FAILURES as error:
            if (code := code_of(error)) not in _OUTDATED:
                self._warn_once(f"{failure}: {explain(error)}")
                return explain(error) if code else ""
        return ""

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            self._last_warning = message
            log.warning("%s", message)


def _why_evicted(action: Evict) -> tuple[str, str]:
    """The reason and the message of an eviction's Event."""
    pod = action.pod
    if pod.node not in ("", action.node):
        return "Tightening", f"the spare {pod.name} leaves {pod.node} for the nearer {action.node}"
    creating = "its containers are still being created" if pod.creating else ""
    why = pod.unschedulable or pod.stalled or creating or "its gang cannot start as it was placed"
    return "Evicting", f"{pod.name} gives up {action.node}: {why}"


def _timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

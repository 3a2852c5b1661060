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
from phalanx_launcher.k8s.gang.decide import Evict, Pin, Release, decide, pod_actions
from phalanx_launcher.k8s.gang.fleet import NodeInventory
from phalanx_launcher.k8s.gang.model import GangClaim, JobProgress, PodStage
from phalanx_launcher.k8s.gang.progress import job_id_of, read_progress
from phalanx_launcher.k8s.gang.reflector import Reflector
from phalanx_launcher.k8s.gang.server import FAILURES, ApiServer, Claims, Nodes, Pods, Policies, code_of, explain
from phalanx_launcher.k8s.gang.standing import TROUBLED, status_of
from phalanx_launcher.k8s.gang.world import GangState, World
from phalanx_train.protocol.keys import CLAIMS
from phalanx_train.protocol.records import Claim, RecordError, decode
from phalanx_train.protocol.view import Seen
from phalanx_train.store.interface import Store
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import Change, Span, StoreUnavailableError
from phalanx_train.util.aio import Notifier

log = logging.getLogger(__name__)

_REST = 0.05  # seconds between rounds at the least, in which news gathers
_TICK = 1.0  # and at the most, for timeouts and for what failed
_RETRY = 2.0  # seconds before a write that has changed nothing is sent again
_AT_ONCE = 8  # writes
_OVERTAKEN = HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND  # the watch brings what has changed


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
    def __init__(self, server: ApiServer, store: Store, progress_every: float) -> None:
        self._server, self._store, self._progress_every = server, store, progress_every
        self._notifier, self._has_news = Notifier(), False
        self._nodes = Reflector(server, Nodes, objects.machine, self._ring)
        self._pods = Reflector(server, Pods, objects.tenant, self._ring)
        self._claims = Reflector(server, Claims, objects.claim, self._ring)
        self._policies = Reflector(server, Policies, objects.policy, self._ring)
        self._reflectors = self._nodes, self._pods, self._claims, self._policies
        self._mirrors = Mirror(store, CLAIMS, self._apply), Mirror(store, Span(QUEUE), self._apply)
        self._owners: dict[str, Seen[Claim]] = {}
        self._queue = Seen(Queue(), 0)
        self._fleet, self._fleet_at = NodeInventory(()), 0
        self._sent: dict[tuple[str, ...], float] = {}  # by purpose, uid and version: when the round that sent it ended
        self._refused: set[str] = set()  # the pods whose pins were
        self._stuck_since: dict[str, float] = {}
        self._lanes = asyncio.Semaphore(_AT_ONCE)
        self._trouble = ""

    async def run(self) -> None:
        loops = [*(each.run() for each in self._reflectors), *(each.run() for each in self._mirrors)]
        tasks = [asyncio.create_task(loop) for loop in (*loops, self._rounds(), self._follow_jobs())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _ring(self) -> None:
        self._has_news = True
        self._notifier.ring()

    def _apply(self, changes: list[Change]) -> None:
        for change in changes:
            key, value, revision = change.key, change.value, change.revision
            if key == QUEUE:
                self._queue = Seen(Queue(), 0) if value is None else Seen(_read_queue(value), revision)
            elif value is None:
                self._owners.pop(key, None)
            else:
                self._owners[key] = Seen(_read_owner(key, value), revision)
        self._ring()

    def _is_informed(self) -> bool:
        return all(each.current for each in self._reflectors) and all(each.revision for each in self._mirrors)

    def _world(self) -> World:
        if self._fleet_at != self._nodes.changes:
            self._fleet, self._fleet_at = NodeInventory(self._nodes.items.values()), self._nodes.changes
        tenants, now = self._pods.items.values(), time.time()
        pods = [each.pod for each in tenants if each.pod]
        self._refused &= {pod.uid for pod in pods if pod.stage is PodStage.WAITING}
        stuck = self._refused | {pod.uid for pod in pods if pod.stage is PodStage.PINNED and pod.unschedulable}
        stuck |= {pod.uid for pod in pods if pod.stalled}
        self._stuck_since = {uid: self._stuck_since.get(uid, now) for uid in stuck}
        return World(
            fleet=self._fleet,
            claims=list(self._claims.items.values()),
            pods=pods,
            loads=[each.load for each in tenants if each.load],
            policies={policy.name: policy for policy in self._policies.items.values()},
            owners=dict(self._owners),
            revision=self._mirrors[0].revision,
            queue=self._queue,
            stuck_since=self._stuck_since,
            now=now,
        )

    async def _rounds(self) -> None:
        while not await self._notifier.until(self._is_informed, _RETRY):
            try:
                await self._mirrors[0].refresh()
            except StoreUnavailableError as error:
                self._complain(f"the store does not answer: {error}")
        log.info("following %d nodes and %d claims", len(self._nodes.items), len(self._claims.items))
        while True:
            await self._notifier.until(self._is_informed)
            began, self._has_news = time.process_time(), False
            await self._round(self._world())
            now = time.monotonic()
            self._sent = {key: min(sent, now) for key, sent in self._sent.items() if now < sent + _RETRY}
            # On a busy cluster there is always news, and the watches need their share of the time.
            await asyncio.sleep(min(max(_REST, time.process_time() - began), _TICK))
            await self._notifier.until(lambda: self._has_news, _TICK)

    async def _round(self, world: World) -> None:
        await asyncio.gather(*(self._run(gang, pod_action) for gang in world.gangs for pod_action in pod_actions(gang)))
        for gang, _ in decide(world):
            try:
                if await self._commit(world, gang):
                    return  # this world is out of date, and so would its statuses be
            except (StoreUnavailableError, *FAILURES) as error:
                self._complain(f"cannot decide for {gang}, and will try again: {explain(error)}")
                break
        await asyncio.gather(*(self._show(world, gang, gang.claim) for gang in world.gangs if gang.claim))

    async def _commit(self, world: World, gang: GangState) -> bool:
        """The watches may be behind what another replica has recorded: so read the gang itself, and decide again."""
        where = {"namespace": gang.namespace}
        claims, _ = await self._server.read(Claims, objects.claim, fields={"metadata.name": gang.name}, **where)
        tenants, _ = await self._server.read(Pods, objects.tenant, labels={CLAIM_LABEL: gang.name}, **where)
        name = gang.namespace, gang.name
        world = replace(
            world,
            claims=[*(each for each in world.claims if (each.namespace, each.name) != name), *claims.values()],
            pods=[
                *(each for each in world.pods if (each.namespace, each.claim) != name),
                *(each.pod for each in tenants.values() if each.pod),
            ],
        )
        if not (decision := next((decision for each, decision in decide(world) if each.uid == gang.uid), None)):
            return False
        landed = await self._store.transact(decision.txn)
        log.log(logging.INFO if landed else logging.DEBUG, "%s%s", decision.says, "" if landed else " (aborted)")
        for mirror in self._mirrors:
            await mirror.refresh()
        self._trouble = ""
        return True

    async def _run(self, gang: GangState, pod_action: Pin | Evict | Release) -> None:
        pod = pod_action.pod
        if not self._is_due(type(pod_action).__name__, pod.uid, pod.version):
            return
        if isinstance(pod_action, Release):
            await self._send(f"the gate of {pod.name} cannot be lifted", self._server.release(pod))
            return
        if isinstance(pod_action, Pin):
            reason, message = "PinRefused", f"{pod.name} cannot be pinned to {pod_action.node}"
            refusal = await self._send(message, self._server.pin(pod, pod_action.node, pod_action.levels))
            if not refusal:
                return
            self._refused.add(pod.uid)
            message += f": {refusal}"
        else:
            why = pod.unschedulable or pod.stalled or "its gang cannot start as it was placed"
            reason, message = "Evicting", f"{pod.name} gives up {pod_action.node}: {why}"
            await self._send(f"{pod.name} cannot be evicted", self._server.evict(pod))
        if gang.claim:
            await self._tell(gang.claim, pod.uid, reason, message, warning=True)

    async def _show(self, world: World, gang: GangState, claim: GangClaim) -> None:
        status = status_of(world, gang, claim, _timestamp())
        if status == claim.status or not self._is_due("status", claim.uid, claim.version):
            return
        if status.phase != claim.status.phase:  # first, so that no kill can come between and lose it
            await self._tell(claim, claim.version, status.phase, status.conditions[0].message, status.phase in TROUBLED)
        await self._send(f"the status of {gang} cannot be set", self._server.show(claim, status))

    async def _tell(self, claim: GangClaim, key: str, reason: str, message: str, warning: bool) -> None:
        event = self._server.tell(claim, key, reason, message, warning, _timestamp())
        await self._send(f"no Event can be made in {claim.namespace}", event)

    async def _follow_jobs(self) -> None:
        """By looking, not by a watch: a job may seal many times a second."""
        while True:
            await asyncio.sleep(self._progress_every)
            for gang in self._world().gangs if self._is_informed() else ():
                if (claim := gang.claim) and (job_id := job_id_of(gang, claim)):
                    with contextlib.suppress(StoreUnavailableError):
                        await self._show_progress(claim, await read_progress(self._store, gang, job_id))

    async def _show_progress(self, claim: GangClaim, progress: JobProgress | None) -> None:
        if progress and progress != claim.progress:
            await self._send(f"the status of {claim.name} cannot be set", self._server.show(claim, {"job": progress}))

    def _is_due(self, *key: str) -> bool:
        """A write is sent once for each version of its object, unless that version stays."""
        if key in self._sent:
            return False
        self._sent[key] = math.inf
        return True

    async def _send(self, failure: str, request: Awaitable[None]) -> str:
        """What the API server said, if it refused."""
        try:
            async with self._lanes:
                await request
        except FAILURES as error:
            if (code := code_of(error)) not in _OVERTAKEN:
                self._complain(f"{failure}: {explain(error)}")
                return explain(error) if code else ""
        return ""

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning("%s", trouble)


def _timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

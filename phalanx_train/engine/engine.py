"""Runs `decide` against the store. It holds no policy, and no state that safety needs."""

import asyncio
import contextlib
import logging
import time

from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.lease import AgentLease
from phalanx_train.engine.settings import SMALL_JOB
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.records import Job, RecordError, decode
from phalanx_train.protocol.view import Deserted, RecordCache, Seen, View
from phalanx_train.store.mirror import RETRY_INTERVAL, Mirror
from phalanx_train.store.types import Change, Span, Store, StoreUnavailableError

log = logging.getLogger(__name__)

STAGGER = 0.05  # seconds by which each engine lets the one before it go first
_REST = 3  # times as long as a look at a large job took, so that N reports do not cost N looks at N agents
_WATCH_LAG = 1.0  # seconds for which an engine waits to see its own write


class Engine:
    """Watches all of the job's records, and sends each transaction that `decide` returns."""

    def __init__(self, store: Store, view: JobView, lease: AgentLease) -> None:
        keys = view.keys
        self._store = store
        self._lease = lease
        self._notifier = view.notifier
        self._run, self._node = view.record.run, view.me.node
        self._records = RecordCache(keys)
        self._mirrors = [Mirror(store, span, self._apply) for span in (keys.everything, CLAIMS)]
        self._changes = 0
        self._deserted: tuple[Deserted, ...] = ()
        self._unreadable: set[str] = set()  # other jobs, of which we have warned

    async def run(self) -> None:
        """Decide until cancelled."""
        loops = [mirror.run() for mirror in self._mirrors] + [self._decide(), self._find_deserted()]
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _apply(self, changes: list[Change]) -> None:
        self._records.apply(changes, time.monotonic())
        self._changes += 1
        self._notifier.notify()

    def _view(self) -> View | None:
        view = self._records.view(time.monotonic(), self._lease.reachable_since, self._deserted)
        return view if view and view.job.run == self._run else None

    async def _decide(self) -> None:
        await self._notifier.until(lambda: all(mirror.revision for mirror in self._mirrors))
        due_since: tuple[int, float] | None = None  # the job's revision, and when it first needed a decision
        while True:
            known = self._inputs()
            began = time.thread_time()
            view = self._view()
            decision = decide(view) if view else None
            rest = min(_REST * (time.thread_time() - began), STAGGER) if view and len(view.agents) > SMALL_JOB else 0.0
            pause = min(view.next_alarm() - view.now, 60.0) if view else 60.0
            if view and decision:
                if not due_since or due_since[0] != view.revision:
                    due_since = view.revision, view.now
                pause = due_since[1] + decision.delay + STAGGER * self._turn(view) - view.now
                if pause <= 0:
                    pause = RETRY_INTERVAL  # the watch brings the outcome, whatever it was
                    await self._send(decision, view)
            else:
                due_since = None
            if (rest := min(rest, pause)) > 0:
                await asyncio.sleep(rest)
                pause -= rest
            await self._until_changed(known, pause)

    def _inputs(self) -> object:
        """A value that changes whenever a view would, but for the time."""
        return self._changes, self._lease.reachable_since, self._deserted

    async def _until_changed(self, known: object, timeout: float) -> None:
        await self._notifier.until(lambda: self._inputs() != known, timeout)

    async def _send(self, decision: Decision, view: View) -> None:
        with contextlib.suppress(StoreUnavailableError):
            landed = await self._store.transact(decision.txn)
            log.debug("%s%s", decision.says, "" if landed else " (aborted: the view was stale)")
            if landed and decision.rewrites_job:
                # Or each report that the watch has yet to bring would have the whole record sent again, in vain.
                await self._notifier.until(lambda: self._mirrors[0].revision >= landed, _WATCH_LAG)

    def _turn(self, view: View) -> int:
        engines = [node for node in view.job.engines if node in view.live]
        return engines.index(self._node) if self._node in engines else len(engines)

    async def _find_deserted(self) -> None:
        """Look for jobs that own nodes of ours and have had no agent on two looks, a lease TTL apart."""
        suspects: set[str] = set()
        while True:
            view = self._view()
            ttl = view.job.spec.lease_ttl if view else 1
            found = []
            with contextlib.suppress(StoreUnavailableError):
                if view and view.now >= view.reachable_since:
                    found = [job for keys in _rivals(view) if (job := await self._if_deserted(keys))]
            self._deserted = tuple(job for job in found if job.keys.job_id in suspects)
            suspects = {job.keys.job_id for job in found}
            self._notifier.notify()
            await asyncio.sleep(max([ttl, *(job.job.record.spec.lease_ttl for job in found if job.job)]))

    async def _if_deserted(self, keys: Keys) -> Deserted | None:
        if (await self._store.read(keys.agents)).entries:
            return None
        for entry in (await self._store.read(Span(keys.job))).entries:
            try:
                return Deserted(keys, Seen(decode(entry.key, entry.value, Job), entry.revision))
            except RecordError as error:
                if keys.job_id not in self._unreadable:
                    self._unreadable.add(keys.job_id)
                    log.warning("cannot free the nodes of %s, which has no live agent: %s", keys.title, error)
                return None
        return Deserted(keys, None)


def _rivals(view: View) -> list[Keys]:
    ours = {node for node, agent in view.live.items() if agent.peer.shared}
    claims = view.claims.items()
    return [Keys(job_id) for job_id, seen in claims if job_id != view.keys.job_id and ours & set(seen.record.nodes)]

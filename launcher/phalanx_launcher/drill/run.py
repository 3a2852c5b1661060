"""One run of the script, with faults or without."""

import logging
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from phalanx_launcher.drill.children import signal_descendant
from phalanx_launcher.drill.cluster import Cluster
from phalanx_launcher.drill.faults import Fault, Kind
from phalanx_launcher.drill.flags import Plan
from phalanx_launcher.drill.gate import Gate, Worker
from phalanx_launcher.drill.report import Failure, Recovery
from phalanx_train.aio import Bell, Tasks
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.protocol.records import Phase
from phalanx_train.protocol.view import View
from phalanx_train.worker.drill import DRILL_VARIABLE

log = logging.getLogger(__name__)

_SETTLING = 60.0  # seconds for which a fault waits for a seal and a warm spare
_LAST_WORDS = 5.0  # seconds for agents to end, once the job has
_SHOWN_LINES = 15


class Run:
    def __init__(self, plan: Plan, faults: Sequence[Fault], folder: Path) -> None:
        folder.mkdir()
        self.recoveries: list[Recovery] = []
        self.failure: Failure | None = None
        self.timed_out = False
        self.seconds = 0.0
        self._plan = plan
        self._faults = faults
        self._bell = Bell()
        self._cluster = Cluster(plan, folder, self._bell)
        self.gate = Gate(folder, plan.ranks, plan.stop_after, self._bell)
        self._taken: set[str] = set()  # the nodes that faults have struck
        self._bug: BaseException | None = None

    @property
    def steps(self) -> tuple[int, int] | None:
        """The first and the last that were committed."""
        workers = [worker for workers in self.gate.epochs.values() for worker in workers.values()]
        firsts = [worker.first.step for worker in workers if worker.first]
        return (firsts[0], max(worker.step for worker in workers)) if firsts else None

    async def perform(self) -> None:
        began, tasks, bell = time.monotonic(), Tasks(self._on_bug), self._bell
        async with self.gate.serving(tasks), self._cluster.running(tasks):
            spares = sum(fault.kind.takes_a_node for fault in self._faults)
            # A script that fails by itself need not be seen to do so three times.
            self._cluster.start(spares, [] if self._faults else ["--max-restarts=0"], {DRILL_VARIABLE: self.gate.name})
            striking = tasks.spawn(self._strike_all())
            striking.add_done_callback(lambda _: bell.ring())
            self.timed_out = not await bell.until(
                lambda: self._has_ended() or (striking.done() and self.gate.held()), self._plan.timeout
            )
            self.seconds = time.monotonic() - began
            striking.cancel()
            if self._bug:
                raise self._bug
            self.failure = self.failure or await self._find_failure()

    @property
    def _view(self) -> View:
        assert self._cluster.view
        return self._cluster.view

    def _on_bug(self, error: BaseException) -> None:
        self._bug = error
        self._bell.ring()

    def _has_ended(self) -> bool:
        view = self._cluster.view
        return bool(self._bug or self.failure or (view and view.job.phase.final) or self._departed())

    def _departed(self) -> list[str]:
        return [name for name, node in self._cluster.nodes.items() if node.code is not None and name not in self._taken]

    async def _find_failure(self) -> Failure | None:
        nodes, job = self._cluster.nodes, self._cluster.view and self._cluster.view.job
        if job and job.phase.final:
            await self._bell.until(lambda: {*self._departed(), *self._taken} == nodes.keys(), _LAST_WORDS)
            if job.phase is Phase.SUCCEEDED:
                return None
            trace = job.cause.failure.trace.splitlines() if job.cause and job.cause.failure else []
            if not trace and job.cause and job.cause.failure and job.cause.node in nodes:
                trace = [line for line in nodes[job.cause.node].tail() if not line.startswith("phalanx[")]
                del trace[:-_SHOWN_LINES]
            return Failure(job.reason if self._faults or not job.cause else str(job.cause), trace)
        for name in self._departed():
            lines = nodes[name].tail()[-_SHOWN_LINES:]
            if nodes[name].code == ExitCode.USAGE and lines:
                raise UsageError(lines[-1].partition("error: ")[2] or lines[-1])
            return Failure(f"the agent of {name} ended with code {nodes[name].code}", lines)
        if self.timed_out:
            where = f"at step {self.steps[1]}" if self.steps else "with no step committed"
            waiting = f", and the job is waiting: {job.reason}" if job and job.reason else ""
            return Failure(f"the time limit of {self._plan.timeout:g} s ran out {where}{waiting}", [])
        return None

    async def _strike_all(self) -> None:
        steps = [*(fault.step for fault in self._faults), None]
        self.gate.hold(steps[0], after_epoch=0)
        for fault, next_step in zip(self._faults, steps[1:], strict=True):
            await self._bell.until(self.gate.held)
            gang = self.gate.held()
            assert gang
            await self._bell.until(lambda: self._has_settled(gang[0].step, fault.kind), _SETTLING)  # noqa: B023
            recovery = Recovery(fault.kind, self._victim(fault.kind), gang[0].step)
            log.info("step %d: %s, on %s", recovery.step, fault.kind, recovery.victim)
            self.recoveries.append(recovery)
            struck_at = await self._strike(fault.kind, gang)
            self.gate.hold(next_step, after_epoch=gang[0].epoch)
            await self._follow(recovery, gang, struck_at)
            if fault.kind is Kind.FREEZE_NODE:
                self._cluster.nodes[recovery.victim].send(signal.SIGKILL)  # for its memory

    def _has_settled(self, step: int, kind: Kind) -> bool:
        """Whether the job is as a long one would be, with its last snapshot sealed and its spares warm."""
        if not (view := self._cluster.view) or view.job.phase is not Phase.RUN:
            return False
        every, start = view.job.spec.snapshot_every, self.steps[0] if self.steps else 1
        due = (step - 1) // every * every if every else min(step - 1, start)
        if due >= start and not (view.seals and view.seals[0].checkpoint.step >= due):
            return False
        cold = any(re.match(r"--no.(warm|python)", flag) for flag in self._plan.run_flags)
        needed = self._cluster.nodes.keys() - self._taken if kind.takes_a_node else ()
        return all(name in view.live and (cold or view.live[name].warm) for name in needed)

    def _rank_to_strike(self) -> int:
        """The last of each node in turn, since one node that kept failing would be quarantined."""
        earlier = sum(not each.fault.takes_a_node and each.lost_steps is not None for each in self.recoveries)
        return (-1 - earlier * self._plan.workers) % self._plan.ranks

    def _victim(self, kind: Kind) -> str:
        """Of the nodes, it is the one with rank 0, on which scripts rely the most."""
        return self._view.job.members[0].node if kind.takes_a_node else f"rank {self._rank_to_strike()}"

    async def _strike(self, kind: Kind, gang: list[Worker]) -> float:
        number = signal.SIGKILL if kind in (Kind.KILL_WORKER, Kind.KILL_NODE) else signal.SIGSTOP
        if not kind.takes_a_node:
            signal_descendant(gang[self._rank_to_strike()].pid, number)
            return time.monotonic()
        self._taken.add(node := self._victim(kind))
        if kind is not Kind.DRAIN:
            self._cluster.nodes[node].send(number)
            return time.monotonic()
        # Let go any sooner, a fast script would be at its end before the job had heard.
        drain = self._cluster.drain(node)

        def has_a_step() -> bool:
            job = self._view.job
            return job.over >= gang[0].epoch or bool(job.move and job.move.step is not None)

        await self._bell.until(lambda: has_a_step() or drain.code is not None)
        if drain.code:
            self.failure = Failure(f"phalanx drain {node} ended with code {drain.code}", drain.tail()[-_SHOWN_LINES:])
            self._bell.ring()
        return time.monotonic()

    async def _follow(self, recovery: Recovery, struck: list[Worker], struck_at: float) -> None:
        def successors() -> list[list[Worker]]:
            return [gang for gang in self.gate.gangs() if gang[0].epoch > struck[0].epoch]

        def stepping() -> list[Worker] | None:
            return next((gang for gang in successors() if all(worker.first for worker in gang)), None)

        def note(gang: list[Worker]) -> None:
            recovery.resumed_from = gang[0].restored
            began = self.steps[0] - 1 if self.steps else 0
            recovery.lost_steps = max(min(worker.step for worker in struck) - max(gang[0].restored, began), 0)

        await self._bell.until(successors)
        note(successors()[0])  # a move may have come at the last step, and then there is no new one
        await self._bell.until(stepping)
        gang = stepping()
        assert gang
        note(gang)
        recovery.seconds = round(max(worker.first.at for worker in gang if worker.first) - struck_at, 3)
        log.info("training again after %.2f s, from step %d", recovery.seconds, gang[0].restored)

"""One run of the script, with faults or without."""

import logging
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from phalanx_launcher.cli.drill.children import signal_descendant
from phalanx_launcher.cli.drill.cluster import LocalCluster
from phalanx_launcher.cli.drill.faults import Aim, Kind, PlannedFault
from phalanx_launcher.cli.drill.flags import Plan
from phalanx_launcher.cli.drill.gate import Gate, Worker
from phalanx_launcher.cli.drill.report import DrillRecovery, RunFailure
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.protocol import records
from phalanx_train.protocol.records import Phase
from phalanx_train.protocol.view import View
from phalanx_train.util.aio import Notifier, Tasks
from phalanx_train.worker.drill.hook import DRILL_VARIABLE

log = logging.getLogger(__name__)

_SPARE_TIMEOUT = 60.0  # seconds for which a fault waits for a warm spare
_SEAL_TIMEOUT = 10.0  # and for a seal, which may never come, since a worker can put a snapshot off
_EXIT_TIMEOUT = 5.0  # seconds for agents to end, once the job has
_SHOWN_LINES = 15


class DrillRun:
    """Runs the script once on a local cluster, causes the faults, and records each recovery."""

    def __init__(self, plan: Plan, faults: Sequence[PlannedFault], folder: Path) -> None:
        folder.mkdir()
        self.recoveries: list[DrillRecovery] = []
        self.failure: RunFailure | None = None
        self.timed_out = False
        self.refused = False
        self.began = self.seconds = 0.0
        self._plan = plan
        self._faults = faults
        self._notifier = Notifier()
        self._cluster = LocalCluster(plan, folder, self._notifier)
        self.gate = Gate(folder, plan.ranks, plan.stop_after, self._notifier, self._is_over)
        self.event_log = self._cluster.event_log
        self.gate.snapshots = {fault.snapshot for fault in faults if fault.snapshot}
        self.folder = folder
        self._taken: set[str] = set()  # the nodes that faults have struck
        self._bug: BaseException | None = None

    @property
    def steps(self) -> tuple[int, int] | None:
        """The first and the last step that were committed, if any was."""
        workers = [worker for workers in self.gate.epochs.values() for worker in workers.values()]
        firsts = [worker.first.step for worker in workers if worker.first]
        return (firsts[0], max(worker.step for worker in workers)) if firsts else None

    async def perform(self) -> None:
        """Run the job until it ends, reaches --stop-after or runs out of time."""
        self.began = time.time()
        began, tasks, notifier = time.monotonic(), Tasks(self._on_bug), self._notifier
        async with self.gate.serving(tasks), self._cluster.running(tasks):
            spares = sum(fault.kind.takes_a_node for fault in self._faults)
            # In the clean run a failure is the script's own, so a restart would only repeat it.
            self._cluster.start(spares, [] if self._faults else ["--max-restarts=0"], {DRILL_VARIABLE: self.gate.name})
            striking = tasks.spawn(self._strike_all())
            striking.add_done_callback(lambda _: notifier.notify())
            self.timed_out = not await notifier.until(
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

    def _is_over(self, epoch: int) -> bool:
        return bool(self._cluster.view and self._view.job.over >= epoch)

    def _on_bug(self, error: BaseException) -> None:
        self._bug = error
        self._notifier.notify()

    def _has_ended(self) -> bool:
        view = self._cluster.view
        return bool(self._bug or self.failure or (view and view.job.phase.final) or self._exited())

    def _exited(self) -> list[str]:
        return [name for name, node in self._cluster.nodes.items() if node.code is not None and name not in self._taken]

    async def _find_failure(self) -> RunFailure | None:
        nodes, job = self._cluster.nodes, self._cluster.view and self._cluster.view.job
        if job and job.phase.final:
            await self._notifier.until(lambda: {*self._exited(), *self._taken} == nodes.keys(), _EXIT_TIMEOUT)
            if job.phase is Phase.SUCCEEDED:
                return None
            if job.cause and job.cause.fault is records.Fault.ABORT:
                self.refused = True
                return RunFailure(job.cause.detail, [])
            trace = job.cause.failure.trace.splitlines() if job.cause and job.cause.failure else []
            if not trace and job.cause and job.cause.failure and job.cause.node in nodes:
                trace = [line for line in nodes[job.cause.node].tail() if not line.startswith("phalanx[")]
                del trace[:-_SHOWN_LINES]
            return RunFailure(job.reason if self._faults or not job.cause else str(job.cause), trace)
        for name in self._exited():
            lines = nodes[name].tail()[-_SHOWN_LINES:]
            if nodes[name].code == ExitCode.USAGE and lines:
                raise UsageError(lines[-1].partition("error: ")[2] or lines[-1])
            return RunFailure(f"the agent of {name} ended with code {nodes[name].code}", lines)
        if self.timed_out:
            where = f"at step {self.steps[1]}" if self.steps else "with no step committed"
            waiting = f", and the job is waiting: {job.reason}" if job and job.reason else ""
            return RunFailure(f"the time limit of {self._plan.timeout:g} s ran out {where}{waiting}", [])
        return None

    async def _strike_all(self) -> None:
        self._hold(0, after_epoch=0)
        for index, fault in enumerate(self._faults):
            await self._notifier.until(self.gate.held)
            gang = self.gate.held()
            assert gang
            rank = self._rank_to_strike(index)
            step = gang[rank].step + gang[rank].stopped
            await self._settle(fault, step)
            # The node to strike is the one with rank 0, on which scripts rely the most.
            victim = self._view.job.members[0].node if fault.kind.takes_a_node else f"rank {rank}"
            hit = step == fault.step and (gang[rank].stopped or not fault.stop)
            recovery = DrillRecovery(fault.kind, victim, step, aim=fault.aim if hit else None)
            log.info("step %d: %s, on %s", step, fault.kind, victim)
            self.recoveries.append(recovery)
            struck_at = await self._strike(fault.kind, gang, rank, victim)
            self._hold(index + 1, after_epoch=gang[0].epoch)
            await self._follow(recovery, gang, struck_at)
            if fault.kind is Kind.FREEZE_NODE:
                self._cluster.nodes[victim].send(signal.SIGKILL)  # to free its memory

    def _hold(self, index: int, after_epoch: int) -> None:
        fault = self._faults[index] if index < len(self._faults) else None
        stop = (self._rank_to_strike(index), fault.stop) if fault and fault.stop else None
        self.gate.hold(fault.step if fault else None, after_epoch, stop)

    async def _settle(self, fault: PlannedFault, step: int) -> None:
        """Wait until the last snapshot is sealed and the spares are warm, as they would be in a long job."""
        cold = any(re.match(r"--no.(warm|python)", flag) for flag in self._plan.run_flags)
        needed = self._cluster.nodes.keys() - self._taken if fault.kind.takes_a_node else ()

        def is_ready() -> bool:
            view = self._cluster.view
            if not view or view.job.phase is not Phase.RUN:
                return False
            return all(name in view.live and (cold or view.live[name].warm) for name in needed)

        await self._notifier.until(is_ready, _SPARE_TIMEOUT)
        if due := self._last_snapshot(fault, step):
            await self._notifier.until(
                lambda: any(seal.checkpoint.step >= due for seal in self._view.seals), _SEAL_TIMEOUT
            )

    def _last_snapshot(self, fault: PlannedFault, step: int) -> int:
        """The step of the newest snapshot that was due before `step`. None is taken while gradients are pending."""
        commits, every = self.gate.commits, self._view.job.spec.snapshot_every
        # That of a pass's last batch may be taken only after the code that follows the pass.
        end = step - (fault.aim is Aim.AFTER_PASS and fault.snapshot != step - 1)
        newest, due = 0, False
        for each in sorted(each for each in commits if each < end):
            due = due or each in self.gate.snapshots or (each % every == 0 if every else not newest)
            if due and not commits[each].accumulating:
                newest, due = each, False
        return newest

    def _rank_to_strike(self, index: int) -> int:
        """The last rank of each node in turn, since one node that kept failing would be quarantined."""
        if self._faults[index].aim is Aim.AFTER_PASS:
            return 0  # which evaluates and saves
        earlier = sum(not fault.kind.takes_a_node for fault in self._faults[:index])
        return (-1 - earlier * self._plan.workers) % self._plan.ranks

    async def _strike(self, kind: Kind, gang: list[Worker], rank: int, node: str) -> float:
        number = signal.SIGKILL if kind in (Kind.KILL_WORKER, Kind.KILL_NODE) else signal.SIGSTOP
        if not kind.takes_a_node:
            signal_descendant(gang[rank].pid, number)
            return time.monotonic()
        self._taken.add(node)
        if kind is not Kind.DRAIN:
            self._cluster.nodes[node].send(number)
            return time.monotonic()
        # The workers stay paused until the move has its step, or a fast script would end before the drain began.
        drain = self._cluster.drain(node)

        def has_a_step() -> bool:
            job = self._view.job
            return job.over >= gang[0].epoch or bool(job.move and job.move.step is not None)

        await self._notifier.until(lambda: has_a_step() or drain.code is not None)
        if drain.code:
            self.failure = RunFailure(
                f"phalanx drain {node} ended with code {drain.code}", drain.tail()[-_SHOWN_LINES:]
            )
            self._notifier.notify()
        return time.monotonic()

    async def _follow(self, recovery: DrillRecovery, struck: list[Worker], struck_at: float) -> None:
        def successors() -> list[list[Worker]]:
            return [gang for gang in self.gate.gangs() if gang[0].epoch > struck[0].epoch]

        def stepping() -> list[Worker] | None:
            return next((gang for gang in successors() if all(worker.first for worker in gang)), None)

        def note(gang: list[Worker]) -> None:
            recovery.resumed_from, recovery.epoch = gang[0].restored, gang[0].epoch
            recovery.stayed = len({worker.pid for worker in gang} & {worker.pid for worker in struck})
            began = self.steps[0] - 1 if self.steps else 0
            recovery.lost_steps = max(min(worker.step for worker in struck) - max(gang[0].restored, began), 0)

        await self._notifier.until(successors)
        note(successors()[0])  # a move may have come at the last step, and then there is no new one
        await self._notifier.until(stepping)
        gang = stepping()
        assert gang
        note(gang)
        recovery.seconds = round(max(worker.first.at for worker in gang if worker.first) - struck_at, 3)
        log.info("training again after %.2f s, from step %d", recovery.seconds, gang[0].restored)

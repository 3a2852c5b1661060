"""At which steps a worker takes a snapshot, and at which place in the script."""

import contextlib
import logging
from collections.abc import Callable
from types import FrameType

from phalanx_train.compat.modules import class_names
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.script import EARLY, Checks
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents.gradients import Gradients
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.loaders.iterators import Iterators
from phalanx_train.worker.scheduling import deferral
from phalanx_train.worker.scheduling.deferral import DataPosition, Deferral, OpenLoop
from phalanx_train.worker.scheduling.last_step import LastStep
from phalanx_train.worker.script_code import release, stack
from phalanx_train.worker.snapshot.snapshotter import Captured, Snapshotter

log = logging.getLogger(__name__)

_LONGEST_ACCUMULATION = 256  # commits for which a snapshot waits for an optimizer's step, before it takes the gradients
# FSDP and DeepSpeed keep the gradients of an accumulation to themselves, and accelerate its count of them.
_HIDE_GRADIENTS = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine", "AcceleratedOptimizer"}


class Schedule:
    """Decides at each commit whether to take a snapshot now, later in the iteration, or at a later step.

    A snapshot is put off if a resume from where it is due would be wrong.
    """

    def __init__(
        self,
        tracked: TrackedObjects,
        snapshotter: Snapshotter,
        source: ScriptAnalysis,
        checks: Checks,
        position: Position,
        iterators: Iterators,
        gradients: Gradients,
        own_loop: bool,
        last_step: LastStep | None,
    ) -> None:
        """`last_step` is given if the loop's last step is to be saved."""
        self._last_step = last_step
        self._tracked, self._snapshotter, self._source, self._checks = tracked, snapshotter, source, checks
        self._position, self._iterators, self._gradients = position, iterators, gradients
        self._own_loop = own_loop
        self._count = 0  # of this process's commits
        self._owed = 0  # 0 if no snapshot is due; or else 1, plus the commits at which it has been put off
        self._was_for_last_step = False
        self._deferral: Deferral[Captured] | None = None
        self._hides_gradients = bool(class_names(tracked.held) & _HIDE_GRADIENTS)

    @property
    def ends_pass(self) -> bool:
        """Whether the step's batch was the last of its pass."""
        return self._position.ends_pass or self._iterators.left == 0

    def count(self, caller: FrameType) -> None:
        """Note that a step has ended, and stop following the one before."""
        self._count += 1
        if self._last_step:
            self._last_step.stop()
        if self._deferral:
            self._owed = max(self._owed, self._deferral.cancel())
            self._deferral = None
            release(stack(caller))  # tracing has copied their variables
        self._gradients.commit()
        self._checks.left_out.commit()
        self._iterators.commit()

    def end_epoch(self, is_last: bool) -> None:
        """Take a snapshot that was waiting for the end of the epoch."""
        if self._deferral:
            self._deferral.end_epoch(is_last)

    def watch(self) -> None:
        """Watch for the end of the loop. While a snapshot is deferred, the trace hook is in use for that."""
        if self._last_step and not (self._deferral and self._deferral.waiting):
            self._last_step.start()

    def run(self, caller: FrameType, step: int, due: bool, forced: bool, then: Callable[[], None]) -> None:
        """Run the checks that are due, and take or put off a snapshot that is due.

        `then` is called once the snapshot has been taken. A `forced` one is waited for.
        """
        for_last_step = bool(self._last_step and self._last_step.commit(caller, step, lambda: self.ends_pass))
        # Such a snapshot may be left unsealed, which must not happen at every step of a job whose passes have one.
        stays_in_pass, self._was_for_last_step = for_last_step and not self._was_for_last_step, for_last_step
        self._owed = max(self._owed, due or forced or for_last_step)
        if not self._owed and self._count not in EARLY:
            return
        try:
            for wrapper in self._tracked.wrappers:
                wrapper.observe()
            if self._owed and self._waits_for_a_step(forced) and not forced and self._count not in EARLY:
                self._owed += 1
                return
            loops = self._checks.run(caller, self._count, step)
            self._position.phases.commit(loops, self._source)
            stages = self._plan(loops, forced, stays_in_pass) if self._owed else []
        finally:
            release(stack(caller))
        if self._count == 1 and (stages is None or stages or not self._owed):  # the first snapshot comes later
            self._snapshotter.dry_run(step)
        if stages is None and not forced:
            self._owed += 1
        elif self._owed:
            self._take(step, stages, then, forced=forced, for_last_step=for_last_step, knows_loops=bool(loops))

    def _plan(self, loops: list[Loop], forced: bool, stays_in_pass: bool) -> list[OpenLoop] | None:
        """The loops to follow before the snapshot; None if it should wait for a later step."""
        position = self._position
        place = DataPosition(
            in_pass=position.in_pass,
            may_end_pass=self.ends_pass or not (position.in_pass or self._iterators.left),
            is_in_stream=position.is_in_stream,
            stays_in_pass=stays_in_pass,
            leaves_remainder=position.leaves_remainder,
        )
        stages = deferral.plan(loops, self._source, place)
        return None if self._waits_for_a_step(forced) else stages  # the checks may have just found a reason

    def _take(
        self,
        step: int,
        stages: list[OpenLoop] | None,
        then: Callable[[], None],
        *,
        forced: bool,
        for_last_step: bool,
        knows_loops: bool,
    ) -> None:
        """Take the snapshot, now or when the iterations of `stages` have ended.

        If `stages` is None, a resume from it would be wrong, so it is final: sealed only if the workers succeed.
        """
        is_resumable = stages is not None

        def capture(lasting: bool, final: bool) -> Captured:
            with self._position.leaving() if final else contextlib.nullcontext():
                return self._snapshotter.capture(step, lasting)

        def write(captured: Captured, final: bool, has_left: bool = False) -> None:
            urgent = forced or final or (has_left and self._last_step is not None)
            if self._snapshotter.write(captured, urgent=urgent, final=final or not is_resumable, last=for_last_step):
                self._owed = int(final or not is_resumable)
                if urgent:
                    self._snapshotter.join()  # the script may go on to change its weights by other means
                if forced and self._snapshotter.declined:
                    log.warning("phalanx: step %d is not saved, since the job is stopping", step)
                if not self._owed:
                    then()

        waits_for_epoch = not knows_loops and self._position.in_epoch and not self._position.in_pass  # no source
        if stages is not None and (stages or waits_for_epoch):
            self._deferral = Deferral(stages, capture, write, self.watch)
        else:
            write(self._snapshotter.capture(step), False)

    def _waits_for_a_step(self, forced: bool) -> bool:
        """Whether a resume from this step would be wrong, or is best avoided."""
        if self._count == 1 and not forced and self._checks.copies.changed():
            return True  # the next step may be refused, and the mended script must not find a checkpoint that lacks it
        if not (self._own_loop and self._gradients.accumulating):
            return False
        must_wait = self._hides_gradients or self._checks.counts_microbatches
        return must_wait or not (forced or self._owed > _LONGEST_ACCUMULATION)

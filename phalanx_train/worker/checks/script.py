"""Runs all the checks of a script: at its first steps, and later at its snapshots."""

import ast
import time
from types import FrameType

from phalanx_train.errors import StateError
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.checks import loop_variables, loops, prefetchers, unset
from phalanx_train.worker.checks.before_loop import BeforeLoop
from phalanx_train.worker.checks.counters import Counters
from phalanx_train.worker.checks.late_generators import LateGenerators
from phalanx_train.worker.checks.left_out import LeftOut
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents.copies import ModuleCopies
from phalanx_train.worker.contents.random_state import Generators
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.contents.variables import Variables
from phalanx_train.worker.script_code import stack

EARLY = (1, 2, 3, 10)  # the commits of a process at which it is checked, besides those with a snapshot
_TIME_SHARE = 0.002  # the share of the time that later snapshots may spend looking for unsaved objects
_LIGHTNING_LOOPS = {"lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"}


class Checks:
    """The checks of one script. After the first steps, they cost nothing at a step that has no snapshot.

    Attributes:
        counts_microbatches: the script accumulates gradients by a count that is not saved, as in `i % 4 == 0`, so it
            resumes exactly only from an optimizer's step.
    """

    def __init__(self, tracked: TrackedObjects, source: ScriptAnalysis, maker: FrameType, own_loop: bool) -> None:
        """`maker` is the frame that makes the State. Without `own_loop`, a framework runs and resumes the loop."""
        self.counts_microbatches = False
        frames = list(filter(source.is_script, stack(maker)))
        outer = list(source.objects.variables(frames))
        found = outer + [(each.name, each.value) for each in source.objects.inner(frames)]
        self.copies = ModuleCopies(outer, tracked.held)
        self.left_out = LeftOut(tracked, source, self.copies)
        self.variables = Variables(frames, found, source.is_own_object)
        self.generators = Generators(found, tracked.held)
        self._before_loop = BeforeLoop(frames, source, self.generators.saved) if own_loop and frames else None
        self._late_generators = LateGenerators(source, self.generators.saved.values())
        self._counters = Counters(source, self.variables, frames)
        self._source = source
        self._own_loop = own_loop
        self._outside: set[ast.AST] = {loop.node for loop in loops.loops_around(maker, source, set())}
        self._sites: set[tuple[object, ...]] = set()
        self._next_count, self._next_time = 0, 0.0

    @uncollected()
    def run(self, caller: FrameType, count: int, step: int) -> list[Loop]:
        """Check the `count`th commit of this process, and return the loops around it."""
        if self._own_loop and any(frame.f_globals.get("__name__") in _LIGHTNING_LOOPS for frame in stack(caller)):
            raise StateError(
                "commit() is called within Lightning's Trainer.fit, whose loop a resume would begin again. In place "
                "of the State, make `callback = phalanx_train.lightning.PhalanxCallback()`, and write "
                "`Trainer(callbacks=[callback]).fit(..., ckpt_path=callback.resume_path())`"
            )
        frames = [frame for frame in stack(caller) if self._source.is_script(frame)]
        site = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        if is_new := site not in self._sites:
            self._sites.add(site)
            self._source.learn(frames)
        around = self.loops_around(caller)
        began = time.monotonic()
        if count in EARLY or count >= self._next_count or began >= self._next_time:
            self.left_out.check(frames, step)
            self._next_count, self._next_time = 2 * count, began + (time.monotonic() - began) / _TIME_SHARE
        if is_new:
            prefetchers.check(around, self._source)
            loops.check(around, self._source)
            self.counts_microbatches |= loop_variables.check(around, self._source)
            unset.check(around, self._source)
        if self._before_loop and (is_new or count in EARLY):
            self._before_loop.check(around)
        if around and count in EARLY:
            inner = list(self._source.objects.inner(frames))
            self.counts_microbatches |= self._counters.check(frames, around, inner)
            self._late_generators.check([*self._source.objects.outer(frames), *inner], around[0])
        return around

    def loops_around(self, caller: FrameType) -> list[Loop]:
        """The script's loops around the caller, innermost first; none under a framework."""
        return loops.loops_around(caller, self._source, self._outside) if self._own_loop else []

    def check_unread(self, caller: FrameType) -> None:
        """Refuse a script that has not read `state.step` and has no source to check, as under `python -c`."""
        if self._own_loop and self._source.is_script(caller) and not self._source.tree(caller).body:
            raise StateError(
                "the script never reads state.step, so its loop would begin again after a resume. Write "
                f"`for step in range(state.step, N):`, or {loops.LOOP_HEADERS}"
            )

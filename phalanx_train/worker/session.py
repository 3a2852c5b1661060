"""A `State` under `phalanx-run`: it restores the script's objects, checks the script, and schedules snapshots."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

from phalanx_train.errors import StateError
from phalanx_train.worker import checkpointer, resets
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.checks.script import Checks
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.attributes import ModuleAttributes
from phalanx_train.worker.contents.comm_hooks import CommHooks
from phalanx_train.worker.contents.gradients import Gradients
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.contents.weights import weights_of
from phalanx_train.worker.loaders.iterators import Iterators
from phalanx_train.worker.restore.load import restore
from phalanx_train.worker.restore.overrides import Overrides
from phalanx_train.worker.restore.reader import CheckpointReader
from phalanx_train.worker.restore.rewind import rewind
from phalanx_train.worker.scheduling.last_step import LastStep
from phalanx_train.worker.scheduling.schedule import Schedule
from phalanx_train.worker.script_code import release, stack


@functools.cache
def current() -> "Session | None":
    """This worker's session for its epoch; None outside `phalanx-run`."""
    return Session(link) if (link := checkpointer.current()) else None


resets.register(current.cache_clear)


class Session:
    """The parts that snapshot and restore a `State`, as a client of the worker's `Checkpointer`."""

    def __init__(self, link: checkpointer.Checkpointer) -> None:
        self._checkpointer = link
        self.identity, self.resizable = link.identity, link.resizable
        self._is_closed = False

    @property
    def checkpoint(self) -> CheckpointReader | None:
        """The checkpoint to resume from; None at the start, and once it is no longer needed."""
        return self._checkpointer.saved

    @property
    def run_id(self) -> str:
        """`State.run_id`, also before there is a State."""
        if self.checkpoint and (saved := self.checkpoint.home.own.get("identity")):
            self.identity.reinstate(saved, self.checkpoint.resized)
        return self.identity.run_id

    def preview(self, name: str) -> Any:
        """What the checkpoint has under `name`, before there is a State; None at the start. It must be per-rank."""
        if (saved := self._checkpointer.saved) is None:
            return None
        if name not in saved.home.held():
            raise StateError(f"the checkpoint does not match the script: it has no {name!r}")
        return saved.home.copied(name)

    def open(
        self, state: object, objects: Mapping[str, Any], position: Position, maker: FrameType, own_loop: bool
    ) -> int | None:
        """Restore the objects, and return the step that they are at; None if there is no checkpoint.

        `maker` is the frame that makes the `state`. Without `own_loop`, a framework resumes its loop itself.
        """
        link = self._checkpointer
        is_first, self._is_closed = own_loop or not self._is_closed, False
        if is_first:
            link.claim("State")
        self._tracked = tracked = TrackedObjects(objects)
        random_state.set_own_device(tracked.device)
        source = ScriptAnalysis(maker, state, tracked.held)
        self._checks = Checks(tracked, source, maker, own_loop)
        optimizers = [each for each in tracked.held if isinstance(each, torch.optim.Optimizer)]
        self.gradients = Gradients(
            lambda: weights_of(tracked.held),
            optimizers,
            lambda: not own_loop or source.mentions("zero_grad"),
            tracked.engines,
        )
        release(stack(maker))
        iterators = Iterators(objects, source.skips, self._rewind_same_launch if own_loop else None, own_loop)
        if link.resizable:
            iterators.refuse_resizing()
            for engine in tracked.engines:
                engine.check_resizable()
        overrides = Overrides(tracked)
        tracked.parts |= {
            "settings": overrides,
            "identity": self.identity,
            "position": position,
            "iterators": iterators,
            "gradients": self.gradients,
            "attributes": ModuleAttributes(tracked.held),
            "copies": self._checks.copies,
            "variables": self._checks.variables,
            "generators": self._checks.generators,
            "hooks": CommHooks(tracked.wrappers),
        }
        step = restore(tracked, link.saved) if link.saved else None
        if step is not None:
            iterators.restored()
            if not self.identity.is_same_launch:
                position.relaunched(step)
                overrides.report()
        self._snapshotter = link.open(tracked)
        self._last_step = None
        if link.has_cold_tier:
            self._last_step = LastStep(self._snapshotter, position, source, self.gradients, self._checks.loops_around)
        watched = self._last_step if own_loop else None
        self.schedule = Schedule(
            tracked, self._snapshotter, source, self._checks, position, iterators, self.gradients, own_loop, watched
        )
        self._iterators = iterators
        if is_first:
            link.handle_signals()
            link.report_restored()
        return step

    def close(self) -> None:
        """Let go of the State's objects. A framework may then make another State, whose steps go on from this one's."""
        self._snapshotter.join()
        self._checkpointer.close()
        self._iterators.close()
        self.gradients.hook.remove()
        self._checks.left_out.hook.remove()
        del self._tracked, self._checks, self.gradients, self._iterators, self._snapshotter, self.schedule
        self._last_step, self._is_closed = None, True

    def rewind(self) -> Callable[[], None]:
        """Note the restored state. The result puts it back, once the top of an epoch's body has been run again."""
        if (checkpoint := self._checkpointer.saved) is None:
            return lambda: None
        own = [self._tracked.parts[name] for name in ("gradients", "attributes", "copies", "variables", "generators")]
        parts = [(part, copy.deepcopy(part.capture())) for part in own]
        put_back = rewind(self._tracked, checkpoint)

        def undo() -> None:
            put_back()
            for part, saved in parts:
                part.reinstate(saved, False)

        return undo

    def step_was_set(self) -> None:
        """Note that the script has set `state.step`."""
        if not self._checkpointer.has_ended_step:  # the script has loaded weights of its own
            self._snapshotter.exempt_infinities()

    def check_unread(self, caller: FrameType) -> None:
        """Refuse a script that has not asked where it is, if there is no source to tell that from."""
        self._checks.check_unread(caller)

    def commit(self, caller: FrameType, step: int, due: bool, forced: bool) -> None:
        """Report the step to the agent, and take a snapshot if one is due or `forced`.

        Raises `StaleEpochError` if the epoch is over. `caller` is the frame that called `State.commit`.
        """
        link = self._checkpointer
        order = link.end_step(step)
        then = link.halt if order.halts else lambda: None
        self.schedule.run(caller, step, due or order.due, forced or order.halts, then)
        link.begin_step()
        self.schedule.watch()

    def end_loop(self, step: int) -> None:
        """Save the last step: a framework's loop is over, and nothing has changed the state since."""
        if self._last_step and self._checkpointer.has_ended_step:
            self._last_step.save(step)

    def _rewind_same_launch(self) -> Callable[[], None]:
        """`rewind`, except in a relaunch.

        What a relaunched script does between its State and its first batch may be a setting that the user wants.
        """
        return self.rewind() if self.identity.is_same_launch else lambda: None

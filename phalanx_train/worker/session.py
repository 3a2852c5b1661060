"""A `State`'s link to the agent under `phalanx-run`: it restores, and at each commit does what the agent asks."""

import contextlib
import copy
import functools
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import torch

from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.ipc.control import CLOSED, OPEN, ControlPage
from phalanx_train.ipc.link import (
    EPOCH_VARIABLE,
    MAX_PACKET_BYTES,
    SOCKET_VARIABLE,
    Admit,
    AgentLink,
    AwaitDue,
    Fatal,
    Granted,
    Hello,
    Passed,
    Welcome,
)
from phalanx_train.worker.batches.position import Position
from phalanx_train.worker.checks.script import Checks
from phalanx_train.worker.checks.source import ScriptAnalysis, release, stack
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.attributes import ModuleAttributes
from phalanx_train.worker.contents.comm_hooks import CommHooks
from phalanx_train.worker.contents.gradients import Gradients
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.contents.weights import weights_of
from phalanx_train.worker.loaders.iterators import Iterators
from phalanx_train.worker.progress import fence
from phalanx_train.worker.progress.stopwatch import Stopwatch
from phalanx_train.worker.restore.load import restore
from phalanx_train.worker.restore.overrides import Overrides
from phalanx_train.worker.restore.reader import CheckpointReader
from phalanx_train.worker.restore.rewind import rewind
from phalanx_train.worker.scheduling.last_step import LastStep
from phalanx_train.worker.scheduling.schedule import Schedule
from phalanx_train.worker.signals import StopSignals
from phalanx_train.worker.snapshot.snapshotter import Snapshotter

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


@functools.cache
def current() -> "Session | None":
    """This process's session; None outside `phalanx-run`."""
    return Session() if SOCKET_VARIABLE in os.environ else None


class WorkerIdentity:
    """A part of the checkpoint: the run's id, and the launch that saved it."""

    def __init__(self, launch_id: str) -> None:
        self.run_id = self._launch_id = launch_id
        self.is_same_launch = False

    def capture(self) -> tuple[str, str]:
        """The run's id, and this launch's."""
        return self.run_id, self._launch_id

    def reinstate(self, saved: tuple[str, str], resized: bool) -> None:
        """Take over the saved run's id, and note whether this launch saved it."""
        self.run_id, self.is_same_launch = saved[0], saved[1] == self._launch_id


class Session:
    """A worker process's connection to its agent, and the parts that snapshot and restore its `State`."""

    def __init__(self) -> None:
        self._epoch = int(os.environ[EPOCH_VARIABLE])
        self._link = AgentLink(os.environ[SOCKET_VARIABLE], self._epoch)
        self._opened = self._stepped = False
        self._report_state_errors()
        self._welcome, (page,) = self._link.ask(Hello(self._epoch, int(os.environ["RANK"])), Welcome)
        self._page = ControlPage(page)
        self.identity = WorkerIdentity(self._welcome.launch_id)
        self._due = 0  # the last step that the agents have chosen, and this worker has come to
        self._counters = self._page.counters(self._welcome.local_rank)
        self._page.offer_stacks(self._welcome.local_rank)
        if self._welcome.fence:
            fence.arm(self._page, self._epoch, self._welcome.local_rank)
        self._saved = CheckpointReader(self._link, self._welcome.saved_ranks) if self._welcome.saved_ranks else None

    def preview(self, name: str) -> Any:
        """What the checkpoint has under `name`, before there is a State; None at the start. It must be per-rank."""
        if self._saved is None:
            return None
        state = self._saved.home.held()
        if name not in state:
            raise StateError(f"the checkpoint does not match the script: it has no {name!r}")
        return copy.deepcopy(state[name])

    def open(
        self, state: object, objects: Mapping[str, Any], position: Position, maker: FrameType, own_loop: bool
    ) -> int | None:
        """Restore the objects, and return the step that they are at; None if there is no checkpoint.

        `maker` is the frame that makes the `state`. Without `own_loop`, a framework resumes its loop itself.
        """
        if self._opened:
            raise StateError("a script can have only one State; pass all of its objects to that one")
        self._opened = True
        self._tracked = tracked = TrackedObjects(objects)
        random_state.set_own_device(tracked.device)
        source = ScriptAnalysis(maker, state, tracked.held)
        self._checks = Checks(tracked, source, maker, own_loop)
        optimizers = [each for each in tracked.held if isinstance(each, torch.optim.Optimizer)]
        self.gradients = Gradients(
            lambda: weights_of(tracked.held), optimizers, lambda: not own_loop or source.mentions("zero_grad")
        )
        generators = random_state.Generators(source.variables(stack(maker)), tracked.held)
        release(stack(maker))
        iterators = Iterators(objects, source.skips, self._rewind_same_launch if own_loop else None, own_loop)
        if self._welcome.resizable:
            iterators.refuse_resizing()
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
            "generators": generators,
            "hooks": CommHooks(tracked.wrappers),
        }
        step = restore(tracked, self._saved) if self._saved else None
        if step is not None:
            iterators.restored()
            if not self.identity.is_same_launch:
                position.relaunched(step)
                overrides.report()
        self._snapshotter = Snapshotter(tracked, self._link, self._report_cost)
        self._last_step = None
        if self._welcome.has_cold_tier:
            self._last_step = LastStep(self._snapshotter, position, source, self.gradients, self._checks.loops_around)
        watched = self._last_step if own_loop else None
        self.schedule = Schedule(
            tracked, self._snapshotter, source, self._checks, position, iterators, self.gradients, own_loop, watched
        )
        self._stopwatch = Stopwatch(self._counters, tracked.device)
        self._counters.runs_ahead |= tracked.device.type == "cuda"
        fence.time_with(self._stopwatch)
        self._signals = StopSignals(self._page, self._welcome.has_cold_tier)
        self._link.tell(Passed("restore"))
        return step

    def rewind(self) -> Callable[[], None]:
        """Note the restored state. The result puts it back, once the top of an epoch's body has been run again."""
        if self._saved is None:
            return lambda: None
        own = [self._tracked.parts[name] for name in ("gradients", "attributes", "copies", "variables", "generators")]
        parts = [(part, copy.deepcopy(part.capture())) for part in own]
        put_back = rewind(self._tracked, self._saved)

        def undo() -> None:
            put_back()
            for part, saved in parts:
                part.reinstate(saved, False)

        return undo

    def step_was_set(self) -> None:
        """Note that the script has set `state.step`."""
        if not self._stepped:  # the script has loaded weights of its own
            self._snapshotter.exempt_infinities()

    def check_unread(self, caller: FrameType) -> None:
        """Refuse a script that has not asked where it is, if there is no source to tell that from."""
        self._checks.check_unread(caller)

    def commit(self, caller: FrameType, step: int, due: bool, forced: bool) -> None:
        """Report the step to the agent, and take a snapshot if one is due or `forced`.

        Raises `StaleEpochError` if the epoch is over. `caller` is the frame that called `State.commit`.
        """
        page = self._page
        if page.over >= self._epoch:
            raise fence.stale(self._epoch)
        self._stopwatch.end_step()
        self._signals.check_handlers()
        self._counters.advance(step)
        if not self._stepped:
            self._stepped = True
            due |= self._saved is None and not self._welcome.snapshot_every
            self._saved = None
            self._link.tell(Passed("first step"))
        if page.gate == CLOSED:
            self._link.ask(Admit(halted=False), Granted)
        halts = OPEN < page.gate <= step
        due |= step % every == 0 if (every := self._welcome.snapshot_every) else self._is_chosen(step)
        self.schedule.run(caller, step, due, forced or halts, self._halt if halts else lambda: None)
        if self._welcome.fence:
            self._stopwatch.begin_step()
        self.schedule.watch()

    def end_loop(self, step: int) -> None:
        """Save the last step: a framework's loop is over, and nothing has changed the state since."""
        if self._last_step and self._stepped:
            self._last_step.save(step)

    def _is_chosen(self, step: int) -> bool:
        """Whether the agents have chosen this step for a snapshot."""
        if OPEN != self._page.bid <= step:
            self._link.ask(AwaitDue(), Granted)
        if is_due := self._due < self._page.due <= step:
            self._due = self._page.due
        return is_due

    def _report_cost(self) -> None:
        on_cpu = self._snapshotter.on_cpu  # where the agent's work takes cores from training
        self._counters.snapshot_cost = self._snapshotter.cost + (self._page.effort if on_cpu else 0)

    def _halt(self) -> None:
        """Wait until this worker is killed, unless the job stops first."""
        self._link.ask(Admit(halted=True), Granted)

    def _rewind_same_launch(self) -> Callable[[], None]:
        """`rewind`, except in a relaunch.

        What a relaunched script does between its State and its first batch may be a setting that the user wants.
        """
        return self.rewind() if self.identity.is_same_launch else lambda: None

    def _report_state_errors(self) -> None:
        """Report an uncaught `StateError` to the agent, which shows it once, in place of each rank's traceback."""
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            if isinstance(error, StateError):
                frames = list(takewhile(lambda f: not f.filename.startswith(_PACKAGE), traceback.extract_tb(trace)))
                frames = [frame for frame in frames if "-packages" + os.sep not in frame.filename] or frames
                where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
                with contextlib.suppress(StaleEpochError):
                    self._link.tell(Fatal(f"{where}{error}"[: MAX_PACKET_BYTES // 8]))
                    return
            previous(kind, error, trace)

        sys.excepthook = hook

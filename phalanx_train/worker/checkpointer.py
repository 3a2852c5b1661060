"""The layer below `State` and the adapters: it saves and loads a nested state dict through this worker's agent."""

import contextlib
import functools
import os
import sys
import traceback
from itertools import takewhile
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from phalanx_train.compat import pipelines
from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.ipc.control import CLOSED, OPEN, agents_page
from phalanx_train.ipc.link import (
    EPOCH_VARIABLE,
    MAX_PACKET_BYTES,
    SOCKET_VARIABLE,
    Admit,
    AgentLink,
    AwaitDue,
    Diverged,
    Fatal,
    Granted,
    Hello,
    Passed,
    Welcome,
)
from phalanx_train.worker import resets, signals
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.progress import fence
from phalanx_train.worker.progress.stopwatch import Stopwatch
from phalanx_train.worker.restore.reader import CheckpointReader
from phalanx_train.worker.snapshot.snapshotter import Contents, Snapshotter

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


@functools.cache
def current() -> "Checkpointer | None":
    """This worker's checkpointer for its epoch; None outside `phalanx-run`."""
    return Checkpointer() if SOCKET_VARIABLE in os.environ else None


@resets.register
def _disconnect() -> None:
    if current.cache_info().currsize and (link := current()):
        link.disconnect()
    current.cache_clear()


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


class StepOrder(NamedTuple):
    """What the agent asks of a worker at the end of a step."""

    due: bool  # a snapshot, by `--snapshot-every`
    halts: bool  # a snapshot and then `halt`, for a planned move or a stop


class Checkpointer:
    """A worker's connection to its agent. It knows nothing of the script: its one client says what to save, and when.

    The client calls `claim`, loads from `saved`, and calls `open` and `report_restored`. At the end of a step it calls
    `end_step`, takes a snapshot with what `open` returned, calls `halt` if it is told to, and then `begin_step`.

    Attributes:
        saved: the checkpoint to resume from; None at the start, and from the first `end_step` on.
    """

    def __init__(self) -> None:
        self._epoch = int(os.environ[EPOCH_VARIABLE])
        self._link = AgentLink(os.environ[SOCKET_VARIABLE], self._epoch)
        self._client = ""
        self._first_step = resets.exit_stack()
        self.has_ended_step = self._has_trained = False
        self._report_state_errors()
        self._welcome, (page,) = self._link.ask(Hello(self._epoch, int(os.environ["RANK"])), Welcome)
        self._page = agents_page(page)
        self.identity = WorkerIdentity(self._welcome.launch_id)
        self.has_cold_tier, self.resizable = self._welcome.has_cold_tier, self._welcome.resizable
        self._due = 0  # the last step that the agents have chosen, and this worker has come to
        self._counters = self._page.counters(self._welcome.local_rank)
        self._page.offer_stacks(self._welcome.local_rank)
        if self._welcome.fence:
            fence.arm(self._page, self._epoch, self._welcome.local_rank)
        self.saved = CheckpointReader(self._link, self._welcome.saved_ranks) if self._welcome.saved_ranks else None

    def claim(self, client: str) -> None:
        """Become the client, under the name that the script knows. A checkpoint has room for only one."""
        if self._client == client:
            raise StateError(f"a script can have only one {client}; pass all of its objects to that one")
        if self._client:
            raise StateError(f"a script cannot use both {self._client} and {client}; save everything with one of them")
        self._client = client

    def open(self, contents: Contents) -> Snapshotter:
        """Get ready to save `contents`, and return what takes the snapshots."""
        self._snapshotter = Snapshotter(contents, self._link, self._report_cost)
        device = contents.device
        self._stopwatch = Stopwatch(self._counters, device)
        self._counters.runs_ahead |= device.type == "cuda"
        fence.time_with(self._stopwatch)
        return self._snapshotter

    def close(self) -> None:
        """Let go of what `open` was given, and of the checkpoint. The client may then `open` other contents."""
        del self._snapshotter
        self.saved = None

    def disconnect(self) -> None:
        """Wait for the threads of any snapshot under way, and close the connection, as the worker leaves its epoch."""
        self.saved = None  # a thread that outlives the epoch keeps `sys.excepthook`, and so this object
        if snapshotter := vars(self).get("_snapshotter"):
            snapshotter.join()
            self.close()
        self._link.close()

    def handle_signals(self) -> None:
        """From now on, outlive a SIGTERM that the agent gets too, so that a stop can wait for a step."""
        self._signals = signals.handle(self._page, self.has_cold_tier)

    def report_restored(self) -> None:
        """Tell the agent that the checkpoint is loaded, or that there is none."""
        pipelines.require_if_used()
        if self.saved:
            undoing = pipelines.undoing_shape_inference(random_state.capture, random_state.reinstate)
            self._first_step.enter_context(undoing)
        self._link.tell(Passed("restore"))

    def report_training(self) -> None:
        """Report an optimizer's step as progress, for a client that ends a step only now and then."""
        self._counters.count_optimizer_step()
        self._report_first_step()

    def report_divergence(self, message: str) -> None:
        """Report weights that are no longer finite, which counts as a crash of this worker."""
        self._link.tell(Diverged(message))

    def end_step(self, step: int) -> StepOrder:
        """Report the step to the agent, and return what it asks for. Raises `StaleEpochError` if the epoch is over."""
        page, every, due = self._page, self._welcome.snapshot_every, False
        if page.over >= self._epoch:
            raise fence.stale(self._epoch)
        self._stopwatch.end_step()
        self._signals.check_handlers()
        self._counters.advance(step)
        if not self.has_ended_step:
            self.has_ended_step = True
            due = self.saved is None and not every
            self.saved = None
            self._report_first_step()
        if page.gate == CLOSED:
            self._link.ask(Admit(halted=False), Granted)
        halts = OPEN < page.gate <= step
        due |= step % every == 0 if every else self._is_chosen(step)
        return StepOrder(due, halts)

    def halt(self) -> None:
        """Wait until this worker is killed, unless the job stops first."""
        self._link.ask(Admit(halted=True), Granted)

    def begin_step(self) -> None:
        """Note that the script trains again, so that a snapshot's time does not make it look like a straggler."""
        if self._welcome.fence:
            self._stopwatch.begin_step()

    def abort(self, message: str) -> None:
        """End the job with this message, and with no restart."""
        self._link.tell(Fatal(message[: MAX_PACKET_BYTES // 8]))

    def _report_first_step(self) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._first_step.close()
            self._link.tell(Passed("first step"))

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

    def _report_state_errors(self) -> None:
        """Report an uncaught `StateError` to the agent, which shows it once, in place of each rank's traceback."""
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            if isinstance(error, StateError):
                frames = list(takewhile(lambda f: not f.filename.startswith(_PACKAGE), traceback.extract_tb(trace)))
                frames = [frame for frame in frames if "-packages" + os.sep not in frame.filename] or frames
                where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
                with contextlib.suppress(StaleEpochError):
                    self.abort(f"{where}{error}")
                    return
            previous(kind, error, trace)

        sys.excepthook = hook

"""A `State`'s dealings with the agent, under `phalanx-run`."""

import contextlib
import copy
import functools
import logging
import os
import sys
import traceback
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from types import TracebackType
from typing import Any

from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.worker import fence
from phalanx_train.worker.borrowed import Borrowed
from phalanx_train.worker.cadence import Auto, Every
from phalanx_train.worker.contents import Contents
from phalanx_train.worker.control import CLOSED, OPEN, ControlPage
from phalanx_train.worker.link import (
    EPOCH_VARIABLE,
    MAX_PACKET_BYTES,
    SOCKET_VARIABLE,
    Admit,
    AgentLink,
    Fatal,
    Granted,
    Hello,
    Passed,
    Welcome,
)
from phalanx_train.worker.loaders import Iterators
from phalanx_train.worker.restore import restore
from phalanx_train.worker.snapshot import Snapshotter
from phalanx_train.worker.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


@functools.cache
def current() -> "Session | None":
    """None outside `phalanx-run`."""
    return Session() if SOCKET_VARIABLE in os.environ else None


class Session:
    """There is one for each worker process."""

    def __init__(self) -> None:
        self._epoch = int(os.environ[EPOCH_VARIABLE])
        self._link = AgentLink(os.environ[SOCKET_VARIABLE], self._epoch)
        self._opened = self._stepped = False
        self._report_state_errors()
        self._welcome, (page,) = self._link.ask(Hello(self._epoch, int(os.environ["RANK"])), Welcome)
        self._page = ControlPage(page)
        self._vitals = self._page.vitals(self._welcome.local_rank)
        self._page.offer_stacks(self._welcome.local_rank)
        if self._welcome.fence:
            fence.arm(self._page, self._epoch, self._welcome.local_rank)
        self._saved = Borrowed(self._link, self._welcome.saved_ranks) if self._welcome.saved_ranks else None

    def preview(self, name: str) -> Any:
        """What the checkpoint has under `name`, before there is a State; None at the start. It must be per-rank."""
        if self._saved is None:
            return None
        state = self._saved.home.held()
        if name not in state:
            raise StateError(f"the checkpoint does not match the script: it has no {name!r}")
        return copy.deepcopy(state[name])

    def open(self, objects: Mapping[str, Any]) -> int:
        """Restore the objects, and return the step that they are at."""
        if self._opened:
            raise StateError("a script can have only one State; pass all of its objects to that one")
        self._opened = True
        contents = Contents(objects)
        contents.parts["iterators"] = Iterators(objects)
        step = restore(contents, self._saved) if self._saved else 0
        self._saved = None
        self._snapshotter = snapshotter = Snapshotter(contents, self._link)
        self._cadence: Every | Auto
        if every := self._welcome.snapshot_every:
            self._cadence = Every(every)
        else:
            on_cpu = contents.device.type == "cpu"  # where the agent's work takes cores from training
            self._cadence = Auto(
                int(os.environ["WORLD_SIZE"]),
                contents,
                step,
                busy=lambda: self._page.settled < snapshotter.last_step,
                aftermath=lambda: self._page.effort if on_cpu else snapshotter.copier.lag,
            )
        self._stopwatch = Stopwatch(self._vitals, contents.device)
        fence.time_with(self._stopwatch)
        self._link.tell(Passed("restore"))
        return step

    def commit(self, step: int, snapshot: bool) -> None:
        if self._page.over >= self._epoch:
            raise fence.stale(self._epoch)
        self._stopwatch.end_step()
        self._vitals.advance(step)
        if not self._stepped:
            self._stepped = True
            self._link.tell(Passed("first step"))
        if self._page.gate == CLOSED:
            self._link.ask(Admit(halted=False), Granted)
        halts = OPEN < self._page.gate <= step
        self._cadence.run(step, self._snapshotter.snapshot)
        if snapshot or halts:
            if self._snapshotter.last_step != step:
                self._snapshotter.snapshot(step)
            self._snapshotter.copier.join()  # the script may go on to change its weights by other means
            if self._snapshotter.declined:
                log.warning("phalanx: step %d is not saved, since the job is stopping", step)
        if step == 1 and not self._snapshotter.last_step:
            self._snapshotter.rehearse(step)
        if halts:  # until it is killed, unless the job stops first
            self._link.ask(Admit(halted=True), Granted)
        if self._welcome.fence:
            self._stopwatch.begin_step()

    def _report_state_errors(self) -> None:
        """Have an uncaught `StateError` become the job's verdict, said once, and not a traceback on each rank."""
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

"""A `State`'s dealings with the agent, under `phalanx-run`."""

import contextlib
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
from phalanx_train.worker.cadence import Auto, Every
from phalanx_train.worker.contents import Contents
from phalanx_train.worker.control import ControlPage
from phalanx_train.worker.link import (
    EPOCH_VARIABLE,
    MAX_PACKET_BYTES,
    SOCKET_VARIABLE,
    AgentLink,
    Fatal,
    Hello,
    Passed,
    Welcome,
)
from phalanx_train.worker.restore import restore
from phalanx_train.worker.snapshot import Snapshotter

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


class Session:
    """There is one for each worker process."""

    def __init__(self) -> None:
        self._epoch = int(os.environ[EPOCH_VARIABLE])
        self._link = AgentLink(os.environ[SOCKET_VARIABLE], self._epoch)
        self._opened = self._stepped = False
        self._report_state_errors()

    def open(self, objects: Mapping[str, Any]) -> int:
        """Restore the objects, and return the step that they are at."""
        if self._opened:
            raise StateError("a script can have only one State; pass all of its objects to that one")
        self._opened = True
        self._welcome, fds = self._link.ask(Hello(self._epoch, int(os.environ["RANK"])), Welcome)
        self._page = ControlPage(fds[0])
        if self._welcome.fence:
            fence.arm(self._page, self._epoch)
        contents = Contents(objects)
        step = restore(contents, fds[1]) if fds[1:] else 0
        self._snapshotter = snapshotter = Snapshotter(contents, self._link)
        self._cadence: Every | Auto
        if every := self._welcome.snapshot_every:
            self._cadence = Every(every)
        else:
            world_size = int(os.environ["WORLD_SIZE"])
            self._cadence = Auto(world_size, contents, step, lambda: self._page.settled < snapshotter.last_step)
        self._link.tell(Passed("restore"))
        return step

    def commit(self, step: int) -> None:
        if self._page.over >= self._epoch:
            raise fence.stale(self._epoch)
        self._page.advance(self._welcome.local_rank, step)
        if not self._stepped:
            self._stepped = True
            self._link.tell(Passed("first step"))
        self._cadence.run(step, self._snapshotter.snapshot)
        if step == 1 and not self._snapshotter.last_step:
            self._snapshotter.rehearse(step)

    def _report_state_errors(self) -> None:
        """Have an uncaught `StateError` become the job's verdict, said once, and not a traceback on each rank."""
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            if isinstance(error, StateError):
                frames = list(takewhile(lambda f: not f.filename.startswith(_PACKAGE), traceback.extract_tb(trace)))
                where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
                with contextlib.suppress(StaleEpochError):
                    self._link.tell(Fatal(f"{where}{error}"[: MAX_PACKET_BYTES // 8]))
                    return
            previous(kind, error, trace)

        sys.excepthook = hook

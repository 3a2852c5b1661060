"""Watches a script's set-up for reads of the launcher's variables. It runs before the script, so it imports no torch.

The agent hears of each one before the script gets its value. So it knows which ranks a process fits, and a standby that
asks for its rank waits until it has one.
"""

import contextlib
import os
import sys
from types import FrameType
from typing import Any

from phalanx_train.compat import rank_holders
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.link import (
    EPOCH_VARIABLE,
    OF_PLACE,
    RECOVERABLE_VARIABLE,
    SOCKET_VARIABLE,
    AgentLink,
    Launch,
    Reads,
)

_BETWEEN = ("os", "_collections_abc", "collections.abc")  # the modules between a reader and `__getitem__`
_SCANS = ("__iter__", "copy", "__or__", "__ror__", "__repr__")
_copiers: set[object] = set()  # instructions that ask for the keys, as `dict(os.environ)` does before it reads each

watched: type | None = None  # the class that `os.environ` had, if the agent hears of what the set-up reads


def watch(launched: dict[str, str]) -> None:
    """Watch, if the script is recoverable. `launched` is the environment that it begins with, and is kept current."""
    global watched
    if RECOVERABLE_VARIABLE not in launched:
        return
    watched, pid, unread = type(os.environ), os.getpid(), set(OF_PLACE)

    class Watched(watched):  # type: ignore[misc,valid-type]
        def keys(self) -> Any:
            _copiers.add((sys._getframe(1).f_code, sys._getframe(1).f_lasti))
            return super().keys()

        def __getitem__(self, variable: str) -> Any:
            if variable in unread and _depends_on_value(sys._getframe(1)):
                unread.discard(variable)
                with contextlib.suppress(StaleEpochError), contextlib.closing(connect(launched)) as link:
                    adopt(launched, *link.ask(Reads(pid, variable), Launch))
            return super().__getitem__(variable)

    os.environ.__class__ = Watched


def stop_watching() -> None:
    """End the watch, since the set-up is over."""
    if watched:
        os.environ.__class__ = watched


def connect(launched: dict[str, str]) -> AgentLink:
    """A new connection to the agent."""
    return AgentLink(launched[SOCKET_VARIABLE], int(launched[EPOCH_VARIABLE]))


def adopt(launched: dict[str, str], launch: Launch, streams: list[int]) -> None:
    """Take the launcher's new variables, but for those that the set-up has overridden, and any new output files."""
    for name, value in launch.env.items():
        variable = os.fsdecode(name)
        if os.environb.get(name) == (os.fsencode(launched[variable]) if variable in launched else None):
            os.environb[name] = value
        launched[variable] = os.fsdecode(value)
    for stream, fd in enumerate(streams, start=1):
        os.dup2(fd, stream)
        os.close(fd)


def _depends_on_value(frame: FrameType) -> bool:
    """False for a test of whether the variable is set, and for a library that goes through all of them."""
    is_scan = (frame.f_code, frame.f_lasti) in _copiers
    while frame.f_globals.get("__name__") in _BETWEEN and frame.f_back:
        if frame.f_code.co_name == "__contains__":
            return False
        is_scan, frame = is_scan or frame.f_code.co_name in _SCANS, frame.f_back
    module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
    is_library = "-packages" in file or module.partition(".")[0] in (*sys.stdlib_module_names, "phalanx_launcher")
    return not ((is_scan and is_library) or rank_holders.excuses_read(frame))

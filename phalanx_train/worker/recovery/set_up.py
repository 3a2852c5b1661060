"""What a script's set-up has left behind, kept so that a survivor enters its function just as a new process would."""

import ast
import atexit
import contextlib
import dis
import functools
import linecache
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from phalanx_train.checkpoint.vault import memory_room
from phalanx_train.compat import features, libraries, reentry
from phalanx_train.protocol.survivors import MEMORY_SHARE
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker import exemptions
from phalanx_train.worker.recovery.objects import Objects
from phalanx_train.worker.recovery.processes import frame_of
from phalanx_train.worker.recovery.settings import Settings
from phalanx_train.worker.recovery.tensors import CannotPutBackError
from phalanx_train.worker.script_code import belongs_with, stack


def share_of_memory() -> int:
    """The bytes that each of the node's workers may spend on a copy of its weights, and on a standby."""
    return int(memory_room(0) * MEMORY_SHARE / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def private_bytes() -> int:
    """The memory of this process that is no file's."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


class SetUp:
    """The script's objects and modules, and the process's settings, as they are at the call.

    Attributes:
        files: those of the script's modules.
        obstacle: why they cannot be put back; "" if they can.
        cleans_up: if the function raised, the script might delete files on its way out.
    """

    @uncollected()
    def __init__(self, call: "functools.partial[Any]", frames: list[FrameType], is_bound: bool) -> None:
        """`frames` are those that lead to the call. A set-up that `is_bound` has made a process group or a State."""
        self._is_scripts = functools.partial(belongs_with, call.func)
        self.settings = Settings(self._is_scripts)
        self._imported = set(sys.modules)
        modules = [sys.modules[name] for name in self._imported if self._is_scripts(name)]
        self.files = [Path(file).absolute() for each in modules if (file := vars(each).get("__file__"))]
        self._objects = Objects(self._is_scripts, share_of_memory())
        self.obstacle = "its set-up made a process group or a State" if is_bound else self._find_obstacle()
        self.shares_memory = self.cleans_up = True  # for all that is known
        own = [frame for frame in frames if self._is_scripts(frame.f_globals.get("__name__", ""))]
        self._callers = [(frame.f_code.co_filename, frame.f_lineno) for frame in own]
        if not is_bound:
            roots = [each for frame in own if frame.f_locals is not frame.f_globals for each in frame.f_locals.items()]
            roots += [("the function", call), ("", exemptions.registry())]
            roots += [("", each) for each in (*reentry.hooks(), *libraries.singletons())]
            try:
                self._objects.keep(modules, roots)
                self.obstacle, self.shares_memory = self.obstacle or self._objects.obstacle, self._objects.shares_memory
                self.cleans_up = any(map(_is_in_try, own)) or any(map(_is_for_cleaning_up, self._objects.reached))
            except CannotPutBackError as error:
                self.obstacle = str(error)
        if self.obstacle:
            self._objects = Objects(self._is_scripts, 0)

    @uncollected()
    def put_back(self) -> str:
        """Undo what the function has done to all of that. Returns why that has failed, or ""."""
        try:
            self._objects.put_back()
        except CannotPutBackError as error:
            return str(error)
        self.settings.put_back()
        for name in sys.modules.keys() - self._imported:  # a new process would run these modules' code again
            if self._is_scripts(name):
                parent, _, child = name.rpartition(".")
                if vars(sys.modules.get(parent, self)).get(child) is sys.modules.pop(name):
                    delattr(sys.modules[parent], child)
        return ""

    def may_catch(self) -> bool:
        """Whether the script has an `except` clause around the call, and so may go on if the function raises."""
        return any(_is_before_except(*each) for each in self._callers)

    def _find_obstacle(self) -> str:
        if features.RECOVERY.missing:
            return f"torch has no {features.RECOVERY.missing.name}"
        for thread in threading.enumerate():
            names = (frame.f_globals.get("__name__", "") for frame in stack(frame_of(thread)))
            if thread is not threading.current_thread() and any(map(self._is_scripts, names)):
                return f"its set-up left the thread {thread.name!r} running the script's code"
        return ""


def _is_in_try(frame: FrameType) -> bool:
    """Whether the frame is in a `try` or a `with` block."""
    blocks = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(block.start <= frame.f_lasti < block.end for block in blocks)


def _is_before_except(file: str, line: int) -> bool:
    with contextlib.suppress(SyntaxError, ValueError):  # it has been edited since it started
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        blocks = (node for node in nodes if isinstance(node, ast.Try | ast.TryStar) and node.handlers)
        return any(block.lineno <= line < block.handlers[0].lineno for block in blocks)
    return False


def _is_for_cleaning_up(each: object) -> bool:
    return each is atexit or each is atexit.register or type(each).__module__ == "tempfile"

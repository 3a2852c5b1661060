"""Reads from the running script's frames whether it is in a loop, and which objects were made before that loop."""

import contextlib
import dis
import functools
import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from phalanx_train.worker.contents.holdings import SCALARS, items_of
from phalanx_train.worker.script_code import release, stack

Path = tuple[str, ...]  # a variable, and the attributes and keys that lead on from it

_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 6, 2000, 64
_OPAQUE = (type, types.ModuleType, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_STORES = {"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST"}


def callers() -> list[FrameType]:
    """The stack without Phalanx's own frames, the innermost first."""
    return [each for each in stack(inspect.currentframe()) if not _is_ours(each.f_globals.get("__name__"))]


def variables_at_start() -> list[tuple[Path, Any]]:
    """The objects that the script can reach as it makes the State, each with its path.

    The search starts from the frame that makes the State, its caller, and the frames of that module and of the script.
    """
    frames = callers()
    modules = id(frames[0].f_globals), id(frames[-1].f_globals)
    return _reachable([each for n, each in enumerate(frames) if n < 2 or id(each.f_globals) in modules])


def _is_ours(module: object) -> bool:
    return str(module).startswith("phalanx_train.")


class ScriptFrames:
    """The script's stack, compared with how it was when the State was made.

    A loop that was running then does not count as a loop, since a resume does not run it again.
    """

    def __init__(self) -> None:
        frames = callers()
        self._offsets = {(id(each), each.f_code): each.f_lasti for each in frames}
        self._first = {path: id(each) for path, each in variables_at_start()}

    def frames(self) -> list[FrameType]:
        """The frames from the caller out to the first that was on the stack when the State was made."""
        frames = callers()
        known = (n for n, each in enumerate(frames) if (id(each), each.f_code) in self._offsets)
        return frames[: next(known, len(frames)) + 1]

    def in_loop(self) -> bool:
        """Whether the script is in a loop that it has entered since it made the State."""
        return any(map(self._loop, self.frames()))

    def variables(self) -> list[tuple[Path, Any]]:
        """The objects that those frames' variables lead to, each with its path."""
        return _reachable(self.frames())

    def outlives_loop(self, path: Path, found: object) -> bool:
        """Whether `path` will still lead to `found` at the outermost loop's next iteration."""
        frames = self.frames()
        loops = [(each, loop) for each in frames if (loop := self._loop(each))]
        if not loops:
            return True
        outermost, loop = loops[-1]
        scope, _, variable = path[0].rpartition(":")
        inner = {each.f_code.co_name for each in frames[: frames.index(outermost)]}
        if scope in inner:  # a generator function with a loop of its own lasts from one iteration to the next
            own = (each for each in loops if each[0].f_code.co_name == scope)
            return any(
                each.f_code.co_flags & inspect.CO_GENERATOR and variable not in _changed_in(each.f_code, its)[0]
                for each, its in own
            )
        if variable in _changed_in(outermost.f_code, loop)[0]:
            return False
        # A method that the loop calls may have replaced an attribute.
        return len(path) == 1 or path[:1] not in self._first or self._first.get(path) == id(found)

    def seeds(self, paths: list[Path]) -> bool:
        """Whether a running loop seeds the generator at one of these paths."""
        names = {path[-1].rpartition(":")[2] for path in paths}
        return any(names & _changed_in(each.f_code, loop)[1] for each in self.frames() if (loop := self._loop(each)))

    def _loop(self, frame: FrameType) -> range | None:
        """The offsets of the outermost loop that the frame is in."""
        before = self._offsets.get((id(frame), frame.f_code), -1)
        around = (each for each in _loops(frame.f_code) if frame.f_lasti in each and before not in each)
        return max(around, key=len, default=None)


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[range]:
    jumps = (each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel)
    backward = (each for each in jumps if each.argval < each.offset and "NO_INTERRUPT" not in each.opname)
    return [range(each.argval, each.offset + 1) for each in backward]


@functools.lru_cache(256)
def _changed_in(code: CodeType, loop: range) -> tuple[set[str], set[str]]:
    """The variables that the loop assigns, and the variables and attributes whose `seed` or `manual_seed` it calls."""
    body = [each for each in dis.get_instructions(code) if each.offset in loop]

    def names(each: dis.Instruction) -> tuple[str, ...]:
        return each.argval if isinstance(each.argval, tuple) else (str(each.argval),)

    assigned = {
        name
        for each in body
        if each.opname in _STORES
        for name in names(each)[: 1 if each.opname.endswith("LOAD_FAST") else None]
    }
    pairs = itertools.pairwise(body)
    return assigned, {name for each, then in pairs if then.argval in ("seed", "manual_seed") for name in names(each)}


def _reachable(frames: list[FrameType]) -> list[tuple[Path, Any]]:
    """The objects that the frames' variables lead to, the nearest first. One may be listed under several paths."""
    variables: dict[str, Any] = {}
    for frame in frames:
        if frame.f_locals is not frame.f_globals:
            variables |= {f"{frame.f_code.co_name}:{name}": each for name, each in frame.f_locals.items()}
    for module in {id(frame.f_globals): frame.f_globals for frame in reversed(frames)}.values():
        variables |= {name: each for name, each in module.items() if not name.startswith("__")}
    release(frames)
    found = []
    seen: set[int] = set()
    queue: deque[tuple[Path, Any]] = deque(((name,), each) for name, each in variables.items())
    while queue and len(seen) < _MAX_OBJECTS:
        path, each = queue.popleft()
        if type(each) in SCALARS or issubclass(type(each), _OPAQUE) or _is_ours(type(each).__module__):
            continue
        found.append((path, each))
        if id(each) not in seen and len(path) < _DEPTH:
            seen.add(id(each))
            queue += (((*path, str(key)), item) for key, item in _within(each) if type(key) in SCALARS)
    return found


def _within(holder: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(holder), dict | list | tuple):
        return list(items_of(holder)) if len(holder) <= _MAX_ITEMS else ()
    if type(holder) is types.FunctionType:
        return list(_closure(holder))
    try:
        return list(object.__getattribute__(holder, "__dict__").items())  # `getattr` would load a lazy proxy
    except (AttributeError, TypeError):
        return ()


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents

"""Refuses a counter, a best score or a growing list that is kept in an attribute or a global, if a resume needs it."""

import ast
from collections import deque
from collections.abc import Iterator
from types import FrameType

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import Source, called, key_of, walk
from phalanx_train.worker.checks.uses import Owner, Uses, is_phase, updated_by
from phalanx_train.worker.holdings import SCALARS


class Counters:
    """A counter or a list must be seen to change between commits, since one that only an evaluation uses does not."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._values: dict[tuple[int, str], object] = {}  # by the owner's id and the key
        self._judged: set[tuple[str, str]] = set()

    def check(self, frames: list[FrameType], loops: list[Loop]) -> bool:
        """Returns whether one of them counts batches modulo something."""
        source, in_phase = self._source, False
        updates = [(target, node) for node in source.nodes() for target in updated_by(node, source)]
        for owner, values in self._places(frames, loops):
            for target, update in updates:
                name, key = getattr(target, "attr", None) or getattr(target, "id", ""), key_of(target) or ""
                variable = f"{owner.name}.{name}" if owner else name
                if name not in values or (variable, key) in self._judged or not self._is_in(target, owner):
                    continue
                value = values[name]
                if not isinstance(value, int | float | list | deque | None) or source.is_saved(value):
                    continue
                now = len(value) if isinstance(value, list | deque) else value
                has_changed = self._values.setdefault((id(values), key), now) != now
                if not has_changed and not isinstance(update, ast.Assign):
                    continue
                self._judged.add((variable, key))
                if not self._is_set_anew(target, owner):
                    uses = Uses(source, frames[0], loops[-1].node, owner).of(key, None)
                    in_phase |= bool(uses)
                    if not all(is_phase(use, source) for use in uses):
                        raise StateError(_problem(variable, name, owner))
        return in_phase

    def _places(self, frames: list[FrameType], loops: list[Loop]) -> Iterator[tuple[Owner | None, dict[str, object]]]:
        source = self._source
        owners: dict[int, Owner] = {}
        for frame in frames:
            yield None, frame.f_globals
            for name, value in source.variables([frame]):
                if source.is_own_object(value) and hasattr(value, "__dict__"):
                    owner = owners.setdefault(id(value), Owner(value, name))
                    owner.keys.add(name[name.find(".") :] if "." in name else name)
                    owner.functions.add(frame.f_code.co_name)
        step = list(walk(loops[0].node.body))
        names = set(map(called, step))
        helpers = [each for each in source.nodes() if isinstance(each, ast.FunctionDef) and each.name in names]
        resets = [
            each.func
            for each in (*step, *walk(helpers))
            if isinstance(each, ast.Call) and called(each) in ("reset", "clear") and not source.enclosing(each, ast.If)
        ]
        remade = [target for each in step if isinstance(each, ast.Assign) for target in each.targets]
        for owner in owners.values():
            is_new = any(
                owner.is_meant_by(each, source) for each in (*remade, *(getattr(r, "value", r) for r in resets))
            )
            if not (is_new or source.is_saved(owner.value) or source.is_saved(vars(owner.value))):
                yield owner, vars(owner.value)

    def _is_in(self, target: ast.expr, owner: Owner | None) -> bool:
        if isinstance(target, ast.Attribute):
            return owner is not None and owner.is_meant_by(target.value, self._source)
        function = self._source.enclosing(target, ast.FunctionDef)
        declared = (each.names for each in walk([function] if function else []) if isinstance(each, ast.Global))
        return owner is None and any(key_of(target) in names for names in declared)

    def _is_set_anew(self, target: ast.expr, owner: Owner | None) -> bool:
        """Whether the script sets it from the checkpoint, or begins it again in the function that adds to it."""
        source = self._source
        function = source.enclosing(target, ast.FunctionDef)
        for node in source.nodes():
            if (
                isinstance(node, ast.Assign)
                and key_of(target) in map(key_of, walk(node.targets))
                and not any(updated_by(node, source))
            ):
                is_beside = source.enclosing(node, ast.FunctionDef) is function
                if source.follows_step(node.value) or (is_beside and not isinstance(source.parent(node), ast.If)):
                    return True
        return False


def _problem(variable: str, name: str, owner: Owner | None) -> str:
    mend = (
        f'Set it from state.step, or keep it in a dict: `progress = {{"{name}": ...}}` and '
        "phalanx.State(..., progress=progress)"
    )
    if owner and all(type(each) in SCALARS or isinstance(each, list | deque) for each in vars(owner.value).values()):
        mend = f"Write phalanx.State(..., {owner.name.rpartition('.')[2]}=vars({owner.name}))"
    return (
        f"`{variable}` is carried from one step to the next, and a resume would lose it. {mend}. If it may be lost, "
        f"begin it with `{variable} = phalanx.untracked(...)`"
    )

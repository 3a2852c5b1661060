"""Checks what the script carries between steps in an attribute or a global, such as a counter, a best score or a list.

If training depends on such a value, it is refused when it changes in the first steps, and is otherwise saved.
"""

import ast
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import numpy as np
import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.objects import Found
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.checks.syntax import called, key_of, walk
from phalanx_train.worker.checks.updates import (
    changed_in_place,
    mentions,
    overwritten_by,
    recomputed_by,
    trigger_of,
    updated_by,
)
from phalanx_train.worker.checks.uses import Owner, Uses, is_accumulation_test
from phalanx_train.worker.contents.holdings import GENERATORS, SCALARS
from phalanx_train.worker.contents.tensors import version
from phalanx_train.worker.contents.variables import Variables

_DATA = (*SCALARS, list, tuple, deque, torch.Tensor, np.ndarray, np.number)
_SAMPLED_ELEMENTS = 1024


@dataclass(frozen=True)
class _Namespace:
    """An object's attributes, or a module's globals."""

    owner: Owner | None
    values: dict[str, object]

    def variable(self, name: str) -> str:
        return f"{self.owner.name}.{name}" if self.owner else name


@dataclass(frozen=True)
class _Commit:
    """Where in the script a commit is made.

    Attributes:
        inner: the objects that lie deeper than the frames' variables and their attributes.
        reached: the nodes that its outermost loop may run.
        certain: those that each step runs, in its own body or in a function that it calls.
    """

    frames: list[FrameType]
    loops: list[Loop]
    inner: list[Found]
    reached: set[ast.AST]
    certain: set[ast.AST]


class Counters:
    """Checks the script's attributes and globals at its first commits.

    A counter or a list is refused only once it is seen to change, since one that only an evaluation uses does not.
    """

    def __init__(self, source: ScriptAnalysis, variables: Variables, makers: list[FrameType]) -> None:
        """`makers` are the script's frames as it makes the State."""
        self._source, self._variables = source, variables
        self._made_at = {(each.f_code.co_filename, each.f_code.co_name): each.f_lineno for each in makers}
        self._fingerprints: dict[tuple[int, str], object] = {}  # by the place's id and the name
        self._checked: set[tuple[str, ast.AST, bool]] = set()

    def check(self, frames: list[FrameType], loops: list[Loop], inner: list[Found]) -> bool:
        """Refuse or save each that training depends on. Return whether one only counts micro-batches."""
        source, counts_microbatches = self._source, False
        at = _Commit(frames, loops, inner, source.reached_from(loops[-1].node.body), self._certain(loops[0]))
        updates = [(target, node) for node in source.nodes() for target in self._targets(node, node in at.reached)]
        for namespace in self._namespaces(at, {_name(target) for target, _ in updates}):
            for target, update in updates:
                if self._is_unsaved(target, namespace) and _is_data(namespace.values[_name(target)]):
                    counts_microbatches |= self._check_update(target, update, namespace, at)
        return counts_microbatches

    def _check_update(self, target: ast.expr, update: ast.AST, namespace: _Namespace, at: _Commit) -> bool:
        name = _name(target)
        fingerprint = _fingerprint(namespace.values[name])
        is_best = isinstance(update, ast.Assign) and any(updated_by(update, self._source))
        is_best &= update in at.reached or not self._is_in_set_up(update, at)
        is_early = self._fingerprints.setdefault((id(namespace.values), name), fingerprint) != fingerprint or is_best
        if (case := (namespace.variable(name), update, is_early)) in self._checked:
            return False
        self._checked.add(case)
        if not (is_early or update in at.reached) or self._is_set_anew(target, namespace, at):
            return False
        uses = self._uses(target, namespace, at)
        if all(is_accumulation_test(use, self._source) for use in uses):
            return is_early and bool(uses)
        if is_early:
            raise StateError(_refusal_text(name, namespace))
        self._keep(target, update, namespace, at)
        return False

    def _is_in_set_up(self, node: ast.AST, at: _Commit) -> bool:
        """Whether the node runs only once: it is in a constructor, or in a function that is on the stack."""
        function = getattr(self._source.enclosing(node, ast.FunctionDef), "name", "<module>")
        return function in ("__init__", "__post_init__", *(each.f_code.co_name for each in at.frames))

    def _targets(self, node: ast.AST, is_reached: bool) -> Iterator[ast.expr]:
        yield from updated_by(node, self._source)
        if is_reached:
            yield from recomputed_by(node, self._source)
            yield from filter(None, [changed_in_place(node, self._source)])
            if isinstance(node, ast.Assign) and trigger_of(node, self._source):
                yield node.targets[0]

    def _uses(self, target: ast.expr, namespace: _Namespace, at: _Commit) -> list[ast.expr]:
        return Uses(self._source, at.frames[0], at.loops[-1].node, namespace.owner).of(key_of(target) or "", None)

    def _keep(self, target: ast.expr, update: ast.AST, namespace: _Namespace, at: _Commit) -> None:
        """Save the value, with the attributes that are computed from it; or refuse it, if it cannot be saved."""
        function = self._source.enclosing(update, ast.FunctionDef)
        stores = (each for each in walk([function] if function else []) if isinstance(each, ast.Assign))
        derived = [each.targets[0] for each in stores if mentions(each.value, target)]
        for each in (each for each in (target, *derived) if self._is_unsaved(each, namespace)):
            is_data = _is_data(namespace.values[name := _name(each)])
            is_assigned = any(isinstance(node, ast.Assign) and _stored(node, each) for node in at.reached)
            can_keep = is_data and not self._is_set_after_state(each, at)
            if can_keep and self._variables.keep(namespace.values, name, in_place=not is_assigned):
                continue
            is_renewed = namespace.owner is not None and _is_renewed(namespace.owner, at.reached, self._source)
            if not is_renewed and self._uses(each, namespace, at):
                raise StateError(_refusal_text(name, namespace, is_late=is_data))

    def _is_set_after_state(self, target: ast.expr, at: _Commit) -> bool:
        """Whether the script gives it its first value between the State and the loop, over what has been restored."""
        for frame in at.frames:
            first = self._made_at.get((frame.f_code.co_filename, frame.f_code.co_name), 0)
            for node in ast.walk(self._source.tree(frame)):
                if isinstance(node, ast.Assign) and node not in at.reached and first < node.lineno < frame.f_lineno:
                    function = getattr(self._source.enclosing(node, ast.FunctionDef), "name", "<module>")
                    if function == frame.f_code.co_name and _stored(node, target):
                        return True
        return False

    def _certain(self, loop: Loop) -> set[ast.AST]:
        source, step = self._source, set(_unconditional(loop.node.body))
        names = set(map(called, step))
        helpers = (each for each in source.nodes() if isinstance(each, ast.FunctionDef) and each.name in names)
        return step | {node for each in helpers for node in _unconditional(each.body)}

    def _namespaces(self, at: _Commit, names: set[str]) -> Iterator[_Namespace]:
        """The globals, and the objects that have one of these attributes and last from one step to the next."""
        source = self._source
        owners: dict[int, Owner] = {}
        for frame in at.frames:
            yield _Namespace(None, frame.f_globals)
            for name, value, holders in source.objects.outer([frame]):
                if source.is_own_object(value) and hasattr(value, "__dict__"):
                    owner = owners.setdefault(id(value), Owner(value, name, holders=holders))
                    owner.keys.add(name[name.find(".") :] if "." in name else name)
                    owner.functions.add(frame.f_code.co_name)
        remade: set[ast.AST] = {each for each in walk(at.loops[0].node.body) if isinstance(each, ast.Assign)}
        outer = set(owners)
        for each in at.inner:
            if source.is_own_object(each.value) and hasattr(each.value, "__dict__"):
                owners[id(each.value)] = _inner_owner(each)
        remade |= set(filter(_is_reset, at.certain))
        is_new: dict[int, bool] = {}

        def is_made_anew(owner: Owner) -> bool:
            if (key := id(owner.value)) not in is_new:
                is_new[key] = _is_renewed(owner, remade, source) or _is_reset_before_each_use(owner, at.reached, source)
            return is_new[key]

        for owner in (each for each in owners.values() if not names.isdisjoint(vars(each.value))):
            around = () if id(owner.value) in outer else owner.holders
            parents = (owners.get(id(value)) or Owner(value, name, {_key(name)}) for name, value in around)
            is_saved = source.is_saved(owner.value) or source.is_saved(vars(owner.value))
            if not (is_saved or any(map(is_made_anew, (*parents, owner)))):
                yield _Namespace(owner, vars(owner.value))

    def _is_unsaved(self, target: ast.expr, namespace: _Namespace) -> bool:
        """Whether the target is a variable of that namespace, and State does not hold its value."""
        if _name(target) not in namespace.values or not self._is_in(target, namespace.owner):
            return False
        value = namespace.values[_name(target)]
        return not (self._source.is_saved(value) or self._source.is_saved_memory(value))

    def _is_in(self, target: ast.expr, owner: Owner | None) -> bool:
        if isinstance(target, ast.Attribute):
            return owner is not None and owner.is_meant_by(target.value, self._source)
        function = self._source.enclosing(target, ast.FunctionDef)
        declared = (each.names for each in walk([function] if function else []) if isinstance(each, ast.Global))
        return owner is None and any(key_of(target) in names for names in declared)

    def _is_set_anew(self, target: ast.expr, namespace: _Namespace, at: _Commit) -> bool:
        """Whether the script sets it from the checkpoint, at each step, or in the function that adds to it.

        The last counts only within each loop around both the commit and the update. Outside one, it is a first value.
        """
        source = self._source
        function = source.enclosing(target, ast.FunctionDef)
        around = [body for loop in at.loops if target in (body := set(walk(loop.node.body)))]
        filled = (each for each in map(overwritten_by, at.certain) if each and key_of(each) == key_of(target))
        if any(self._is_in(each, namespace.owner) for each in filled):
            return True
        for node in source.nodes():
            if isinstance(node, ast.Assign) and (stored := _stored(node, target)):
                is_certain = node in at.certain and self._is_in(stored, namespace.owner)
                is_beside = source.enclosing(node, ast.FunctionDef) is function and all(node in each for each in around)
                is_anew = is_certain or (is_beside and not isinstance(source.parent(node), ast.If))
                if (is_anew or source.follows_step(node.value)) and not any(self._targets(node, True)):
                    return True
        return False


def _inner_owner(found: Found) -> Owner:
    owner = Owner(found.value, found.name, holders=found.holders)
    (owner.containers if found.name.endswith("]") else owner.keys).add(_key(found.name))
    return owner


def _key(name: str) -> str:
    """What `key_of` gives for the expression."""
    _, dot, last = re.sub(r"\[.*?\]", "", name).rpartition(".")
    return dot + last


def _name(target: ast.expr) -> str:
    return getattr(target, "attr", None) or getattr(target, "id", "")


def _stored(node: ast.Assign, target: ast.expr) -> ast.expr | None:
    """The variable or attribute with the name of `target` that this assignment sets."""
    named = (each for each in walk(node.targets) if isinstance(each, ast.Name | ast.Attribute))
    return next((each for each in named if isinstance(each.ctx, ast.Store) and key_of(each) == key_of(target)), None)


def _unconditional(block: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in block:
        yield node
        yield from _unconditional([node.test] if isinstance(node, ast.If | ast.IfExp) else ast.iter_child_nodes(node))


def _is_data(value: object) -> bool:
    """Whether it is plain data. A tensor that needs a gradient is a weight, or is computed again at each step."""
    return isinstance(value, _DATA) and not (isinstance(value, torch.Tensor) and value.requires_grad)


def _fingerprint(value: object) -> object:
    """A cheap value that differs once this one has changed. Of an array it covers only the first elements."""
    if isinstance(value, torch.Tensor):
        return id(value), version(value)
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:_SAMPLED_ELEMENTS].tobytes()
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value[:_SAMPLED_ELEMENTS]))
    return len(value) if isinstance(value, list | deque) else repr(value)


def _is_reset(node: ast.AST) -> bool:
    return called(node) in ("reset", "clear")


def _is_renewed(owner: Owner, nodes: set[ast.AST], source: ScriptAnalysis) -> bool:
    """Whether one of the nodes makes the object again, or resets it."""
    remade = [target for each in nodes if isinstance(each, ast.Assign) for target in each.targets]
    resets = [getattr(each.func, "value", each) for each in nodes if isinstance(each, ast.Call) and _is_reset(each)]
    return any(owner.is_meant_by(each, source) for each in (*remade, *resets))


def _is_reset_before_each_use(owner: Owner, reached: set[ast.AST], source: ScriptAnalysis) -> bool:
    """Whether, like an evaluation's meter, it is used only after its `reset()` and before the next commit."""
    covered: set[ast.AST] = set()
    for reset in (each for each in reached if _is_reset(each) and _is_renewed(owner, {each}, source)):
        statement = source.parent(reset)
        block = getattr(source.parent(statement or reset), "body", [])
        for each in block[block.index(statement) :] if isinstance(block, list) and statement in block else ():
            if "commit" in map(called, source.reached_from([each])):
                break
            covered |= set(ast.walk(each))
    return bool(covered) and all(
        each in covered for each in reached if key_of(each) in owner.keys and owner.is_meant_by(each, source)
    )


def _refusal_text(name: str, namespace: _Namespace, is_late: bool = False) -> str:
    variable, owner = namespace.variable(name), namespace.owner
    advice = (
        f'Set it from state.step, or keep it in a dict: `progress = {{"{name}": ...}}` and '
        "phalanx.State(..., progress=progress)"
    )
    if is_late:
        advice = "Give it its first value before the State is made, which then saves it"
    elif owner and all(_is_data(each) or type(each) in (dict, set, *GENERATORS) for each in vars(owner.value).values()):
        given = f"vars({owner.name})"
        if owner.containers:
            items, container = owner.holders[-1]
            given = f"[vars(each) for each in {items}{'.values()' if isinstance(container, dict) else ''}]"
        advice = f"Write phalanx.State(..., {_key(owner.name).lstrip('.')}={given})"
    return (
        f"`{variable}` is carried from one step to the next, and a resume would lose it. {advice}. If it may be lost, "
        f"begin it with `{variable} = phalanx.untracked(...)`"
    )

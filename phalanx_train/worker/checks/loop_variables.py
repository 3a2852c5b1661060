"""Refuses a variable that one iteration of a loop leaves for the next, if training uses it and nothing saves it."""

import ast
import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop, leaves
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import called, names_in_order, targets_in, value_of, walk
from phalanx_train.worker.checks.updates import (
    added_to,
    assigned,
    changed_in_place,
    overwritten_by,
    trigger_of,
    updated_by,
)
from phalanx_train.worker.checks.uses import Uses, is_accumulation_test, keeps_weights
from phalanx_train.worker.contents.holdings import SCALARS

_SAMPLED_ITEMS = 16


def check(loops: list[Loop], source: ScriptAnalysis) -> bool:
    """Refuse such variables. Return whether one only counts micro-batches, as in `if i % 4 == 0: optim.step()`."""
    counts_microbatches = False
    for loop in loops:
        problems: dict[str, str] = {}
        variables = [
            (*each, None) for each in (*_indices(loop, source), *_carried(loop, source), *_changed(loop, source))
        ]
        for variable, problem, item in (*variables, *_carried_items(loop, source)):
            uses = Uses(source, loop.frame, loops[-1].node).of(variable, loop.node, item)
            counts_microbatches |= bool(uses)
            if not all(is_accumulation_test(use, source) for use in uses):
                problems.setdefault(variable, problem)
        if problems:
            first, *others = problems
            also = f". The same goes for {', '.join(f'`{each}`' for each in others)}" if others else ""
            raise StateError(problems[first] + also)
        _check_triggers(loop, loops[-1], source)
    if loops:
        _check_kept_weights(loops[-1], source)
    return counts_microbatches


def _indices(loop: Loop, source: ScriptAnalysis) -> Iterator[tuple[str, str]]:
    """The index of Python's own `enumerate`, which begins at 0 again in a resumed pass; with its refusal's text."""
    node = loop.node
    if isinstance(node, ast.For) and isinstance(node.target, ast.Tuple):
        for each in ast.walk(node.iter):
            if isinstance(each, ast.Call) and isinstance(each.func, ast.Name) and each.func.id == "enumerate":
                starts = [*each.args[1:], *each.keywords]
                resumes = each.args and source.origin(each.args[0]) & ValueOrigin.RESUMED
                if resumes and not any(source.origin(start) & ValueOrigin.RESUMED for start in starts):
                    index = ast.unparse(node.target.elts[0])
                    problem = (
                        f"`{index}` in {loop} would count from 0 again after a resume in mid-pass. Write "
                        f"`for {ast.unparse(node.target)} in {_enumerated(each)}:`, or use state.step"
                    )
                    yield index, problem


def _enumerated(call: ast.Call) -> str:
    """What to write for this call of `enumerate`. It keeps the start, and a progress bar around the batches."""
    start = ", ".join(map(ast.unparse, (*call.args[1:], *call.keywords)))
    inner = call.args[0]
    while isinstance(inner, ast.Call) and inner.args and called(inner) not in ("batches", "zip", "map", "filter"):
        inner = inner.args[0]
    if called(inner) != "batches":
        return f"state.batches(loader).enumerate({start})"
    return ast.unparse(call.args[0]).replace(ast.unparse(inner), f"{ast.unparse(inner)}.enumerate({start})", 1)


def _carried(loop: Loop, source: ScriptAnalysis) -> Iterator[tuple[str, str]]:
    """The numbers, tensors and growing lists that one iteration leaves for the next, and that nothing saves."""
    first: dict[str, ast.Name] = {}
    for each_name in names_in_order(loop.node.body):
        first.setdefault(each_name.id, each_name)
    stores = [each for each in walk(loop.node.body) if isinstance(each, ast.Assign | ast.AugAssign)]
    grown = [items.id for each in walk(loop.node.body) if isinstance(items := added_to(each), ast.Name)]
    for variable in dict.fromkeys([*(key for each in stores for key in assigned(each)), *grown]):
        name = first.get(variable)
        if not name or variable in targets_in(getattr(loop.node, "target", loop.node)):
            continue
        is_read = isinstance(name.ctx, ast.Load) or isinstance(source.parent(name), ast.AugAssign)
        value = value_of(name, loop.frame)
        kinds = (int, float, torch.Tensor, np.ndarray, np.number, *((list, deque) if variable in grown else ()))
        is_data = isinstance(value, kinds) and not isinstance(value, bool | torch.nn.Parameter)
        mine = [each for each in stores if variable in assigned(each)]
        is_data |= bool(mine) and _holds_arrays(value)
        is_data |= value is None and any(any(updated_by(each, source)) for each in mine)  # no best score yet
        is_reset = bool(
            {f"{variable}.clear()", f"del {variable}[:]"} & set(map(ast.unparse, loop.block_of_call))
        ) or any(each in loop.block_of_call and isinstance(each, ast.Assign) and _is_fresh(each) for each in mine)
        is_time = any(called(each.value) in ("time", "monotonic", "perf_counter") for each in mine)
        if is_read and is_data and not (is_reset or is_time or source.is_saved(value) or _resumes(name, loop, source)):
            is_only_grown = isinstance(value, list | deque) and not mine
            yield variable, _in_place_text(variable, loop) if is_only_grown else _refusal_text(variable, loop)


def _holds_arrays(value: object, depth: int = 3) -> bool:
    """Whether it is a container of tensors or arrays, such as an LSTM's hidden state."""
    if not isinstance(value, tuple | list | dict):
        return isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, torch.nn.Parameter)
    items = itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLED_ITEMS)
    return depth > 0 and any(_holds_arrays(each, depth - 1) for each in items)


def _in_place_text(variable: str, loop: Loop) -> str:
    return (
        f"`{variable}` is carried from one iteration of {loop} to the next, and a resume would lose it. "
        f"Write phalanx.State(..., {variable}={variable}); or, if it may be lost, phalanx.untracked({variable})"
    )


def _refusal_text(variable: str, loop: Loop) -> str:
    return (
        f"`{variable}` is carried from one iteration of {loop} to the next, and a resume would lose it. Use "
        f'state.step, or keep it in a dict: `progress = {{"{variable}": ...}}` and phalanx.State(..., '
        f"progress=progress). If it may be lost, begin it with `{variable} = phalanx.untracked(...)`"
    )


def _changed(loop: Loop, source: ScriptAnalysis) -> Iterator[tuple[str, str]]:
    """The unsaved tensors, arrays and dicts of counts that are changed in place, as a queue or a running mean is."""
    nodes = list(walk(loop.node.body))
    stored = (each for each in ast.walk(loop.node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    remade = {each.id for each in stored}
    remade |= {each.id for each in map(overwritten_by, loop.block_of_call) if isinstance(each, ast.Name)}
    for node in nodes:
        if isinstance(name := changed_in_place(node, source), ast.Name) and name.id not in remade:
            value = value_of(name, loop.frame)
            counts = isinstance(node, ast.AugAssign) and not isinstance(getattr(node.target, "slice", 0), ast.Constant)
            is_data = isinstance(value, torch.Tensor | np.ndarray) or (counts and isinstance(value, dict | list))
            if is_data and not (source.is_saved(value) or source.is_saved_memory(value)):
                yield name.id, _in_place_text(name.id, loop)


def _check_triggers(loop: Loop, outermost: Loop, source: ScriptAnalysis) -> None:
    """Refuse a value that is set at some steps or epochs only, as by `if step == 100:`, and used at others."""
    stores = [each for each in walk(loop.node.body) if isinstance(each, ast.Assign | ast.AnnAssign)]
    looped = {key for each in ast.walk(loop.node) if isinstance(each, ast.For) for key in targets_in(each.target)}
    for store in stores:
        if not (trigger := trigger_of(store, source)):
            continue
        for variable in assigned(store):
            name = ast.Name(variable)
            value = value_of(name, loop.frame)
            is_data = type(value) in SCALARS or isinstance(value, torch.Tensor | np.ndarray)
            is_set_anyway = any(variable in assigned(each) and not trigger_of(each, source) for each in stores)
            if not is_data or is_set_anyway or variable in looped:
                continue
            if source.is_saved(value) or _resumes(name, loop, source):
                continue
            for use in Uses(source, loop.frame, outermost.node).of(variable, loop.node):
                tests = [each.test for each in source.ancestors(use) if isinstance(each, ast.If | ast.IfExp)]
                is_stale = ast.unparse(trigger) not in map(ast.unparse, walk(tests))
                if is_stale and loop.node in source.ancestors(use) and not _ends_the_loop(use, source):
                    raise StateError(_refusal_text(variable, loop))


def _ends_the_loop(use: ast.expr, source: ScriptAnalysis) -> bool:
    """Whether the use is like `if done: break`. A resumed loop had not ended, so the first value is right."""
    statement = source.enclosing(use, ast.stmt)
    return isinstance(statement, ast.While) or (isinstance(statement, ast.If) and leaves(statement))


def _carried_items(loop: Loop, source: ScriptAnalysis) -> Iterator[tuple[str, str, str]]:
    """The items that one iteration leaves for the next in a dict that is not in State."""
    nodes = list(walk(loop.node.body))
    remade = {key for each in nodes for key in assigned(each)}
    for target in (target for each in nodes for target in updated_by(each, source)):
        match target:
            case ast.Subscript(ast.Name(variable) as name, ast.Constant() as item) if variable not in remade:
                value = value_of(name, loop.frame)
                if isinstance(value, dict) and "params" not in value and not source.is_saved(value):
                    problem = (
                        f"`{ast.unparse(target)}` is carried from one iteration of {loop} to the next, and a resume "
                        f"would lose it. Write phalanx.State(..., {variable}={variable}); or, if it may be lost, "
                        f"phalanx.untracked({variable})"
                    )
                    is_loop_target = variable in targets_in(getattr(loop.node, "target", name.ctx))
                    if not is_loop_target and not _resumes(name, loop, source):
                        yield variable, problem, ast.unparse(item)


def _check_kept_weights(loop: Loop, source: ScriptAnalysis) -> None:
    """Refuse an unsaved copy of the best weights so far, which the script uses after its loop."""
    scope = loop.scope(source)
    names = (each for each in ast.walk(scope) if isinstance(each, ast.Name))
    later = {each.id for each in names if each.lineno > (loop.node.end_lineno or 0)}
    for each in walk(loop.node.body):
        if isinstance(each, ast.Assign) and isinstance(source.parent(each), ast.If) and keeps_weights(each):
            for variable in later.intersection(assigned(each)):
                if not source.origin(ast.Name(variable)) & ValueOrigin.SAVED:
                    raise StateError(
                        f"`{variable}` keeps weights for after {loop}, and a resume would lose them. Keep it in a "
                        f'dict: `progress = {{"{variable}": None}}` and phalanx.State(..., progress=progress). If it '
                        f"may be lost, begin it with `{variable} = phalanx.untracked(None)`"
                    )


def _resumes(name: ast.Name, loop: Loop, source: ScriptAnalysis) -> bool:
    """Whether its value on entering the loop depends on the checkpoint. Within a pass, the epoch is not enough."""
    enough = (
        ValueOrigin.STEP | ValueOrigin.SAVED
        if source.origin(loop.header) & ValueOrigin.BATCHES
        else ValueOrigin.RESUMED
    )
    scope = loop.scope(source)
    starts = [
        each
        for each in ast.walk(scope)
        if isinstance(each, ast.Assign | ast.AnnAssign) and name.id in assigned(each) and each.lineno < loop.node.lineno
    ]
    return (
        any(source.origin(each.value or each) & enough for each in starts)
        if starts
        else bool(source.origin(name) & enough)
    )


def _is_fresh(statement: ast.Assign) -> bool:
    values = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    return all(isinstance(each, ast.Constant | ast.List) or called(each).startswith("zero") for each in values)

"""Refuses code between the State and the training loop that a resume would run over what it has just restored."""

import ast
import re
from collections.abc import Iterator
from types import FrameType

import numpy as np
import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin, called, key_of, targets_in, value_of
from phalanx_train.worker.checks.updates import added_to
from phalanx_train.worker.contents import random_state

_FIX = "Move that line before the State is made"
_SEEDS = {  # by the keys of `random_state.capture`
    "python": re.compile(r"random\.seed|(.*\.)?(set_seed|seed_everything)"),
    "numpy": re.compile(r"(np|numpy)\.random\.seed|(.*\.)?(set_seed|seed_everything)"),
    "torch": re.compile(r"torch\.(random\.)?manual_seed|(.*\.)?(set_seed|seed_everything)"),
    "cuda": re.compile(r"torch\.(random\.|cuda\.)?manual_seed(_all)?|(.*\.)?(set_seed|seed_everything)"),
}
_DRAWS = re.compile(
    r"torch\.(rand\w*|normal|bernoulli|multinomial)"
    r"|((np|numpy)\.)?random\.(rand\w*|normal|uniform|choices?|sample|permutation|standard_normal|gauss)"
)


class BeforeLoop:
    """The plain statements that follow the State's, up to its first loop. Those under an `if` are left alone."""

    def __init__(self, maker: FrameType, source: ScriptAnalysis) -> None:
        self._source = source
        statements = list(_statements(maker, source))
        assignments = [each for each in statements if isinstance(each, ast.Assign)]
        self._first_values = [target for each in assignments for target in _saved_targets(each, maker, source)]
        self._seeds = _seeds(source.reached_from(statements)) if statements else {}
        # What is drawn after a seed is the same in a resume.
        self._draws = [] if self._seeds else [(each, call) for each in assignments if (call := _draw(each.value))]
        self._generators: dict[str, str] = {}  # of those seeded, as they were at the first check

    def check(self, loops: list[Loop]) -> None:
        """Refuse what matters to these loops. A seed does once training is seen to draw from its generator."""
        if not (loops and (self._first_values or self._draws or self._seeds)):
            return
        nodes = self._source.reached_from(loops[-1].node.body)
        for target in self._first_values:
            if self._is_carried(target, nodes):
                raise StateError(
                    f"`{ast.unparse(target)}` is set at line {target.lineno}, after the State has restored it, so a "
                    f"resume would lose its value. {_FIX}, or put it under `if not state.restored:`"
                )
        stored = {key_of(each) for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)}
        for statement, call in self._draws:
            if stored.isdisjoint(targets_in(statement.targets[0])):  # or else it is a batch, drawn one step ahead
                raise StateError(
                    f"`{ast.unparse(call.func)}` draws at line {call.lineno}, after the State has restored the random "
                    f"state, so a resume would draw other numbers. {_FIX}"
                )
        now = random_state.capture()
        for name in sorted(now.keys() & self._seeds.keys() - _seeds(nodes).keys()):
            if self._generators.setdefault(name, _text(now[name])) != _text(now[name]):
                call = self._seeds[name]
                raise StateError(
                    f"`{ast.unparse(call.func)}` is called at line {call.lineno}, after the State has restored the "
                    f"random state, so a resume would repeat the first steps' draws. {_FIX}"
                )

    def _is_carried(self, target: ast.expr, nodes: set[ast.AST]) -> bool:
        """Whether training changes and reads the value."""
        text, source = ast.unparse(target), self._source
        same = [each for each in nodes if type(each) is type(target) and ast.unparse(each) == text]
        parents = list(map(source.parent, same))
        contexts = {type(getattr(each, "ctx", None)) for each in same}
        is_updated = any(isinstance(each, ast.AugAssign) and each.target in same for each in parents)
        is_grown = any(added_to(source.parent(each) or each) in same for each in parents if each)
        return is_updated or is_grown or contexts >= {ast.Load, ast.Store}


def _statements(maker: FrameType, source: ScriptAnalysis) -> Iterator[ast.Assign | ast.Expr]:
    nodes = (each for each in ast.walk(source.tree(maker)) if isinstance(each, ast.Assign))
    made = next((each for each in nodes if each.lineno <= maker.f_lineno <= (each.end_lineno or 0)), None)
    block = getattr(source.parent(made), "body", []) if made else []
    for statement in block[block.index(made) + 1 :] if made in block else ():
        if "commit" in map(called, source.reached_from([statement])):
            return
        if isinstance(statement, ast.Assign | ast.Expr):
            yield statement


def _saved_targets(statement: ast.Assign, maker: FrameType, source: ScriptAnalysis) -> Iterator[ast.expr]:
    """The items and attributes in State that it sets, to a value that owes nothing to the checkpoint."""
    read = set(map(key_of, ast.walk(statement.value)))
    if ValueOrigin.STEP in source.origin(statement.value) or read & {".restored", ".step"}:
        return
    for target in getattr(statement.targets[0], "elts", statement.targets):
        if isinstance(target, ast.Subscript | ast.Attribute) and key_of(target) not in read:
            holder = value_of(target.value, maker)
            if (isinstance(holder, dict) or source.is_own_object(holder)) and source.is_trained(holder):
                yield target


def _seeds(nodes: set[ast.AST]) -> dict[str, ast.Call]:
    """By global generator: a call among the nodes that seeds it."""
    calls = sorted((each for each in nodes if "seed" in called(each)), key=lambda each: getattr(each, "lineno", 0))
    return {
        name: call
        for name, pattern in _SEEDS.items()
        for call in calls
        if isinstance(call, ast.Call) and pattern.fullmatch(ast.unparse(call.func))
    }


def _draw(node: ast.AST) -> ast.Call | None:
    """A call in the expression that draws from a global generator as the expression is evaluated."""
    if isinstance(node, ast.Lambda | ast.GeneratorExp):
        return None
    if isinstance(node, ast.Call) and _DRAWS.fullmatch(ast.unparse(node.func)):
        return None if any(each.arg == "generator" for each in node.keywords) else node
    return next(filter(None, map(_draw, ast.iter_child_nodes(node))), None)


def _text(state: object) -> str:
    """A generator's state in a form that can be compared."""
    if isinstance(state, dict | list | tuple):
        return " ".join(map(_text, state.values() if isinstance(state, dict) else state))
    return repr(state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state)

"""Finds the calls in a script's source that seed a random generator, or draw from one."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch

from phalanx_train.worker.checks.source import ScriptAnalysis, called, value_of, walk
from phalanx_train.worker.contents import random_state

_SEEDS_ALL = ("set_seed", "seed_everything")
_SEEDS = {  # by the keys of `random_state.capture`
    "python": re.compile(r"random\.seed"),
    "numpy": re.compile(r"(np|numpy)\.random\.seed"),
    "torch": re.compile(r"(torch\.(random\.)?)?manual_seed"),
    "cuda": re.compile(r"(torch\.(random\.|cuda\.)?)?manual_seed(_all)?"),
}
_METHODS = r"rand\w*|normal|uniform|choices?|sample|permutation|standard_normal|gauss|integers"
_DRAWS = {
    "python": re.compile(rf"random\.({_METHODS})"),
    "numpy": re.compile(rf"(np|numpy)\.random\.({_METHODS})"),
    "torch": re.compile(r"torch\.(rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial)"),
}
_PUTS_BACK = ("set_rng_state", "set_state", "setstate")


class RandomCalls:
    """A generator is named by its key in `random_state.capture`, or by `$` and the script's variable for it."""

    def __init__(self, source: ScriptAnalysis, generators: Mapping[str, Any]) -> None:
        """`generators` are the script's own that are saved, by variable."""
        self._source = source
        self._own = {f"${name}": each for name, each in generators.items()}

    def seeds(self, block: list[ast.stmt], frame: FrameType, for_certain: bool = False) -> dict[str, ast.Call]:
        """By generator: a call that seeds it as the block runs, where the script does not undo that."""
        nodes = self._run_by(block, for_certain)
        calls = (each for each in nodes if isinstance(each, ast.Call) and "seed" in called(each))
        lasting = sorted((each for each in calls if not self._is_undone(each)), key=lambda each: each.lineno)
        return {name: call for call in lasting for name in self._seeded_by(call, frame)}

    def draws(self, node: ast.AST, frame: FrameType) -> Iterator[tuple[str, ast.Call]]:
        """The calls that draw from a saved generator as the node is evaluated, each with that generator."""
        if isinstance(node, ast.Lambda | ast.GeneratorExp):
            return
        if isinstance(node, ast.Call):
            names = [name for name, pattern in _DRAWS.items() if pattern.fullmatch(ast.unparse(node.func))]
            if given := [each.value for each in node.keywords if each.arg == "generator"]:
                names = self._named(given[0], frame) if names else []
            elif isinstance(node.func, ast.Attribute) and re.fullmatch(_METHODS, node.func.attr):
                names = self._named(node.func.value, frame) or names
            yield from ((name, node) for name in names)
        for child in ast.iter_child_nodes(node):
            yield from self.draws(child, frame)

    def _run_by(self, block: list[ast.stmt], for_certain: bool) -> set[ast.AST]:
        """The nodes of the block and of the script's functions that it calls; `for_certain`, none under an `if`."""
        found: set[ast.AST] = set()
        functions = {each for each in self._source.nodes() if isinstance(each, ast.FunctionDef)}
        while block:
            found.update(walk(_unconditional(block) if for_certain else block))
            names = set(map(called, found))
            reached = {each for each in functions if each.name in names}
            functions -= reached
            block = [statement for each in reached for statement in each.body]
        return found

    def states(self, names: Collection[str]) -> dict[str, str]:
        """The states of those generators, in a form that can be compared."""
        if not names:
            return {}
        now = random_state.capture() | {name: random_state.of(self._own[name]) for name in self._own if name in names}
        return {name: _text(now[name]) for name in sorted(names) if name in now}

    def _seeded_by(self, call: ast.Call, frame: FrameType) -> list[str]:
        name = called(call)
        if isinstance(call.func, ast.Attribute) and (own := self._named(call.func.value, frame)):
            return own if name in ("seed", "manual_seed") else []
        if name in _SEEDS_ALL:  # a library's; the script's own is known by the calls in it
            is_own = any(isinstance(each, ast.FunctionDef) and each.name == name for each in self._source.nodes())
            return [] if is_own else list(_SEEDS)
        return [each for each, pattern in _SEEDS.items() if pattern.fullmatch(ast.unparse(call.func))]

    def _named(self, node: ast.expr, frame: FrameType) -> list[str]:
        value = value_of(node, frame)
        return [name for name, each in self._own.items() if each is value]

    def _is_undone(self, call: ast.Call) -> bool:
        """Whether it stands within `fork_rng`, or in a function that goes on to put a generator's state back."""
        function = self._source.enclosing(call, ast.FunctionDef)
        later = (each for each in ast.walk(function or call) if getattr(each, "lineno", 0) > call.lineno)
        return any(map(_forks, self._source.ancestors(call))) or any(called(each) in _PUTS_BACK for each in later)


def plain_statements(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The block's statements, with those in a `with` or a `try` in its place. One that forks the generators stays."""
    for statement in block:
        if isinstance(statement, ast.With | ast.Try) and not _forks(statement):
            yield from plain_statements(statement.body)
        else:
            yield statement


def _unconditional(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in plain_statements(block):
        if isinstance(statement, ast.For | ast.While):
            yield from _unconditional(statement.body)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return):
            yield statement


def _forks(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any(called(item.context_expr) == "fork_rng" for item in node.items)


def _text(state: object) -> str:
    if isinstance(state, dict | list | tuple):
        return " ".join(map(_text, state.values() if isinstance(state, dict) else state))
    return repr(state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state)

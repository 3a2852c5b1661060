"""Finds the calls in a script's source that seed a random generator, or draw from one."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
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
_PUTS_BACK = {
    "python": re.compile(r"random\.setstate"),
    "numpy": re.compile(r"(np|numpy)\.random\.set_state"),
    "torch": re.compile(r"(torch\.(random\.)?)?set_rng_state"),
    "cuda": re.compile(r"(torch\.)?cuda\.set_rng_state(_all)?"),
}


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
        return {
            name: call
            for call in sorted(calls, key=lambda each: each.lineno)
            for name in self._seeded_by(call, frame)
            if name not in self._put_back_after(call, frame)
        }

    def draws(self, node: ast.AST, frame: FrameType, for_certain: bool) -> Iterator[tuple[str, ast.Call]]:
        """The calls that draw from a saved generator as the node is evaluated, each with that generator."""
        for call in (each for each in _evaluated([node], for_certain) if isinstance(each, ast.Call)):
            names = _matching(_DRAWS, call)
            if given := [each.value for each in call.keywords if each.arg == "generator"]:
                names = self._named(given[0], frame) if names else []
            elif isinstance(call.func, ast.Attribute) and re.fullmatch(_METHODS, call.func.attr):
                names = self._named(call.func.value, frame) or names
            yield from ((name, call) for name in names)

    def _run_by(self, block: list[ast.stmt], for_certain: bool) -> set[ast.AST]:
        """The nodes of the block and of the script's functions that it calls; `for_certain`, none under a condition.

        Unlike `ScriptAnalysis.reached_from`, it leaves out a function that is only named, as a `worker_init_fn` is.
        """
        found: set[ast.AST] = set()
        functions = {each for each in self._source.nodes() if isinstance(each, ast.FunctionDef)}
        blocks = [block]
        while blocks:
            for each in blocks:
                found.update(_evaluated(_always_run(each), True) if for_certain else walk(each))
            names = set(map(called, found))
            reached = {each for each in functions if each.name in names}
            functions -= reached
            blocks = [each.body for each in reached]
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
            return [] if self._calls_own(call, frame) else list(_SEEDS)
        return _matching(_SEEDS, call)

    def _calls_own(self, call: ast.Call, frame: FrameType) -> bool:
        """Whether the callee's source has been read. One that the frame has no name for goes by its name and kind."""
        source, callee = self._source, value_of(call.func, frame)
        named = [each for each in source.nodes() if isinstance(each, ast.FunctionDef) and each.name == called(call)]
        if isinstance(callee, FunctionType):
            return source.has_read(callee.__code__.co_filename)
        owner = value_of(call.func.value, frame) if isinstance(call.func, ast.Attribute) else None
        kinds = {isinstance(source.parent(each), ast.ClassDef) for each in named}
        return not isinstance(owner, ModuleType) and isinstance(call.func, ast.Attribute) in kinds

    def _named(self, node: ast.expr, frame: FrameType) -> list[str]:
        value = value_of(node, frame)
        return [name for name, each in self._own.items() if each is value]

    def _put_back_after(self, call: ast.Call, frame: FrameType) -> set[str]:
        """The generators that a `fork_rng` around the call puts back, or a later line of its function."""
        names: set[str] = set()
        for fork in (fork for each in self._source.ancestors(call) for fork in _forks(each)):
            devices = [*fork.args[:1], *(each.value for each in fork.keywords if each.arg == "devices")]
            names |= {"torch"} if "[]" in map(ast.unparse, devices) else {"torch", "cuda"}
        for later in ast.walk(self._source.enclosing(call, ast.FunctionDef) or call):
            if isinstance(later, ast.Call) and later.lineno > call.lineno:
                names.update(_matching(_PUTS_BACK, later))
                if isinstance(later.func, ast.Attribute) and later.func.attr in ("set_state", "setstate"):
                    names.update(self._named(later.func.value, frame))
        return names


def plain_statements(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The block's statements, with those in a `with` or a `try` in its place. One that forks the generators stays."""
    for statement in block:
        if isinstance(statement, ast.With | ast.Try) and not _forks(statement):
            yield from plain_statements(statement.body)
        else:
            yield statement


def _always_run(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The simple statements that are under no `if`, and follow none that returns."""
    for statement in plain_statements(block):
        if isinstance(statement, ast.For | ast.While):
            yield from _always_run(statement.body)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return) or _forks(statement):
            yield statement
        elif isinstance(statement, ast.If) and any(isinstance(each, ast.Return) for each in ast.walk(statement)):
            return


def _evaluated(nodes: Iterable[ast.AST], for_certain: bool) -> Iterator[ast.AST]:
    """`walk`, without what is evaluated later; `for_certain`, without what depends on a condition."""
    for node in nodes:
        if isinstance(node, ast.Lambda | ast.GeneratorExp):
            continue
        yield node
        if for_certain and isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
            yield from _evaluated(node.values[:1] if isinstance(node, ast.BoolOp) else [node.test], for_certain)
        else:
            yield from _evaluated(ast.iter_child_nodes(node), for_certain)


def _matching(patterns: Mapping[str, re.Pattern[str]], call: ast.Call) -> list[str]:
    return [name for name, pattern in patterns.items() if pattern.fullmatch(ast.unparse(call.func))]


def _forks(node: ast.AST) -> list[ast.Call]:
    """The calls of `fork_rng` that a `with` enters."""
    entered = (item.context_expr for item in node.items) if isinstance(node, ast.With) else ()
    return [each for each in entered if isinstance(each, ast.Call) and called(each) == "fork_rng"]


def _text(state: object) -> str:
    if isinstance(state, dict | list | tuple):
        return " ".join(map(_text, state.values() if isinstance(state, dict) else state))
    return repr(state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state)

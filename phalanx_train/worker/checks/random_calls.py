"""Tells whether a call in a script's source seeds a random generator, draws from one, or gets or sets its state."""

import ast
import builtins
import random
import re
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from phalanx_train.worker.checks.scopes import Call, Scope
from phalanx_train.worker.checks.syntax import UNKNOWN, called, is_logging
from phalanx_train.worker.contents import random_state

_SEEDS_ALL = ("set_seed", "seed_everything")
_SEEDS = {  # by the keys of `random_state.capture`
    "python": re.compile(r"random\.seed"),
    "numpy": re.compile(r"(np|numpy)\.random\.seed"),
    "torch": re.compile(r"(torch\.(random\.|default_generator\.)?)?manual_seed"),
    "cuda": re.compile(r"(torch\.(random\.|cuda\.)?)?manual_seed(_all)?"),
}
_METHODS = r"rand\w*|normal|uniform|choices?|sample|shuffle|permutation|standard_normal|gauss|integers"
_DRAWS = {
    "python": re.compile(rf"random\.({_METHODS})"),
    "numpy": re.compile(rf"(np|numpy)\.random\.({_METHODS})"),
    "torch": re.compile(r"torch\.(rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial)"),
}
_DRAWS_IN_PLACE = re.compile(r"(\w*normal|\w*uniform|bernoulli|random|exponential)_")  # a tensor's, or `nn.init`'s
_STATES = {  # the calls that get and set them
    "python": re.compile(r"random\.[gs]etstate"),
    "numpy": re.compile(r"(np|numpy)\.random\.[gs]et_state"),
    "torch": re.compile(r"(torch\.(random\.)?)?[gs]et_rng_state|torch\.default_generator\.[gs]et_state"),
    "cuda": re.compile(r"(torch\.)?cuda\.(random\.)?[gs]et_rng_state(_all)?"),
}
_NEVER_DRAWS = re.compile(r"\w*seed\w*|zero_grad|set_epoch|train|to|cuda|time|perf_counter|get_rank|is_\w+")


class RandomCalls:
    """A generator is named by its key in `random_state.capture`, or by `$` and the script's variable for it."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        """`generators` are the script's own, by variable."""
        self._own = {f"${name}": each for name, each in generators.items()}

    def seeded_by(self, call: Call) -> list[str]:
        """The generators that the call seeds."""
        name = called(call.node)
        if own := self._owners(call):
            return own if name in ("seed", "manual_seed") else []
        return list(_SEEDS) if name in _SEEDS_ALL else _matching(_SEEDS, call)

    def drawn_by(self, call: Call) -> list[str]:
        """The generators that the call draws from."""
        names = _matching(_DRAWS, call)
        names += ["torch"] if _DRAWS_IN_PLACE.fullmatch(called(call.node)) else []
        given = [each.value for each in call.node.keywords if each.arg == "generator"]
        if given and call.scope.value(given[0]) is not None:
            return self._named(given[0], call.scope) if names else []
        return (self._owners(call) or names) if re.fullmatch(_METHODS, called(call.node)) else names

    def state_moved_by(self, call: Call) -> list[str]:
        """The generators whose states the call gets or sets, as `fork_rng` does at its start and at its end."""
        node = call.node
        if called(node) == "fork_rng":
            devices = [*node.args[:1], *(each.value for each in node.keywords if each.arg == "devices")]
            return ["torch"] if "[]" in map(ast.unparse, devices) else ["torch", "cuda"]
        return _matching(_STATES, call) + (self._owners(call) if re.fullmatch("[gs]et_?state", called(node)) else [])

    def seeded_first(self, calls: Iterable[Call]) -> set[str]:
        """The generators that are seeded for certain, before any call that may draw."""
        names: set[str] = set()
        for call in calls:
            name = called(call.node)
            if not (
                _NEVER_DRAWS.fullmatch(name) or is_logging(call.node) or (name != "next" and name in vars(builtins))
            ):
                break
            names.update(self.seeded_by(call) if call.scope.is_certain else ())
        return names

    def states(self, names: Collection[str]) -> dict[str, str]:
        """The states of those generators, in a form that can be compared."""
        if not names:
            return {}
        now = random_state.capture() | {name: random_state.of(self._own[name]) for name in self._own if name in names}
        return {name: _text(now[name]) for name in sorted(names) if name in now}

    def _owners(self, call: Call) -> list[str]:
        function = call.node.func
        return self._named(function.value, call.scope) if isinstance(function, ast.Attribute) else []

    def _named(self, node: ast.expr, scope: Scope) -> list[str]:
        value = scope.value(node)
        return [name for name, each in self._own.items() if each is value]


def _matching(patterns: Mapping[str, re.Pattern[str]], call: Call) -> list[str]:
    callee = _full_name(call)
    return [name for name, pattern in patterns.items() if pattern.fullmatch(callee)]


def _full_name(call: Call) -> str:
    """The callee's name with its module's, whatever it was imported as."""
    function, name = call.node.func, called(call.node)
    if isinstance(function, ast.Attribute) and (owner := call.scope.value(function.value)) is not UNKNOWN:
        if owner is torch.default_generator:
            return f"torch.default_generator.{name}"
        return f"{owner.__name__}.{name}" if isinstance(owner, ModuleType) else ""
    modules = (each for each in (random, np.random, torch) if vars(each).get(name) is call.scope.value(function))
    return next((f"{each.__name__}.{name}" for each in modules), ast.unparse(function))


def _text(state: object) -> str:
    if isinstance(state, dict | list | tuple):
        return " ".join(map(_text, state.values() if isinstance(state, dict) else state))
    return repr(state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state)

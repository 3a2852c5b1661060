"""Refuses a random generator that training draws from, and that was made too late for the State to save it."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.calls import CallOrder
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.objects import Found
from phalanx_train.worker.checks.random_calls import RandomCalls
from phalanx_train.worker.checks.scopes import Scope
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import GENERATORS


class LateGenerators:
    """Compares them from one commit to the next. Those of a loader are left to the loader's own resume."""

    def __init__(self, source: ScriptAnalysis, saved: Iterable[object]) -> None:
        self._source, self._saved = source, set(map(id, saved))
        self._before: dict[str, tuple[Any, str]] = {}  # by variable: the generator, and its state

    def check(self, found: list[Found], loop: Loop) -> None:
        """Refuse one that has changed since the last check, unless the step seeds it. `loop` is the innermost."""
        late = {each.name: each.value for each in found if self._is_late(each)}
        calls = RandomCalls(late)
        states = calls.states([f"${name}" for name in late])
        before, self._before = self._before, {name: (each, states[f"${name}"]) for name, each in late.items()}
        for name, (generator, state) in before.items():
            if late.get(name) is not generator or state == self._before[name][1]:
                continue
            loaders = [each.value for each in found if issubclass(type(each.value), DataLoader | Dataset | Sampler)]
            step = CallOrder(self._source).of(loop.node.body, Scope.of(loop.frame))
            is_seeded = any(f"${name}" in calls.seeded_by(each) for each in step)
            if not (is_seeded or any(each is generator for each in rng.generators_in(*loaders))):
                raise StateError(
                    f"the random generator `{name}` was made after the State, which cannot save it, so a resume would "
                    "repeat its draws. Make it only once, before the State (the loop may seed it again); or, if it may "
                    f"be lost, say phalanx.untracked({name})"
                )

    def _is_late(self, found: Found) -> bool:
        if type(found.value) not in GENERATORS or id(found.value) in self._saved or not rng.is_own(found.value):
            return False
        holders = [each for _, each in found.holders]
        parts = (found.value, *holders, *(getattr(each, "__dict__", None) for each in holders))
        return not any(map(self._source.is_saved, parts))

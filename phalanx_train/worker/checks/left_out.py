"""Refuses a script that has left an object out of its State, such as an optimizer, a scheduler or an EMA."""

import time
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from phalanx_train.compat.deepspeed import has_optimizer, is_engine, optimizer_of, parts_of
from phalanx_train.compat.modules import is_initialized
from phalanx_train.errors import StateError
from phalanx_train.util import garbage
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents.copies import ModuleCopies, Sample, UnsavedWeights, differs, sample
from phalanx_train.worker.contents.optimizers import parameters_of
from phalanx_train.worker.contents.tracked import TrackedObjects
from phalanx_train.worker.contents.weights import address
from phalanx_train.worker.exemptions import all_untracked, is_untracked

_SEARCH_SHARE = 0.001  # the share of the time for heap searches, besides one whenever the steps have quadrupled
_SECOND_STEP = 2  # a module that has changed in both is refused; one that changes later is saved by its name
_KINDS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class LeftOut:
    """Finds the objects that a resume would lose.

    A hook reports optimizers as they step. All others are found by a search of the heap, now and then.
    """

    def __init__(self, tracked: TrackedObjects, source: ScriptAnalysis, copies: ModuleCopies) -> None:
        self._copies = copies
        self._tracked = tracked
        self._source = source
        self._step = 0
        self._stepping: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[int, str]] = weakref.WeakKeyDictionary()
        self._lasting: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # they have stepped in two steps
        self._found: list[weakref.ref[Any]] = []
        self._samples: dict[int, tuple[object, Sample]] = {}  # by id, with what tells that it is the same object
        self._next_step, self._next_time = 0, 0.0
        self._frames: list[FrameType] = []
        self.hook = register_optimizer_step_post_hook(self._on_step)

    def commit(self) -> None:
        """Count a step."""
        self._step += 1

    def check(self, frames: list[FrameType], step: int) -> None:
        """Refuse the first object that would be lost. The variables of the script's `frames` give it its name."""
        if self._step >= self._next_step or time.monotonic() >= self._next_time:
            self._search()
        self._frames = frames
        try:
            held = self._tracked.held
            known = {id(each) for each in (*held, *_parts(all_untracked()))}
            others = [each for reference in self._found if (each := reference()) is not None and id(each) not in known]
            unsaved = UnsavedWeights(held)
            self._check_engines([*held, *others])
            self._check_optimizers(known, unsaved.saved, others)
            self._check_known_kinds(others, unsaved.saved)
            self._check_changes(others, known, unsaved, step)
        finally:
            self._frames = []

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._lasting:
            if optimizer not in self._stepping:
                self._stepping[optimizer] = self._step, _settings(optimizer)
            elif self._stepping[optimizer][0] != self._step:
                self._lasting.add(optimizer)

    def _search(self) -> None:
        began = time.monotonic()
        self._found = list(
            map(weakref.ref, garbage.search(lambda kind: issubclass(kind, _KINDS) or _is_stateful(kind)))
        )
        self._next_step, self._next_time = 4 * self._step, began + (time.monotonic() - began) / _SEARCH_SHARE

    def _check_engines(self, objects: list[Any]) -> None:
        """Refuse a DeepSpeed engine that trains, unless it is an argument of State. Its `state_dict` is not enough."""
        for each in filter(is_engine, objects):
            if has_optimizer(each) and not is_untracked(each) and not self._is_of_engine(each):
                name = self._name(each) or "engine"
                raise StateError(
                    f"{self._describe(each)} keeps master weights and optimizer state to itself, so a resume would "
                    f"lose them. Give it to State as it is, and not its model or a wrapper: phalanx.State(..., "
                    f"{name.rpartition('.')[2]}={name}); or, if it may be lost, say phalanx.untracked({name})"
                )

    def _is_of_engine(self, candidate: object) -> bool:
        return any(engine.owns(candidate) for engine in self._tracked.engines)

    def _check_optimizers(self, known: set[int], saved: set[Any], others: list[Any]) -> None:
        """Refuse unsaved optimizers and trained tensors. An optimizer that lasts only one step has nothing to lose."""
        for optimizer in [each for each in self._stepping if not is_untracked(each)]:
            is_saved, lasts = id(optimizer) in known, optimizer in self._lasting
            trained = (each for each in parameters_of(optimizer) if each.requires_grad and id(each) not in known)
            unsaved = [each for each in trained if (at := address(each)) and at not in saved]
            if unsaved and (is_saved or lasts):
                owners = (each for each in _roots(others) if any(p is unsaved[0] for p in each.parameters()))
                if owner := next(owners, None):
                    raise self._refusal(owner, f"is trained by {self._describe(optimizer)}", "model")
                raise StateError(
                    f"{self._describe(optimizer)} steps tensors that nothing saves, such as master weights, so a "
                    "resume would lose them. Give them to State, as in phalanx.State(..., master=list_of_tensors); if "
                    "they may be lost, say phalanx.untracked(optimizer)"
                )
            has_state = any(optimizer.state.values()) or _settings(optimizer) != self._stepping[optimizer][1]
            if not is_saved and has_state and (lasts or not unsaved):
                raise self._refusal(optimizer, "has state", "optim")

    def _check_known_kinds(self, others: list[Any], saved: set[Any]) -> None:
        def trains(optimizer: object) -> bool:
            return self._is_of_engine(optimizer) or (
                isinstance(optimizer, torch.optim.Optimizer)
                and any(address(p) in saved for p in parameters_of(optimizer))
            )

        held = self._tracked.held
        known = {id(each) for each in (*held, *_parts(all_untracked()))}
        for each in held:
            optimizer = getattr(each, "__dict__", {}).get("optimizer")
            is_lost = id(optimizer) not in known and not is_untracked(optimizer) and not self._is_of_engine(optimizer)
            if isinstance(each, torch.optim.lr_scheduler.LRScheduler) and is_lost and trains(optimizer):
                raise self._refusal(optimizer, f"holds the learning rate of {self._describe(each)}", "optim")
        for each in _outermost(others):
            fields = getattr(each, "__dict__", {})
            if isinstance(each, torch.amp.GradScaler):
                if each.is_enabled() and any(isinstance(value, torch.Tensor) for value in fields.values()):
                    raise self._refusal(each, "holds the loss scale", "scaler")
            elif isinstance(each, DistributedDataParallel):
                if self._is_late_wrapper(each, saved):
                    raise StateError(
                        f"{self._describe(each)} was made after the State, so a resume would sum its gradients in "
                        "another order. Make it before phalanx.State(...), or give it find_unused_parameters=True; if "
                        "the last bits may differ, say phalanx.untracked(model)"
                    )
            elif isinstance(each, torch.optim.swa_utils.AveragedModel):
                raise self._refusal(each, "is an average of the weights", "ema")
            elif _is_scheduler(each) and not self._source.passes_step_as("last_epoch"):
                # accelerate's has no `optimizer` of its own.
                lost = (vars(inner) for inner in _inner_schedulers(each) if id(inner) not in known)
                if any(trains(its.get("optimizer")) for its in (fields, *lost)):
                    raise self._refusal(each, "sets the learning rate", "sched")

    def _is_late_wrapper(self, ddp: DistributedDataParallel, saved: set[Any]) -> bool:
        return (
            hasattr(ddp, "reducer")
            and ddp.process_group.size() > 2
            and not ddp.find_unused_parameters
            and any(each.requires_grad and address(each) in saved for each in ddp.parameters())
            and not any(wrapper.wraps(ddp) for wrapper in self._tracked.wrappers)
        )

    def _check_changes(self, others: list[Any], known: set[int], unsaved: UnsavedWeights, step: int) -> None:
        """Refuse unsaved weights that change. Those that never do, as a teacher's, are made again at each start."""
        owners = [*_roots(others), *(each for each in others if not isinstance(each, _KINDS))]
        owners += (value for _, value in self._source.objects.variables(self._frames) if isinstance(value, dict | list))
        samples: dict[int, tuple[object, Sample]] = {}
        for owner in owners:
            if id(owner) in known or (step > _SECOND_STEP and self._copies.covers(owner)):
                continue
            if now := sample([each for each in unsaved.of(owner) if id(each) not in known]):
                # A dict or list allows no weak reference, and is held so that no other comes to have its id.
                identity = owner if isinstance(owner, dict | list) else weakref.ref(owner)
                before, earlier = self._samples.get(id(owner), (None, now))
                samples[id(owner)] = identity, now
                is_same = before is owner or (isinstance(before, weakref.ref) and before() is owner)
                if is_same and differs(now, earlier):
                    raise self._refusal(owner, "changes as the model trains", "ema")
        self._samples = samples

    def _name(self, obj: object) -> str | None:
        return next((name for name, value in self._source.objects.variables(self._frames) if value is obj), None)

    def _describe(self, obj: object) -> str:
        name, kind = self._name(obj), type(obj).__name__
        return f"`{name}` ({kind})" if name else f"the script's {kind}"

    def _refusal(self, obj: object, role: str, usual_name: str) -> StateError:
        name = self._name(obj) or usual_name
        return StateError(
            f"{self._describe(obj)} {role} and is not in State, so a resume would lose it. Write "
            f"phalanx.State(..., {name.rpartition('.')[2]}={name}); or, if it may be lost, phalanx.untracked({name})"
        )


def _is_stateful(kind: type) -> bool:
    methods = {name for base in kind.__mro__ for name in ("state_dict", "load_state_dict") if name in vars(base)}
    return len(methods) == 2 and kind.__weakrefoffset__ != 0 and not issubclass(kind, type)


def _is_scheduler(obj: object) -> bool:
    kinds = (base.__name__.lower() for base in type(obj).__mro__)
    is_named_so = any(word in kind for kind in kinds for word in ("sched", "warmup", "lr"))
    return is_named_so and not isinstance(obj, torch.nn.Module | torch.optim.Optimizer)


def _settings(optimizer: torch.optim.Optimizer) -> str:
    return repr([{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups])


def _parts(objects: Iterable[object]) -> Iterator[object]:
    """The objects themselves, with the submodules and parameters of modules and the schedulers within schedulers."""
    for each in objects:
        yield each
        if isinstance(each, torch.nn.Module):
            yield from (*each.modules(), *each.parameters())
            if is_engine(each) and (optimizer := optimizer_of(each)):
                yield from (*_parts(parts_of(each)), *parameters_of(optimizer))
        elif isinstance(each, dict | list | tuple):
            yield from _parts(each.values() if isinstance(each, dict) else each)
        elif _is_scheduler(each):
            yield from _parts(_inner_schedulers(each))


def _inner_schedulers(obj: object) -> list[object]:
    fields = getattr(obj, "__dict__", {}).values()
    items = (item for value in fields for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in items if isinstance(item, torch.optim.lr_scheduler.LRScheduler)]


def _outermost(objects: list[Any]) -> list[Any]:
    """The objects without the schedulers that another of them drives, since the script is to save that one."""
    inner = {id(item) for each in objects if _is_scheduler(each) for item in _inner_schedulers(each)}
    return [each for each in objects if id(each) not in inner]


def _roots(objects: list[Any]) -> list[torch.nn.Module]:
    modules = [each for each in objects if isinstance(each, torch.nn.Module) and is_initialized(each)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]

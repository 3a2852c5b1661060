"""Finds the optimizers and the like behind a state dict, which DCP hands over as nothing but tensors and values."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import is_initialized
from phalanx_train.util import garbage
from phalanx_train.worker.contents import weights
from phalanx_train.worker.contents.copies import Sample, differs, sample
from phalanx_train.worker.contents.optimizers import parameters_of
from phalanx_train.worker.contents.tensors import version
from phalanx_train.worker.exemptions import is_untracked

_KINDS = (Optimizer, LRScheduler, torch.amp.GradScaler, DistributedDataParallel)
# A gradient's version at the last step. It is kept on the tensor, since a weak reference would make `Module.to` fail.
_AT_STEP = "_phalanx_version"


class Weights(NamedTuple):
    """The trained tensors of a state dict."""

    names: list[str]  # of the entries that share their memory
    are_copies_of_nan: bool  # one that the state dict has only as a copy is no longer finite


class Training:
    """Watches every optimizer's steps, and tells what a state dict lacks for an exact resume.

    Attributes:
        exempt: the ids of the weights that were not finite before their first step. They are meant so, as a mask is.
    """

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.exempt: set[int] = set()
        self._on_step = on_step
        self._objects: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # a set that keeps its order
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._needs_search = True
        self._has_stepped = False  # since the last save or load
        self._versions: list[object] | None = None  # of the weights at the last save, if they tell of a change
        self._samples: dict[int, object] = {}  # by id: the versions of some weights, after any optimizer's last step
        self._modules: weakref.WeakValueDictionary[str, torch.nn.Module] = weakref.WeakValueDictionary()
        self._first: dict[str, Sample] = {}  # of their weights, before the first step
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that have stepped, or have state."""
        return [each for each in self._objects if isinstance(each, Optimizer) and not is_untracked(each)]

    def loaded(self) -> None:
        """Note that a checkpoint has replaced the weights, which may have been uninitialized memory."""
        self.exempt.clear()
        self._stepped.clear()
        self._has_stepped = False

    def watch(self, variables: Iterable[tuple[str, Any]]) -> None:
        """Watch the modules among the script's variables for a change that no optimizer makes, as an EMA's."""
        self._first.clear()
        self._modules.clear()
        self._modules.update({name: each for name, each in variables if issubclass(type(each), torch.nn.Module)})

    def search(self) -> list[DistributedDataParallel]:
        """Look for schedulers and scalers, and return the DDP modules. It does so only when an optimizer is new."""
        if not self._needs_search:
            return []
        self._needs_search = False
        found = existing(*_KINDS)
        self._objects.update({each: None for each in found if not isinstance(each, Optimizer) or _state_of(each)})
        return [each for each in found if isinstance(each, DistributedDataParallel)]

    def mark(self) -> None:
        """Note the weights as they are at a save, for `has_changed`."""
        self._has_stepped, self._versions = False, list(map(version, self._weights()))

    def has_changed(self) -> bool:
        """Whether the weights have changed since the last save or load."""
        return self._has_stepped or self._versions not in (None, list(map(version, self._weights())))

    def weights_in(self, values: Mapping[str, Any]) -> Weights:
        """Find the trained tensors among a flattened state dict's values."""
        trained = {at: each for each in self._weights() if (at := weights.address(each))}
        saved = {name: weights.address(each) for name, each in values.items() if isinstance(each, torch.Tensor)}
        copied = (trained[at] for at in trained.keys() - saved.values() if id(trained[at]) not in self.exempt)
        are_finite = all(weights.is_finite(local(each).detach()) for each in copied)
        return Weights([name for name, at in saved.items() if at in trained], not are_finite)

    def left_out(self, values: Mapping[str, Any]) -> str:
        """What a resume from this flattened state dict would lose, and the fix; "" if nothing."""
        saved = [each for each in values.values() if isinstance(each, torch.Tensor)]
        optimizers = self.optimizers
        for optimizer, is_state in _unsaved(optimizers, saved):
            what = "the state of" if is_state else "weights that are trained by"
            return _advice(optimizer, what, "optim")
        for each in list(self._objects):
            if isinstance(each, LRScheduler) and vars(each).get("optimizer") in optimizers and not is_untracked(each):
                if not _has_entry(values, "last_epoch") and not self._is_driven(each):
                    return _advice(each, "the state of", "sched")
            elif _is_scaling(each) and not is_untracked(each) and not _has_entry(values, "growth_interval"):
                return _advice(each, "the state of", "scaler")
        return self._changed_module(saved) or self._unused_gradients(optimizers)

    def _changed_module(self, saved: list[torch.Tensor]) -> str:
        """The advice for a module that has changed, and of which nothing is trained or saved; "" if there is none."""
        if not self._first:
            return ""
        trained = [
            *(each for each in self._weights() if each.requires_grad),
            *(each for optimizer in self.optimizers for each in _state_of(optimizer)),
        ]
        known = set(map(weights.address, (*trained, *saved))) - {None}
        copies = Counter(each.shape for each in saved) - Counter(each.shape for each in trained)
        for name, first in list(self._first.items()):
            own = _parameters(module) if (module := self._modules.get(name)) is not None else []
            if not own or is_untracked(module) or not known.isdisjoint(map(weights.address, own)):
                continue
            if differs(first, sample(own)) and not Counter(each.shape for each in own) <= copies:
                return (
                    f"the state dict lacks `{name}`, whose weights change, so a resume would lose them. Give it to "
                    f"dcp.save and dcp.load; or, if it may be lost, say phalanx.untracked({name})"
                )
        return ""

    def _unused_gradients(self, optimizers: list[Optimizer]) -> str:
        """The advice for a save in the middle of gradient accumulation; "" for any other."""
        found = (each for each in optimizers if any(map(self._has_new_gradient, _ends(each))))
        if (optimizer := next(found, None)) is None:
            return ""
        if any(_is_scaling(each) and each.state_dict()["_growth_tracker"] == 0 for each in list(self._objects)):
            return ""  # it may just have skipped the step
        return (
            f"the script's {type(optimizer).__name__} has gradients that no step has used yet, which a resume would "
            "lose. Save only after an optimizer's step; or, if they are not needed, call zero_grad before the save"
        )

    def _has_new_gradient(self, weight: torch.Tensor) -> bool:
        """Whether a backward pass has come since the last step, and no `zero_grad`. A compiled step runs no hook."""
        if (grad := weight.grad) is None or self._samples.get(id(weight)) != version(weight):
            return False
        return vars(grad).get(_AT_STEP) != version(grad) and (grad.is_sparse or bool(local(grad).any()))

    def _is_driven(self, scheduler: LRScheduler) -> bool:
        """Whether it is a part of another scheduler, which answers for it."""
        others = (each for each in self._objects if isinstance(each, LRScheduler))
        lists = (value for each in others for value in vars(each).values() if isinstance(value, list | tuple))
        return any(item is scheduler for each in lists for item in each)

    def _weights(self) -> list[torch.Tensor]:
        return weights.weights_of(self.optimizers)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._needs_search |= optimizer not in self._objects
            self._objects[optimizer] = None
            self.exempt |= weights.not_finite(parameters_of(optimizer))
        if all(_is_zero(group.get("lr")) for group in optimizer.param_groups):
            self._versions = None  # `get_state_dict` takes such a step to make the state, and it changes no weight
        else:
            if self._modules and not self._first:
                self._sample_modules(optimizer)
            self._has_stepped = True
            self._on_step()

    def _sample_modules(self, optimizer: Optimizer) -> None:
        trained = {id(each) for each in parameters_of(optimizer)}
        for name, module in list(self._modules.items()):
            if (own := _parameters(module)) and trained.isdisjoint(map(id, own)):
                self._first[name] = sample(own)
            else:
                del self._modules[name]

    def _after_step(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        samples = [weight for each in list(self._stepped) for weight in _ends(each)]
        self._samples = {id(weight): version(weight) for weight in samples}
        for weight in samples:
            if (grad := weight.grad) is not None:
                vars(grad)[_AT_STEP] = version(grad)


def existing(*kinds: type) -> list[Any]:
    """The process's objects of these kinds, from a search of the heap."""
    return garbage.search(lambda kind: issubclass(kind, kinds))


def _unsaved(optimizers: list[Optimizer], saved: list[torch.Tensor]) -> list[tuple[Optimizer, bool]]:
    """The optimizers with a tensor that is not saved, each with whether that is its state and not a weight.

    A state dict may hold copies, as with `cpu_offload`. So a saved tensor of the same shape is taken for one.
    """
    needed: dict[object, tuple[torch.Tensor, Optimizer, bool]] = {}
    for optimizer in optimizers:
        trained = ((each, False) for each in parameters_of(optimizer) if each.requires_grad)
        for tensor, is_state in (*trained, *((each, True) for each in _state_of(optimizer))):
            needed.setdefault(weights.address(tensor), (tensor, optimizer, is_state))
    addresses = list(map(weights.address, saved))
    missing = needed.keys() - {None, *addresses}
    spare = Counter(each.shape for each, at in zip(saved, addresses, strict=True) if missing and at not in needed)
    found = []
    for tensor, optimizer, is_state in (each for at, each in needed.items() if at in missing):
        spare[tensor.shape] -= 1
        if spare[tensor.shape] < 0:
            found.append((optimizer, is_state))
    return found


def _parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in module.parameters() if weights.address(each)] if is_initialized(module) else []


def _ends(optimizer: Optimizer) -> list[torch.Tensor]:
    """The first and the last trained weight of each group, so that a step's cost does not grow with the model."""
    orders = (each for group in optimizer.param_groups for each in (group["params"], reversed(group["params"])))
    return [weight for each in orders for weight in islice((weight for weight in each if weight.requires_grad), 1)]


def _state_of(optimizer: Optimizer) -> list[torch.Tensor]:
    states = vars(optimizer).get("state", {}).values()
    values = (each for state in states if isinstance(state, dict) for each in state.values())
    return [each for each in values if isinstance(each, torch.Tensor) and each.dim()]


def _has_entry(values: Mapping[str, Any], key: str) -> bool:
    return any(name.endswith(key) for name in values)


def _is_scaling(each: object) -> bool:
    is_scaler = isinstance(each, torch.amp.GradScaler) and each.is_enabled()
    return is_scaler and any(isinstance(value, torch.Tensor) for value in vars(each).values())


def _is_zero(rate: object) -> bool:
    """Whether a learning rate is 0. One on a GPU is not read, which would make the host wait."""
    return (not isinstance(rate, torch.Tensor) or rate.is_cpu) and bool(rate == 0)


def _advice(owner: object, what: str, name: str) -> str:
    return (
        f"the state dict lacks {what} the script's {type(owner).__name__}, so a resume would lose that. Give it to "
        f"dcp.save and dcp.load; or, if it may be lost, say phalanx.untracked({name})"
    )

"""Weights outside the State, such as a teacher's or a target network's, and whether they change."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from phalanx_train.compat.deepspeed import is_engine, partition_of, whole_shape
from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import non_persistent
from phalanx_train.errors import StateError
from phalanx_train.worker.contents.holdings import is_stateful
from phalanx_train.worker.contents.weights import address, tensors_in, weights_of
from phalanx_train.worker.exemptions import is_untracked

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 64

Sample = list[tuple[tuple[int, ...], bytes]]  # for some tensors: the shape and width, and some of the elements


class UnsavedWeights:
    """Tells which of an object's weights the State does not save, as of now."""

    def __init__(self, held: list[Any]) -> None:
        weights = weights_of(held)
        self.saved = {address(tensor) for tensor in tensors_in(held)} - {None}
        # A DeepSpeed engine's weights include its flat masters, for which a copy of the model has no match.
        models = [each for engine in filter(is_engine, held) for each in engine.parameters()]
        self._shapes = {whole_shape(each) for each in models or filter(address, weights) if each.requires_grad}
        self._grads = {address(each.grad) for each in weights if each.grad is not None}

    def of(self, owner: object) -> list[torch.Tensor]:
        """The tensors of a module, or of a copy of the weights such as an EMA, that the State does not save."""
        tensors = _lasting_tensors(owner) if isinstance(owner, torch.nn.Module) else self._copies_in(owner)
        located = ((each, address(each)) for each in tensors if not is_untracked(each))
        return [each for each, at in located if at and at not in self.saved and at not in self._grads]

    def _copies_in(self, value: object) -> list[torch.Tensor]:
        """A dict or list with a tensor for each shape of the weights, be it `value` or an attribute of it: an EMA."""
        holds = (
            not isinstance(value, torch.optim.Optimizer) and hasattr(type(value), "state_dict") and is_stateful(value)
        )
        for each in (value, *(getattr(value, "__dict__", {}).values() if holds else ())):
            if isinstance(each, dict | list) and len(each) <= 2 * len(self.saved):
                items = each.values() if isinstance(each, Mapping) else each
                if isinstance(next(iter(items), None), torch.Tensor):
                    tensors = [item for item in items if isinstance(item, torch.Tensor) and address(item)]
                    if self._shapes and self._shapes <= {item.shape for item in tensors}:
                        return tensors
        return []


class ModuleCopies:
    """A part of the checkpoint: the modules in the script's variables that have changed since the State was made.

    An average that begins late, or a target network that is seldom updated, could be refused only after hours. So it
    is saved from its first change on, under its variable's name.
    """

    def __init__(self, variables: Iterable[tuple[str, object]], held: list[Any]) -> None:
        known = set(map(id, held))
        modules = {id(each): (name, each) for name, each in variables if issubclass(type(each), torch.nn.Module)}
        modules = {key: named for key, named in modules.items() if key not in known and not is_untracked(named[1])}
        unsaved = UnsavedWeights(held) if modules else None
        self._by_name: dict[str, tuple[torch.nn.Module, list[bool]]] = {}  # with which of its tensors are unsaved
        for name, module in modules.values():
            assert unsaved and isinstance(module, torch.nn.Module)
            if own := set(map(id, unsaved.of(module))):
                self._by_name[name] = module, [id(each) in own for each in _all_tensors(module)]
        self._samples = {name: sample(self._tensors(name)) for name in self._by_name}
        self._changed: set[str] = set()

    def covers(self, module: object) -> bool:
        """Whether this part would save the module if it changed."""
        return any(module is each for each, _ in self._by_name.values())

    def changed(self) -> set[str]:
        """The names of the modules that have changed, going by a sample of their elements."""
        for name in self._by_name.keys() - self._changed:
            if not is_untracked(self._by_name[name][0]) and differs(sample(self._tensors(name)), self._samples[name]):
                self._changed.add(name)
        return self._changed

    def capture(self) -> dict[str, list[torch.Tensor]]:
        """The tensors of each module that has changed, by its variable's name."""
        return {name: [local(each) for each in self._tensors(name)] for name in sorted(self.changed())}

    @torch.no_grad()
    def reinstate(self, saved: dict[str, list[torch.Tensor]], resized: bool) -> None:
        """Copy the saved tensors into the modules of those names."""
        for name, tensors in saved.items():
            live = [local(each) for each in self._tensors(name)] if name in self._by_name else []
            if [each.shape for each in live] != [each.shape for each in tensors]:
                raise StateError(
                    f"the checkpoint does not match the script: it has the weights of a module `{name}`, which changed "
                    "in training, and the script has no such module of those shapes when it makes its State"
                )
            for target, source in zip(live, tensors, strict=True):
                target.copy_(source)
            self._changed.add(name)

    def _tensors(self, name: str) -> list[torch.Tensor]:
        module, unsaved = self._by_name[name]
        return [each for each, is_own in zip(_all_tensors(module), unsaved, strict=False) if is_own]


def differs(one: Sample, other: Sample) -> bool:
    """Whether two samples of the same tensors differ. A cast to another dtype is no change."""
    return any(a[0] == b[0] and a != b for a, b in zip(one, other, strict=False))


def _all_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*map(partition_of, module.parameters()), *module.buffers()]


def _lasting_tensors(root: torch.nn.Module) -> list[torch.Tensor]:
    """Its state, less the running statistics of a layer in training mode, which its outputs do not depend on."""
    tensors: list[torch.Tensor] = list(map(partition_of, root.parameters()))
    for module in root.modules():
        if not (module.training and hasattr(module, "track_running_stats")):
            buffers = module.named_buffers(recurse=False)
            tensors += [each for name, each in buffers if name not in non_persistent(module)]
    return tensors


@torch.no_grad()
def sample(tensors: list[torch.Tensor]) -> Sample:
    """A few elements of a few of the tensors, to see a change by. A version counter would miss a write to `.data`."""
    taken = []
    for tensor in tensors[:: max(len(tensors) // _SAMPLED_TENSORS, 1)] + tensors[-1:]:
        if type(part := local(tensor).detach()) is torch.Tensor and not part.is_quantized:
            flat = part.as_strided((part.numel(),), (1,)) if part.is_contiguous() else part[(0,) * (part.dim() - 1)]
            few = flat[:: max(len(flat) // _SAMPLED_ELEMENTS, 1) | 1].clone(memory_format=torch.contiguous_format)
            taken.append(((*part.shape, part.itemsize), few.cpu().view(torch.uint8).numpy().tobytes()))
    return taken

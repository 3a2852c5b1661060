"""Undoes what a resumed script does a second time: the code between the top of its epoch and its next batch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat.deepspeed import is_partitioned
from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import (
    buffer_slots,
    is_managed_by_fsdp,
    non_persistent,
    parameter_slots,
    submodule_slots,
)
from phalanx_train.shards.gather import ChunkRequest, gather
from phalanx_train.shards.layout import ChunkMetadata
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import items_of, members
from phalanx_train.worker.contents.optimizers import parameters_of
from phalanx_train.worker.contents.tensors import fill, is_plain, version
from phalanx_train.worker.contents.tracked import TrackedObjects, load_into, state_of
from phalanx_train.worker.restore.reader import CheckpointReader

_SMALL_BYTES = 64 << 10


@torch.no_grad()
@uncollected()
def rewind(tracked: TrackedObjects, saved: CheckpointReader) -> Callable[[], None]:
    """Note the state of a worker that has just been restored from `saved`. The result puts it back, once.

    A large tensor is not copied: it is read again if it has been written to. Neither half is a collective.
    """
    generators = random_state.capture()
    objects = {name: each for name, each in tracked.objects.items() if not _has_loader({name: each})}
    tensors, tree = flatten({name: state_of(each) for name, each in objects.items()})
    undo = [step for each in tracked.held for step in _note(each)]
    undo += (step for each in objects.values() for step in _note_places(each))
    metadata = saved.home.layout.tensors
    versions = {
        path: version(tensor)
        for path, tensor in tensors.items()
        if local(tensor).nbytes > _SMALL_BYTES and path in metadata and metadata[path].shape == tensor.shape
    }
    copies = {path: local(tensor).clone() for path, tensor in tensors.items() if path not in versions}
    random_state.reinstate(generators)  # since a `state_dict` may draw

    @torch.no_grad()
    def put_back() -> None:
        for step in undo:
            step()
        for path, copy in copies.items():
            fill(local(tensors[path]), copy)
        written = {path: tensors[path] for path, noted in versions.items() if version(tensors[path]) != noted}
        requests = {
            path: ChunkRequest(ChunkMetadata.held_by(tensor), local(tensor)) for path, tensor in written.items()
        }
        gather(requests, saved.home, saved.others, saved)
        for name, state in unflatten(tree, tensors.__getitem__, lambda *key: tensors.functions[key]).items():
            load_into(objects[name], state)
        random_state.reinstate(generators)

    return put_back


def _has_loader(objects: dict[str, Any]) -> bool:
    return any(isinstance(each, DataLoader) for _, each in members(objects))


def _note(each: object) -> Iterator[Callable[[], object]]:
    """Functions that give a module, a tensor or an optimizer back the form that it has now."""
    if isinstance(each, torch.nn.Module):
        yield functools.partial(_set_mode, each, each.training)
        numbers = {key: item for key, item in vars(each).items() if type(item) is float or key == "training"}
        yield functools.partial(vars(each).update, numbers)
        if isinstance(buffer_slots(each), dict):  # a scripted module's form is fixed
            slots: list[Any] = [buffer_slots(each), submodule_slots(each)] + (
                [] if is_managed_by_fsdp(each) else [parameter_slots(each)]
            )
            yield from (functools.partial(_refill, slot, dict(slot)) for slot in slots)
        for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False)):
            yield from _note(tensor)
        for name, buffer in buffer_slots(each).items():
            if buffer is not None and name in non_persistent(each):
                yield from _note_unlisted(buffer)
    elif isinstance(each, torch.Tensor) and each.is_leaf and not torch.nn.parameter.is_lazy(each):
        if is_plain(each) and not is_partitioned(each):
            yield functools.partial(setattr, each, "data", each.data)
        yield functools.partial(each.requires_grad_, each.requires_grad)
    elif isinstance(each, torch.optim.Optimizer):
        yield functools.partial(_refill, each.param_groups, list(each.param_groups))
        yield from (functools.partial(_refill, group["params"], list(group["params"])) for group in each.param_groups)
        vars(each)["add_param_group"] = functools.partial(_add_once, each, each.add_param_group)
        yield functools.partial(vars(each).pop, "add_param_group", None)


def _note_unlisted(buffer: torch.Tensor) -> Iterator[Callable[[], object]]:
    """A function that refills a buffer.

    A buffer that is in no state dict is copied whatever its size, since the checkpoint may not have it.
    """
    if is_plain(buffer):
        yield functools.partial(fill, buffer.data, buffer.clone())


def _note_places(container: Any) -> Iterator[Callable[[], object]]:
    """Functions that put the same objects back in a dict or a list, and in those within."""
    if isinstance(container, torch.Tensor):
        yield from _note(container)
    elif not hasattr(type(container), "state_dict"):
        if isinstance(container, dict | list):
            yield functools.partial(
                _refill, container, dict(container) if isinstance(container, dict) else container[:]
            )
        for _, item in items_of(container):
            yield from _note_places(item)


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    if module.training != training:
        module.train(training)


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, list):
        container[:] = items
    else:
        container.clear()
        for key, item in items.items():
            container[key] = item


def _add_once(optimizer: torch.optim.Optimizer, add: Callable[[Any], None], param_group: dict[str, Any]) -> None:
    """`add_param_group`, less the parameters that the restore has added already."""
    given: Iterable[Any] = param_group["params"]
    present = set(parameters_of(optimizer))
    given = [given] if isinstance(given, torch.Tensor) else given
    if new := [each for each in given if (each[1] if isinstance(each, tuple) else each) not in present]:
        add(param_group | {"params": new})

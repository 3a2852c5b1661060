"""The tensors that training changes, and the test that they are still finite."""

import cmath
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.nn.parameter import is_lazy

from phalanx_train.compat.deepspeed import partition_of
from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import parameter_slots
from phalanx_train.worker.contents.optimizers import parameters_of


def address(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Where its elements begin, and how many they are: the same for a state dict's view of it. None if it has none."""
    if is_lazy(tensor):
        return None
    part = local(tensor)
    start = part.data_ptr() if part.layout is torch.strided and not part.is_nested else 0
    return (start, part.numel()) if start else None


def weights_of(held: Iterable[object]) -> list[torch.Tensor]:
    """The parameters of the modules and optimizers among these, and the tensors that require gradients, each once."""
    found: list[torch.Tensor] = []
    for each in held:
        if isinstance(each, torch.nn.Module):
            found += [partition_of(parameter) for parameter in parameter_slots(each).values() if parameter is not None]
        elif isinstance(each, torch.optim.Optimizer):
            found += parameters_of(each)
        elif isinstance(each, torch.Tensor) and each.requires_grad and each.is_leaf:
            found.append(each)
    return list({id(each): each for each in found}.values())


def trained_addresses(held: list[object]) -> set[object]:
    """The addresses of the weights, their gradients and the optimizers' state."""
    weights = weights_of(held)
    states = (state for each in held if isinstance(each, torch.optim.Optimizer) for state in each.state.values())
    others = (*(each.grad for each in weights), *(each for state in states for each in state.values()))
    return {address(each) for each in (*weights, *others) if isinstance(each, torch.Tensor)}


def tensors_in(held: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors among these, and those of the modules."""
    for each in held:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, torch.nn.Module):
            yield from (*map(partition_of, each.parameters(recurse=False)), *each.buffers(recurse=False))


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether the tensor has no NaN and no infinity."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.itemsize == 1:  # float8 has no sum
        tensor = tensor.float()
    # A sum is the quickest pass, and makes no mask. It can overflow, though.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def not_finite(weights: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the weights that have a NaN or an infinity."""
    return {id(each) for each in weights if address(each) and not is_finite(local(each).detach())}


def first_not_finite(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """The path of the first tensor that has a NaN or an infinity; None if all are finite."""
    return next((path for path, tensor in tensors.items() if not is_finite(tensor)), None)

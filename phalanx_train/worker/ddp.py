"""What an exact, compact checkpoint needs to know of `DistributedDataParallel`.

After its first iteration DDP regroups gradients into buckets, in the order in which they became ready.
From three ranks up, a gradient's place in its bucket decides the order of its sum, and so its last bits.
A resumed run must therefore take its first step with the regrouped buckets.
This is the one module that uses DDP's private names.
"""

import functools
import gc
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

log = logging.getLogger(__name__)


class _Mute(ProcessGroup):
    """Sums zeros without sending them, which would take as long as a step's gradients do."""

    def allreduce(self, tensors: Any, *_: Any) -> Any:
        summed: torch.futures.Future[Any] = torch.futures.Future()
        summed.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(summed)  # type: ignore[attr-defined]


class Wrapper:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._parameters = list(ddp.module.parameters())
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        self._sparse = {each.weight for each in ddp.modules() if isinstance(each, embeddings) and each.sparse}
        self._order: list[int] | None = None  # of the regrouped buckets' parameters

    @property
    def group(self) -> ProcessGroup:
        return self._ddp.process_group

    @functools.cached_property
    def team(self) -> tuple[int, int]:
        ranks = torch.distributed.get_process_group_ranks(self.group)
        return min(ranks), len(ranks)

    @property
    def device(self) -> torch.device:
        return self._ddp.device  # type: ignore[no-any-return]

    def identical(self, objects: Iterable[object]) -> Iterator[torch.Tensor]:
        """What should be the same on every rank: reduced parameters, and a stock optimizer's state for them."""
        if getattr(self._ddp, "_comm_hooks", True):  # a hook may let ranks drift apart, as local SGD does
            return
        reduced = [parameter for parameter in self._ddp._module_parameters if parameter.requires_grad]
        yield from reduced
        for each in objects:
            if isinstance(each, torch.optim.Optimizer) and type(each).__module__.startswith("torch.optim."):
                for parameter in reduced:
                    yield from filter(torch.is_tensor, each.state.get(parameter, {}).values())

    def capture(self) -> dict[str, Any]:
        """A collective, the first time after a backward pass."""
        ddp = self._ddp
        if self._order is None and self._regroups:
            # DDP would do this at its next forward pass, with the same result.
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets() or ddp._has_rebuilt_buckets
            if ddp._has_rebuilt_buckets:
                position = {id(parameter): index for index, parameter in enumerate(self._parameters)}
                buckets = ddp.reducer._get_zeros_like_grad_buckets()
                self._order = [position[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]
        order = None if self._order is None else torch.tensor(self._order)
        return {"order": order, "sync_buffers": ddp.require_forward_param_sync}

    def reinstate(self, captured: dict[str, Any]) -> None:
        """Replay the order in which gradients became ready, with zeros."""
        ddp = self._ddp
        ddp.require_forward_param_sync = captured["sync_buffers"]
        if ddp.static_graph and self.group.size() > 2 and self.group.rank() == 0:
            log.warning("phalanx: with static_graph=True, a resume can differ in its last bits")
        if captured["order"] is None or not self._regroups:
            return
        grads = [parameter.grad for parameter in self._parameters]
        ddp.reducer._reset_state()  # in case the script has already run a backward pass
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        self._order = captured["order"].tolist()  # asking DDP for it would take as much memory as the gradients
        # The reducer holds only the C++ half of a group, so this needs a name.
        mute = _Mute(self.group.rank(), self.group.size())  # type: ignore[call-arg]
        ddp.reducer._update_process_group(mute)
        for index in self._order:
            parameter = self._parameters[index]
            parameter.grad = None
            parameter.backward(self._zeros_for(parameter))
        ddp.reducer._update_process_group(self.group)
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad

    def _zeros_for(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        if parameter in self._sparse:
            indices = torch.empty((1, 0), dtype=torch.long, device=parameter.device)
            return torch.sparse_coo_tensor(indices, parameter.detach()[:0], parameter.shape, check_invariants=False)
        return torch.zeros_like(parameter)

    @property
    def _regroups(self) -> bool:
        ddp = self._ddp
        return hasattr(ddp, "reducer") and not (ddp.find_unused_parameters or ddp.static_graph)


def find_wrappers(objects: Iterable[object]) -> list[Wrapper]:
    """The DDP wrappers in, or around, the modules among `objects`."""
    modules = [each for each in objects if isinstance(each, torch.nn.Module)]
    inner = {module: None for root in modules for module in root.modules()}
    found = [module for module in inner if isinstance(module, DistributedDataParallel)]
    covered = {module for ddp in found for module in ddp.modules()}
    if torch.distributed.is_initialized() and any(not covered.intersection(root.modules()) for root in modules):
        # Scripts often save `model.module`, which does not know its wrapper.
        everything = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        around = {ddp.module: ddp for ddp in everything if ddp not in found and hasattr(ddp, "module")}
        found += [around[module] for module in inner if module in around]
    return [Wrapper(ddp) for ddp in found]

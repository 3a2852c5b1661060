"""What an exact, compact checkpoint needs to know of `DistributedDataParallel`.

After its first iteration DDP regroups gradients into buckets, in the order in which they became ready.
From three ranks up, a gradient's place in its bucket decides the order of its sum, and so its last bits.
A resumed run must therefore take its first step with the regrouped buckets.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup, Store
from torch.nn.parallel import DistributedDataParallel

from phalanx_train.compat import features, groups
from phalanx_train.util import garbage

retired: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
"""Wrappers that no longer train their module, as that of a Trainer which has finished. No search finds them."""


class _NoOpGroup(ProcessGroup):
    """A process group whose all-reduce sends nothing.

    Sending a replay's zeros would take as long as a step's gradients do.
    """

    def allreduce(self, tensors: Any, *_: Any) -> Any:
        summed: torch.futures.Future[Any] = torch.futures.Future()
        summed.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(summed)  # type: ignore[attr-defined]


class Wrapper:
    """One `DistributedDataParallel` module, with the state of its reducer that an exact resume needs."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        features.DDP.require(ddp)
        if ddp.static_graph:
            features.DDP_STATIC_GRAPH.require(ddp)
        regroups = hasattr(ddp, "reducer") and (ddp.static_graph or not ddp.find_unused_parameters)
        self._lacks_bucket_names = regroups and bool(
            features.DDP_BUCKETS.missing or features.DDP_BUCKETS.missing_in(ddp)
        )
        self._regroups = regroups and not self._lacks_bucket_names
        self._check_buckets()
        self._parameters = list(ddp.module.parameters())
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        self._sparse = {each.weight for each in ddp.modules() if isinstance(each, embeddings) and each.sparse}
        self._order: list[int] | None = None  # of the regrouped buckets' parameters
        self._reduced = [each for each in ddp._module_parameters if each.requires_grad]  # in the reducer's order
        self._uses: Counter[int] = Counter()  # under a static graph: how often a backward pass reaches each parameter
        self._handles: list[Any] = []
        if self._regroups and ddp.static_graph:
            self._count_uses()

    @property
    def group(self) -> ProcessGroup:
        """The process group over which it reduces gradients."""
        return self._ddp.process_group

    @property
    def store(self) -> Store:
        """The store of its process group."""
        return groups.store_of(self.group)

    @functools.cached_property
    def team(self) -> tuple[int, int]:
        """Identifies its process group in a checkpoint: the lowest rank, and the number of ranks."""
        ranks = torch.distributed.get_process_group_ranks(self.group)
        return min(ranks), len(ranks)

    @property
    def device(self) -> torch.device:
        """The device of its parameters."""
        return self._ddp.device  # type: ignore[no-any-return]

    @property
    def has_uneven_inputs(self) -> bool:
        """Whether it has been under `join()`, so that a rank may be answering collectives without committing."""
        return bool(self._ddp._join_config.enable)

    @property
    def comm_hooks(self) -> list[tuple[Any, Any]]:
        """Its communication hooks, each with the state that it was registered with."""
        return self._ddp._comm_hooks

    def is_like(self, other: "Wrapper") -> bool:
        """Whether both stand for the same DDP module."""
        return other.wraps(self._ddp)

    def wraps(self, ddp: DistributedDataParallel) -> bool:
        """Whether it stands for this DDP module."""
        return ddp is self._ddp

    def identical(self, optimizers: Iterable[torch.optim.Optimizer]) -> list[list[torch.Tensor]]:
        """The tensors that are likely to be the same on every rank: parameters, gradients and optimizer state."""

        def state() -> Iterator[torch.Tensor]:
            for optimizer in optimizers:
                if type(optimizer).__module__.startswith("torch.optim."):
                    for parameter in self._reduced:
                        yield from filter(torch.is_tensor, optimizer.state.get(parameter, {}).values())

        return [self._reduced, [each.grad for each in self._reduced if each.grad is not None], list(state())]

    def observe(self) -> None:
        """Record the buckets' order, if a backward pass has shown it. Asking DDP to regroup would be a collective."""
        ddp = self._ddp
        while self._uses and self._handles:
            self._handles.pop().remove()
        if self._order is not None or not self._regroups:
            return
        ready_at = ddp.reducer.get_backward_stats()
        ordered = self._bucketed() if ddp._has_rebuilt_buckets else []
        if not ordered and any(ready_at):
            ordered = [self._reduced[index] for index in sorted(range(len(ready_at)), key=ready_at.__getitem__)]
        if not ordered:
            return
        position = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._order = [position[id(parameter)] for parameter in ordered]

    def capture(self) -> dict[str, Any]:
        """The buckets' order, whether buffers are due to be synchronized, and a static graph's use counts."""
        self._check_buckets()  # a hook may have been registered since
        self.observe()
        return {
            "order": None if self._order is None else torch.tensor(self._order),
            "sync_buffers": self._ddp.require_forward_param_sync,
            "uses": dict(self._uses),
        }

    def reinstate(self, captured: dict[str, Any]) -> None:
        """Replay the order in which gradients became ready, with zeros. A collective."""
        ddp = self._ddp
        ddp.require_forward_param_sync = captured["sync_buffers"]
        if not self._regroups:
            return
        grads = [parameter.grad for parameter in self._parameters]
        if captured["order"] is not None:
            self._order = captured["order"].tolist()  # asking DDP for it would take as much memory as the gradients
        if ddp.static_graph:
            self._replay_static(Counter(captured.get("uses", {})))
        elif self._order is not None:
            # The reducer holds only the C++ half of a group, so this needs a name.
            no_op = _NoOpGroup(self.group.rank(), self.group.size())  # type: ignore[call-arg]
            ddp.reducer._update_process_group(no_op)
            self._replay(self._order)
            ddp.reducer._update_process_group(self.group)
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad

    def _check_buckets(self) -> None:
        """Refuse if the buckets' order matters, and this torch cannot show it.

        A plain sum of two is the same in either order. What a hook makes of a bucket may depend on what is in it.
        """
        if self._lacks_bucket_names and (self.group.size() > 2 or self.comm_hooks):
            features.DDP_BUCKETS.require(self._ddp)

    def _bucketed(self) -> list[torch.Tensor]:
        """The parameters of the regrouped buckets, if DDP can show them. It makes a copy of all gradients for that."""
        ddp = self._ddp
        if self._sparse:  # of which it has no zeros to show
            return []
        try:
            return [each for bucket in ddp.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()]
        except torch.OutOfMemoryError:  # its log has them too, from one iteration later
            logged = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
            return [self._reduced[int(index)] for index in logged.replace(",", " ").split()]

    def _replay_static(self, uses: Counter[int]) -> None:
        """Replay a static graph's first two backward passes.

        A static graph's first backward pass counts the uses, and its second shows the order.
        """
        ddp = self._ddp
        if uses:
            while self._handles:
                self._handles.pop().remove()
            self._uses = uses
            if not ddp._static_graph_delay_allreduce_enqueued:
                self._replay(uses.elements())
                ddp.reducer._delay_all_reduce()  # type: ignore[attr-defined]
                ddp._static_graph_delay_allreduce_enqueued = True
            if self._order is not None:
                self._replay(index for index in self._order for _ in range(uses[index]))

    def _replay(self, order: Iterable[int]) -> None:
        reducer = self._ddp.reducer
        if not self._ddp.static_graph:
            reducer._reset_state()  # in case the script has already run a backward pass
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        for index in order:
            parameter = self._parameters[index]
            parameter.grad = None
            parameter.backward(self._zeros_for(parameter))

    def _count_uses(self) -> None:
        """Count how often a backward pass reaches each parameter: more than once under reentrant checkpointing."""
        self._handles.append(self._ddp.register_forward_hook(lambda *_: self._begin_count()))
        for index, parameter in enumerate(self._parameters):
            if parameter.requires_grad:
                count = functools.partial(lambda index, _: self._uses.update([index]), index)
                self._handles.append(parameter.register_post_accumulate_grad_hook(count))

    def _begin_count(self) -> None:
        if torch.is_grad_enabled():
            self._uses.clear()

    def _zeros_for(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        if parameter in self._sparse:
            indices = torch.empty((1, 0), dtype=torch.long, device=parameter.device)
            return torch.sparse_coo_tensor(indices, parameter.detach()[:0], parameter.shape, check_invariants=False)
        return torch.zeros_like(parameter)


def find_wrappers(objects: Iterable[object]) -> list[Wrapper]:
    """The DDP wrappers in, or around, the modules among `objects`."""
    modules = [each for each in objects if isinstance(each, torch.nn.Module)]
    inner = {module: None for root in modules for module in root.modules()}
    found = [module for module in inner if isinstance(module, DistributedDataParallel)]
    covered = {module for ddp in found for module in ddp.modules()}
    if torch.distributed.is_initialized() and any(not covered.intersection(root.modules()) for root in modules):
        # Scripts often save `model.module`, which does not know its wrapper.
        everything = garbage.search(lambda kind: issubclass(kind, DistributedDataParallel))
        around = {ddp.module: ddp for ddp in everything if ddp not in (*found, *retired) and hasattr(ddp, "module")}
        found += [around[module] for module in inner if module in around]
    return [Wrapper(ddp) for ddp in found]

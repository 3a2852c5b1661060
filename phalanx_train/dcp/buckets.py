"""Saves and restores the order of DDP's buckets, on which the last bits of a sum depend from three ranks up."""

from typing import Any

import torch
import xxhash
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from phalanx_train.compat.ddp import Wrapper
from phalanx_train.dcp.training import existing
from phalanx_train.errors import StateError
from phalanx_train.worker.contents.comm_hooks import CommHooks
from phalanx_train.worker.exemptions import is_untracked


class Buckets:
    """The script's DDP modules. No state dict leads to them, so each is known by its parameters' names and shapes."""

    def __init__(self) -> None:
        self._known: list[tuple[str, Wrapper]] = []
        self._pending: list[tuple[str, dict[str, Any]]] = []  # saved for modules that the script has yet to make

    @property
    def wrappers(self) -> list[Wrapper]:
        """The modules' wrappers, in the same order on every rank."""
        return [wrapper for _, wrapper in sorted(self._known, key=lambda each: each[0])]

    def add(self, modules: list[DistributedDataParallel]) -> None:
        """Save these too, from now on."""
        for ddp in filter(self._is_new, modules):
            self._wrap(ddp)

    def capture(self) -> list[tuple[str, dict[str, Any]]]:
        """Each module's signature and buckets. Refuses a hook with state, and a module that missed its buckets."""
        if missed := {signature for signature, _ in self._known} & {signature for signature, _ in self._pending}:
            raise StateError(
                f"{len(missed)} DDP module(s) did not get the saved order of their buckets; make DDP before dcp.load"
            )
        if CommHooks(self.wrappers).capture():
            raise StateError(
                "DDP has a communication hook with state, which a resume would lose. Use phalanx.State; or, if it may "
                "be lost, say phalanx.untracked(hook_state)"
            )
        return [(signature, wrapper.capture()) for signature, wrapper in self._known]

    def reinstate(self, saved: list[tuple[str, dict[str, Any]]]) -> None:
        """Give each module its buckets: now, or at its first forward pass if it is made later."""
        self._pending = list(saved)
        for ddp in existing(DistributedDataParallel) if saved else ():
            self._resume(ddp)
        if self._pending:
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if isinstance(module, DistributedDataParallel) and not torch.compiler.is_compiling():
            self._resume(module)
            if not self._pending:
                self._hook.remove()

    def _resume(self, ddp: DistributedDataParallel) -> None:
        if self._is_new(ddp):
            signature, wrapper = self._wrap(ddp)
            signatures = [each for each, _ in self._pending]
            if signature in signatures:
                wrapper.reinstate(self._pending.pop(signatures.index(signature))[1])

    def _is_new(self, ddp: DistributedDataParallel) -> bool:
        is_known = any(wrapper.wraps(ddp) for _, wrapper in self._known)
        return hasattr(ddp, "reducer") and not is_known and not is_untracked(ddp)

    def _wrap(self, ddp: DistributedDataParallel) -> tuple[str, Wrapper]:
        if ddp.static_graph:  # its first backward pass would have had to be watched
            raise StateError(
                "DDP with static_graph=True would sum its gradients in another order after a resume. Leave that out, "
                "or use phalanx.State; if the last bits may differ, say phalanx.untracked(model)"
            )
        shapes = [(name, tuple(each.shape)) for name, each in ddp.module.named_parameters()]
        self._known.append((xxhash.xxh3_64_hexdigest(repr(shapes).encode()), Wrapper(ddp)))
        return self._known[-1]

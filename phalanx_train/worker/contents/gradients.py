"""Gradients that a later optimizer step will use, which a snapshot must carry or wait for."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from phalanx_train.compat.dtensors import is_dtensor, local
from phalanx_train.compat.modules import version_of
from phalanx_train.worker.contents.engines import EngineState
from phalanx_train.worker.contents.optimizers import parameters_of

_SAMPLES = 4  # of an optimizer's parameters are watched at each step, so that the cost does not grow with the model


class _Steps:
    """What one optimizer's last step has left in its parameters' gradients."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.kept = False  # gradients outlive a step: they are zeroed in place, or never
        self.count = 0
        self._samples: list[torch.Tensor] = []
        self._used: list[tuple[weakref.ref[torch.Tensor], int]] = []

    def note(self) -> None:
        """Record which gradients the step that has just ended used."""
        self.count += 1
        grads = self._grads()
        if not grads:
            trained = [each for each in parameters_of(self.optimizer) if each.grad is not None]
            self._samples = trained[:: max(len(trained) // (_SAMPLES - 1), 1)][: _SAMPLES - 1] + trained[-1:]
            grads = self._grads()
        self.kept = bool(grads and self._used) and self._used[0][0]() is grads[0]
        self._used = [(weakref.ref(grad), version_of(grad)) for grad in grads]

    @property
    def has_used_gradients(self) -> bool:
        """Whether no backward pass has come since the step."""
        now = [(id(grad), version_of(grad)) for grad in self._grads()]
        return bool(now) and now == [(id(grad()), version) for grad, version in self._used]

    def _grads(self) -> list[torch.Tensor]:
        return [grad for each in self._samples if (grad := each.grad) is not None]


class Gradients:
    """A part of the checkpoint. It leaves out gradients that an optimizer has used and the script will clear.

    Attributes:
        accumulating: no optimizer stepped between the last two commits, or a DeepSpeed engine is between two steps.
    """

    def __init__(
        self,
        weights: Callable[[], list[torch.Tensor]],
        optimizers: list[torch.optim.Optimizer],
        clears: Callable[[], bool],
        engines: Sequence[EngineState] = (),
    ) -> None:
        """`clears` says whether the script calls `zero_grad`, for as long as its steps have not shown that."""
        self.accumulating = False
        self._weights = weights
        self._clears = clears
        self._engines = engines
        optimizers = [each for each in optimizers if not any(engine.owns(each) for engine in engines)]
        self._steps = {id(optimizer): _Steps(optimizer) for optimizer in optimizers}
        self._stepped = False
        self._samples = [each for optimizer in optimizers for each in parameters_of(optimizer)[-1:]]
        self._versions = [version_of(each) for each in self._samples]
        self.hook = register_optimizer_step_post_hook(self._on_step)

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped since the last commit."""
        return self._stepped or any(each.has_stepped for each in self._engines)

    def commit(self) -> None:
        """Note, at a commit, whether the script is accumulating gradients."""
        versions = [version_of(each) for each in self._samples]  # a compiled step runs no hook
        self.accumulating = bool(self._steps) and not self._stepped and versions == self._versions
        self._stepped, self._versions = False, versions
        for engine in self._engines:
            engine.commit()
            self.accumulating |= engine.accumulating

    def capture(self) -> dict[int, torch.Tensor]:
        """The gradients that a later step will use, by the index of their weight."""
        spent = {
            id(each)
            for steps in self._steps.values()
            if steps.has_used_gradients and not steps.kept and (steps.count > 1 or self._clears())
            for each in parameters_of(steps.optimizer)
        }
        spent |= {id(each) for engine in self._engines for each in engine.managed_gradients()}
        return {
            index: local(grad)
            for index, each in enumerate(self._weights())
            if (grad := each.grad) is not None and id(each) not in spent
        }

    def reinstate(self, saved: dict[int, torch.Tensor], resized: bool) -> None:
        """Give the weights their saved gradients."""
        weights = self._weights()
        for index, grad in saved.items():
            if not is_dtensor(weights[index]):
                weights[index].grad = grad.to(weights[index].device)
            elif not resized:  # sharded weights are saved between steps alone, so these are only left over
                weights[index].grad = whole = torch.empty_like(weights[index])
                local(whole).copy_(grad)

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (steps := self._steps.get(id(optimizer))):
            self._stepped = True
            steps.note()

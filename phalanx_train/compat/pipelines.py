"""The extra forward pass by which a stage of `torch.distributed.pipelining` finds its shapes, in its first step.

It moves buffers, such as BatchNorm's statistics, and in older releases it draws random numbers. An undisturbed run has
it once, so a resumed run must undo its own.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from phalanx_train.compat import features

_PACKAGE = "torch.distributed.pipelining"


def require_if_used() -> None:
    """Refuse a script that has imported the package, on a torch in which that pass cannot be undone."""
    if _PACKAGE in sys.modules:
        features.PIPELINES.require()


@contextlib.contextmanager
def undoing_shape_inference(save_draws: Callable[[], Any], load_draws: Callable[[Any], None]) -> Iterator[None]:
    """While this lasts, each stage's first such pass leaves its buffers and the random generators as they were."""
    if _PACKAGE not in sys.modules:
        yield
        return
    kind = sys.modules[_PACKAGE].PipelineStage
    prepare = kind._prepare_forward_infra
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def prepare_and_undo(stage: Any, *args: Any, **kwargs: Any) -> Any:
        if stage in seen:
            return prepare(stage, *args, **kwargs)
        seen.add(stage)
        draws, buffers = save_draws(), {name: each.clone() for name, each in stage.submod.named_buffers()}
        result = prepare(stage, *args, **kwargs)
        load_draws(draws)
        for name, each in stage.submod.named_buffers():
            if name in buffers and buffers[name].shape == each.shape and not torch.equal(each, buffers[name]):
                each.data.copy_(buffers[name])  # which the graph that is kept for the backward pass does not notice
        return result

    kind._prepare_forward_infra = prepare_and_undo
    try:
        yield
    finally:
        kind._prepare_forward_infra = prepare

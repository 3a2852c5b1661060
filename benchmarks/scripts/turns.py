"""The model and the clock of the `saving_*.py` scripts, which are run as `saving_NAME.py WIDTH LAYERS STEPS TURN...`.

The pause after each step is one turn, in which the job does nothing, saves as its framework does, or takes a snapshot.
The whole pause is timed, so it does not matter in which of the framework's hooks an adapter works.
"""

import shutil
import sys
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import xxhash
from probe import point
from torch import nn

from phalanx_train.compat.dtensors import local

(WIDTH, LAYERS, STEPS), TURNS = map(int, sys.argv[1:4]), sys.argv[4:]
FOLDER = "saved"  # for the framework's own files
HEADS, TOKENS = 4, 2


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)
        )

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = inputs
        for layer in self.layers:
            hidden = layer(hidden)
        return {"loss": (hidden - inputs).square().mean()}


def samples(count: int) -> torch.Tensor:
    return torch.randn(count, TOKENS, WIDTH)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """This rank's weights, those that the optimizer steps if they are others, and the optimizer's state."""
    stepped = [each for group in optimizer.param_groups for each in group["params"]]
    kept = [each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each)]
    return [local(each).detach() for each in dict.fromkeys([*model.parameters(), *stepped, *kept])]


class Clock:
    """Times the pauses. Before each snapshot it also times plain copies of the state, into memory that is touched."""

    def __init__(self) -> None:
        self._running: tuple[int, str, float, float] | None = None
        self._copies: dict[str, Callable[[], object]] = {}

    def begin(self, step: int, state: Callable[[], Iterable[torch.Tensor]]) -> str:
        """Begin the pause after `step`, and return whose turn it is."""
        point("idle", step=step)
        turn = TURNS[(step - 1) % len(TURNS)]
        if turn == "snapshot":
            if dist.get_rank() == 0:
                shutil.rmtree(FOLDER)  # or the kernel would write it back meanwhile. It fails if nothing was saved
            self._copies = self._copies or _plain_copies(list(state()))
            for what, copy in self._copies.items():
                self._start(step, what)
                copy()
                self.end()
        self._start(step, turn)
        return turn

    def end(self) -> None:
        """End the pause, if one has begun."""
        if self._running:
            (step, what, began, cpu), self._running = self._running, None
            point("timed", step=step, what=what, seconds=time.perf_counter() - began, cpu=time.thread_time() - cpu)

    def _start(self, step: int, what: str) -> None:
        dist.barrier()
        self._running = step, what, time.perf_counter(), time.thread_time()


def _plain_copies(tensors: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    size = sum(each.nbytes for each in tensors)
    point("state", bytes=size, tensors=len(tensors))
    source, target = torch.ones(size // 4), torch.ones(size // 4)
    share = slice(len(source) // dist.get_world_size())  # of what DDP keeps identical
    pairs = [(each.clone(), each) for each in tensors]
    return {
        "one copy_": lambda: target.copy_(source),
        "a copy_ for each tensor": lambda: [into.copy_(each) for into, each in pairs],
        "a digest and a share's copy": lambda: (
            xxhash.xxh3_64(source.numpy().data),
            target[share].copy_(source[share]),
        ),
    }

"""The `torchrun.handlers` entry point. Torch loads it in every process that imports its rendezvous, so it is light."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters


def rrp() -> "Callable[[RendezvousParameters], RendezvousHandler]":
    """The factory of the `rrp` rendezvous backend. It imports the backend only when it is called."""

    def create(parameters: "RendezvousParameters") -> "RendezvousHandler":
        from phalanx_train.engine.rendezvous import create_handler

        return create_handler(parameters)

    return create

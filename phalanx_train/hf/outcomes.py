"""What the finished calls of `train` left behind, so that a script that resumes in a later call can skip them.

The code between two calls runs again at a resume, and may save, merge or copy the model. So each call's final weights
stay in the checkpoint. Weights that DDP keeps identical are kept once, a slice on each rank.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from phalanx_train.compat.dtensors import is_dtensor, local
from phalanx_train.compat.modules import map_leaves
from phalanx_train.shards.gather import ChunkRequest, gather
from phalanx_train.shards.layout import ChunkMetadata
from phalanx_train.shards.tree import FoundTensors, flatten, unflatten
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.attributes import ModuleAttributes
from phalanx_train.worker.contents.holdings import holdings
from phalanx_train.worker.contents.structure import Structure, mismatch
from phalanx_train.worker.contents.tensors import fill
from phalanx_train.worker.contents.tracked import load_into, state_of
from phalanx_train.worker.contents.weights import address
from phalanx_train.worker.restore.reader import CheckpointReader

EARLIER = "earlier_calls"  # the name under which `EarlierCalls` is saved


class EarlierCalls:
    """The object in the `State` that holds the finished calls.

    Attributes:
        progress: each call's `TrainerProgress` as its loop ended.
        outcomes: each call's `Outcome.capture()`.
    """

    def __init__(self) -> None:
        self.progress: list[Mapping[str, Any]] = []
        self.outcomes: list[Mapping[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        """Both lists."""
        return {"progress": self.progress, "outcomes": self.outcomes}

    def load_state_dict(self, saved: object) -> None:
        """Do nothing: the script has come through those calls again, and each has loaded its own part."""


class Outcome:
    """The model and the script's own objects as one call of `train` leaves them. It is made as the call begins."""

    def __init__(self, objects: Mapping[str, Any], wrappers: list[DistributedDataParallel]) -> None:
        self._objects = objects
        holders = holdings(objects)
        self._structure = Structure(objects, holders)
        roots = (each for each in holders.values() if isinstance(each, torch.nn.Module))
        self._attributes = ModuleAttributes(dict.fromkeys(module for root in roots for module in root.modules()))
        whole = (each for each in wrappers if each.process_group.size() == dist.get_world_size())
        self._replicated = [each for ddp in whole if not ddp.parameters_to_ignore for each in ddp.parameters()]

    @torch.no_grad()
    def capture(self) -> dict[str, Any]:
        """A copy in RAM of the objects' state, and of the global generators'."""
        tensors, tree = self._flatten()
        replicated = set(map(address, self._replicated)) - {None}
        slices = {path: _slice(each) for path, each in tensors.items() if _is_sliced(each, replicated)}
        whole = {path: each.detach().to("cpu", copy=True) for path, each in tensors.items() if path not in slices}
        return {"tree": tree, "slices": slices, "tensors": whole, "random": random_state.capture()}

    @torch.no_grad()
    def reinstate(self, saved: CheckpointReader, call: int, device: torch.device) -> None:
        """Load the outcome of a call from the checkpoint. Every rank calls this."""
        kept, outline = (each[EARLIER]["outcomes"][call] for each in (saved.home.held(EARLIER), saved.home.outline()))
        live = self._flatten()[0]
        sharded = {path: each for path, each in outline["tensors"].items() if each.whole.shards is not None}
        for path in sharded.keys() | kept["slices"].keys():
            if path not in live or (path in sharded and live[path].shape != sharded[path].whole.shape):
                raise mismatch(
                    f"call {call + 1} of train() left {path}, which the script lacks or has in another shape"
                )
        requests = {
            each.path: ChunkRequest(ChunkMetadata.held_by(live[path]), local(live[path]))
            for path, each in sharded.items()
        }
        gather(requests, saved.home, saved.others, saved)
        _join_slices(kept["slices"], live, saved, call)
        tensors = {path: live[path] for path in (*sharded, *kept["slices"])}
        for path in kept["tensors"].keys() - sharded.keys():
            tensors[path] = kept["tensors"][path].to(live[path].device if path in live else "cpu", copy=True)
        state = unflatten(kept["tree"], tensors.__getitem__, lambda path, name: live.functions.get((path, name)))
        self._structure.rebuild(state["structure"], device)
        for target, value in self._structure.unlisted(state["structure"], saved.resized):
            if target.shape == value.shape:
                fill(target, value)
        for name, each in self._objects.items():
            load_into(each, state["objects"][name])
        self._structure.set_requires_grad(state["structure"])
        self._attributes.reinstate(state["attributes"], saved.resized)
        if saved.inherits_draws:
            random_state.reinstate(map_leaves(torch.Tensor, torch.clone, kept["random"]))  # torch misreads a view

    def _flatten(self) -> tuple[FoundTensors, bytes]:
        objects = {name: state_of(each) for name, each in self._objects.items()}
        parts = {"structure": self._structure.capture(), "attributes": self._attributes.capture()}
        return flatten({"objects": objects} | parts)


def _is_sliced(tensor: torch.Tensor, replicated: set[Any]) -> bool:
    return not is_dtensor(tensor) and address(tensor) in replicated


def _slice_size(tensor: torch.Tensor, ranks: int) -> int:
    return -(-tensor.numel() // ranks)


def _slice(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of the elements, padded so that all shares have one size."""
    size = _slice_size(tensor, dist.get_world_size())
    own = tensor.detach().reshape(-1)[dist.get_rank() * size :][:size]
    share = torch.zeros(size, dtype=tensor.dtype, device="cpu")
    share[: len(own)] = own
    return share


def _join_slices(
    slices: Mapping[str, torch.Tensor], live: Mapping[str, torch.Tensor], saved: CheckpointReader, call: int
) -> None:
    """Fill the live tensors: by a collective, or after a resize from every saved rank's shard."""
    shards = map(saved.shard, range(saved.stage_size)) if saved.resized and slices else ()
    everyones = [shard.held(EARLIER)[EARLIER]["outcomes"][call]["slices"] for shard in shards]
    for path, own in slices.items():
        target = live[path]
        if (own.dtype, len(own)) != (target.dtype, _slice_size(target, saved.stage_size)):
            raise mismatch(f"call {call + 1} of train() left {path} with another shape or dtype")
        if everyones:
            shares = [each[path] for each in everyones]
        else:
            sent = own.to(target.device).view(torch.uint8)  # not every backend takes every dtype
            shares = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
            dist.all_gather(shares, sent)
        target.copy_(torch.cat(shares).view(own.dtype)[: target.numel()].view(target.shape))

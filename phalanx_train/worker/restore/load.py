"""Loads a checkpoint into the script's objects, in place, whatever the world size that saved it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import map_leaves
from phalanx_train.shards.gather import ChunkRequest, find_mismatch, gather
from phalanx_train.shards.layout import OWN, ChunkMetadata
from phalanx_train.shards.tree import flatten
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import at
from phalanx_train.worker.contents.optimizers import is_zero, zero_share
from phalanx_train.worker.contents.structure import mismatch
from phalanx_train.worker.contents.tensors import fill
from phalanx_train.worker.contents.tracked import TrackedObjects, load_into, state_of
from phalanx_train.worker.restore.reader import CheckpointReader
from phalanx_train.worker.restore.targets import Targets
from phalanx_train.worker.snapshot import mesh_sharing, sharing

_COPIES = 3  # of a parameter's size: its gradient, its place in DDP's buckets, and one for passing results
_LARGEST = 32 << 20  # glibc keeps nothing larger on the heap


@uncollected()
def restore(tracked: TrackedObjects, saved: CheckpointReader) -> int:
    """Load the checkpoint, and return its step. Every rank calls this, and it checks before it changes any value."""
    home, metadata = saved.home, saved.home.layout.tensors
    with room_for_a_step(tracked.optimizers.values()):
        targets = Targets(tracked, home, saved.resized)
    if saved.resized:
        _check_replicas(targets, saved)
    # Before the parameters are filled: an optimizer that steps within backward would move them.
    for wrapper, captured in zip(tracked.wrappers, home.own["ddp"], strict=False):
        wrapper.reinstate(captured)
    # The ranks that saved shares of a tensor can swap them, and need not each read all.
    swapped = set() if saved.resized else {path for path, whole in metadata.items() if whole.group is not None}
    requests = {path: ChunkRequest(ChunkMetadata.held_by(each), local(each)) for path, each in targets.tensors.items()}
    swapped |= set() if saved.resized else mesh_sharing.exchange(home, targets.tensors, requests)
    gather({path: want for path, want in requests.items() if path not in swapped}, home, saved.others, saved)
    with torch.no_grad():
        for group, wrapper in enumerate(() if saved.resized else tracked.wrappers[: len(home.own["ddp"])]):
            sharing.assemble(wrapper, sharing.shares(wrapper, group, metadata), home.views, targets.tensors)

    function = _functions(tracked)
    state = home.state(targets.tensors, function)
    own = state.pop(OWN)
    if record := own.get("structure"):
        with torch.no_grad():
            tracked.structure.rebuild(record, tracked.device)
            for live, value in tracked.structure.unlisted(record, saved.resized):
                if live.shape == value.shape:
                    fill(live, value)
    for keys, each in tracked.members.items() if saved.resized else ():
        if is_zero(each):
            at(state, keys)["state"] = _resplit(keys, zero_share(each), saved, function)
    for engine in tracked.engines if saved.resized else ():
        if engine.is_partitioned:
            read = functools.partial(_held_by, saved, engine.name)
            state[engine.name] = engine.repartition(state[engine.name], read)
    for name, each in tracked.objects.items():
        if not (saved.resized and isinstance(each, DataLoader)):  # its position was in another split of the data
            _load(name, each, state[name])
    for engine in tracked.engines:
        engine.restored()
    if record:  # after the wrappers, which replay a backward pass
        tracked.structure.set_requires_grad(record)
    for name, part in tracked.parts.items():
        if name in own:
            part.reinstate(own[name], saved.resized)
    if saved.inherits_draws:
        random_state.reinstate(own["random"])
    return int(own["step"])


def _functions(tracked: TrackedObjects) -> Callable[[str, str], object]:
    """Finds the function that the script has where the checkpoint had one."""

    @functools.cache
    def held_by(owner: str) -> dict[tuple[str, str], object]:
        return flatten({owner: state_of(tracked.objects[owner])})[0].functions if owner in tracked.objects else {}

    def function(path: str, name: str) -> object:
        functions = held_by(path.partition("/")[0])
        namesakes = {id(each): each for (_, other), each in functions.items() if other == name}
        if (path, name) not in functions and len(namesakes) != 1:
            raise mismatch(f"{path} is the function {name.replace(':', '.')} only in the checkpoint")
        return functions.get((path, name)) or namesakes.popitem()[1]

    return function


def _held_by(saved: CheckpointReader, name: str, rank: int) -> Any:
    return saved.shard(rank).held(name)[name]


def _resplit(
    keys: tuple[Any, ...], share: set[int], saved: CheckpointReader, function: Callable[[str, str], object]
) -> dict[int, Any]:
    """The state of this rank's share of a ZeroRedundancyOptimizer, from the ranks that had it."""
    found: dict[int, Any] = {}
    for shard in itertools.chain([saved.home], map(saved.shard, saved.peers)):
        held = at(shard.state(dict.fromkeys(shard.layout.tensors) | shard.views, function, keys[0]), keys)["state"]
        found |= {index: map_leaves(torch.Tensor, torch.clone, held[index]) for index in share & held.keys()}
        if len(found) == len(share):
            break
    return dict(sorted(found.items()))


def _check_replicas(targets: Targets, saved: CheckpointReader) -> None:
    """Refuse a resize if the weights differ between data-parallel ranks.

    Of weights that the script has split by hand, one part would be loaded as if it were all.
    """
    if found := find_mismatch(targets.parameters, saved.home, saved.peers[::-1], saved, saved.stage_size):
        raise mismatch(
            f"{found[0]} differs between data-parallel ranks, so it loads only at the world size that "
            "saved it. If the ranks are pipeline stages or TP groups, give --pp or --tp"
        )


def _load(name: str, target: Any, state: Any) -> None:
    try:
        load_into(target, state)
    except (ValueError, LookupError, TypeError, AssertionError, RuntimeError) as error:
        # Other RuntimeErrors may be a dead peer's or a full GPU's, which a restart can mend.
        if isinstance(error, RuntimeError) and "in loading state_dict" not in str(error):
            raise
        raise mismatch(f"{name} refused it ({type(error).__name__}: {' '.join(str(error).split())})") from None


@contextlib.contextmanager
def room_for_a_step(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """Reserve heap for a step's temporaries, so that a restored worker trains as fast as an undisturbed one.

    A first step allocates the optimizer's state last, above what each step frees. A restore would allocate it first.
    Then all that a step frees lies at the top of the heap, which glibc gives back to the kernel and faults in again
    at the next step. What is allocated in this context lies above the reserved room, which is never touched and so
    takes only addresses.
    """
    parameters = (
        local(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
    )
    sizes = [each.nbytes for each in parameters if each.is_cpu and each.layout is torch.strided]
    room = [torch.UntypedStorage(size, device="cpu") for size in sizes * _COPIES if size <= _LARGEST]
    yield
    room.clear()

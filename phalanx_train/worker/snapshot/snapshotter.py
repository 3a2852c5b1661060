"""Copies a rank's state into a buffer that its agent owns."""

import contextlib
import functools
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from phalanx_train.compat.ddp import Wrapper
from phalanx_train.compat.dtensors import ReplicaGroup, local
from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.ipc.link import (
    PP_VARIABLE,
    TP_VARIABLE,
    AgentLink,
    CheckRoom,
    Diverged,
    Dropped,
    Granted,
    Reserve,
    Written,
)
from phalanx_train.shards.layout import ChunkMetadata, Grid, ShardLayout, TensorMetadata
from phalanx_train.shards.tree import flatten
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.contents import weights
from phalanx_train.worker.snapshot import mesh_sharing, sharing
from phalanx_train.worker.snapshot.copier import CopyOutcome, copier_for

log = logging.getLogger(__name__)

_PAGE = 4096
_INLINE_BYTES = 4 << 20  # the weights of a larger shard are tested in a thread, while training goes on
_TIMEOUT, _URGENT_TIMEOUT = 10.0, 600.0  # seconds to wait for the other ranks of a DDP group, or replicas


class Contents(Protocol):
    """What a rank's snapshots are taken of."""

    @property
    def device(self) -> torch.device:
        """The device that the rank trains on."""

    @property
    def held(self) -> list[Any]:
        """The modules and optimizers behind the state, which tell its weights from its other tensors."""

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Those whose next step waits for a copy from a GPU, so that the copy may overlap with training."""

    @property
    def wrappers(self) -> list[Wrapper]:
        """The DDP modules, whose replicated tensors are stored once."""

    def capture(self, step: int) -> dict[str, Any]:
        """The state, as nested containers that share the script's tensors."""


class Captured(NamedTuple):
    """A rank's state at one moment. The tensors are the script's own, and not yet copied."""

    step: int
    tensors: dict[str, torch.Tensor]
    tree: bytes
    seconds: float  # that capturing took


@dataclass
class _MappedSlot:
    memory: memoryview
    views: dict[str, torch.Tensor]


class Snapshotter:
    """Takes a rank's snapshots. It keeps the layout and its views between them, so that each is little but copies."""

    def __init__(self, tracked: Contents, link: AgentLink, on_cost: Callable[[], None]) -> None:
        """`on_cost` is called when a snapshot's `cost` is known, before the agent hears of that snapshot."""
        self.last_step = 0
        self.declined = False  # the job is stopping, and has taken no snapshot of `last_step`
        self._tracked = tracked
        self._link = link
        self._on_cost = on_cost
        device = tracked.device
        self.on_cpu = device.type == "cpu"
        self._copier = copier_for(device, tracked.optimizers.values())
        self._comparisons = {
            group: sharing.ReplicaComparison(wrapper, str(group))
            for group, wrapper in enumerate(tracked.wrappers)
            if wrapper.group.size() > 1
        }
        self._meshes = mesh_sharing.MeshSharing()
        self._was_late = False
        self._put_off = 0  # the last step whose snapshot was left for the next
        self._signature: list[object] = []
        self._layout = ShardLayout({}, {}, 0)
        self._shares: dict[str, ChunkMetadata] = {}  # of the tensors that are stored once: where in this rank's own
        self._weights: list[str] = []  # the paths of those that must be finite
        self._mappings: dict[int, _MappedSlot] = {}
        self._tester: threading.Thread | None = None
        self._blocked = self._tested = 0.0
        self.exempt_infinities()

    @property
    def cost(self) -> float:
        """The seconds that the last snapshot took from training, less those that only an epoch's first few take."""
        return self._blocked + self._copier.cost + (self._tested if self.on_cpu else 0)

    @property
    def is_copying(self) -> bool:
        """Whether the last snapshot is still on its way from the GPU."""
        return self._copier.is_busy

    def exempt_infinities(self, ids: set[int] | None = None) -> None:
        """Exempt weights from the test for divergence, since they are meant to be infinite, as a mask is.

        Without `ids`, it takes those that are not finite now.
        """
        self._exempt = weights.not_finite(weights.weights_of(self._tracked.held)) if ids is None else ids

    @uncollected()
    @torch.no_grad()
    def capture(self, step: int, lasting: bool = False) -> Captured:
        """The state at `step`, not yet copied.

        A `lasting` one stays true while a batch is fetched, which may write to any tensor but the trained ones.
        """
        if step <= self.last_step:
            raise StateError(f"state.step went back to {step}, after a snapshot of step {self.last_step}")
        self.join()
        started = time.perf_counter()
        tensors, tree = flatten(self._tracked.capture(step))
        if lasting:
            trained = weights.trained_addresses(self._tracked.held)
            tensors.update(
                {path: each.clone() for path, each in tensors.items() if weights.address(each) not in trained}
            )
        return Captured(step, tensors, tree, time.perf_counter() - started)

    @uncollected()
    def dry_run(self, step: int) -> None:
        """Lay out a snapshot without taking it, to raise now what a real one would raise much later."""
        captured = self.capture(step)
        kinds = ((group, kind) for group in self._comparisons for kind in self._candidates(group, captured.tensors))
        self._fit(
            captured, {path: group for group, kind in kinds for path in kind}, self._meshes.candidates(captured.tensors)
        )
        self._link.ask(CheckRoom(self._layout.size), Granted)

    @uncollected()
    @torch.no_grad()
    def write(self, captured: Captured, urgent: bool, final: bool, waits_long: bool = True, last: bool = False) -> bool:
        """Copy the state into a buffer of the agent's, and return True.

        Returns False if the snapshot is left for the next step, as it then is on every rank of its DDP groups. An
        `urgent` one is never left, and with `waits_long` it gives those ranks a long timeout. A `final` one is sealed
        only if the workers succeed. Neither is ever dropped as torn, nor is one that may be the run's `last`.
        """
        step, tensors = captured.step, captured.tensors
        timeout = _URGENT_TIMEOUT if urgent and waits_long else _TIMEOUT
        if (shared := self._compare(captured, urgent, timeout)) is None:
            self._put_off = step
            return False
        replicas = self._compare_replicas(captured, timeout, may_drop=not (urgent or final or last))
        sources, layout = self._fit(captured, shared, replicas.shared), self._layout
        granted, fds = self._link.ask(Reserve(step, layout.size), Granted)
        self.last_step, self.declined = step, not fds
        if fds and replicas.drops:
            os.close(fds[0])
            self._hand_over(step, {}, final, CopyOutcome.UNCOMPARED)
        elif fds:
            mapping = self._map(granted.serial, fds[0])
            started = time.perf_counter()
            layout.write_frame(mapping.memory, captured.tree)
            sources |= {path: share.within(sources[path]) for path, share in self._shares.items()}
            copies = {path: (view, sources[path]) for path, view in mapping.views.items()}
            copied = {path: mapping.views[path] for path in self._weights}
            self._blocked += time.perf_counter() - started
            then = functools.partial(self._hand_over, step, copied, final)
            self._copier.copy(copies, tensors, then, urgent or final or last)
        return True

    def join(self) -> None:
        """Wait until the agent has been told of the last snapshot."""
        self._copier.join()
        if self._tester:
            self._tester.join()

    def _candidates(self, group: int, tensors: dict[str, torch.Tensor]) -> list[list[str]]:
        wrapper = self._tracked.wrappers[group]
        optimizers = [each for each in self._tracked.held if isinstance(each, torch.optim.Optimizer)]
        return [] if wrapper.has_uneven_inputs else sharing.candidates(wrapper, optimizers, tensors)

    def _compare(self, captured: Captured, urgent: bool, timeout: float) -> dict[str, int] | None:
        """The group of each tensor that is the same on all of that group's ranks; None to put the snapshot off."""
        shared: dict[str, int] = {}
        late, self._blocked = False, captured.seconds
        if self._comparisons:
            self._copier.catch_up()  # a digest would wait for the step's own kernels, which are no cost of ours
        for group, comparison in self._comparisons.items():
            started = time.perf_counter()
            if kinds := self._candidates(group, captured.tensors):
                digests = [sharing.digest({path: captured.tensors[path] for path in kind}) for kind in kinds]
                self._blocked += time.perf_counter() - started
                # Of the wait, only CPU time counts: the next step's first collective would have had the rest instead.
                started = time.thread_time()
                same = comparison.run(captured.step, digests, timeout, again=captured.step == self._put_off)
                self._blocked += time.thread_time() - started
                late |= same is None
                shared |= {
                    path: group for kind, agreed in zip(kinds, same or (), strict=False) if agreed for path in kind
                }
        # A rank that is late once is evaluating or saving. One that is late again is idle, so each stores all it has.
        was_late, self._was_late = self._was_late, late
        return None if late and not (urgent or was_late) else shared

    def _compare_replicas(self, captured: Captured, timeout: float, may_drop: bool) -> mesh_sharing.Comparison:
        if candidates := self._meshes.candidates(captured.tensors):
            self._copier.catch_up()
        found = self._meshes.compare(captured.step, captured.tensors, candidates, timeout, may_drop)
        self._blocked += found.seconds
        return found

    def _fit(
        self, captured: Captured, shared: dict[str, int], replicated: dict[str, ReplicaGroup]
    ) -> dict[str, torch.Tensor]:
        """Make sure that the layout fits, and return what this rank has of each tensor."""
        sources = {path: local(tensor) for path, tensor in captured.tensors.items()}
        signature: list[object] = [
            shared,
            replicated,
            [(path, source.dtype, source.shape) for path, source in sources.items()],
        ]
        if signature != self._signature or len(captured.tree) > self._layout.tree_room:
            self._layout, self._signature = self._lay_out(captured, shared, replicated), signature
            pieces = self._layout.pieces
            self._shares = {
                path: pieces[path].relative_to(ChunkMetadata.held_by(captured.tensors[path]))
                for path in pieces.keys() & {*shared, *replicated}
            }
            self._mappings.clear()
            trained = (each for each in weights.weights_of(self._tracked.held) if id(each) not in self._exempt)
            addresses = set(map(weights.address, trained)) - {None}
            self._weights = [path for path in self._layout.pieces if weights.address(sources[path]) in addresses]
        return sources

    def _lay_out(self, captured: Captured, shared: dict[str, int], replicated: dict[str, ReplicaGroup]) -> ShardLayout:
        wrappers = self._tracked.wrappers
        metadata, pieces = {}, {}
        for path, tensor in captured.tensors.items():
            if (group := shared.get(path)) is not None:
                metadata[path] = TensorMetadata.of(path, tensor, group, wrappers[group].team)
            else:
                metadata[path], pieces[path] = TensorMetadata.of(path, tensor), ChunkMetadata.held_by(tensor)
        pieces = mesh_sharing.own_pieces(replicated, metadata, pieces)
        for group, wrapper in enumerate(wrappers):
            pieces |= sharing.shares(wrapper, group, metadata)[wrapper.group.rank()]
        # Room to grow, since another size means other buffers.
        return ShardLayout(metadata, pieces, (len(captured.tree) * 5 // 4 // _PAGE + 1) * _PAGE, current_grid())

    def _hand_over(self, step: int, copied: dict[str, torch.Tensor], final: bool, outcome: CopyOutcome) -> None:
        def test_and_tell() -> None:
            started = time.thread_time()
            path = weights.first_not_finite(copied)
            self._tested = time.thread_time() - started
            problem = f"the weights are no longer finite at step {step}: {(path or '')[:200]} has a NaN or an infinity"
            self._on_cost()
            with contextlib.suppress(StaleEpochError):
                self._link.tell(Written(final) if path is None else Diverged(problem))

        if outcome is not CopyOutcome.WHOLE:
            remedy = "; training waits for later snapshots, which cannot be torn" if outcome is CopyOutcome.TORN else ""
            # NCCL tells of an abort itself, and a group that the script has destroyed at its end looks the same.
            level = logging.INFO if outcome is CopyOutcome.ABORTED else logging.WARNING
            log.log(level, "phalanx: step %d is not saved, since %s%s", step, outcome.value, remedy)
            self._on_cost()
            with contextlib.suppress(StaleEpochError):
                self._link.tell(Dropped())
        elif not copied or self._layout.size <= _INLINE_BYTES:
            test_and_tell()
        else:
            self._tester = threading.Thread(target=test_and_tell, daemon=False)
            self._tester.start()

    def _map(self, serial: int, fd: int) -> _MappedSlot:
        try:
            if serial not in self._mappings:
                if len(self._mappings) >= SLOTS_PER_RANK:
                    del self._mappings[next(iter(self._mappings))]
                mapped = mmap.mmap(fd, self._layout.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                mapped.madvise(mmap.MADV_DONTFORK)  # or a loader's worker would keep it alive
                self._mappings[serial] = _MappedSlot(memoryview(mapped), self._layout.views(memoryview(mapped)))
                self._copier.prepare(self._mappings[serial], memoryview(mapped))
        finally:
            os.close(fd)
        self._mappings[serial] = self._mappings.pop(serial)  # so that the one longest unused is the first to go
        return self._mappings[serial]


def current_grid() -> Grid:
    """The degrees of tensor and pipeline parallelism that this worker was launched with."""
    return Grid(*(int(os.environ.get(variable, 1)) for variable in (TP_VARIABLE, PP_VARIABLE)))

"""Copies a rank's state into a buffer that its agent owns."""

import itertools
import mmap
import os
import time
from dataclasses import dataclass

import torch

from phalanx_train.checkpoint.dtensors import local
from phalanx_train.checkpoint.shard import Layout, Piece, Whole
from phalanx_train.checkpoint.tree import flatten
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK
from phalanx_train.errors import StateError
from phalanx_train.worker import sharing
from phalanx_train.worker.borrowed import current_grid
from phalanx_train.worker.contents import Contents
from phalanx_train.worker.copier import Copier, CudaCopier
from phalanx_train.worker.link import AgentLink, Fatal, Granted, Reserve, Weigh, Written

_PAGE = 4096


@dataclass
class _Mapping:
    memory: memoryview
    views: dict[str, torch.Tensor]


class Snapshotter:
    """Keeps the layout and its views from one snapshot to the next, so that a snapshot is little but copies."""

    def __init__(self, contents: Contents, link: AgentLink) -> None:
        self.last_step = 0
        self.declined = False  # the job is stopping, and has taken no snapshot of `last_step`
        self._contents = contents
        self._link = link
        device = contents.device
        self.copier = (
            CudaCopier(device, contents.optimizers.values(), lambda why: link.tell(Fatal(why)))
            if device.type == "cuda"
            else Copier()
        )
        self._shared: dict[str, tuple[int, torch.Size]] | None = None  # by path: the group, and the shape confirmed
        self._signature: list[object] = []
        self._layout = Layout({}, {}, 0)
        self._mappings: dict[int, _Mapping] = {}
        self._count = itertools.count()

    @torch.no_grad()
    def rehearse(self, step: int) -> None:
        """Raise now what a snapshot would raise much later."""
        self._fit(*flatten(self._contents.capture(step)))
        self._link.ask(Weigh(self._layout.size), Granted)

    @torch.no_grad()
    def snapshot(self, step: int) -> float:
        """Returns the seconds that it took, less those that only an epoch's first few snapshots take."""
        started, setup = time.perf_counter(), 0.0
        if step <= self.last_step:
            raise StateError(f"state.step went back to {step}, after a snapshot of step {self.last_step}")
        self.copier.join()
        tensors, tree = flatten(self._contents.capture(step))
        captured = time.perf_counter()
        sources, layout = self._fit(tensors, tree), self._layout
        granted, fds = self._link.ask(Reserve(step, layout.size), Granted)
        self.last_step = step
        if fds:
            mapping = self._map(granted.serial, fds[0])
            if (taken := next(self._count)) < SLOTS_PER_RANK:
                setup = time.perf_counter() - (captured if taken else started)
            layout.write_frame(mapping.memory, tree)
            copies = {path: (view, layout.pieces[path].within(sources[path])) for path, view in mapping.views.items()}
            self.copier.copy(copies, tensors, then=lambda: self._link.tell(Written()))
        self.declined = not fds
        return time.perf_counter() - started - setup

    def _fit(self, tensors: dict[str, torch.Tensor], tree: bytes) -> dict[str, torch.Tensor]:
        """Make sure that the layout fits, and return what this rank has of each tensor."""
        sources = {path: local(tensor) for path, tensor in tensors.items()}
        signature: list[object] = [(path, source.dtype, source.size()) for path, source in sources.items()]
        if signature != self._signature or len(tree) > self._layout.tree_room:
            self._layout, self._signature = self._lay_out(tensors, len(tree)), signature
            self._mappings.clear()
        return sources

    def _lay_out(self, tensors: dict[str, torch.Tensor], tree_size: int) -> Layout:
        contents = self._contents
        for path, tensor in tensors.items():
            Whole.of(path, tensor)  # before any collective, which the other ranks would wait in
        if self._shared is None:  # the epoch's first snapshot. Whatever appears later is stored for each rank
            self._shared = {
                path: (group, tensors[path].shape)
                for group, wrapper in enumerate(contents.wrappers)
                for path in sharing.confirm(wrapper, contents.optimizers.values(), tensors)
            }
        wholes, pieces = {}, {}
        for path, tensor in tensors.items():
            group, shape = self._shared.get(path, (None, None))
            if group is not None and tensor.shape == shape:
                wholes[path] = Whole.of(path, tensor, group, contents.wrappers[group].team)
            else:
                wholes[path], pieces[path] = Whole.of(path, tensor), Piece.held_by(tensor)
        for group, wrapper in enumerate(contents.wrappers):
            pieces |= sharing.shares(wrapper, group, wholes)[wrapper.group.rank()]
        # Room to grow, since another size means other buffers.
        return Layout(wholes, pieces, (tree_size * 5 // 4 // _PAGE + 1) * _PAGE, current_grid())

    def _map(self, serial: int, fd: int) -> _Mapping:
        try:
            if serial not in self._mappings:
                if len(self._mappings) >= SLOTS_PER_RANK:
                    del self._mappings[next(iter(self._mappings))]
                mapped = mmap.mmap(fd, self._layout.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                mapped.madvise(mmap.MADV_DONTFORK)  # or a loader's worker would keep it alive
                self._mappings[serial] = _Mapping(memoryview(mapped), self._layout.views(memoryview(mapped)))
                self.copier.prepare(self._mappings[serial], memoryview(mapped))
        finally:
            os.close(fd)
        self._mappings[serial] = self._mappings.pop(serial)  # so that the one longest unused is the first to go
        return self._mappings[serial]

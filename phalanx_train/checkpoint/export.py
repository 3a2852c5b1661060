"""Turns one module of a cold checkpoint into an ordinary safetensors file. It needs the memory of two shards."""

import functools
import json
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from phalanx_train.checkpoint.cold.store import ColdCheckpoint
from phalanx_train.errors import StateError, UsageError
from phalanx_train.shards.gather import ChunkRequest, SavedTensor, Shard, find_mismatch, gather, same
from phalanx_train.shards.kinds import TENSOR_KINDS, Parts
from phalanx_train.shards.layout import ChunkMetadata, ShardLayout, TensorMetadata, arrange, view_as

# What torch.compile and activation checkpointing add to the names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class Exporter:
    """Joins one module's tensors from the shards of some ranks."""

    def __init__(self, checkpoint: ColdCheckpoint, ranks: Sequence[int], name: str | None) -> None:
        """`name` is the module's in `State`, and may be left out if there is only one."""
        self._checkpoint = checkpoint
        self._latest: dict[int, Shard] = {}
        self.layout = functools.cache(self._layout)
        about = self.shard(ranks[0]).own["modules"]
        modules = list(about)
        if (name := name or (modules[0] if len(modules) == 1 else None)) not in modules:
            raise UsageError(
                f"--module must name one of the modules in {checkpoint}: {', '.join(modules) or 'it has none'}"
            )
        self._name = str(name)
        self._config: str | None = about[name]["config"]
        stages = defaultdict(list)  # ranks that hold other layers are another stage, whether or not --pp said so
        for rank in ranks:
            layout = self.layout(rank)
            paths = frozenset(path for path in layout.tensors if path.startswith(f"{name}/"))
            stages[rank * layout.grid.pp // len(checkpoint.manifest.shards), paths].append(rank)
        self._stages = list(stages.values())

    def shard(self, rank: int) -> Shard:
        """One rank's shard. The latest is cached, since each step of an export begins with a stage's first."""
        if rank not in self._latest:
            self._latest.clear()  # before the next one takes its memory
            buffer = self._checkpoint.shard(rank)
            self._latest[rank] = Shard(buffer.fd)
        return self._latest[rank]

    def config(self) -> str | None:
        """A Hugging Face model's config.json, with the dtype that the weights now have."""
        if self._config is None:
            return None
        wholes = (
            whole
            for path, whole in self.layout(self._stages[0][0]).tensors.items()
            if path.startswith(f"{self._name}/")
        )
        dtypes = [
            str(whole.torch_dtype).removeprefix("torch.") for whole in wholes if whole.torch_dtype.is_floating_point
        ]
        return json.dumps(json.loads(self._config) | ({"dtype": dtypes[0]} if dtypes else {}), indent=2) + "\n"

    def write(self, target: Path) -> int:
        """Write the file, and return the number of its tensors. It appears whole, or not at all."""
        stages = [self._keys(self.shard(ranks[0])) for ranks in self._stages]
        wholes = {key: saved.whole for keys in reversed(stages) for key, saved in keys.items()}
        header, spans = arrange({key: (whole.dtype, whole.shape) for key, whole in wholes.items()}, {"format": "pt"})
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with open(draft, "xb+") as file:
                file.write(header)
                file.flush()
                os.posix_fallocate(file.fileno(), 0, max((span.stop for span in spans.values()), default=len(header)))
                memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
                views = {
                    key: view_as(memory[spans[key].start :], whole.torch_dtype, whole.shape)
                    for key, whole in wholes.items()
                }
                for index, ranks in enumerate(self._stages):
                    self._fill(ranks, stages[index], views, {key for keys in stages[:index] for key in keys})
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return len(wholes)

    def _fill(
        self, ranks: list[int], keys: Mapping[str, SavedTensor], views: Mapping[str, torch.Tensor], written: set[str]
    ) -> None:
        home = self.shard(ranks[0])
        buffers = {self._plain(home, key) for key in self._about(home)["buffers"]}
        weights = [saved.path for key, saved in keys.items() if key not in buffers]
        if found := find_mismatch(weights, home, ranks[:0:-1], self, len(ranks)):
            raise StateError(f"{found[0]} differs between ranks {ranks[0]} and {found[1]}; choose one with --ranks")
        wants: dict[str, ChunkRequest] = {}
        for key, (path, whole) in keys.items():
            wants.setdefault(
                path, ChunkRequest(ChunkMetadata.of(whole), _scratch(whole) if key in written else views[key])
            )
        gather(wants, home, ranks[1:], self)
        for key, (path, _) in keys.items():
            if key not in written:
                views[key].copy_(wants[path].into)  # a tied weight is written under each of its names
            elif not same(views[key], wants[path].into):
                raise StateError(f"two pipeline stages have different tensors named {key}; choose one with --ranks")

    def _keys(self, shard: Shard) -> dict[str, SavedTensor]:
        state = shard.outline().get(self._name, {})
        return {self._plain(shard, key): saved for name, value in state.items() for key, saved in _saved(name, value)}

    def _plain(self, shard: Shard, key: str) -> str:
        for prefix in sorted(self._about(shard)["wrappers"], key=len, reverse=True):
            if key.startswith(f"{prefix}module."):
                key = prefix + key.removeprefix(f"{prefix}module.")
        return _WRAPPERS.sub("", key)

    def _about(self, shard: Shard) -> Any:
        return shard.own["modules"].get(self._name, {"wrappers": [], "buffers": []})

    def _layout(self, rank: int) -> ShardLayout:
        try:
            return ShardLayout.describe(memoryview(self._checkpoint.header(rank)))
        except StateError:
            return self.shard(rank).layout


def _saved(key: str, value: object) -> Iterator[tuple[str, SavedTensor]]:
    """A tensor that safetensors has no form for is written as its parts: `weight.codes`, `weight.scale`."""
    if isinstance(value, SavedTensor):
        yield key, value
    elif isinstance(value, Parts) and value.kind in TENSOR_KINDS:
        for name, part in value.items():
            yield from _saved(f"{key}.{name}", part)


def _scratch(whole: TensorMetadata) -> torch.Tensor:
    return torch.empty(whole.shape, dtype=whole.torch_dtype)

"""Remembers the tensors and arrays of a script's set-up, and puts them back in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from phalanx_train.compat import linux, reentry
from phalanx_train.compat.modules import version_of

MAX_COPIED = 16 << 20  # bytes of one tensor or array that is no module's or optimizer's. A larger one is data
_TORCHS = b"/dev/shm/torch_"  # the files behind `share_memory_`, which each process makes anew
_SAMPLES, _SAMPLE_BYTES = 4096, 4096  # of which the checksum of data is taken


class CannotPutBackError(Exception):
    """Its message says why a worker cannot enter its function again as a new process would."""


@dataclass
class _Memory:
    storage: torch.UntypedStorage
    size: int
    name: str
    is_copied: bool = False
    copy: torch.Tensor | None = None


class Tensors:
    """Copies of the weights, and of what is small. Data has a checksum in place of a copy.

    A copy is in the host's memory and of a whole storage, so views and tied weights stay what they are.
    """

    def __init__(self, room: int, watch: Callable[[str, Callable[[], object]], None]) -> None:
        """`watch` is given each variable with data that gets no copy, and a function that takes its checksum."""
        self.shares_memory = False
        self._room = room
        self._watch = watch
        self._shared = linux.shared_mappings()
        self._memories: dict[int, _Memory] = {}
        self._undo: list[Callable[[], object]] = []

    def keep(self, name: str, tensor: torch.Tensor, is_trained: bool) -> list[object]:
        """Note a tensor that the variable `name` leads to, and return what it holds."""
        held, undo = reentry.keep_tensor(tensor)
        self._undo.append(undo)
        if (storage := reentry.storage_of(tensor)) is not None and storage.nbytes():
            if tensor.is_cpu and self._is_a_files(storage.data_ptr()):
                self._watch_array(name, _bytes(storage).numpy())
                return held
            memory = self._memories.setdefault(id(storage), _Memory(storage, storage.nbytes(), name))
            memory.is_copied |= is_trained or tensor.requires_grad or memory.size <= MAX_COPIED
            is_data = not memory.is_copied
        else:
            is_data = tensor.layout is not torch.strided or tensor.is_nested
        if is_data and not tensor.is_inference():
            self._watch(name, lambda: version_of(tensor))
        return held

    def keep_array(self, name: str, array: np.ndarray[Any, Any]) -> None:
        """Note an array."""
        if not array.flags.writeable:
            return
        if not self._is_a_files(array.ctypes.data) and array.nbytes <= MAX_COPIED:
            self._spend(array.nbytes)
            copy = array.copy()
            self._undo.append(lambda: np.copyto(array, copy))
        else:
            self._watch_array(name, array)

    def copy(self) -> None:
        """Make the copies, once all tensors are noted."""
        self._spend(sum(memory.size for memory in self._memories.values() if memory.is_copied))
        for memory in self._memories.values():
            if memory.is_copied:
                memory.copy = _bytes(memory.storage).to("cpu", copy=True)
            else:
                self._watch(memory.name, lambda memory=memory: _sampled(memory.storage))  # type: ignore[misc]

    def put_back(self) -> None:
        """Give each tensor its memory and values again."""
        for memory in self._memories.values():
            if (copy := memory.copy) is not None:
                if (storage := memory.storage).nbytes() != memory.size:  # sharding frees a storage so
                    storage.resize_(memory.size)
                # Frozen weights may map a file, or be shared with a fork. A write would take memory of their own.
                if storage.device.type != "cpu" or linux.differs(storage.data_ptr(), copy.data_ptr(), memory.size):
                    _bytes(storage).copy_(copy)
        for undo in self._undo:
            undo()

    def _watch_array(self, name: str, array: np.ndarray[Any, Any]) -> None:
        self._watch(name, lambda: _checksum(array.flat[:: max(array.size // _SAMPLES**2 * 256, 1)]))

    def _is_a_files(self, address: int) -> bool:
        """Whether writes there go to a file, which a new process may keep or make anew. Notes any shared memory."""
        name = next((name for span, name in self._shared.items() if address in span), None)
        self.shares_memory |= name is not None
        return bool(name and name.startswith(b"/") and not (name.endswith(b"(deleted)") or name.startswith(_TORCHS)))

    def _spend(self, size: int) -> None:
        if size > self._room:
            raise CannotPutBackError(f"there is no memory for a copy of its set-up's tensors ({size >> 20} MiB)")
        self._room -= size


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _sampled(storage: torch.UntypedStorage) -> int:
    whole = _bytes(storage)
    if len(whole) < _SAMPLES * _SAMPLE_BYTES:
        return len(whole)  # it has been freed
    return _checksum(whole.unfold(0, _SAMPLE_BYTES, len(whole) // _SAMPLES).cpu().numpy())


def _checksum(values: np.ndarray[Any, Any]) -> int:
    return xxhash.xxh3_64_intdigest(values.tobytes())

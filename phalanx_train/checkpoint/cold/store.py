"""The cold format, which docs/state.md describes: a folder of shards for each checkpoint, and its manifest last."""

import re
from collections.abc import Callable, Collection
from itertools import islice
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Struct

from phalanx_train.checkpoint.cold.backend import Folder, StorageBackend, open_backend
from phalanx_train.checkpoint.cold.launch import Launch, Listing, folder_name, history, prefix_of, step_of
from phalanx_train.checkpoint.cold.registry import Registry
from phalanx_train.errors import PhalanxError, UsageError
from phalanx_train.shards.buffer import MAX_HEADER_BYTES, MAX_SHARD_BYTES, Buffer

FORMAT = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20

_SHARD = re.compile(r"rank-([0-9]{5,8})-([0-9a-f]{16})\.safetensors")


class DamagedError(PhalanxError):
    """A cold checkpoint that cannot be loaded, where an older one might."""


class ShardEntry(Struct, frozen=True):
    """A manifest's entry for one shard. The file's name follows from it, so a manifest cannot point elsewhere."""

    size: Annotated[int, Meta(gt=8, le=MAX_SHARD_BYTES)]
    xxh3: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class _Version(Struct, frozen=True):
    phalanx_format: int


class Manifest(_Version, frozen=True):
    """A checkpoint's `manifest.json`. It is written last, so it marks the checkpoint as finished."""

    step: Annotated[int, Meta(gt=0)]
    shards: Annotated[tuple[ShardEntry, ...], Meta(min_length=1)]  # by rank


def open_cold_dir(location: str) -> StorageBackend:
    """The backend for `--cold-dir`. Refuses the folder of a single checkpoint."""
    backend = open_backend(location)
    is_copy = isinstance(backend, Folder) and any(backend.root.glob("rank-*.safetensors"))
    if is_copy or step_of(str(backend).rpartition("/")[2]) is not None:
        raise UsageError(
            f"--cold-dir {backend} is one checkpoint; give a folder that holds it, under its step-... name"
        )
    return backend


def _file_name(rank: int, checksum: str) -> str:
    return f"rank-{rank:05}-{checksum}.safetensors"


class ColdCheckpoint:
    """One checkpoint that has a manifest, and every file that it lists."""

    def __init__(self, backend: StorageBackend, folder: str) -> None:
        self.folder = folder
        self._backend = backend
        sizes = backend.sizes(folder)
        self.manifest = self._read_manifest(sizes.get(MANIFEST))
        if step_of(folder) not in (None, self.manifest.step):
            raise DamagedError(f"{self}/{MANIFEST} is that of step {self.manifest.step}")
        for rank, entry in enumerate(self.manifest.shards):
            if (size := sizes.get(self._file(rank))) != entry.size:
                problem = "is missing" if size is None else f"has {size} bytes, not {entry.size}"
                raise DamagedError(f"{self}/{self._file(rank)} {problem}")

    def __str__(self) -> str:
        return f"{self._backend}/{self.folder}"

    def shard(self, rank: int) -> Buffer:
        """Read one rank's shard. Raises `DamagedError` if it does not match its checksum."""
        entry = self.manifest.shards[rank]
        buffer = Buffer(entry.size)
        self._backend.read(self.folder, self._file(rank), buffer.view)
        digest = xxhash.xxh3_64()
        digest.update(buffer.view)  # in xxhash 3, only this call releases the GIL
        if digest.hexdigest() != entry.xxh3:
            raise self.corruption(rank)
        return buffer

    def read(self, rank: int, offset: int, into: memoryview) -> None:
        """Fill `into` with a part of one rank's shard. It is unchecked."""
        self._backend.read(self.folder, self._file(rank), into, offset)

    def corruption(self, rank: int) -> DamagedError:
        """The error for a shard that does not match its checksum."""
        return DamagedError(f"{self}/{self._file(rank)} is corrupt: it does not match its checksum")

    def header(self, rank: int) -> bytes:
        """Read a shard's header. It is unchecked, so it is good only for choosing which shards to read."""
        length = int.from_bytes(self._beginning(self._file(rank), 8), "little")
        return self._beginning(self._file(rank), min(8 + length, MAX_HEADER_BYTES, self.manifest.shards[rank].size))

    def _file(self, rank: int) -> str:
        return _file_name(rank, self.manifest.shards[rank].xxh3)

    def _beginning(self, file: str, size: int) -> bytes:
        data = bytearray(size)
        self._backend.read(self.folder, file, memoryview(data))
        return bytes(data)

    def _read_manifest(self, size: int | None) -> Manifest:
        if size is None:
            raise HalfWrittenError(f"{self} is half written: it has no {MANIFEST}")
        if size > MAX_MANIFEST_BYTES:
            raise DamagedError(f"{self}/{MANIFEST} has {size} bytes; the limit is {MAX_MANIFEST_BYTES}")
        try:
            text = self._beginning(MANIFEST, size)
            if (found := msgspec.json.decode(text, type=_Version).phalanx_format) > FORMAT:
                raise PhalanxError(f"{self} has format {found}, and this Phalanx reads up to {FORMAT}; upgrade it")
            return msgspec.json.decode(text, type=Manifest)
        except FileNotFoundError:  # pruned since it was listed
            return self._read_manifest(None)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DamagedError(f"{self}/{MANIFEST} is not a Phalanx manifest ({error})") from None


class HalfWrittenError(DamagedError):
    """A checkpoint without a manifest: its writers died, or are still at work."""


class ColdStore:
    """The checkpoints in one cold folder.

    Writers need not know of each other: each shard is whole or absent, and the last writer sees them all. Calls fail
    with OSError, which a retry may mend. `put`, `finish`, `discard` and `prune` raise `SupersededError` once another
    job has taken the folder over, which is final.
    """

    def __init__(self, backend: StorageBackend) -> None:
        self.backend = backend
        self.registry = Registry(backend)
        self.launch: Launch | None = None  # this job's, once it owns the folder

    def folder_of(self, epoch: int, step: int) -> str:
        """The folder for a step. Its tag tells this launch's and this epoch's step from any other's."""
        return folder_name(step, self._owned().prefix, epoch)

    def listing(self) -> Listing:
        """The checkpoints, sorted into finished, half-written and damaged ones."""
        finished = {folder: self.is_finished(folder) for folder in self.folders()}
        whole = [folder for folder in finished if finished[folder]]
        damaged = {folder for folder in whole if not self._opens(folder)}
        return Listing(whole, [folder for folder in finished if not finished[folder]], damaged)

    def folders(self) -> list[str]:
        """The checkpoints' folders, newest first. Folders of other names are not ours, and are never touched."""
        ours = [(step, folder) for folder in self.backend.folders() if (step := step_of(folder)) is not None]
        return [folder for _, folder in sorted(ours, reverse=True)]

    def newest(self, warn: Callable[[str], None], spoilt: Collection[str] = ()) -> ColdCheckpoint | None:
        """The newest checkpoint of the run that opens; None only if the run has no finished one.

        Saved work is never dropped in silence: `warn` is told of each that is skipped, and if all are damaged this
        raises `DamagedError`.
        """
        folders, damage = self.folders(), None
        if self.launch:
            own = list(filter(self.launch.has, folders))
        else:
            own = history(self.registry.last_launch(), list(filter(self.is_finished, folders)))
        for folder in folders:
            try:
                if folder in spoilt:
                    raise DamagedError(f"{self.backend}/{folder} is corrupt")
                if folder in own:
                    return ColdCheckpoint(self.backend, folder)
                if not self.is_finished(folder):
                    raise HalfWrittenError(f"{self.backend}/{folder} is half written: it has no {MANIFEST}")
                warn(f"{self.backend}/{folder} is kept but not used; --cold-resume {step_of(folder)} goes on from it")
            except DamagedError as error:
                warn(f"{error}; passing over it")
                damage = damage or (None if isinstance(error, HalfWrittenError) else error)
        if damage:
            raise DamagedError(f"no cold checkpoint can be loaded: {damage}")
        if self.launch and self.launch.inherited:
            raise DamagedError(f"no cold checkpoint can be loaded: {self.backend}/{self.launch.inherited[0]} has gone")
        return None

    def shards_in(self, folder: str) -> dict[int, ShardEntry]:
        """The shards that a folder has so far, by rank."""
        matches = ((_SHARD.fullmatch(file), size) for file, size in self.backend.sizes(folder).items())
        return {int(match[1]): ShardEntry(size, match[2]) for match, size in matches if match}

    def is_finished(self, folder: str) -> bool:
        """Whether the folder has its manifest."""
        return MANIFEST in self.backend.sizes(folder)

    def put(self, folder: str, rank: int, checksum: str, buffer: Buffer) -> None:
        """Write one shard."""
        self._fence()
        self.backend.write(folder, _file_name(rank, checksum), buffer.view)

    def finish(self, folder: str, step: int, ranks: int) -> bool:
        """Write the manifest if every shard is there, and say whether this call was the one that did."""
        written = self.shards_in(folder)
        if written.keys() != set(range(ranks)):
            return False
        manifest = Manifest(FORMAT, step, tuple(written[rank] for rank in range(ranks)))
        self._fence()
        created = self.backend.create(folder, MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        self._fence()  # a job that took over meanwhile has not seen it, so it does not count as saved
        return created

    def discard(self, folder: str) -> None:
        """Delete a checkpoint of this launch that will never be finished."""
        self._fence()
        self.backend.remove(folder, first=MANIFEST)

    def prune(self, step: int, spoilt: Collection[str] = ()) -> None:
        """Leave the run `--cold-keep` good checkpoints, counting that of `step`, which need not be finished yet."""
        launch, folders = self._owned(), self.folders()

        def is_good(folder: str) -> bool:
            return launch.has(folder) and folder not in spoilt and self._opens(folder)

        older = [folder for folder in folders if (step_of(folder) or 0) < step]
        is_saved = any(is_good(folder) for folder in folders if step_of(folder) == step)
        kept = set(islice(filter(is_good, older), max(launch.keep - 1, 0 if is_saved else 1)))
        for folder in older:
            is_leftover = prefix_of(folder) in launch.earlier and not self.is_finished(folder)
            if folder not in kept and (launch.may_delete(folder) or (is_leftover and folder not in launch.protected)):
                self.discard(folder)

    def _owned(self) -> Launch:
        if self.launch is None:
            raise OSError("this node has not yet been able to read the job's claim there")
        return self.launch

    def _fence(self) -> None:
        if not self.registry.check(self._owned().id):  # the user has emptied the folder
            self.registry.claim(self._owned().number, self._owned().id)
            self.registry.record(self._owned())

    def _opens(self, folder: str) -> bool:
        try:
            ColdCheckpoint(self.backend, folder)
        except PhalanxError as error:
            return not isinstance(error, DamagedError)  # a newer format is not ours to judge
        return True

"""The files under `launches/` in a cold folder: who owns it, which agents the owner has, and whether they answer.

docs/state.md describes them. Every call blocks, and may be cut short by a kill at any point.
"""

import contextlib
import functools
import hashlib
import os
import re
import socket
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from phalanx_train.checkpoint.cold.backend import StorageBackend
from phalanx_train.checkpoint.cold.launch import FORMAT, FolderClaim, Launch, Versioned
from phalanx_train.errors import PhalanxError, SupersededError

LAUNCHES = "launches"
_AGENTS = "launches/agents"
_PINGS = "launches/pings"
_MAX_RECORD_BYTES = 64 << 20

_RECORD = re.compile(r"([0-9]{6,12})-(claim|launch)\.json")
_AGENT = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})-([0-9]{1,9})-([0-9]{1,20})")

R = TypeVar("R", bound=Versioned)


class OwnerStatus(StrEnum):
    """The status of the job that owns a folder."""

    RUNNING = "running"
    ENDING = "ending"  # it is writing its last checkpoint
    GONE = "gone"
    UNKNOWN = "unknown"


class Registry:
    """Reads and writes the claims, launch records, agent files and pings of one cold folder."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend

    def owner(self) -> tuple[int, FolderClaim] | None:
        """The newest claim, and its number."""
        return self._newest("claim", FolderClaim)

    def last_launch(self) -> Launch | None:
        """The newest launch record, if there is one."""
        return found[1] if (found := self._newest("launch", Launch)) else None

    def claim(self, number: int, launch_id: str) -> None:
        """Write a claim. Of rivals for one number the first wins, and `check` tells who did."""
        self.register(launch_id)  # first, or a rival would see an owner with no agent
        self._create(number, "claim", FolderClaim(FORMAT, launch_id, socket.gethostname()))

    def record(self, launch: Launch) -> None:
        """Write a launch record, unless its number has one."""
        self._create(launch.number, "launch", launch)

    def check(self, launch_id: str) -> bool:
        """Raise `SupersededError` if another job owns the folder. Returns False if no job does."""
        if (owner := self.owner()) and owner[1].id != launch_id:
            raise SupersededError(
                f"another job, on {owner[1].host}, has taken over {self._backend}, so this one can save nothing there"
            )
        return owner is not None

    def register(self, launch_id: str) -> None:
        """List this process as an agent of the launch."""
        self._backend.write(_AGENTS, _agent_file(launch_id), memoryview(b"\n"))

    def unregister(self, launch_id: str) -> None:
        """Take this process off the launch's agents."""
        self._backend.delete(_AGENTS, _agent_file(launch_id))

    def status(self, launch_id: str) -> OwnerStatus:
        """Whether a launch's agents are alive, as far as this machine's processes tell."""
        agents = (match for file in self._backend.sizes(_AGENTS) if (match := _AGENT.fullmatch(file)))
        found = {
            _process_status(int(agent[3]), agent[4]) if agent[2] == _machine() else OwnerStatus.UNKNOWN
            for agent in agents
            if agent[1] == launch_id
        }
        return next(
            (status for status in (OwnerStatus.RUNNING, OwnerStatus.UNKNOWN) if status in found), OwnerStatus.GONE
        )

    def ping(self, name: str) -> None:
        """Ask the owner's agents to say that they are alive. `name` is the caller's own for this ping."""
        self._backend.write(_PINGS, f"{name}.ping", memoryview(b"\n"))

    def answer_pings(self, status: OwnerStatus) -> None:
        """Answer every ping that lacks this answer."""
        files = self._backend.sizes(_PINGS)
        for name in (file.removesuffix(".ping") for file in files if file.endswith(".ping")):
            if f"{name}.{status}" not in files:
                self._backend.write(_PINGS, f"{name}.{status}", memoryview(b"\n"))

    def answer_to(self, name: str) -> OwnerStatus | None:
        """The owner's answer to a ping; None if there is none yet."""
        files = self._backend.sizes(_PINGS)
        return next(
            (status for status in (OwnerStatus.ENDING, OwnerStatus.RUNNING) if f"{name}.{status}" in files), None
        )

    def withdraw_ping(self, name: str) -> None:
        """Delete a ping and its answers."""
        for suffix in ("ping", OwnerStatus.RUNNING, OwnerStatus.ENDING):
            self._backend.delete(_PINGS, f"{name}.{suffix}")

    def tidy(self, launch: Launch) -> None:
        """Delete what dead launches have left here. The previous record stays, since `phalanx export` may be at it."""
        records = {
            file: int(match[1]) for file in self._backend.sizes(LAUNCHES) if (match := _RECORD.fullmatch(file))
        }.items()
        claims = [file for file, number in records if number < launch.number and file.endswith("claim.json")]
        dead = {self._read(file, FolderClaim).id for file in claims} - {launch.id}
        for file in self._backend.sizes(_AGENTS):
            if file.partition("-")[0] in dead:
                self._backend.delete(_AGENTS, file)
        for file, number in records:
            if number < launch.number - 1:
                self._backend.delete(LAUNCHES, file)

    def _create(self, number: int, kind: str, record: Versioned) -> None:
        self._backend.create(
            LAUNCHES, f"{number:06}-{kind}.json", msgspec.json.format(msgspec.json.encode(record)) + b"\n"
        )

    def _newest(self, kind: str, record: type[R]) -> tuple[int, R] | None:
        sizes = self._backend.sizes(LAUNCHES)
        files = [(int(match[1]), file) for file in sizes if (match := _RECORD.fullmatch(file)) and match[2] == kind]
        if not files:
            return None
        number, file = max(files)
        return number, self._read(file, record, sizes[file])

    def _read(self, file: str, record: type[R], size: int | None = None) -> R:
        path = f"{self._backend}/{LAUNCHES}/{file}"
        text = bytearray(min(size or self._backend.sizes(LAUNCHES).get(file, 0), _MAX_RECORD_BYTES))
        self._backend.read(LAUNCHES, file, memoryview(text))
        try:
            if (found := msgspec.json.decode(text, type=Versioned).phalanx_format) > FORMAT:
                raise PhalanxError(f"{path} has format {found}, and this Phalanx reads up to {FORMAT}; upgrade it")
            return msgspec.json.decode(text, type=record)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PhalanxError(
                f"{path} is damaged ({error}). When no job uses the folder, delete {self._backend}/{LAUNCHES}, and "
                "name the checkpoint to go on from with --cold-resume STEP"
            ) from None


def _agent_file(launch_id: str) -> str:
    return f"{launch_id}-{_machine()}-{os.getpid()}-{_start_time(os.getpid())}"


@functools.cache
def _machine() -> str:
    """An id that is equal for two processes only if each can look the other up by its pid."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # or else /proc is another namespace's
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return hashlib.sha256(f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}".encode()).hexdigest()[:16]
    return os.urandom(8).hex()


def _start_time(pid: int) -> str:
    """A process's start, in clock ticks since the boot. psutil's is a wall-clock time, which can move."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return "0"


def _process_status(pid: int, start_time: str) -> OwnerStatus:
    with contextlib.suppress(psutil.NoSuchProcess):
        status = psutil.Process(pid).status()
        if status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) and _start_time(pid) == start_time:
            return OwnerStatus.UNKNOWN if status == psutil.STATUS_STOPPED else OwnerStatus.RUNNING
    return OwnerStatus.GONE

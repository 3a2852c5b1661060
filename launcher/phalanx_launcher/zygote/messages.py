"""What an agent and its zygote say to each other, one JSON line at a time."""

import json
from typing import Any

import msgspec
from msgspec import Struct


class Launch(Struct):
    command: list[str]
    env: dict[str, str]  # on top of the zygote's own
    stdout: str  # a file, or "" for the agent's own stream
    stderr: str


class Spawn(Struct, tag=True):
    epoch: int
    workers: list[Launch]  # by local rank


class Signal(Struct, tag=True):
    number: int


class Sweep(Struct, tag=True):
    """Kill the workers and all that they have started. Answered by `Swept`."""


class Ready(Struct, tag=True):
    cold_because: str | None


class Spawned(Struct, tag=True):
    pids: list[int]


class Exited(Struct, tag=True):
    local_rank: int
    code: int  # negative for a signal


class Swept(Struct, tag=True):
    pass


Command = Spawn | Signal | Sweep
Event = Ready | Spawned | Exited | Swept


# The standard library's JSON, because it alone carries arguments and paths that are not valid UTF-8.
def encode(message: Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind)

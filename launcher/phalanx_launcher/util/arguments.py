"""The types and meanings of flags that several commands have. Unlike `config.flags`, this does not import torch."""

import contextlib
import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable

from phalanx_train.net.address import Address
from phalanx_train.util.parsing import duration, whole_number

BACKENDS = "static", "c10d", "rrp", "etcd", "etcd-v2"
PRIVATE_STORE = "localhost:0"
_STATIC_PORT = 29500


def shared_store(flags: Namespace, is_one_node: bool) -> str | None:
    """The store's endpoint, from the rendezvous flags by torchrun's rules. None if the job has a `PRIVATE_STORE`."""
    text: str = flags.rdzv_endpoint
    uses_master = flags.rdzv_backend == "static" and not text
    if flags.standalone or (uses_master and flags.master_port is None and is_one_node):
        return None
    if uses_master:
        port = _STATIC_PORT if flags.master_port is None else flags.master_port
        return str(Address(("127.0.0.1" if flags.master_addr is None else flags.master_addr).strip("[]"), port))
    if flags.rdzv_backend.startswith("etcd") and "://" not in text:
        return f"etcd://{text or 'localhost'}"
    return text or "localhost"


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    """An argparse type for a whole number from `least` to `most`."""

    def parse(text: str) -> int:
        if (number := whole_number(text)) is None or not least <= number <= most:
            span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
            raise ArgumentTypeError(f"{text[:80]!r} is not a whole number {span}")
        return number

    return parse


def seconds(text: str) -> float:
    """An argparse type for a finite number of seconds, 0 or more."""
    with contextlib.suppress(ValueError):
        return duration(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds")


def positive_seconds(text: str) -> float:
    """An argparse type for a finite number of seconds above 0."""
    with contextlib.suppress(ArgumentTypeError):
        if number := seconds(text):
            return number
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")

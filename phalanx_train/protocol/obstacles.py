"""What can keep a job from its next epoch."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Pending:
    """An answer is on its way. That is no reason to leave Plan."""

    reason: str


@dataclass(frozen=True)
class Short:
    """Something is missing that may yet come."""

    reason: str


@dataclass(frozen=True)
class Lost:
    """Something is missing that will never come."""

    reason: str


def names(nodes: Iterable[str]) -> str:
    """List nodes for a message: the first eight, and how many more there are."""
    listed = sorted(nodes)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "") or "none"

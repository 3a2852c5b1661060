"""The releases of torch that Phalanx runs on. This module does not import torch."""

import re

from phalanx_train.errors import UsageError

OLDEST = (2, 6)
NEWEST_TESTED = (2, 16)


def release(version: str) -> tuple[int, int]:
    """The major and minor number. A vendor's `2.6.0a0+ecf3bae.nv25.01` counts as 2.6."""
    match = re.match(r"([0-9]+)\.([0-9]+)", version)
    return (int(match[1]), int(match[2])) if match else NEWEST_TESTED  # a build may give itself any name


def dotted(numbers: tuple[int, int]) -> str:
    """A release as text, such as "2.6"."""
    return "{}.{}".format(*numbers)


def check(version: str) -> None:
    """Raise `UsageError` if this version of torch is too old."""
    if release(version) < OLDEST:
        raise UsageError(f"Phalanx needs torch {dotted(OLDEST)} or later, and this is {version}")

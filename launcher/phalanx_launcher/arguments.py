"""The types of flags that several commands have. Unlike `flags`, this does not import torch."""

import contextlib
import math
from argparse import ArgumentTypeError
from collections.abc import Callable

from phalanx_train.parsing import duration, whole_number


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (number := whole_number(text)) is None or not least <= number <= most:
            span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
            raise ArgumentTypeError(f"{text[:80]!r} is not a whole number {span}")
        return number

    return parse


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        return duration(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds")


def positive_seconds(text: str) -> float:
    with contextlib.suppress(ArgumentTypeError):
        if number := seconds(text):
            return number
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")

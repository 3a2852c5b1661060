"""Text as people and their editors write it."""

import math

_MAX_DIGITS = 18  # so that the number fits 64 bits


def whole_number(text: str) -> int | None:
    """Parse plain ASCII digits, or return None. `int` would also take signs, spaces and underscores."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def duration(text: str) -> float:
    """Parse a finite number of seconds, not below 0, or raise `ValueError`."""
    if not 0 <= (seconds := float(text)) < math.inf:
        raise ValueError
    return seconds

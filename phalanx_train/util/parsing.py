"""Text as people and their editors write it."""

import codecs
import math

_MAX_DIGITS = 18  # so that the number fits 64 bits


def encoding_of(beginning: bytes) -> str:
    """A file's codec, which drops its byte-order mark: UTF-16 if the mark says so, and otherwise UTF-8."""
    return "utf-16" if beginning.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def whole_number(text: str) -> int | None:
    """Parse plain ASCII digits, or return None. `int` would also take signs, spaces and underscores."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def duration(text: str) -> float:
    """Parse a finite number of seconds, not below 0, or raise `ValueError`."""
    if not 0 <= (seconds := float(text)) < math.inf:
        raise ValueError
    return seconds

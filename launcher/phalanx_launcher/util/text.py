"""Formatting of names, counts and times for the user."""

import re

SURROGATE = re.compile("[\ud800-\udfff]")
"""How Python holds a byte of an argument or a file name that is not UTF-8. It cannot be encoded or stored."""


def some(count: int, noun: str) -> str:
    """A count with its noun, as in "1 node" and "1,024 nodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """A length of time in its one or two largest units, as in "0.40 s" and "2 h 5 min"."""
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def effective_time(elapsed: float, kept: float | None, ran: float | None) -> str:
    """The share of `elapsed` spent in steps that were kept; or, if that is unknown, the share in which workers ran."""
    if kept is None:
        bound = f"workers ran for {(ran or 0) / elapsed:.1%} of {duration(elapsed)}"
        return f"unknown, as the script has made no State; {bound}"
    return f"{kept / elapsed:.1%} ({duration(kept)} of {duration(elapsed)} in steps that were kept)"

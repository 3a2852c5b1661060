"""Slurm's hostlists, such as `rack[1-2]-gpu[01-16,20],login`."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

from phalanx_train.errors import UsageError

MAX_NAMES = 1_000_000
MAX_LENGTH = 253  # of one name, as in DNS

_PATTERN = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++|[\[\]]")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_LAST_NUMBER = re.compile(r"(.*[^0-9]|)([0-9]{1,18})([^0-9]*)")

_Bracket = list[tuple[range, int]]  # numbers, and the width that they are padded to


def expand(text: str) -> list[str]:
    """The names in a hostlist. Raises `UsageError` for one that is malformed or past the limits."""
    names: list[str] = []
    for template, brackets in _parse(text):
        numbers = ([str(number).zfill(width) for span, width in bracket for number in span] for bracket in brackets)
        names.extend(template % choice for choice in product(*numbers))
    return names


def count(text: str) -> int:
    """How many names `expand` would give, without making them."""
    return sum(_size(brackets) for _, brackets in _parse(text))


def compress(names: Iterable[str]) -> str:
    """The hostlist that expands to these names, in this order."""
    patterns = []
    for (prefix, suffix), group in groupby(map(_split, names), lambda parts: (parts[0], parts[2])):
        numbers = [number for _, number, _ in group]
        if suffix is None or len(numbers) == 1:
            patterns += [prefix + number + (suffix or "") for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        patterns.append(f"{prefix}[{','.join(map('-'.join, runs))}]{suffix}")
    return ",".join(patterns)


def _split(name: str) -> tuple[str, str, str | None]:
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[2], match[3]) if match else (name, "", None)


def _size(brackets: list[_Bracket]) -> int:
    return prod(sum(len(span) for span, _ in bracket) for bracket in brackets)


def _parse(text: str) -> list[tuple[str, list[_Bracket]]]:
    patterns, total = [], 0
    for match in _PATTERN.finditer(text):
        if match[0] in ("[", "]"):
            raise _refusal(text, f"has an unmatched {match[0]}")
        parts = re.split(r"\[(.*?)\]", match[0], maxsplit=MAX_LENGTH + 1, flags=re.DOTALL)
        brackets = [[_range(text, item) for item in part.split(",")] for part in parts[1::2]]
        if (total := total + _size(brackets)) > MAX_NAMES:
            raise _refusal(text, f"expands past the limit of {MAX_NAMES:,} names")
        digits = sum(max(max(width, len(str(span[-1]))) for span, width in bracket) for bracket in brackets)
        if sum(map(len, parts[::2])) + digits > MAX_LENGTH:
            raise _refusal(text, f"has a name past the limit of {MAX_LENGTH} characters")
        patterns.append(("%s".join(part.replace("%", "%%") for part in parts[::2]), brackets))
    return patterns


def _range(text: str, item: str) -> tuple[range, int]:
    if not (match := _RANGE.fullmatch(item)):
        raise _refusal(text, f"has {item[:40]!r} in brackets, where a number or a range such as 01-16 belongs")
    if not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise _refusal(text, f"has the range {item}, which runs backwards")
    return span, len(match[1])


def _refusal(text: str, cause: str) -> UsageError:
    return UsageError(f"the hostlist {text[:80]}{'...' if len(text) > 80 else ''} {cause}")

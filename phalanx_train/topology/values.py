"""Checked access to parsed input. Values from a file know their line; those from an API do not, and work as well."""

from collections.abc import Mapping
from typing import Any, Self

from phalanx_train.errors import UsageError
from phalanx_train.util.parsing import whole_number

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Text(str):
    """A string from a file, which knows its line and whether it was quoted."""

    __slots__ = ("origin", "quoted")  # a file may have millions
    origin: str  # FILE:LINE
    quoted: bool

    @classmethod
    def at(cls, origin: str, value: str) -> Self:
        """`value` as unquoted text from `origin`."""
        made = cls(value)
        made.origin, made.quoted = origin, False
        return made


class Table(dict[str, Any]):
    """A mapping from a file, which knows its line."""

    __slots__ = ("origin",)
    origin: str


class Items(list[Any]):
    """A list from a file, which knows its line."""

    __slots__ = ("origin",)
    origin: str


def origin(value: object) -> str:
    """The FILE:LINE of a value, or "" if it is not from a file."""
    return getattr(value, "origin", "")


def about(value: object, message: str) -> str:
    """`message`, prefixed with the value's FILE:LINE if it has one."""
    return f"{origin(value)}: {message}" if origin(value) else message


def refusal(value: object, cause: str) -> UsageError:
    """The error for a bad value, with its FILE:LINE."""
    return UsageError(about(value, cause))


def absent(value: object) -> bool:
    """Whether a value is missing, or is YAML's null."""
    return value is None or (isinstance(value, Text) and not value.quoted and value in ("", "~", "null"))


def table(value: object, what: str) -> Mapping[str, Any]:
    """A value that must be a mapping, or absent. Here and below, `what` names the value in the error."""
    if absent(value):
        return {}
    if not isinstance(value, Mapping):
        raise refusal(value, f"{what} must be a mapping of keys to values")
    return value


def fields(value: object, what: str) -> dict[str, Any]:
    """A mapping whose keys are a format's, not the user's: in lower case, and without those that have no value."""
    found: dict[str, Any] = {}
    for key, item in table(value, what).items():
        if not absent(item) and found.setdefault(key.lower(), item) is not item:
            raise refusal(key, f"{key} is given twice")
    return found


def only(value: object, what: str, known: tuple[str, ...]) -> dict[str, Any]:
    """Like `fields`, but a key that is not `known` is an error."""
    for key in table(value, what):
        if key.lower() not in known:
            raise refusal(key, f"{what} has no key {key[:80]}; its keys are {', '.join(known)}")
    return fields(value, what)


def dig(value: object, *keys: str) -> Any:
    """The value under these nested keys, which ignore case, or None."""
    for parent, key in zip(("this", *keys), keys, strict=False):
        value = fields(value, parent).get(key.lower())
    return value


def items(value: object, what: str) -> list[Any]:
    """A value that must be a list, or absent."""
    if absent(value):
        return []
    if not isinstance(value, list):
        raise refusal(value, f"{what} must be a list")
    return value


def text(value: object, what: str) -> str:
    """A value that must be a scalar, as text. None gives ""."""
    if value is None:
        return ""
    if not isinstance(value, str | int):
        raise refusal(value, f"{what} must be text; quote it if it starts with a bracket")
    return value if isinstance(value, str) else str(value)


def number(value: object, what: str) -> int:
    """A value that must be a whole number. None gives 0."""
    digits = text(value, what) or "0"
    if (found := whole_number(digits)) is None:
        raise refusal(value, f"{what} must be a whole number, not {digits[:40]}")
    return found


def flag(value: object) -> bool | None:
    """A value as one of YAML's booleans, or None if it is neither true nor false."""
    return _FLAGS.get(str(value).lower())

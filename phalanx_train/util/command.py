"""A job's command as the store and the cold folder record it: comparable, but without its arguments' secrets."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from phalanx_train.util.escaping import printable

MASK = "***"
_MAX_SHOWN = 2000  # characters. It is in each report of each agent
MIN_SECRET_LENGTH = 6  # a shorter value of a variable would match by chance

_SECRET_NAME = r"(?:(?:token|key|pass|pwd|auth|sig|sas|pat|dsn)(?![a-z])|secret|passw|passphrase|credential|authoriz)"
_SECRET_FLAG = re.compile(rf"-[\w.-]*{_SECRET_NAME}[\w.-]*", re.IGNORECASE)
_NAMED_VALUE = re.compile(rf"({_SECRET_NAME}[\w.-]*[\"']?\s*[=:]\s*).+", re.IGNORECASE | re.DOTALL)
URL_PRIVATE = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w%.-]+=\S+")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{20,}|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")  # or a UUID


class Command(Struct, frozen=True):
    """A script and its arguments."""

    script: str  # as typed
    path: str  # of the script, resolved
    arguments: str  # for display, with secrets masked
    digest: str  # of the true arguments

    def __str__(self) -> str:
        return f"{shlex.quote(self.script)} {self.arguments}".rstrip()

    @property
    def typed_digest(self) -> str:
        """A digest of the script as typed, and of its unmasked arguments."""
        return hashlib.sha256(f"{self.digest} {self.script}".encode()).hexdigest()[:16]

    def matches(self, other: "Command") -> bool:
        """Whether both have the same arguments, and the same script by name or by resolved path."""
        return self.digest == other.digest and (self.script == other.script or self.path == other.path)


def describe(words: Sequence[str], salt: str) -> Command:
    """The `Command` for a script and its arguments. Its digest is slow, so that guessing a masked value is too."""
    script, *arguments = words
    text = b"".join(os.fsencode(argument) + b"\0" for argument in arguments)
    digest = hashlib.scrypt(text, salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=16).hex()
    shown = printable(" ".join(map(_quoted, masked(arguments, os.environ))))
    shown = shown if len(shown) <= _MAX_SHOWN else shown[:_MAX_SHOWN] + " ..."
    return Command(printable(os.path.normpath(script)), printable(os.path.realpath(script)), shown, digest)


def masked(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    """Masks what is named like a secret or looks like one, and the value of any variable that is named like one."""
    values = [
        value
        for name, value in environment.items()
        if len(value) >= MIN_SECRET_LENGTH and name not in ("PWD", "OLDPWD") and _SECRET_FLAG.fullmatch(f"-{name}")
    ]
    for previous, argument in zip(("", *arguments), arguments, strict=False):
        if _SECRET_FLAG.fullmatch(previous) and not argument.startswith("--"):
            yield MASK
            continue
        for value in values:
            argument = argument.replace(value, MASK)
        argument = _NAMED_VALUE.sub(rf"\1{MASK}", URL_PRIVATE.sub(MASK, argument))
        yield _LONG_WORD.sub(MASK, argument)


def _quoted(argument: str) -> str:
    plain = argument.replace(MASK, "x")
    return argument if shlex.quote(plain) == plain else shlex.quote(argument)

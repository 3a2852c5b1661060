"""The secret that protects the embedded store and the vaults: `PHALANX_SECRET`, or a file in the user's home."""

import contextlib
import hmac
import os
import secrets
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

VARIABLE = "PHALANX_SECRET"
FILE = "~/.phalanx/secret"
_MAX_BYTES = 4096


@dataclass(frozen=True)
class Secret:
    """The secret and where it came from, or why there is none."""

    value: str = field(default="", repr=False)  # "" if there is none
    from_variable: bool = False
    problem: str = ""  # why the file cannot be used


def from_variable() -> Secret:
    """The secret in `PHALANX_SECRET`; an empty one if that is not set."""
    given = os.environ.get(VARIABLE, "")
    return Secret(given.strip() or given, bool(given))  # a copy of the file may come with its newline


def find(create: bool) -> Secret:
    """The variable's secret, or the file's. A home that cannot be used gives none, and is no error."""
    if (given := from_variable()).value:
        return given
    try:
        path = Path(FILE).expanduser()
    except RuntimeError:
        return Secret(problem="this user has no home")
    try:
        if create and not path.exists():
            _create(path)
        return Secret(_read(path))
    except OSError as error:
        return Secret(problem=f"{path}: {error.strerror}")
    except ValueError as error:
        return Secret(problem=f"{path}: {error}")


def derive(secret: str, *context: str) -> str:
    """A value that only a holder of `secret` can compute, and that is of no use in any other context."""
    return hmac.digest(os.fsencode(secret), msgspec.json.encode(context), "sha256").hex()


def vault_key(secret: str, job_key: str) -> str:
    """The key with which a job's agents authenticate each other. Without a secret, it is the job record's key."""
    return derive(secret, "vault", job_key) if secret else job_key


def fingerprint(secret: str, job_key: str) -> str:
    """A digest for the job's record, by which an agent can tell whether its own secret is the job's."""
    return derive(secret, "fingerprint", job_key)[:16] if secret else ""


def matches(offered: str, expected: str) -> bool:
    """Compare two proofs in constant time."""
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())


def _create(path: Path) -> None:
    """Write a new secret. The file appears complete or not at all, and of several writers one wins, on NFS too."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".draft-") as draft:  # its mode is 0600
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> str:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if status.st_uid not in (os.geteuid(), path.parent.parent.stat().st_uid):  # as when the home is /tmp
            raise ValueError("it belongs to another user")
        if status.st_mode & 0o077:  # as after a copy from another machine
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), 0o600)
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise ValueError("other users have access to it, and its mode cannot be set to 0600")
        content = file.read(_MAX_BYTES + 1)
    text = content.decode("utf-8-sig", errors="replace").strip()
    if not (text and len(content) <= _MAX_BYTES and text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text):
        raise ValueError(f"it must hold one line of UTF-8, of at most {_MAX_BYTES} bytes")
    return text

"""Who may use the embedded store: a caller that proves that it has the secret, or a guest.

The store has a random challenge. A caller answers it with an HMAC under the secret, and shows that answer with each
request. A guest is an agent without the secret; what it may do is for `GuestRules` to say.
"""

import hashlib
import secrets
from collections.abc import Collection
from typing import NamedTuple, Protocol
from urllib.parse import quote, unquote

from phalanx_train.errors import ExitCode, UnfitError
from phalanx_train.store.secret import FILE, VARIABLE, Secret, derive
from phalanx_train.store.types import Span, StoreError, Txn

PING = Span("/phalanx/")  # a key that is never written, which a caller reads to see that the store answers


class SecretError(StoreError, UnfitError):
    """The embedded store's secret is needed, and the caller does not have it."""

    exit_code = ExitCode.USAGE


class Guest(NamedTuple):
    """An agent that asks to join one job without the secret."""

    job_id: str
    password: str  # random, and known only to the agent and the store

    @classmethod
    def new(cls, job_id: str) -> "Guest":
        """A guest with a fresh password."""
        return cls(job_id, secrets.token_hex(16))

    @classmethod
    def parse(cls, token: str) -> "Guest | None":
        """The guest that a `token` stands for; None if it is not a guest's token."""
        match token.split(" "):
            case ["guest", job_id, password] if token.isascii():
                return cls(unquote(job_id), password)
        return None

    @property
    def token(self) -> str:
        """What the guest sends with each request."""
        return f"guest {quote(self.job_id, safe='')} {self.password}"

    @property
    def incarnation(self) -> str:
        """Its public name. It follows from the password, so that no other guest can claim it."""
        return hashlib.sha256(self.password.encode()).hexdigest()[:16]


class GuestRules(Protocol):
    """What a guest of the embedded store may do.

    A check raises `SecretError` if the guest is refused, and `StoreUnavailableError` if it may ask again.
    """

    def observe(self, txn: Txn) -> bool:
        """Take note of a transaction that has been applied, and say whether it may have changed a guest's rights."""

    def is_member(self, guest: Guest) -> bool:
        """Whether it may do all that a holder of the secret may. The checks are for the other guests."""

    def is_refused(self, guest: Guest) -> bool:
        """Whether the guest has been refused for good."""

    def check_entry(self, guest: Guest, lease_holders: Collection[Guest]) -> None:
        """Check that the guest may use the store at all, given the guests that hold leases."""

    def check_read(self, guest: Guest, span: Span) -> None:
        """Check that the guest may read or watch `span`."""

    def check_txn(self, guest: Guest, txn: Txn) -> None:
        """Check that the guest may apply `txn`."""

    def key(self, guest: Guest) -> str:
        """The key to the vaults of a member's job."""


def caller_answer(secret: str, challenge: str) -> str:
    """A caller's proof that it has the secret."""
    return derive(secret, "caller of the store", challenge)


def store_answer(secret: str, challenge: str) -> str:
    """The store's proof that it has the secret."""
    return derive(secret, "store", challenge)


def how_to_give(secret: Secret) -> str:
    """The advice that the store's host gives to a caller that lacks its secret."""
    if secret.from_variable:
        return f"set {VARIABLE} to the value that it has on the store's host"
    if secret.problem:
        return f"the store's host could not use {FILE}, so launch the job again with {VARIABLE} set on every node"
    return f"copy {FILE} from the store's host to this one, or set {VARIABLE} to the line that it holds"

"""Turns a failed request to a store into a typed error with advice."""

import re
import ssl

import aiohttp

from phalanx_train.errors import ExitCode
from phalanx_train.net.address import Address
from phalanx_train.store import gateway
from phalanx_train.store.credentials import Credentials, setting
from phalanx_train.store.types import LeaseLostError, StoreError, StoreFullError, StoreLostError, StoreUnavailableError

_REFUSALS: dict[int, type[StoreError]] = {
    gateway.INVALID_ARGUMENT: StoreError,
    gateway.NOT_FOUND: LeaseLostError,
    gateway.RESOURCE_EXHAUSTED: StoreError,
    gateway.FAILED_PRECONDITION: StoreLostError,
    gateway.UNAUTHENTICATED: StoreError,
}
_WANTS_A_NEW_TOKEN = re.compile("invalid auth token|revision of auth store is old|user name is empty")
_DISLIKES_OUR_CERTIFICATE = re.compile("ALERT_.*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)")


class NotSentError(StoreUnavailableError):
    """No connection could be made, or the member takes no requests, so this one has certainly had no effect."""


class RefusedError(NotSentError):
    """The host is up, and nothing listens on the port."""


class NotAStoreError(StoreUnavailableError):
    """Something answered, but not as a store does."""


class DeniedError(NotSentError):
    """A member does not trust us, or we do not trust it."""


class CredentialsError(StoreError):
    """A denial before the first write: what the user gave cannot work."""

    exit_code = ExitCode.USAGE


class StaleTokenError(StoreError):
    """The request has had no effect, and may have one with a new token."""


class NoUsersError(StoreError):
    """This etcd gives no tokens, and wants none."""


def refusal(member: Address, error: gateway.Error, credentials: Credentials | None) -> StoreError:
    """The error for a member's refusal of a request. `credentials` are None only for the embedded store."""
    message, user = error.message, credentials.user if credentials else ""
    kind = _REFUSALS.get(error.code, StoreUnavailableError)
    if _WANTS_A_NEW_TOKEN.search(message):
        if not user:
            return DeniedError(f"etcd at {member} wants a user and a password; give {setting('user')}")
        kind = StaleTokenError
    elif "authentication failed" in message:
        return DeniedError(f"etcd at {member} refuses the password, or has no user of that name")
    elif "permission denied" in message:
        who = f"user {user}" if user else "a client without a user"
        return DeniedError(f"etcd at {member} denies {who} access; it needs readwrite on the prefix /phalanx/")
    elif "authentication is not enabled" in message:
        kind = NoUsersError
    elif "too many requests" in message:  # shares its code with a full database, but passes
        kind = StoreUnavailableError
    elif "database space exceeded" in message:
        kind = StoreFullError
    elif "not supported for learner" in message:  # code 14 up to etcd 3.5, and 9 from 3.6
        kind = NotSentError
    elif error.code == gateway.FAILED_PRECONDITION and credentials:  # only the embedded store means "lost" by it
        kind = StoreUnavailableError
    return kind(f"the store at {member} says: {message or 'an unnamed error'}")


def error_in(member: Address, body: bytes) -> gateway.Error:
    """The error in an answer whose status is not 200. Raises `DeniedError` if it came from before the gateway."""
    if body.startswith(b"CommonName of client"):
        raise DeniedError(
            f"etcd at {member} has users, so its HTTP gateway refuses a client certificate with a common name (CN); "
            "use a certificate without one, and a user and a password"
        )
    if body.startswith(b"Client sent an HTTP request to an HTTPS server"):
        raise DeniedError(f"{member} speaks TLS; write etcds://")
    try:
        wrapped = gateway.decode(body, gateway.WatchResponse).error  # as a stream has it
    except ValueError:
        wrapped = None
    return wrapped or gateway.decode(body, gateway.Error)


def unavailable(
    member: Address, error: Exception, credentials: Credentials | None, has_answered: bool
) -> StoreUnavailableError:
    """The error for a request that got no usable answer. `has_answered` says that an earlier one did."""
    if credentials and (denial := _tls_denial(member, error, credentials)):
        return DeniedError(denial)
    # All that etcd does with the wrong scheme is to hang up; but so does a proxy whose etcd is still starting.
    unproven = None if has_answered else credentials
    match error:
        case StoreUnavailableError():
            return error
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return RefusedError(f"{member} refused the connection")
        case aiohttp.ClientConnectorError(os_error=ConnectionResetError()) if unproven and unproven.tls:
            return NotSentError(f"{member} hung up; if it does not speak TLS, write etcd://")
        case aiohttp.ServerDisconnectedError() if unproven and not unproven.tls:
            return StoreUnavailableError(f"{member} hung up; if it speaks TLS, write etcds://")
        case aiohttp.ClientConnectorError():
            return NotSentError(f"cannot reach {member}: {error.os_error.strerror or error.os_error}")
        case TimeoutError():
            return StoreUnavailableError(f"{member} did not answer in time")
        case ValueError() | aiohttp.ClientResponseError():
            return NotAStoreError(f"what answers at {member} is not a store")
    return StoreUnavailableError(f"the connection to {member} broke")


def _tls_denial(member: Address, error: BaseException, credentials: Credentials) -> str | None:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, ssl.SSLCertVerificationError):
        roots = credentials.cacert or f"the system's roots; for a private CA, give {setting('cacert')}"
        return f"the certificate of {member} is not trusted ({error.verify_message.rstrip('.')}), going by {roots}"
    if not isinstance(error, ssl.SSLError):
        return None
    if error.reason == "WRONG_VERSION_NUMBER":
        return f"{member} does not speak TLS; write etcd://"
    if not _DISLIKES_OUR_CERTIFICATE.search(error.reason or ""):
        return None
    if credentials.cert:
        return f"{member} refuses the client certificate {credentials.cert}; check its dates and its issuer"
    return f"{member} wants a client certificate; give {setting('cert')}"

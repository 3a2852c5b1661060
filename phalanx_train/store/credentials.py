"""The credentials for etcd: TLS, a client certificate, and a user with a password."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from phalanx_train.errors import UsageError

PASSWORD_VARIABLE = "PHALANX_ETCD_PASSWORD"
WHERE_PASSWORDS_GO = f"put it in {PASSWORD_VARIABLE}, or in a file that {PASSWORD_VARIABLE}_FILE names"
MAX_PASSWORD_LENGTH = 4096

_TLS_FILES = ("cacert", "cert", "key")
_SETTINGS = (*_TLS_FILES, "user", "password_file")
_SYNONYMS = {"ca_cert": "cacert", "ssl_cert": "cert", "ssl_cert_key": "key"}  # of torch's etcd-v2 backend
CONF_KEYS = frozenset(("protocol", *_SETTINGS, *_SYNONYMS))


@dataclass(frozen=True)
class Credentials:
    """How to authenticate etcd, and ourselves to it. The default is plain HTTP without a user."""

    tls: bool = False
    cacert: str = ""  # without one, the system's roots
    cert: str = ""
    key: str = ""  # without one, it is in `cert`
    user: str = ""
    password_file: str = ""
    password: str = field(default="", repr=False)
    context: ssl.SSLContext | None = field(default=None, repr=False, compare=False)

    def loaded(self) -> "Credentials":
        """A copy with the password and the TLS context read from their files again."""
        password = _read_password(self.password_file) if self.password_file else self.password
        return replace(self, password=password, context=_context(self) if self.tls else None)


def for_etcd(conf: Mapping[str, object], tls: bool) -> Credentials:
    """The credentials in `--rdzv-conf`, or else in the environment. `tls` is what the endpoint's scheme says."""
    given = _given(conf)
    protocol = given.pop("protocol", "https" if tls else "http").lower()
    if protocol not in (("https",) if tls else ("http", "https")):
        raise UsageError(f"--rdzv-conf protocol must be {'https with etcds://' if tls else 'http or https'}")
    values = {name: given.get(name) or os.environ.get(_variable(name), "") for name in _SETTINGS}
    for name in _TLS_FILES:
        if values[name] and protocol != "https":
            source = f"--rdzv-conf {name}" if name in given else _variable(name)
            raise UsageError(f"{source} is for TLS, which etcd:// does not use; write etcds://")
    if values["key"] and not values["cert"]:
        raise UsageError(f"a key needs its certificate; give {setting('cert')}")
    password = os.environ.get(PASSWORD_VARIABLE, "")
    if not password.isprintable():
        raise UsageError(f"{PASSWORD_VARIABLE} has a line end, or another character that is not printable")
    if not values["user"].isprintable():
        raise UsageError(f"etcd's user cannot be {values['user']!r}")
    if values["user"] and not (password or values["password_file"]):
        raise UsageError(f"etcd's user needs a password; {WHERE_PASSWORDS_GO}")
    if (password or values["password_file"]) and not values["user"]:
        raise UsageError(f"a password for etcd needs a user; give {setting('user')}")
    return Credentials(protocol == "https", password=password, context=None, **values).loaded()


def for_embedded(conf: Mapping[str, object]) -> Credentials:
    """No credentials. Any that are given are refused, since the embedded store would ignore them."""
    for name, value in _given(conf).items():
        if (name, value.lower()) != ("protocol", "http"):
            raise UsageError(f"--rdzv-conf {name} is for etcd; the embedded store has no TLS, and takes PHALANX_SECRET")
    return Credentials()


def setting(name: str) -> str:
    """The two ways to give a setting, for an error message."""
    return f"--rdzv-conf {name}=... or {_variable(name)}"


def _variable(name: str) -> str:
    return f"PHALANX_ETCD_{name.upper()}"


def _given(conf: Mapping[str, object]) -> dict[str, str]:
    if "password" in conf:
        raise UsageError(f"--rdzv-conf takes no password, since every user can read arguments; {WHERE_PASSWORDS_GO}")
    given = {_SYNONYMS.get(name, name): str(value) for name, value in conf.items() if name in CONF_KEYS}
    for name, value in given.items():
        if not value:
            raise UsageError(f"--rdzv-conf {name} needs a value")
        if name == "user" and ":" in value:  # as etcdctl takes it
            raise UsageError(f"--rdzv-conf user takes a name and no password; {WHERE_PASSWORDS_GO}")
    return given


def _read_password(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            password = file.read(MAX_PASSWORD_LENGTH + 1).strip("\n")
    except OSError as error:  # the path is not repeated, in case it is the password itself
        raise UsageError(f"cannot read etcd's password file: {error.strerror}") from None
    except UnicodeError:
        password = ""
    if not (0 < len(password) <= MAX_PASSWORD_LENGTH and password.isprintable()):
        raise UsageError(
            f"{path} must hold a password alone: one line of UTF-8, of 1 to {MAX_PASSWORD_LENGTH} characters"
        )
    return password


def _readable(name: str, path: str) -> str:
    if "-----BEGIN" in path:
        raise UsageError(f"etcd's {name} must be the path of a file, not what the file holds")
    try:
        with open(path := os.path.expanduser(path), "rb"):
            return path
    except OSError as error:
        raise UsageError(f"cannot read etcd's {name} file {path}: {error.strerror}") from None


def _context(credentials: Credentials) -> ssl.SSLContext:
    # Not the default context, which from Python 3.13 refuses many certificates that etcd's own clients take.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not credentials.cacert:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(_readable("cacert", credentials.cacert))
        except ssl.SSLError:
            raise UsageError(f"etcd's cacert file {credentials.cacert} holds no certificate in PEM form") from None
    if credentials.cert:
        _identify(context, credentials.cert, credentials.key)
    return context


def _identify(context: ssl.SSLContext, cert: str, key: str) -> None:
    def refuse_to_ask() -> NoReturn:  # OpenSSL would wait at the terminal
        raise UsageError(f"the key in {key or cert} is encrypted; decrypt it with `openssl pkey`")

    try:
        context.load_cert_chain(_readable("cert", cert), _readable("key", key) if key else None, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise UsageError(f"the key in {key or cert} is not that of the certificate in {cert}") from None
        if not key:
            raise UsageError(f"{cert} is not a certificate and its key in PEM form; give {setting('key')}") from None
        reason = f" ({error.reason})" if error.reason else ""
        raise UsageError(f"{cert} and {key} are not a certificate and its key in PEM form{reason}") from None

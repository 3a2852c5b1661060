"""Takes secrets out of what is printed. Errors of libraries and servers may repeat anything that they were given."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from phalanx_train.engine.settings import split_conf
from phalanx_train.store import secret
from phalanx_train.store.credentials import MAX_PASSWORD_LENGTH, PASSWORD_VARIABLE
from phalanx_train.util.command import MASK, MIN_SECRET_LENGTH, URL_PRIVATE, masked

_URL_PASSWORD = re.compile(r"(?:\w+://)?+[^:/]*:(.+)@", re.DOTALL)


def url_password(url: str) -> str:
    """The password in a URL, or "". Unlike a URL parser, this also finds one that has a slash in it."""
    return match[1] if (match := _URL_PASSWORD.match(url)) else ""


def known_secrets(urls: Iterable[str], conf: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Every secret that the flags, the variables and the files that they name give this process."""
    settings = split_conf(conf)
    yield secret.find(create=False).value
    yield from (environment.get(PASSWORD_VARIABLE, ""), settings.get("password", ""))
    yield settings.get("user", "").partition(":")[2]
    with contextlib.suppress(OSError, ValueError):
        path = os.path.expanduser(settings.get("password_file") or environment.get(f"{PASSWORD_VARIABLE}_FILE", ""))
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig") as file:
                yield file.read(MAX_PASSWORD_LENGTH)
    yield from map(url_password, (*urls, *(value for value in environment.values() if "://" in value)))
    for name, value in environment.items():
        if len(value) >= MIN_SECRET_LENGTH and MASK in masked([f"--{name}", "value"], {}) and not _is_path(value):
            yield value


def _is_path(value: str) -> bool:
    """Whether a value is a path, like PWD's or that of a key's file. A key may begin with a slash, but is no file."""
    return value.startswith("/") and os.path.exists(value)


def redact(text: str, secrets: Iterable[str]) -> str:
    """`text` with each secret masked, also in its escaped forms, and with the private parts of URLs masked."""
    lines = {line.strip() for each in secrets for line in each.splitlines()} - {""}
    forms = {form for line in lines for form in (line, repr(line)[1:-1], unquote(line))}
    forms |= {quote(line, safe="", errors="surrogateescape") for line in lines}
    for form in sorted(forms, key=len, reverse=True):
        text = re.sub(
            re.escape(form) if len(form) >= MIN_SECRET_LENGTH else rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text
        )
    return URL_PRIVATE.sub(MASK, text)

"""Flags' values, checked by the API server's rules so that a mistake shows before anything is applied."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/=:]{{1,253}}($|[/=:])){_LABEL}(\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_SUBDOMAIN}/)?{_VALUE}"


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ArgumentTypeError(f"{text[:80]!r} is not {expected}")
        return text

    return check


service_name = _matching(rf"(?=[a-z]){_LABEL}", "up to 63 lower-case letters, digits and hyphens, a letter first")
namespace = _matching(_LABEL, "up to 63 lower-case letters, digits and hyphens")
object_name = _matching(_SUBDOMAIN, "a name of lower-case letters, digits, hyphens and dots")
image = _matching(r"[A-Za-z0-9\[][-\w./:@\[\]]*", "an image's name")
quantity = _matching(r"(\d{1,15}(\.\d{1,9})?|\.\d{1,9})([KMGTPE]i|[mkMGTPE])?", "a quantity such as 8, 500m or 64Gi")
node_counts = _matching(r"\d{1,4}(:\d{1,4})?", "N or MIN:MAX")
variable = _matching(r"[A-Za-z_]\w*=.*", "NAME=VALUE")
label = _matching(rf"{_KEY}=({_VALUE})?", "a label's KEY=VALUE")
label_key = _matching(_KEY, "a label's or a taint's key")
label_keys = _matching(rf"{_KEY}(,{_KEY})*", "labels' keys with commas between")
resource = _matching(rf"{_SUBDOMAIN}/{_VALUE}=\d{{1,9}}", "DOMAIN/NAME=COUNT")
mount = _matching(rf"{_SUBDOMAIN}:/[^:]+", "CLAIM:/PATH")


def pairs(texts: list[str]) -> dict[str, str]:
    return {key: value for key, _, value in (text.partition("=") for text in texts)}

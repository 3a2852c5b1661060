"""Phalanx's own format: nested domains that hold hostlists. What `phalanx topology --json` prints is a case of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from phalanx_train.topology.builder import MAX_DEPTH, TopologyBuilder
from phalanx_train.topology.values import absent, flag, items, number, only, refusal, table, text

_INHERITED = ("gpus", "nvlink", "rails")


@dataclass(frozen=True)
class _Scope:
    path: tuple[str, ...] = ()
    nvlink: str = ""
    slots: int = 0
    rails: tuple[str, ...] = ()


def recognises(document: object) -> bool:
    """Whether a document is in this format."""
    return isinstance(document, Mapping) and any(key.lower() in ("domains", "nodes") for key in document)


def read(documents: list[Any], builder: TopologyBuilder) -> None:
    """Add the nodes of each document."""
    for document in documents:
        _domain(document, _Scope(), builder)


def _domain(value: object, scope: _Scope, builder: TopologyBuilder) -> None:
    if not isinstance(value, Mapping):
        _nodes(value, scope, builder)
        return
    given = only(value, "a domain", ("domains", "nodes", *_INHERITED))
    scope = _narrow(scope, given, builder)
    _nodes(given.get("nodes"), scope, builder)
    for name, child in table(given.get("domains"), "domains").items():
        _domain(child, replace(scope, path=(*scope.path, *_path(name))), builder)


def _nodes(value: object, scope: _Scope, builder: TopologyBuilder) -> None:
    if isinstance(value, Mapping):
        for names, details in value.items():
            given = only(details, "a node", ("path", *_INHERITED))
            inner = _narrow(replace(scope, path=(*scope.path, *_path(given.get("path")))), given, builder)
            builder.add(builder.expand(names, "nodes"), names, **vars(inner))
    elif not absent(value):
        for names in value if isinstance(value, list) else [value]:
            if isinstance(names, Mapping):
                raise refusal(names, "unknown format: `nodes` is a list of hostlists, or maps them to their details")
            builder.add(builder.expand(text(names, "a hostlist"), "nodes"), names, **vars(scope))


def _path(value: object) -> list[str]:
    if isinstance(value, str) and value.count("/") >= MAX_DEPTH:
        raise refusal(value, f"domains nest past the limit of {MAX_DEPTH} levels")
    names = value.split("/") if isinstance(value, str) else [text(each, "a domain") for each in items(value, "path")]
    if not all(names):
        raise refusal(value, "a domain has no name")
    return names


def _narrow(scope: _Scope, given: dict[str, Any], builder: TopologyBuilder) -> _Scope:
    if "gpus" in given and (slots := number(given["gpus"], "gpus")) != scope.slots:
        scope = replace(scope, slots=slots, rails=() if scope.slots else scope.rails)
    if "rails" in given:
        scope = replace(scope, rails=tuple(builder.expand(given["rails"], "rails")))
    if "nvlink" in given:
        name = text(given["nvlink"], "nvlink")
        if not getattr(name, "quoted", False) and flag(name) is not None:
            name = ("/".join(scope.path) or "all") if flag(name) else ""
        scope = replace(scope, nvlink=name)
    return scope

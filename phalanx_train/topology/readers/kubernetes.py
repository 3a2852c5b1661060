"""Kubernetes objects, parsed from files or fetched from the API. They are read together: one may explain another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from phalanx_train.topology.readers import dra, labels
from phalanx_train.topology.readers.survey import Survey
from phalanx_train.topology.readers.values import Table, dig, fields, items, origin, text


def recognises(document: object) -> bool:
    if isinstance(document, list):
        return any(map(recognises, document))
    return isinstance(document, Mapping) and any(key.lower() in ("kind", "items") for key in document)


def read(documents: Iterable[Any], survey: Survey) -> None:
    """Takes objects, `List`s of them and plain lists. Kinds that say nothing of topology are passed over."""
    objects = defaultdict(list)
    for document in documents:
        for kind, each in _flatten(document, ""):
            objects[kind].append(each)
    nodes = objects["node"] + [node for cluster in objects["cluster"] for node in _kind_nodes(cluster)]
    specs = (dig(each, "spec") for each in objects["resourceslice"])
    sliced = {text(dig(spec, "nodeName"), "nodeName") for spec in specs if dig(spec, "driver") == "gpu.nvidia.com"}
    labels.read(nodes, objects["topology"], sliced, survey)
    dra.read(objects["resourceslice"], survey)


def _flatten(value: object, implied: str) -> Iterator[tuple[str, Any]]:
    """The API leaves the kind out of the items of a NodeList."""
    if isinstance(value, list):
        for each in value:
            yield from _flatten(each, implied)
        return
    given = fields(value, "a Kubernetes object")
    kind = text(given.get("kind"), "kind").lower()
    if "items" in given:
        yield from _flatten(items(given["items"], "items"), kind.removesuffix("list"))
    else:
        yield kind or implied, value


def _kind_nodes(cluster: object) -> Iterator[Table]:
    """The nodes that kind would make from this configuration, under the names that it would give them."""
    seen: Counter[str] = Counter()
    for entry in items(dig(cluster, "nodes"), "nodes"):
        role = text(dig(entry, "role"), "role") or "control-plane"
        seen[role] += 1
        name = f"{text(dig(cluster, 'name'), 'name') or 'kind'}-{role}{seen[role] if seen[role] > 1 else ''}"
        node = Table(metadata={"name": name, "labels": dig(entry, "labels")})
        node.origin = origin(entry)
        yield node

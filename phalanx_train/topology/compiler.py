"""Compiles topology files, in any format that `readers/registry.py` lists, into the nodes of a tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import webencodings

from phalanx_train.errors import UsageError
from phalanx_train.topology import document
from phalanx_train.topology.builder import TopologyBuilder
from phalanx_train.topology.readers import kubernetes
from phalanx_train.topology.readers.registry import FORMATS, DocumentFormat, TextFormat
from phalanx_train.topology.tree import Node
from phalanx_train.topology.values import refusal

MAX_BYTES = 64 * 2**20
# An item takes a hundred times its size once it is parsed, so what comes between items is counted first.
_SEPARATORS = (("\n", "lines", 2_000_000), (",", "commas", 2_000_000), ("- ", "list items", 1_000_000))

_KNOWN = "the formats are " + ", ".join(each.name for each in FORMATS)


@dataclass(frozen=True)
class Compiled:
    """The nodes that the inputs describe, and the warnings about those inputs."""

    nodes: tuple[Node, ...]
    notices: tuple[str, ...]
    switched: frozenset[str] = frozenset()  # the nodes above which every switch is known


def compile_files(paths: Sequence[str]) -> Compiled:
    """Read these files, each in any format, and merge what they say of each node. Raises `UsageError`."""
    builder, results = TopologyBuilder(), defaultdict(list)
    for path in dict.fromkeys(paths):
        builder.next_file()
        for form, result in _read_formats(_read(path), path, builder):
            results[form].append(result)
    for form in FORMATS:
        if form.finish and form in results:
            form.finish(results[form], builder)
    if not (builder.names or builder.flat):
        raise UsageError(f"{', '.join(paths)}: no node is named here; {_KNOWN}")
    return Compiled(builder.nodes(), tuple(builder.notices), frozenset(builder.switched))


def compile_objects(objects: Iterable[Any]) -> Compiled:
    """The nodes that Kubernetes objects describe. It takes objects, or lists of them, as the API's JSON decodes."""
    builder = TopologyBuilder()
    kubernetes.read(objects, builder)
    return Compiled(builder.nodes(), tuple(builder.notices))


def _read_formats(
    content: str, path: str, builder: TopologyBuilder
) -> Iterator[tuple[TextFormat | DocumentFormat, object]]:
    """Give a file to the readers that recognise it. Yields each of their formats, with what its `read` returned."""
    for form in FORMATS:
        if isinstance(form, TextFormat) and form.recognises(content):
            yield form, form.read(content, path, builder)
            return
    if not (documents := document.parse(content, path)):
        raise UsageError(f"{path}:1: the file is empty")
    for form in FORMATS:
        if isinstance(form, DocumentFormat) and (recognised := list(filter(form.recognises, documents))):
            documents = [each for each in documents if not form.recognises(each)]
            yield form, form.read(recognised, builder)
    if documents:
        raise refusal(documents[0], f"unknown format; {_KNOWN}")


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read this topology file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: the file is past the limit of {MAX_BYTES >> 20} MiB")
    content, _ = webencodings.decode(data, "utf-8", errors="backslashreplace")
    content = content.replace("\r\n", "\n").replace("\r", "\n")
    for separator, name, limit in _SEPARATORS:
        if content.count(separator) > limit:
            raise UsageError(f"{path}: the file is past the limit of {limit:,} {name}")
    return content

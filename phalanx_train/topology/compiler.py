"""From topology files, in any format that `readers` knows, to the nodes of a tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import webencodings

from phalanx_train.errors import UsageError
from phalanx_train.topology.readers import document, kubernetes, native, nvidia_smi, slurm
from phalanx_train.topology.readers.survey import Survey
from phalanx_train.topology.readers.values import refusal
from phalanx_train.topology.tree import Node

MAX_BYTES = 64 * 2**20
# An item takes a hundred times its size once it is parsed, so what comes between items is counted first.
_SEPARATORS = (("\n", "lines", 2_000_000), (",", "commas", 2_000_000), ("- ", "list items", 1_000_000))

_FORMATS = (
    "Phalanx's own (with `domains` or `nodes`), Slurm's topology.conf and topology.yaml, "
    "Kubernetes Nodes and ResourceSlices, a Kueue Topology, and `nvidia-smi topo -m`"
)


@dataclass(frozen=True)
class Compiled:
    nodes: tuple[Node, ...]
    notices: tuple[str, ...]
    switched: frozenset[str] = frozenset()  # the nodes above which every switch is known


def compile_files(paths: Sequence[str]) -> Compiled:
    survey, objects, machines = Survey(), [], []
    for path in dict.fromkeys(paths):
        content = _read(path)
        survey.next_file()
        if slurm.recognises_conf(content):
            slurm.read_conf(content, path, survey)
        elif nvidia_smi.recognises(content):
            machines.append(nvidia_smi.parse(content, path, survey))
        else:
            objects += _read_documents(content, path, survey)
    kubernetes.read(objects, survey)
    nvidia_smi.apply(machines, survey)
    if not (survey.names or survey.flat):
        raise UsageError(f"{', '.join(paths)}: no node is named here; the formats are {_FORMATS}")
    return Compiled(survey.nodes(), tuple(survey.notices), frozenset(survey.switched))


def compile_objects(objects: Iterable[Any]) -> Compiled:
    """From Kubernetes objects, or lists of them, as the API's JSON decodes."""
    survey = Survey()
    kubernetes.read(objects, survey)
    return Compiled(survey.nodes(), tuple(survey.notices))


def _read_documents(content: str, path: str, survey: Survey) -> list[Any]:
    """Returns those of Kubernetes, which must wait for the other files."""
    objects, topologies = [], []
    if not (documents := document.parse(content, path)):
        raise UsageError(f"{path}:1: the file is empty")
    for each in documents:
        if kubernetes.recognises(each):
            objects.append(each)
        elif slurm.recognises_yaml(each):
            topologies += each
        elif native.recognises(each):
            native.read(each, survey)
        else:
            raise refusal(each, f"unknown format; the formats are {_FORMATS}")
    if topologies:
        slurm.read_yaml(topologies, survey)
    return objects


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

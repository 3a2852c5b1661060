"""The topology formats that Phalanx reads.

To add one, write a module in this folder and list it in `FORMATS`. `native.py` is the shortest example. Then add a
sample to `EVERY_FORMAT` in tests/topology/inputs.py, and describe the format in docs/topology.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phalanx_train.topology.builder import TopologyBuilder
from phalanx_train.topology.readers import kubernetes, native, nvidia_smi, slurm


@dataclass(frozen=True)
class TextFormat:
    """A format with a syntax of its own. Its reader gets a file's text and name, and adds nodes to the builder."""

    name: str  # for the error that lists the formats
    recognises: Callable[[str], bool]
    read: Callable[[str, str, TopologyBuilder], object]
    # For a format that depends on other files: called once all have been read, with what `read` returned for each.
    finish: Callable[[list[Any], TopologyBuilder], None] | None = None


@dataclass(frozen=True)
class DocumentFormat:
    """A format in YAML or JSON. Its reader gets those of a file's parsed documents that it recognises."""

    name: str
    recognises: Callable[[object], bool]
    read: Callable[[list[Any], TopologyBuilder], object]
    finish: Callable[[list[Any], TopologyBuilder], None] | None = None  # as for a `TextFormat`


# A file that no text format recognises is parsed as YAML or JSON. Of each kind, the first that recognises an input
# reads it. `finish` is called in this order too: nvidia-smi describes the nodes that the others name, so it is last.
FORMATS: tuple[TextFormat | DocumentFormat, ...] = (
    DocumentFormat(
        "Kubernetes Nodes and ResourceSlices, a Kueue Topology",
        kubernetes.recognises,
        read=lambda documents, _: documents,
        finish=kubernetes.read,
    ),
    DocumentFormat("Phalanx's own (with `domains` or `nodes`)", native.recognises, native.read),
    TextFormat("Slurm's topology.conf", slurm.recognises_conf, slurm.read_conf),
    DocumentFormat("Slurm's topology.yaml", slurm.recognises_yaml, slurm.read_yaml),
    TextFormat("`nvidia-smi topo -m`", nvidia_smi.recognises, nvidia_smi.parse, finish=nvidia_smi.apply),
)

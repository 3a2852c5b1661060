"""`phalanx topology`."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator

from phalanx_launcher.util.text import printable, some
from phalanx_train.errors import ExitCode
from phalanx_train.topology import Domain, Node, Tree, hostlist
from phalanx_train.topology.compiler import Compiled, compile_files

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    parser.description = (
        "Compile topology files into one tree, and draw it. Each file's format is told from its content."
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="Phalanx's, Slurm's, Kubernetes' or nvidia-smi's")
    parser.add_argument("--json", action="store_true", help="print JSON, which is a topology file too")
    parser.set_defaults(run=_run)


def read_topology(files: list[str]) -> Compiled:
    compiled = compile_files(files)
    for notice in compiled.notices:
        log.warning("%s", notice)
    return compiled


def read_nodes(files: list[str]) -> tuple[Node, ...]:
    return read_topology(files).nodes


def _run(flags: Namespace) -> ExitCode:
    tree = Tree(read_nodes(flags.files))
    if flags.json:
        nodes = {
            name: {"path": node.path, "gpus": node.slots or None, "nvlink": node.nvlink, "rails": node.rails}
            for name, node in tree.nodes.items()
        }
        print(json.dumps({"nodes": nodes}, indent=2))
        return ExitCode.SUCCESS
    encoding = sys.stdout.encoding or "utf-8"
    for line in _draw(tree, ("├─ ", "│  ", "└─ ") if encoding.lower().startswith("utf") else ("|- ", "|  ", "`- ")):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
    return ExitCode.SUCCESS


def _draw(tree: Tree, strokes: tuple[str, str, str]) -> Iterator[str]:
    fork, trunk, corner = strokes
    nodes: Counter[Domain] = Counter()
    gpus: Counter[Domain] = Counter()
    for name, home in tree.home.items():
        for domain in home.upwards():
            nodes[domain] += 1
            gpus[domain] += tree.nodes[name].slots

    def lines(domain: Domain) -> Iterator[str]:
        size = some(nodes[domain], "node") + f", {some(gpus[domain], 'GPU')}" * bool(gpus[domain])
        yield f"{domain.path[-1] if domain.path else 'cluster'} ({size})"
        branches = [*(iter([line]) for line in _alike(tree, domain)), *map(lines, domain.children)]
        for branch in branches:
            last = branch is branches[-1]
            yield (corner if last else fork) + next(branch)
            yield from (("   " if last else trunk) + line for line in branch)

    return lines(tree.root)


def _alike(tree: Tree, domain: Domain) -> Iterator[str]:
    """One line for each kind of node that hangs from this domain."""
    kinds = defaultdict(list)
    for name in domain.nodes:
        kinds[tree.nodes[name].slots, tree.nodes[name].rails].append(name)
    for (slots, rails), names in kinds.items():
        each = f": {some(slots, 'GPU')}{' each' * (len(names) > 1)}" * bool(slots)
        yield hostlist.compress(names) + each + f", rails {hostlist.compress(rails)}" * bool(rails)

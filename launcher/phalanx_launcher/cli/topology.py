"""`phalanx topology`: compiles topology files, and draws their tree."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator

import rich.tree

from phalanx_launcher.cli.terminal import branch, lines_of
from phalanx_launcher.util.text import some
from phalanx_train.errors import ExitCode
from phalanx_train.topology import Domain, Tree, hostlist
from phalanx_train.topology.compiler import Compiled, compile_files

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx topology`."""
    parser.description = (
        "Compile topology files into one tree, and draw it. Each file's format is told from its content."
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="Phalanx's, Slurm's, Kubernetes' or nvidia-smi's")
    parser.add_argument("--json", action="store_true", help="print JSON, which is a topology file too")
    parser.set_defaults(run=_run)


def read_topology(files: list[str]) -> Compiled:
    """Compile these topology files, and log their notices as warnings."""
    compiled = compile_files(files)
    for notice in compiled.notices:
        log.warning("%s", notice)
    return compiled


def _run(flags: Namespace) -> ExitCode:
    tree = Tree(read_topology(flags.files).nodes)
    if flags.json:
        nodes = {
            name: {"path": node.path, "gpus": node.slots or None, "nvlink": node.nvlink, "rails": node.rails}
            for name, node in tree.nodes.items()
        }
        print(json.dumps({"nodes": nodes}, indent=2))
    else:
        print("\n".join(lines_of(_draw(tree))))
    return ExitCode.SUCCESS


def _draw(tree: Tree) -> rich.tree.Tree:
    nodes: Counter[Domain] = Counter()
    gpus: Counter[Domain] = Counter()
    for name, home in tree.home.items():
        for domain in home.upwards():
            nodes[domain] += 1
            gpus[domain] += tree.nodes[name].slots

    def subtree(domain: Domain) -> rich.tree.Tree:
        size = some(nodes[domain], "node") + (f", {some(gpus[domain], 'GPU')}" if gpus[domain] else "")
        children = [*map(branch, _node_lines(tree, domain)), *map(subtree, domain.children)]
        return branch(f"{domain.path[-1] if domain.path else 'cluster'} ({size})", children)

    return subtree(tree.root)


def _node_lines(tree: Tree, domain: Domain) -> Iterator[str]:
    """One line for each kind of node directly under this domain."""
    kinds = defaultdict(list)
    for name in domain.nodes:
        kinds[tree.nodes[name].slots, tree.nodes[name].rails].append(name)
    for (slots, rails), names in kinds.items():
        line = hostlist.compress(names)
        if slots:
            line += f": {some(slots, 'GPU')}" + (" each" if len(names) > 1 else "")
        yield f"{line}, rails {hostlist.compress(rails)}" if rails else line

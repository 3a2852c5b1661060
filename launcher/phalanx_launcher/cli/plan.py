"""`phalanx plan`: shows where the planner would place a gang, or how it would repair one."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import replace
from typing import Any

from phalanx_launcher.cli.topology import read_topology
from phalanx_train.errors import ExitCode, InfrastructureError, UsageError
from phalanx_train.planner import Cluster, Layout, Placement, Workload, place, replan
from phalanx_train.planner.costs import volume_cost
from phalanx_train.planner.placement import why_not
from phalanx_train.topology import Domain, Tree, hostlist
from phalanx_train.topology.tree import LEAF_SWITCH
from phalanx_train.util.escaping import printable
from phalanx_train.util.parsing import whole_number

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx plan`."""
    parser.description = "Show where a gang would be placed or, with --fail, how it would be repaired, and why."
    parser.add_argument("--topology", action="append", required=True, metavar="FILE", help="may be repeated")
    parser.add_argument("--gpus-per-node", type=int, metavar="G", help="needed unless the files say")
    parser.add_argument("--ranks", type=int, required=True, metavar="N")
    parser.add_argument("--min-ranks", type=int, metavar="N", help="the gang may shrink to this, as a last resort")
    parser.add_argument("--tp", type=int, default=1, metavar="T")
    parser.add_argument("--pp", type=int, default=1, metavar="P")
    parser.add_argument("--busy", default="", metavar="HOSTLIST", help="nodes that other jobs have")
    parser.add_argument("--fail", default="", metavar="HOSTLIST", help="nodes that fail after the placement")
    parser.add_argument(
        "--spares",
        action="append",
        default=[],
        metavar="[DOMAIN=]N",
        help="keep N nodes of each leaf switch, or of one domain, for repairs",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    answer = _plan(flags)
    if flags.json:
        print(json.dumps(answer, indent=2))
        return ExitCode.SUCCESS
    lines = {
        "nodes": hostlist.compress(answer["nodes"]),
        "ranks": "{ranks} = TP {tp} x PP {pp} x DP {dp}".format(**answer),
        "span": f"{'/'.join(answer['span']) or 'the cluster'} (level {answer['level']})",
        "cost C": f"{answer['cost']:.3g} GPU-seconds of communication a step, modelled",
        "why": answer["why"],
    }
    if flags.fail:
        lines["before"] = f"{hostlist.compress(answer['before'])} (level {answer['level_before']})"
        lines["moved"] = f"{answer['ranks_moved']} ranks"
    for name, value in lines.items():
        print(f"{name:8}{printable(value)}")
    return ExitCode.SUCCESS


def _plan(flags: Namespace) -> dict[str, Any]:
    for name in ("gpus_per_node", "ranks", "min_ranks", "tp", "pp"):
        if (value := getattr(flags, name)) is not None and not 0 < value < 2**24:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {value}")
    topology = read_topology(flags.topology)
    nodes, files = topology.nodes, ", ".join(flags.topology)
    counts = {node.slots for node in nodes} - {0}
    if not (slots := flags.gpus_per_node or (counts.pop() if len(counts) == 1 else 0)):
        raise UsageError(f"{files} gives no one number of GPUs for a node; give --gpus-per-node")
    if flags.ranks % (flags.tp * flags.pp):
        raise UsageError(f"--ranks {flags.ranks} is not a whole multiple of --tp {flags.tp} x --pp {flags.pp}")
    if (flags.min_ranks or 0) > flags.ranks:
        raise UsageError(f"--min-ranks {flags.min_ranks} is more than --ranks {flags.ranks}")
    tree = Tree(replace(node, slots=slots) for node in nodes)
    busy, failed = (_known(tree, flag, getattr(flags, flag), files) for flag in ("busy", "fail"))
    too_small = {node.name for node in nodes if 0 < node.slots < slots}
    cluster = Cluster(tree, tree.nodes.keys() - busy - too_small, _spares(tree, flags.spares))

    most = -(-flags.ranks // slots)
    layout = Layout(min(slots, flags.ranks), flags.tp, flags.pp)
    least = min(-(-(flags.min_ranks or flags.ranks) // slots), most)
    if not (placement := place(cluster, layout, least, most)):
        raise UsageError(f"{flags.ranks} ranks do not fit {files}: {why_not(cluster, layout, least, most)}")
    if len(placement.nodes) > 1 and not placement.span.path and topology.switched.issuperset(placement.nodes):
        log.warning("the gang spans domains that no switch in %s joins; they are taken to be connected", files)
    if not (lost := failed & set(placement.nodes)):
        why = "the narrowest domain that has room, and of those the fullest"
        if len(placement.nodes) < most:
            why += "; there is no room for all of the ranks"
        if failed:
            why += "; no node of it fails"
        return _describe(placement, placement, layout, flags.ranks, why)
    cluster.take([*placement.nodes, *failed])
    if not (repair := replan(cluster, placement, layout, lost, least)):
        raise InfrastructureError(f"nothing can replace {hostlist.compress(sorted(lost))}, so the job would wait")
    return _describe(repair.placement, placement, layout, flags.ranks, repair.remedy)


def _describe(placement: Placement, before: Placement, layout: Layout, ranks: int, why: str) -> dict[str, Any]:
    ranks = min(ranks, len(placement.nodes) * layout.slots)
    return {
        "nodes": list(placement.nodes),
        "ranks": ranks,
        "tp": layout.tp,
        "pp": layout.pp,
        "dp": ranks // (layout.tp * layout.pp),
        "span": list(placement.span.path),
        "level": placement.level,
        "cost": volume_cost(placement, layout, Workload(), ranks),
        "why": why,
        "before": list(before.nodes),
        "level_before": before.level,
        "ranks_moved": layout.slots * sum(old != new for old, new in zip(before.nodes, placement.nodes, strict=False)),
    }


def _known(tree: Tree, flag: str, text: str, files: str) -> set[str]:
    names = set(hostlist.expand(text)) if text else set()
    if unknown := names - tree.nodes.keys():
        raise UsageError(f"--{flag} names {min(unknown)}, which is not in {files}")
    return names


def _spares(tree: Tree, rules: list[str]) -> dict[Domain, int]:
    spares: dict[Domain, int] = {}
    # Some clouds label each host, which makes a "switch" of one node.
    sizes = Counter(domain for home in tree.home.values() for domain in home.upwards())
    leaf = min((d.level for d, size in sizes.items() if size > 1 and d.level >= LEAF_SWITCH), default=LEAF_SWITCH)
    for rule in rules:
        name, _, digits = rule.rpartition("=")
        domains = [d for d in tree.root.downwards() if ("/".join(d.path) == name if name else d.level == leaf)]
        if (count := whole_number(digits)) is None or not domains:
            raise UsageError(f"--spares {rule} is neither N nor DOMAIN=N, for a domain's whole path such as pod1/rack2")
        spares |= dict.fromkeys(domains, count)
    return spares

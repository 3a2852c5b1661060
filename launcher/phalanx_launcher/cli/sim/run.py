"""Runs the simulation that the flags ask for. It is imported late, because it needs numpy."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from phalanx_launcher.cli.sim import MAX_NODES, report
from phalanx_launcher.cli.topology import read_topology
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.sim import Track
from phalanx_train.sim.ettr import GPU_MTBF, HOUR, Regime
from phalanx_train.sim.experiments import draw, occupancy, run_experiments
from phalanx_train.sim.fleet import Fleet, node_wide_tp, populate, reference_tree
from phalanx_train.sim.policies import RepairPolicy
from phalanx_train.sim.replay import locate, replay
from phalanx_train.sim.sizing import Site, advise
from phalanx_train.sim.tables import reproduce
from phalanx_train.sim.timing import Latency, time_place, time_replan
from phalanx_train.sim.trace import read_trace
from phalanx_train.topology import Tree

T = TypeVar("T")
_Result = tuple[dict[str, Any], report.SimReport]
_GPUS_PER_NODE = 8


def simulate(flags: Namespace) -> ExitCode:
    """Run one simulation with a progress bar, and print its result."""
    if flags.plot:
        report.check_plot(flags.plot)
    simulation = {"size": _size, "replay": _replay, "placement": _placement, "ettr": _ettr}[flags.simulation]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:

        def track(items: Sequence[T], description: str) -> Iterable[T]:
            return progress.track(items, description=description)

        figures, shown = simulation(flags, track)
    if flags.json:
        print(json.dumps({"simulated": True, "seed": flags.seed, **figures}, indent=2))
    else:
        report.show(shown)
    if flags.plot:
        report.save_plot(shown.charts, flags.plot)
    return ExitCode.SUCCESS


def _size(flags: Namespace, track: Track) -> _Result:
    tree = _tree(flags)
    mtbf = flags.node_mtbf * HOUR if flags.node_mtbf else GPU_MTBF / node_wide_tp(tree).slots
    site = Site(mtbf, flags.repair * HOUR, flags.recovery, flags.snapshot_cost, flags.seal_lag)
    advice = advise(tree, site, flags.seed, track)
    return {"assumed_seconds": asdict(site), **asdict(advice)}, report.of_advice(site, advice)


def _replay(flags: Namespace, track: Track) -> _Result:
    if flags.snapshot_cost >= flags.interval:
        raise UsageError("--snapshot-cost must be less than --interval")
    regime = Regime(flags.interval, flags.snapshot_cost / flags.interval, flags.recovery, seal_lag=flags.seal_lag)
    trace, fleet = read_trace(flags.trace), _fleet(flags, track)
    unplaced = len(set(trace.nodes) - fleet.cluster.tree.nodes.keys())
    try:
        trace = locate(trace, fleet.cluster.tree, flags.seed)
    except UsageError as error:
        raise UsageError(f"{flags.trace}: {error}; give a larger --nodes or --topology") from None
    tightens = not flags.no_tightening
    results = {str(each): replay(fleet, trace, each, regime, flags.seed, track, tightens) for each in RepairPolicy}
    cluster = occupancy(fleet)
    return {
        "trace": {
            "outages": len(trace.outages),
            "nodes": len(trace.nodes),
            "nodes_placed_at_random": unplaced,
            "seconds": trace.duration,
        },
        "cluster": asdict(cluster),
        "policies": {name: asdict(result) for name, result in results.items()},
    }, report.of_replay(trace, unplaced, cluster, results)


def _placement(flags: Namespace, track: Track) -> _Result:
    fleet = _fleet(flags, track)
    experiments = run_experiments(fleet, flags.failures, flags.seed, flags.by_node, track)
    figures, timings = asdict(experiments), {}
    if flags.timings:
        replans = time_replan(fleet, track(draw(fleet.gangs, flags.failures, flags.seed, flags.by_node), "Timings"))
        seconds = {"place": time_place(fleet)} | {f"replan: {key.name.lower()}": each for key, each in replans.items()}
        timings = {name: Latency.of(each) for name, each in seconds.items()}
        figures["measured_on_this_machine"] = {name: asdict(each) for name, each in timings.items()}
    return figures, report.of_experiments(experiments, timings)


def _ettr(flags: Namespace, track: Track) -> _Result:
    tables = reproduce(flags.runs, flags.seed, flags.fails_in_recovery, flags.late_seals, track)
    return asdict(tables), report.of_tables(tables)


def _fleet(flags: Namespace, track: Track) -> Fleet:
    return populate(_tree(flags), flags.fill, flags.spares_per_pod, flags.seed, flags.churn, track)


def _tree(flags: Namespace) -> Tree:
    if not flags.topology:
        return reference_tree(flags.nodes, flags.gpus_per_node or _GPUS_PER_NODE)
    nodes, files = read_topology(flags.topology).nodes, ", ".join(flags.topology)
    if not 1 <= len(nodes) <= MAX_NODES:
        raise UsageError(f"{files}: there are {len(nodes):,} nodes, and the simulator takes 1 to {MAX_NODES:,}")
    sizes = {flags.gpus_per_node} if flags.gpus_per_node else {node.slots for node in nodes} - {0}
    if len(sizes) > 1:
        raise UsageError(
            f"{files}: nodes have {min(sizes)} to {max(sizes)} GPUs; simulate one size with --gpus-per-node"
        )
    return Tree(replace(node, slots=max(sizes, default=_GPUS_PER_NODE)) for node in nodes)

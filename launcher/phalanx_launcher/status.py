"""`phalanx status`."""

import asyncio
import json
from argparse import ArgumentParser, Namespace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from phalanx_launcher.jobs import add_job_flags, endpoint_of, read_view
from phalanx_launcher.text import printable
from phalanx_train.errors import ExitCode
from phalanx_train.protocol.view import View


def register(parser: ArgumentParser) -> None:
    parser.description = "Show a job's phase, epoch, nodes and last sealed checkpoint."
    add_job_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    summary = summarise(asyncio.run(read_view(endpoint_of(flags), flags.rdzv_id)))
    if flags.json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)
    return ExitCode.SUCCESS


def summarise(view: View) -> dict[str, Any]:
    job = view.job
    spares = [seen.record.peer for _, seen in sorted(view.agents.items()) if seen.record.peer not in job.members]
    nodes = [
        {
            "node": peer.node,
            "role": "member" if peer in job.members else "spare",
            "ranks": list(job.ranks(peer)) if peer in job.members else [],
            "health": "left" if job.phase.final and not view.report(peer) else view.health(peer).name.lower(),
            "warm": bool((report := view.report(peer)) and report.warm),
            "path": list(peer.rack),
            "host": peer.host,
            "port": peer.port,
        }
        for peer in (*job.members, *spares)
    ]
    sealed = view.seals[0].checkpoint if view.seals else None
    return {
        "job": view.keys.job_id,
        "phase": job.phase.value,
        "reason": job.reason or None,
        "epoch": job.epoch,
        "placed": job.placed or None,
        "restarts": job.restarts.count,
        "last_cause": str(job.cause) if job.cause else None,
        "sealed": sealed and {"epoch": sealed.epoch, "step": sealed.step},
        "nodes": nodes,
    }


def _text(value: object) -> Text:
    """Names and messages are users' text: neither markup nor escape sequences."""
    return Text(printable(str(value)))


def _show(summary: dict[str, Any]) -> None:
    sealed = summary["sealed"]
    facts = Table.grid(padding=(0, 2))
    facts.add_column()
    facts.add_column(overflow="fold")
    for name, value in {
        "job": summary["job"],
        "phase": summary["phase"] + (f": {summary['reason']}" if summary["reason"] else ""),
        "epoch": summary["epoch"],
        "restarts": summary["restarts"],
        "last seal": f"step {sealed['step']}, in epoch {sealed['epoch']}" if sealed else "none",
        "last fault": summary["last_cause"] or "none",
    }.items():
        facts.add_row(name, _text(value))
    if summary["placed"]:
        facts.add_row("placed", _text(summary["placed"]))
    nodes = Table(box=None, pad_edge=False)
    for column in ("node", "role", "ranks", "health", "warm", "host"):
        nodes.add_column(column, overflow="fold")
    for node in summary["nodes"]:
        ranks = "-".join(dict.fromkeys(map(str, node["ranks"][:1] + node["ranks"][-1:])))
        cells = (node["node"], node["role"], ranks, node["health"], "yes" if node["warm"] else "no", node["host"])
        nodes.add_row(*map(_text, cells))
    Console().print(facts, "", nodes)

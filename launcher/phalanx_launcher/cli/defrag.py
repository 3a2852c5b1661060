"""`phalanx defrag`: moves a running job onto spares that give it a narrower placement."""

import asyncio
import contextlib
import json
from argparse import ArgumentParser, Namespace
from typing import Any

from phalanx_launcher.cli.orders import Orders, why_not_orderable
from phalanx_launcher.util.jobs import add_job_flags, connected, endpoint_of, job_ids, view_of
from phalanx_train.errors import ExitCode, PhalanxError
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.keys import title_of
from phalanx_train.protocol.moves import Tightening
from phalanx_train.protocol.orders import tightening
from phalanx_train.protocol.records import Phase, RecordError
from phalanx_train.protocol.view import View
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Store
from phalanx_train.util.escaping import printable


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx defrag`."""
    parser.description = (
        "Of the store's jobs that have spares for a tighter placement, move the one that has the least to copy. "
        "No step is lost. With --rdzv-id, only that job is considered."
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would move")
    add_job_flags(parser, default_id=None)
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    result = asyncio.run(_defragment(flags))
    if flags.json:
        print(json.dumps(result))
    elif result["job"] is None:
        print("no running job has the spares for a tighter placement")
    else:
        job, verb = title_of(result["job"]), "has moved" if result["moved"] else "would move"
        print(printable("{0} {1} {ranks} ranks: it spanned {from}, and fits in {to}".format(job, verb, **result)))
    return ExitCode.SUCCESS


async def _defragment(flags: Namespace) -> dict[str, Any]:
    async with connected(endpoint := endpoint_of(flags)) as store:
        if not (moves := await _possible(store, endpoint, flags.rdzv_id)):
            return {"job": None, "moved": False}
        job_id = min(moves, key=lambda job_id: (moves[job_id].size, moves[job_id].ranks))
        move = moves[job_id]
        nodes = move.after.nodes if flags.dry_run else await _move(Orders(store, endpoint, job_id))
    spans = {"from": str(move.before.span), "to": str(move.after.span)}
    return {"job": job_id, "moved": not flags.dry_run, **spans, "ranks": move.ranks, "bytes": move.size, "nodes": nodes}


async def _possible(store: Store, endpoint: Endpoint, only: str | None) -> dict[str, Tightening]:
    views = [] if only is None else [await view_of(store, endpoint, only)]
    for job_id in await job_ids(store) if only is None else ():
        with contextlib.suppress(RecordError):  # another version's job
            views.append(await view_of(store, endpoint, job_id))
    return {view.keys.job_id: move for view in views if not why_not_orderable(view) and (move := tightening(view))}


async def _move(job: Orders) -> tuple[str, ...]:
    def order(view: View) -> Decision:
        if move := tightening(view):
            return move.decision
        raise PhalanxError(f"{view.keys.title} has changed meanwhile; nothing is moved")

    before = await job.give(order)
    after = await job.follow(lambda view: view.job.phase is Phase.RUN and view.job.epoch > before.job.epoch)
    if after.job.members == before.job.members:
        raise PhalanxError(f"{after.keys.title} has not moved: it has ended, or its spares have gone")
    return tuple(member.node for member in after.job.members)

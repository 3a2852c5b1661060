"""`phalanx status`: reads a job from its store, once or at each change, and draws it for a terminal."""

import asyncio
import contextlib
import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from rich.live import Live
from rich.text import Text
from rich.tree import Tree

from phalanx_launcher.cli.terminal import branch, columns, lines_of
from phalanx_launcher.observe.emitter import troubles
from phalanx_launcher.observe.tally import Tally, effective, tally_in
from phalanx_launcher.util.jobs import add_job_flags, connected, endpoint_of, view_of
from phalanx_launcher.util.text import effective_time, some
from phalanx_train.errors import ExitCode, InfrastructureError
from phalanx_train.protocol.keys import UNNAMED, Keys
from phalanx_train.protocol.view import ANSWER_WINDOW, RecordCache, View
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.failures import RefusedError
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import Change, Span, Store, StoreUnavailableError
from phalanx_train.util.aio import Notifier, Tasks
from phalanx_train.util.escaping import printable

Summary = dict[str, Any]
Row = tuple[str, ...]

_MIN_INTERVAL = 0.25  # seconds between two views, unless the job's own record changes: seals can come by the hundred
_PING_INTERVAL = 1.0
_TIMEOUT = 30.0  # seconds for which a store that may come back can be away
_HEADING = "node", "role", "ranks", "health", "warm", "host"


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx status`."""
    parser.description = "Show a job's phase, RRP epoch, nodes, last sealed checkpoint and effective training time."
    add_job_flags(parser)
    parser.add_argument("--watch", action="store_true", help="show each change until the job ends")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    endpoint = endpoint_of(flags)
    if flags.watch:
        with contextlib.suppress(KeyboardInterrupt), _display(flags.json) as show:
            asyncio.run(_watch(endpoint, flags.rdzv_id, show))
    else:
        summary = asyncio.run(_read(endpoint, flags.rdzv_id))
        print(json.dumps(summary, indent=2) if flags.json else draw(summary))
    return ExitCode.SUCCESS


async def _read(endpoint: Endpoint, job_id: str) -> Summary:
    async with connected(endpoint) as store:
        view = await view_of(store, endpoint, job_id)
        return summarise(view, tally_in((await store.read(Span(view.keys.tally))).entries, view.job.run))


async def _watch(endpoint: Endpoint, job_id: str, show: Callable[[Summary], None]) -> None:
    async with connected(endpoint) as store:
        keys, shown = (await view_of(store, endpoint, job_id)).keys, None
        async with contextlib.aclosing(_JobFollower(store, endpoint, keys).changes()) as changes:
            async for view, tally in changes:
                if (summary := summarise(view, tally)) != shown:
                    show(shown := summary)


@contextlib.contextmanager
def _display(as_json: bool) -> Iterator[Callable[[Summary], None]]:
    if as_json:
        yield lambda summary: print(json.dumps(summary), flush=True)
    elif not sys.stdout.isatty():
        yield lambda summary: print(draw(summary), end="\n\n", flush=True)
    else:
        with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
            yield lambda summary: live.update(Text(draw(summary)), refresh=True)


def summarise(view: View, tally: Tally | None = None) -> Summary:
    """The job as `phalanx status --json` prints it."""
    job, concerns = view.job, _concerns(view)
    ranks, first = {}, 0
    for member in job.members:
        ranks[member], first = range(first, first + member.workers), first + member.workers
    spares = [seen.record.peer for _, seen in sorted(view.agents.items()) if seen.record.peer not in ranks]
    nodes = [
        {
            "node": peer.node,
            "role": "member" if peer in ranks else "spare",
            "ranks": list(ranks.get(peer, ())),
            "health": "left" if job.phase.final and not view.report(peer) else view.liveness(peer).name.lower(),
            "standings": list(concerns.get(peer.node, ())),
            "warm": bool((report := view.report(peer)) and report.warm),
            "path": list(peer.rack),
            "host": peer.host,
            "port": peer.port,
        }
        for peer in (*job.members, *spares)
    ]
    sealed = view.seals[0].checkpoint if view.seals else None
    now = time.time() if view.live else 0.0  # a job that nobody runs loses no more time
    spent = effective(tally, job, sealed.step if sealed else 0, now) if tally else None
    return {
        "job": view.keys.job_id,
        "phase": job.phase.value,
        "reason": job.reason or None,
        "epoch": job.epoch,
        "placed": job.placed or None,
        "restarts": job.restarts.count,
        "generation": job.generation,
        "on_trial": job.on_trial,
        "last_cause": str(job.cause) if job.cause else None,
        "last_fault": job.cause.fault.value if job.cause else None,
        "sealed": sealed and {"epoch": sealed.epoch, "step": sealed.step},
        "effective": spent and {"share": spent.share, "kept": spent.kept, "ran": spent.ran, "elapsed": spent.elapsed},
        "move": job.move and {"node": job.move.node, "detail": job.move.detail, "step": job.move.step},
        "nodes": nodes,
        "concerns": [
            {"node": node, "standing": standing, "detail": detail}
            for node, details in sorted(concerns.items())
            for standing, detail in details.items()
        ],
    }


def _concerns(view: View) -> dict[str, dict[str, str]]:
    """Each concern's detail, by node and standing. The standing that the job acts on comes first."""
    found: dict[str, dict[str, str]] = {}
    for concern in (*view.concerns.values(), *view.job.barred):
        found.setdefault(concern.node, {}).setdefault(concern.standing.value, concern.detail)
    for node, seen in view.agents.items():
        for standing, detail in troubles(seen.record).items():
            found.setdefault(node, {}).setdefault(standing, detail)
    return found


class _JobFollower:
    """Watches a job's records in its store, for --watch."""

    def __init__(self, store: Store, endpoint: Endpoint, keys: Keys) -> None:
        self._store = store
        self._endpoint = endpoint
        self._cache = RecordCache(keys)
        self._mirror = Mirror(store, keys.everything, self._apply)
        self._notifier = Notifier()
        self._error: BaseException | None = None

    async def changes(self) -> AsyncGenerator[tuple[View, Tally | None], None]:
        """Yield the job's view and tally at each change. The last view has the verdict."""
        tasks, mirror, keys = Tasks(self._fail), self._mirror, self._cache.keys
        tasks.spawn(mirror.run())
        tasks.spawn(self._ping_store())
        revision = 0
        try:
            while True:
                await self._notifier.until(lambda: self._error or mirror.revision > revision)  # noqa: B023
                if self._error and mirror.revision == revision:
                    raise self._error
                revision, job = mirror.revision, self._cache.job
                # As without --watch, an accusation counts at once, with no time allowed for its answer.
                if (view := self._cache.view(now=ANSWER_WINDOW)) is None:
                    raise InfrastructureError(f"the record of {keys.title} has been deleted from the store")
                yield view, tally_in(filter(None, [mirror.entries.get(keys.tally)]), view.job.run)
                if view.job.phase.final:
                    return
                await self._notifier.until(lambda: self._cache.job is not job, _MIN_INTERVAL)  # noqa: B023
        finally:
            await tasks.close()

    def _apply(self, changes: list[Change]) -> None:
        self._cache.apply(changes, 0)
        self._notifier.notify()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._notifier.notify()

    async def _ping_store(self) -> None:
        """Raise once the store has gone, which a watch cannot tell from a store with no changes."""
        answered = time.monotonic()
        while True:
            await asyncio.sleep(_PING_INTERVAL)
            try:
                await self._store.read(Span(self._cache.keys.tally))
                answered = time.monotonic()
            except StoreUnavailableError as error:
                is_gone = self._endpoint.embedded and isinstance(error, RefusedError)
                if is_gone or time.monotonic() > answered + _TIMEOUT:
                    raise InfrastructureError(f"the store has gone before the job's verdict: {error}") from None


def draw(summary: Summary) -> str:
    """The text of `phalanx status`: the job's facts, its nodes by domain, and the concerns about them."""
    notes = [printable(_note(concern)) for concern in summary["concerns"]]
    blocks = columns(list(_facts(summary))), _node_table(summary["nodes"]), notes
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _facts(summary: Summary) -> Iterator[Row]:
    sealed, spent, move = summary["sealed"], summary["effective"], summary["move"]
    if summary["job"] != UNNAMED:
        yield "job", summary["job"]
    yield "phase", summary["phase"] + (f": {summary['reason']}" if summary["reason"] else "")
    yield "RRP epoch", str(summary["epoch"])
    yield "restarts", str(summary["restarts"])
    if summary["generation"]:
        yield "code", f"generation {summary['generation']}" + (", on trial" if summary["on_trial"] else "")
    yield "last seal", f"step {sealed['step']}, in RRP epoch {sealed['epoch']}" if sealed else "none"
    yield "effective", effective_time(spent["elapsed"], spent["kept"], spent["ran"]) if spent else "not known yet"
    yield "last move" if summary["last_fault"] == "move" else "last fault", summary["last_cause"] or "none"
    if summary["placed"]:
        yield "placed", summary["placed"]
    if move:
        when = "" if move["step"] is None else f", after step {move['step']}"
        yield "moving", f"{move['node']}: {move['detail']}{when}"


def _note(concern: dict[str, str]) -> str:
    return f"{concern['node']} is {concern['standing']}" + (f": {concern['detail']}" if concern["detail"] else "")


def _node_table(nodes: list[dict[str, Any]]) -> list[str]:
    """The tree, with columns beside each node. A domain's line has no columns, and widens none."""
    cells: list[Row] = []  # for each line of the tree

    def branches(nodes: list[dict[str, Any]], depth: int) -> Iterator[Tree]:
        """The nodes of one domain, and then its domains in the order of their first ranks."""
        domains = defaultdict(list)
        for node in nodes:
            if len(node["path"]) > depth:
                domains[node["path"][depth]].append(node)
            else:
                cells.append(_cells(node))
                yield branch(node["node"])
        for name, inside in domains.items():
            members = sum(node["role"] == "member" for node in inside)
            counts = (some(n, role) for role, n in (("member", members), ("spare", len(inside) - members)) if n)
            cells.append(())
            yield branch(f"{name} ({', '.join(counts)})", list(branches(inside, depth + 1)))

    tree = list(zip(lines_of(branch("", list(branches(nodes, 0)), hide_root=True)), cells, strict=True))
    aligned = iter(columns([_HEADING, *((line, *row) for line, row in tree if row)]))
    return [next(aligned), *(next(aligned) if row else line for line, row in tree)]


def _cells(node: dict[str, Any]) -> Row:
    ranks = "-".join(dict.fromkeys(map(str, node["ranks"][:1] + node["ranks"][-1:])))
    health = ", ".join([node["health"].replace("_", " "), *node["standings"]])
    return node["role"], ranks, health, "yes" if node["warm"] else "no", node["host"]

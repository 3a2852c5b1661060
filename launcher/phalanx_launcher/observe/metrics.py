"""Prometheus metrics. They are worked out when scraped, so they cost nothing in between."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from phalanx_launcher.observe.emitter import STALLED, standings
from phalanx_launcher.observe.recovery_log import Timing
from phalanx_launcher.observe.timekeeper import Timekeeper
from phalanx_train import __version__
from phalanx_train.engine.job_view import JobView
from phalanx_train.ipc.control import ControlPage
from phalanx_train.protocol.records import Fault, Phase, Standing

_BUCKETS = (0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # seconds


class Metrics(Collector):
    """The agent's Prometheus collector."""

    def __init__(self, view: JobView, page: ControlPage, timekeeper: Timekeeper) -> None:
        self._view = view
        self._page = page
        self._timekeeper = timekeeper
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._recoveries = Counter(
            "phalanx_recoveries", "Recoveries that this node took part in.", ["fault"], registry=registry
        )
        for fault in Fault:  # a counter that appears at 1 shows no increase
            self._recoveries.labels(fault.value)
        self._durations = Histogram(
            "phalanx_recovery_seconds", "How long the complete ones took.", buckets=_BUCKETS, registry=registry
        )
        self._phases = Counter(
            "phalanx_recovery_phase_seconds", "Their time in each phase.", ["phase"], registry=registry
        )
        self._lost = Counter("phalanx_lost_steps", "Steps that the complete ones took again.", registry=registry)

    def routes(self) -> list[web.RouteDef]:
        """The route of `/metrics`."""
        return [web.get("/metrics", self._scrape)]

    def recovered(self, timing: Timing) -> None:
        """Count a recovery."""
        if timing.job.cause:
            self._recoveries.labels(timing.job.cause.fault.value).inc()
        for phase, took in timing.phases.items():
            self._phases.labels(phase).inc(max(took, 0))
        if timing.complete:  # the steps that one cut short has lost are counted by the next
            self._durations.observe(timing.seconds)
            self._lost.inc(timing.lost or 0)

    def collect(self) -> Iterator[Metric]:
        """The gauges, as of now."""
        view = self._view
        job, record = view.job, view.record
        info = GaugeMetricFamily("phalanx_info", "Which agent this is.", labels=["rdzv_id", "node", "version"])
        info.add_metric([view.settings.job_id, record.peer.node, __version__], 1)
        yield info
        yield _one_hot("phase", "1 for the job's phase.", list(Phase), [job.phase])
        yield _one_hot("standing", "1 for each concern about this node.", [*Standing, STALLED], standings(job, record))
        is_member = record.peer in job.members
        effective = self._timekeeper.effective
        sealed = self._timekeeper.sealed if effective else None
        gauges: list[tuple[str, str, float | None]] = [
            ("epoch", "The job's RRP epoch.", job.epoch),
            ("restarts", "The job's restart count.", job.restarts.count),
            ("members", "Nodes that have ranks.", len(job.members)),
            ("world_size", "The job's ranks.", job.world_size),
            ("ranks", "This node's ranks; 0 on a spare.", record.peer.workers if is_member else 0),
            ("warm", "1 if this node's zygote is ready.", record.warm),
            ("store_reachable", "1 if the store answers.", not view.outage),
            ("step", "The step last committed here in this RRP epoch.", (is_member and self._page.reached) or None),
            ("sealed_step", "The step of the last seal.", sealed.step if sealed else None),
            ("elapsed_seconds", "Time since training began.", effective.elapsed if effective else None),
            ("effective_seconds", "The part of it in steps that were kept.", effective.kept if effective else None),
            ("effective_ratio", "That part as a share.", effective.share if effective else None),
        ]
        for name, meaning, value in gauges:
            if value is not None:
                yield GaugeMetricFamily(f"phalanx_{name}", meaning, value=value)

    async def _scrape(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": kind})


def _one_hot(label: str, meaning: str, possible: list[str], present: list[str]) -> Metric:
    family = GaugeMetricFamily(f"phalanx_{label}", meaning, labels=[label])
    for value in possible:
        family.add_metric([str(value)], value in present)
    return family

"""What an agent does for Kubernetes: it leaves a cordoned Node, answers probes, and says why it has ended."""

import asyncio
import contextlib
import logging
import os
import random
import re
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from aiohttp import web

from phalanx_launcher.config.k8s_client import Client, Object, UnansweredError, connected
from phalanx_launcher.config.pod import AgentPod
from phalanx_launcher.config.pod_identity import KUEUE, LIVE, POD_IP, PROBE_PORT, READY, PodIdentity
from phalanx_launcher.k8s.container import write_termination_message
from phalanx_launcher.observe.recovery_log import headline
from phalanx_launcher.observe.web import bind, serve
from phalanx_train.engine.client import JobClient
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.settings import Settings
from phalanx_train.errors import ExitCode, InfrastructureError
from phalanx_train.protocol.records import Phase
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

_NODE_TIMEOUT = 3.0  # seconds
_RENEWAL = 300.0  # seconds. A connection that has died in silence looks like a Node that does not change
_FIRST_RETRY, _LAST_RETRY = 0.25, 8.0
_REFUSED_RETRY = 60.0
_CAP_IPC_LOCK = 14


class PodHooks:
    """The agent's hooks into Kubernetes, which it has only in a JobSet's pod."""

    def __init__(self, pod: AgentPod, client: JobClient) -> None:
        self._pod = pod
        self._client = client
        self._listener = _probe_listener()
        self._came_too_late = False  # the job had ended when this pod joined it
        self._watch = NodeWatch(pod.identity, client.cordon, warned=bool(pod.warning))
        # These go on while the agent leaves, which can take long on the store's host.
        self._lasting = Tasks(client.runtime.fail)

    async def run(self) -> None:
        """Serve the kubelet's probes, and watch the Node."""
        if self._listener:
            self._lasting.spawn(serve(self._listener, _probe_routes(self._client.settings, self._client.view)))
        if warning := memlock_warning(Path("/")):
            log.warning("%s", warning)
        if self._pod.identity.node:
            self._client.runtime.tasks.spawn(self._make_way_for_kueue())
            await self._watch.run()

    async def _make_way_for_kueue(self) -> None:
        """Kueue replaces a cordoned Node only once the pod there has ended. So end, as soon as the job can spare it."""

        def reason() -> str:
            if not (self._watch.is_kueues and (view := self._client.view())) or view.is_member:
                return ""
            return view.record.cordoned if view.job.phase is Phase.RUN or not view.job.members else ""

        await self._client.runtime.notifier.until(reason)
        self._client.runtime.fail(InfrastructureError(f"leaving, so that Kueue can replace the Node: {reason()}"))

    async def wait_for_node(self) -> None:
        """Wait briefly for the Node's state, so that a cordon is known before the agent joins."""
        if self._pod.here:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._watch.checked.wait(), _NODE_TIMEOUT)

    def joined(self, view: JobView) -> None:
        """Note how the agent has found its job."""
        self._came_too_late = view.job.phase.final

    def close(self, exit_code: ExitCode, error: str, signalled: bool) -> ExitCode:
        """Write the termination message, and return the pod's exit code.

        1 and 2 fail the whole Job, which a pod that is only deleted must not do.
        """
        self._lasting.cancel()
        view = self._client.view()
        job = view.job if view and view.job.phase.final else None
        if job is None or exit_code is not job.exit_code:
            write_termination_message(error or "the agent has failed")
            if signalled:
                return ExitCode.INFRASTRUCTURE
            # The last step is not saved, and the pods that had it have given up. No further replacement can help.
            is_hopeless = job and job.phase is Phase.SUCCEEDED and self._came_too_late
            return ExitCode.FAILURE if is_hopeless else exit_code
        if exit_code is ExitCode.SUCCESS:
            write_termination_message(headline(job))
            return exit_code
        failure = job.cause.failure if job.cause else None
        write_termination_message(headline(job), failure.trace if failure else "")
        return ExitCode.INFRASTRUCTURE if job.stop == signal.SIGTERM.name else exit_code


def memlock_warning(root: Path) -> str:
    """What to say if the pod has RDMA devices, and may not lock the memory that they need; or ""."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or not (root / "dev/infiniband").exists():
        return ""
    effective = re.search(rb"^CapEff:\s*(\w+)", (root / "proc/self/status").read_bytes(), re.MULTILINE)
    if effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1:
        return ""
    return (
        f"this pod has RDMA devices and may lock only {limit >> 10} KiB, so NCCL may fail to register its buffers; "
        "set LimitMEMLOCK=infinity for the Node's container runtime"
    )


def _probe_listener() -> socket.socket | None:
    port = os.environ.get(PROBE_PORT)
    return bind(PROBE_PORT, port, os.environ.get(POD_IP, "")) if port else None


def _probe_routes(settings: Settings, joined: Callable[[], JobView | None]) -> list[web.RouteDef]:
    """Liveness and readiness. Neither depends on the store: killing pods in an outage would wipe their checkpoints."""
    # A headless Service may publish a pod's name only once it is ready, and then this agent could never join.
    needs_names = settings.endpoint.embedded or bool(settings.local_addr)

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(_: web.Request) -> web.Response:
        if view := joined():
            return web.Response(text="member\n" if view.is_member else "spare\n")
        return web.Response(status=200 if needs_names else 503, text="joining\n")

    return [web.get(LIVE, live), web.get(READY, ready)]


def objection(node: Object | None, tolerations: Sequence[Object]) -> str:
    """Why the pod should leave the Node; "" if it need not."""
    if node is None:
        return "the Node is deleted"
    if node.get("spec", {}).get("unschedulable"):
        return "the Node is unschedulable"
    for taint in _taints(node):
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in tolerations):
            return f"the Node has the taint {taint['key']}:{taint['effect']}"
    return ""


def _taints(node: Object) -> list[Object]:
    return list(node.get("spec", {}).get("taints", []))


def _tolerates(toleration: Object, taint: Object) -> bool:
    compared = toleration.get("operator", "Equal") in ("Equal", "")
    return all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect")) and (
        not compared or toleration.get("value", "") == taint.get("value", "")
    )


class NodeWatch:
    """Calls `report` at each change of the pod's Node, with why the pod should leave it, or ""."""

    def __init__(self, me: PodIdentity, report: Callable[[str], None], warned: bool) -> None:
        self.checked = asyncio.Event()  # the Node has been seen, or could not be
        self.is_kueues = False  # Kueue has chosen the pod's Node
        self._me = me
        self._report = report
        self._warned = warned
        self._tolerations: list[Object] | None = None
        self._delay = _FIRST_RETRY

    async def run(self) -> None:
        """Watch until cancelled. Each watch begins with the Node's present state, so no change is missed."""
        while True:
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RENEWAL * random.uniform(1, 2)), connected() as api:
                        await self._follow(api)
            except UnansweredError as error:
                if not self._warned and (error.lasting or self._delay == _LAST_RETRY):
                    self._warned = True
                    log.warning("cannot watch this pod's Node (%s); it may not hear of a cordon", error)
                self.checked.set()
                await asyncio.sleep((_REFUSED_RETRY if error.lasting else self._delay) * random.uniform(0.5, 1))
                self._delay = min(2 * self._delay, _LAST_RETRY)

    async def _follow(self, api: Client) -> None:
        await self._read_pod()
        async for node in api.watch(self._me.node):
            if self._tolerations is None:  # the scheduler has let the pod past these
                self._tolerations = _taints(node or {})
            self._report(objection(node, self._tolerations))
            self._delay = _FIRST_RETRY
            self.checked.set()

    async def _read_pod(self) -> None:
        try:
            async with connected() as api:
                pod = await api.pod(self._me)
            self._tolerations = pod["spec"].get("tolerations", [])
            has_host = "kubernetes.io/hostname" in pod["spec"].get("nodeSelector", {})
            self.is_kueues = has_host and f"{KUEUE}/workload" in pod["metadata"].get("annotations", {})
        except UnansweredError as error:
            if not error.lasting and self._tolerations is None:
                raise

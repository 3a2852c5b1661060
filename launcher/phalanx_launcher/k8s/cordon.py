"""Watches the pod's Node, and reports when Kubernetes wants it cleared."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Sequence

from phalanx_launcher.config.k8s_client import Client, Object, UnansweredError, connected
from phalanx_launcher.config.pod_identity import PodIdentity

log = logging.getLogger(__name__)

_RENEWAL = 300.0  # seconds. A connection that has died in silence looks like a Node that does not change
_FIRST_RETRY, _LAST_RETRY = 0.25, 8.0
_REFUSED_RETRY = 60.0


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
        await self._read_tolerations()
        async for node in api.watch(self._me.node):
            if self._tolerations is None:  # the scheduler has let the pod past these
                self._tolerations = _taints(node or {})
            self._report(objection(node, self._tolerations))
            self._delay = _FIRST_RETRY
            self.checked.set()

    async def _read_tolerations(self) -> None:
        try:
            async with connected() as api:
                self._tolerations = (await api.pod(self._me))["spec"].get("tolerations", [])
        except UnansweredError as error:
            if not error.lasting and self._tolerations is None:
                raise

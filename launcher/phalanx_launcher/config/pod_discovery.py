"""Reads a starting pod's identity and topology from the API server. The agent can run without any of it."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from phalanx_launcher.config.gang_api import LEVELS_ANNOTATION
from phalanx_launcher.config.k8s_client import Client, Object, UnansweredError, connected
from phalanx_launcher.config.pod import AgentPod
from phalanx_launcher.config.pod_identity import ATTEMPT_LABEL, LEVELS, NAME_LABEL, UID_LABEL, PodIdentity
from phalanx_train.topology.compiler import compile_objects
from phalanx_train.topology.tree import Node

T = TypeVar("T")

_TIMEOUT = 5.0  # seconds for all of the requests together


def discover_pod(me: PodIdentity) -> AgentPod | None:
    """Ask the API server about this pod. Returns None if it turns out to belong to no JobSet."""
    return asyncio.run(_Discovery().run(me))


class _Discovery:
    def __init__(self) -> None:
        self._deadline = 0.0
        self._problems: dict[str, UnansweredError] = {}

    async def run(self, me: PodIdentity) -> AgentPod | None:
        self._deadline, jobset_in_env = asyncio.get_running_loop().time() + _TIMEOUT, bool(me.jobset)
        pod = await self._ask("Pod", lambda api: api.pod(me))
        if pod:
            labels = pod["metadata"].get("labels", {})
            if not (jobset_in_env or NAME_LABEL in labels):
                return None
            me = replace(me, uid=me.uid or pod["metadata"]["uid"], node=me.node or pod["spec"].get("nodeName", ""))
            if not jobset_in_env:
                me = replace(me, jobset=labels.get(UID_LABEL, ""), attempt=labels.get(ATTEMPT_LABEL, ""))
        node = slices = None
        if not me.node:
            self._problems["Node"] = UnansweredError("its name is unknown", lasting=True)
        elif node := await self._ask("Node", lambda api: api.node(me.node)):
            slices = await self._ask("ResourceSlices", lambda api: api.slices(me.node))
        here, notices = _place(node, slices or [], _levels(pod)) if node else (None, ())
        unreachable = any(not problem.lasting for problem in self._problems.values())
        return AgentPod(
            identity=me,
            jobset_in_env=jobset_in_env,
            here=here,
            notices=notices,
            warning=self._warning(),
            api_unreachable=unreachable,
        )

    async def _ask(self, what: str, request: Callable[[Client], Awaitable[T]]) -> T | None:
        """Make a request, or record why it failed. It is tried twice, since one API server may be restarting."""
        problem = UnansweredError(f"the API server does not answer within {_TIMEOUT:g} s", lasting=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                for _ in range(2):
                    try:
                        async with connected() as api:
                            return await request(api)
                    except UnansweredError as error:
                        if (problem := error).lasting:
                            break
        self._problems[what] = problem
        return None

    def _warning(self) -> str:
        if not self._problems:
            return ""
        outcome = "; it gets no place from there, and may not hear of a cordon" if "Node" in self._problems else ""
        return f"cannot read this pod's {' or '.join(self._problems)} ({next(iter(self._problems.values()))}){outcome}"


def _levels(pod: Object | None) -> list[str]:
    annotations = pod["metadata"].get("annotations", {}) if pod else {}
    given = os.environ.get(LEVELS) or annotations.get(LEVELS_ANNOTATION, "")
    return [level.strip() for level in given.split(",") if level.strip()]


def _place(node: Object, slices: list[Object], levels: list[str]) -> tuple[Node, tuple[str, ...]]:
    topology = {"kind": "Topology", "spec": {"levels": [{"nodeLabel": level} for level in levels]}}
    compiled = compile_objects([node, *slices, topology])
    return compiled.nodes[0], compiled.notices

"""The kubelet's probes."""

import os
import socket
from collections.abc import Callable

from aiohttp import web

from phalanx_launcher.config.pod_identity import LIVE, POD_IP, PROBE_PORT, READY
from phalanx_launcher.observe.web import bind
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.settings import Settings


def listener() -> socket.socket | None:
    port = os.environ.get(PROBE_PORT)
    return bind(PROBE_PORT, port, os.environ.get(POD_IP, "")) if port else None


def routes(settings: Settings, joined: Callable[[], JobView | None]) -> list[web.RouteDef]:
    """Neither depends on the store's health: to kill pods in an outage would be to wipe their checkpoints."""
    # A headless Service may publish a pod's name only once it is ready, and then this agent could never join.
    needs_names = settings.endpoint.embedded or bool(settings.local_addr)

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(_: web.Request) -> web.Response:
        if view := joined():
            return web.Response(text="member\n" if view.is_member else "spare\n")
        return web.Response(status=200 if needs_names else 503, text="joining\n")

    return [web.get(LIVE, live), web.get(READY, ready)]

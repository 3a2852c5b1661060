"""A small HTTP server on a port that the user names."""

import asyncio
import logging
import socket
from collections.abc import Iterable

from aiohttp import web

from phalanx_train.errors import UsageError
from phalanx_train.net.address import Address, family_of, listen, listening_address, resolve
from phalanx_train.util.parsing import whole_number

_quiet = logging.Logger(__name__, logging.CRITICAL)


def bind(flag: str, text: str, default_host: str) -> socket.socket:
    """Listen at `[HOST:]PORT`. Without a host, listen for those who dial `default_host`."""
    host, colon, digits = text.strip().rpartition(":")
    if (port := whole_number(digits)) is None or port > 65535 or (colon and not host):
        raise UsageError(f"{flag} must be PORT or HOST:PORT, with a port up to 65535, not {text!r}")
    try:
        if not host:
            return listen(default_host and listening_address(default_host), port)
        ip = resolve(Address.parse(text, 0).host)
        return socket.create_server((ip, port), family=family_of(ip))
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None
    except OSError as error:
        problem = str(error.strerror).partition(" (while")[0]
        raise UsageError(f"{flag} {text}: cannot listen there: {problem}") from None


async def serve(listener: socket.socket, routes: Iterable[web.RouteDef]) -> None:
    """Serve the routes on a listening socket, until cancelled."""
    application = web.Application()
    application.add_routes(routes)
    # Without a logger of its own, a malformed request would put a traceback among the job's lines.
    runner = web.AppRunner(application, access_log=None, logger=_quiet, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()

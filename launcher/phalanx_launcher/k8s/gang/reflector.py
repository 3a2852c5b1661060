"""A local copy of one kind of Kubernetes object, which a watch keeps current."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from phalanx_launcher.k8s.gang.objects import Json
from phalanx_launcher.k8s.gang.server import FAILURES, ApiServer, explain, is_expired

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_WATCH_SECONDS = 120  # a connection that has died in silence looks like one with no news


class Reflector(Generic[T]):
    def __init__(self, server: ApiServer, kind: Any, keep: Callable[[Json], T | None], changed: Callable[[], None]):
        self.items: dict[str, T] = {}
        """By uid: what `keep` makes of each object."""
        self.current = False
        self.changes = 0
        self._server, self._kind, self._keep, self._changed = server, kind, keep, changed

    async def run(self) -> None:
        """lightkube would go on from an expired version without a list, and so miss the deletions between."""
        pause, said = _FIRST_PAUSE, ""
        while True:
            try:
                self.items, version = await self._server.read(self._kind, self._keep)
                self.current = True
                self._note()
                while True:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_WATCH_SECONDS):
                            async for event, changed in self._server.watch(self._kind, version):
                                self._apply(event, changed)
                                version, pause, said = changed["metadata"]["resourceVersion"], _FIRST_PAUSE, ""
                    pause = _FIRST_PAUSE
            except FAILURES as error:
                self.current = False
                if is_expired(error):
                    log.debug("the watch of %s has expired", self._kind.__name__)
                elif said != (said := explain(error)):
                    log.warning("cannot follow %s, and will try again: %s", self._kind.__name__, said)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _apply(self, event: str, changed: Json) -> None:
        uid, item = changed["metadata"]["uid"], None if event == "DELETED" else self._keep(changed)
        if item == self.items.get(uid):
            return
        if item is None:
            del self.items[uid]
        else:
            self.items[uid] = item
        self._note()

    def _note(self) -> None:
        self.changes += 1
        self._changed()

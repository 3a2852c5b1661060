"""Follows a job in its store from outside, for `phalanx status --watch`."""

import asyncio
import time
from collections.abc import AsyncGenerator

from phalanx_launcher.observe.tally import Tally, tally_in
from phalanx_train.errors import InfrastructureError
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.view import ANSWER_WINDOW, RecordCache, View
from phalanx_train.store.client import RefusedError
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.interface import Store
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import Change, Span, StoreUnavailableError
from phalanx_train.util.aio import Notifier, Tasks

_PACE = 0.25  # seconds between two views, unless the job's own record changes: seals can come by the hundred
_PING = 1.0
_TIMEOUT = 30.0  # seconds for which a store that may come back can be away


class Follower:
    def __init__(self, store: Store, endpoint: Endpoint, keys: Keys) -> None:
        self._store = store
        self._endpoint = endpoint
        self._record_cache = RecordCache(keys)
        self._mirror = Mirror(store, keys.everything, self._apply)
        self._notifier = Notifier()
        self._error: BaseException | None = None

    async def changes(self) -> AsyncGenerator[tuple[View, Tally | None], None]:
        """Ends with the view that has the verdict."""
        tasks, mirror, keys = Tasks(self._fail), self._mirror, self._record_cache.keys
        tasks.spawn(mirror.run())
        tasks.spawn(self._mind_the_store())
        revision = 0
        try:
            while True:
                await self._notifier.until(lambda: self._error or mirror.revision > revision)  # noqa: B023
                if self._error and mirror.revision == revision:
                    raise self._error
                revision, job = mirror.revision, self._record_cache.job
                # As for a single look, an accusation counts from the moment that it is seen.
                if (view := self._record_cache.view(now=ANSWER_WINDOW)) is None:
                    raise InfrastructureError(f"the record of {keys.title} has been deleted from the store")
                yield view, tally_in(filter(None, [mirror.entries.get(keys.tally)]), view.job.run)
                if view.job.phase.final:
                    return
                await self._notifier.until(lambda: self._record_cache.job is not job, _PACE)  # noqa: B023
        finally:
            await tasks.close()

    def _apply(self, changes: list[Change]) -> None:
        self._record_cache.apply(changes, 0)
        self._notifier.ring()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._notifier.ring()

    async def _mind_the_store(self) -> None:
        """A watch cannot tell a store that has gone from a quiet one."""
        answered = time.monotonic()
        while True:
            await asyncio.sleep(_PING)
            try:
                await self._store.read(Span(self._record_cache.keys.tally))
                answered = time.monotonic()
            except StoreUnavailableError as error:
                is_gone = self._endpoint.embedded and isinstance(error, RefusedError)
                if is_gone or time.monotonic() > answered + _TIMEOUT:
                    raise InfrastructureError(f"the store has gone before the job's verdict: {error}") from None

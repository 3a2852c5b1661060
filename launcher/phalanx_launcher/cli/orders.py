"""What `phalanx drain`, `defrag`, `restart` and `stop` share: giving a running job an order, and following it."""

import asyncio
import contextlib
import json
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from typing import Any

from phalanx_launcher.util.jobs import view_of
from phalanx_train import __version__
from phalanx_train.errors import ExitCode, PhalanxError
from phalanx_train.protocol.decision import Decision
from phalanx_train.protocol.view import View
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import LeaseLostError, Store, StoreError, StoreUnavailableError
from phalanx_train.util.escaping import printable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_LAST_PAUSE, _LEASE_TTL = 0.25, 5


def run_order(order: Callable[[Namespace], Coroutine[None, None, dict[str, Any]]], flags: Namespace) -> ExitCode:
    """Run a command's `order`, and print the `message` of its result, or with `--json` all of it.

    A result whose `ok` is false is a failure.
    """
    result = asyncio.run(order(flags))
    print(json.dumps(result) if flags.json else printable(result["message"]))
    return ExitCode.SUCCESS if result.get("ok", True) else ExitCode.FAILURE


def why_not_orderable(view: View) -> str | None:
    """Why the job cannot take an order, or None if it can."""
    job = view.job
    if job.phase.final or not view.agents:
        return f"{view.keys.title} is not running"
    if job.spec.version != __version__:  # its record would lose what this version does not know of
        return f"{view.keys.title} runs Phalanx {job.spec.version}, and this is {__version__}"
    return None


class Orders:
    """Gives orders to one running job through its store, and waits for their effect."""

    def __init__(self, store: Store, endpoint: Endpoint, job_id: str) -> None:
        self._store = store
        self._endpoint = endpoint
        self._job_id = job_id

    async def view(self) -> View:
        """The job's records as they are now."""
        return await view_of(self._store, self._endpoint, self._job_id)

    async def give(self, order: Callable[[View], Decision]) -> View:
        """Write `order` to the store, deciding it again after each conflict. Returns the view that it was based on."""
        while True:
            view = await self.view()
            if why := why_not_orderable(view):
                raise PhalanxError(why)
            if await self._store.transact(order(view).txn):
                return view

    async def see_through(
        self, order: Callable[[View], Decision], is_settled: Callable[[View, View], bool] = lambda *_: False
    ) -> tuple[View, View]:
        """Give an order that the job may not outlive, and wait until it `is_settled` or the job's agents have ended.

        Returns the view that the order was based on and the last, which are also what `is_settled` is given.
        """
        # An embedded store ends with the job's last lease, so this one keeps it there until the verdict has been read.
        lease, view = await self._store.grant(_LEASE_TTL), None
        try:
            given = view = await self.give(order)
            while view.agents and not is_settled(given, view):
                await asyncio.sleep(_LAST_PAUSE)
                with contextlib.suppress(LeaseLostError):
                    await self._store.renew(lease)
                if (latest := await self.view()).job.run != given.job.run:  # it has been launched again
                    break
                view = latest
        except StoreUnavailableError:
            if not (view and view.job.phase.final):
                raise
        finally:
            with contextlib.suppress(StoreError):
                await self._store.revoke(lease)
        assert view
        return given, view

    async def follow(self, is_settled: Callable[[View], object]) -> View:
        """Poll the job until `is_settled`, or until it has ended. Returns the last view."""
        began = time.monotonic()
        while not (why_not_orderable(view := await self.view()) or is_settled(view)):
            await asyncio.sleep(min(_FIRST_PAUSE + (time.monotonic() - began) / 10, _LONGEST_PAUSE))
        return view

"""The asyncio helpers on which an agent's event loop is built."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Notifier:
    """A condition variable for one event loop: code that changes shared state notifies it, and waiters wake.

    A waiter waits for a condition to hold, not for an event, so a late or repeated notification does no harm.
    """

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._is_scheduled = False

    def notify(self) -> None:
        """Have the waiters' conditions tested, once the caller has yielded. So it may be called in mid-change."""
        if self._waiters and not self._is_scheduled:
            self._is_scheduled = True
            next(iter(self._waiters)).get_loop().call_soon(self._wake)

    async def wait(self, timeout: float | None = None) -> None:
        """Return at the next notification, or after `timeout` seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._sleep(lambda: True)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition` to hold, and say whether it did so in time."""
        if condition():
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._sleep(condition)
                while not condition():
                    await self._sleep(condition)
        return bool(condition())

    async def unless(self, condition: Callable[[], object], work: Coroutine[Any, Any, T]) -> T | None:
        """Do `work`, but cancel it and return None if `condition` comes to hold first."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.notify())
        try:
            await self.until(lambda: task.done() or condition())  # noqa: F821
            return task.result() if task.done() else None
        finally:
            task.cancel()
            del task  # or its error's traceback would be a cycle, which kept all that the work held

    async def _sleep(self, condition: Callable[[], object]) -> None:
        woken = asyncio.get_running_loop().create_future()
        self._waiters[woken] = condition
        try:
            await woken
        finally:
            del self._waiters[woken]

    def _wake(self) -> None:
        """Wake the waiters whose condition holds. A test here costs far less than waking a task to make it."""
        self._is_scheduled = False
        for woken, condition in list(self._waiters.items()):
            try:
                if not woken.done() and condition():
                    woken.set_result(None)
            except Exception as error:
                woken.set_exception(error)


class Tasks:
    """Background tasks that are cancelled together, and whose exceptions are never lost."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start `work`. If it raises, `on_error` gets the exception."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    def cancel(self) -> None:
        """Cancel the tasks, without waiting for them."""
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Cancel the tasks, and wait until all have ended."""
        while self._running:
            self.cancel()
            await asyncio.wait(self._running)


async def in_background(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but a call that hangs, as on a dead mount, does not keep the process from ending."""
    return await asyncio.wrap_future(in_thread(work, *arguments))


def in_thread(work: Callable[..., T], *arguments: object) -> concurrent.futures.Future[T]:
    """`in_background`, for a caller that has no event loop."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Runtime:
    """An agent's background tasks, the notifier that they wait on, and the first error that any of them raised."""

    def __init__(self) -> None:
        self.notifier = Notifier()
        self.tasks = Tasks(self.fail)
        self.error: BaseException | None = None  # why this agent cannot go on

    def fail(self, error: BaseException) -> None:
        """Make the agent exit with `error`, unless an earlier one has."""
        self.error = self.error or error
        self.notifier.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or raise what has made this agent unable to go on."""
        await self.notifier.until(lambda: self.error or condition())
        if self.error:
            raise self.error

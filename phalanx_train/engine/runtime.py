"""What all parts of an agent share on its event loop."""

from collections.abc import Callable

from phalanx_train.util.aio import Notifier, Tasks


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

"""How long a worker has stood still, and whether a collective may have timed out meanwhile."""

from typing import NamedTuple

# A timeout runs from when its collective was issued, and the worker may have gone on to issue others.
_SHARE = 0.5
# Aborting a communicator lets a host that was waiting go on for a moment, before the watchdog ends the process.
_LAST_MOVES = 2


class Silence(NamedTuple):
    progress: object = None
    seconds: float = 0.0  # for which that has not changed
    moves: int | None = None  # the looks that have seen it change, since it last stood still for a whole timeout

    def after(self, pause: float, progress: object, timeout: float) -> "Silence":
        """With one more look, `pause` seconds after the last."""
        if progress != self.progress:
            return Silence(progress, 0.0, None if self.moves is None else self.moves + 1)
        return Silence(progress, self.seconds + pause, 0 if 0 < timeout <= self.seconds + pause else self.moves)

    def is_overdue(self, timeout: float) -> bool:
        return 0 < timeout * _SHARE <= self.seconds or (self.moves is not None and self.moves <= _LAST_MOVES)

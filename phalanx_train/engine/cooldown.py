"""How long a node stays suspect once its probes pass again."""

_GROWTH = 4
_FORGOTTEN_AFTER = 3600.0  # seconds without a relapse


class HealthCooldown:
    """A node that is sick only under load looks well as soon as its workers have gone, and would get them back."""

    def __init__(self, first_rest: float) -> None:
        self._first_rest = first_rest
        self._verdict = ""
        self._rest = 0.0
        self._well_since: float | None = 0.0

    def judge(self, finding: str, has_ranks: bool, now: float) -> str:
        if finding:
            if not self._verdict and self._well_since is not None:
                if now > self._well_since + self._rest + _FORGOTTEN_AFTER:
                    self._rest = 0.0
                if has_ranks:
                    self._rest = _GROWTH * self._rest or self._first_rest
            self._verdict, self._well_since = finding, None
        elif self._verdict:
            self._well_since = now if self._well_since is None else self._well_since
            if now >= self._well_since + self._rest:
                self._verdict = ""
        return self._verdict

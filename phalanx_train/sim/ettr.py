"""The effective training time ratio (ETTR): the share of wall time spent on work that is kept."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

HOUR, DAY = 3600.0, 86400.0
GPU_MTBF = 50_000 * HOUR


@dataclass(frozen=True)
class Regime:
    """How a job saves and recovers. Times are in seconds."""

    interval: float  # from one snapshot to the next
    overhead: float  # the share of running time that snapshots take
    recovery: float  # from a failure to the first new step
    jitter: float = 0.0  # the standard deviation of `recovery`
    seal_lag: float = 0.0  # from a snapshot until it can be restored
    fails_in_recovery: bool = False  # whether a failure can strike during recovery, which then starts again

    def kept(self, ran: float | NDArray[np.float64]) -> NDArray[np.float64]:
        """The work that survives a failure after running for this long."""
        snapshots = np.floor(np.maximum(ran - self.seal_lag, 0) / self.interval)
        return np.asarray(snapshots * self.interval * (1 - self.overhead))


def first_order(regime: Regime, mtbf: float) -> float:
    """The ETTR by the paper's Equation 3, in which every failure loses half an interval."""
    return (mtbf * (1 - regime.overhead) - regime.interval / 2) / (mtbf + regime.recovery)


def expected(regime: Regime, mtbf: float) -> float:
    """The ETTR that `monte_carlo` tends to over a long run without jitter."""
    sealed = math.exp(-(regime.interval + regime.seal_lag) / mtbf) / -math.expm1(-regime.interval / mtbf)
    kept = sealed * regime.interval * (1 - regime.overhead)
    if regime.fails_in_recovery:
        return kept * math.exp(-regime.recovery / mtbf) / mtbf
    return kept / (mtbf + regime.recovery)


def monte_carlo(regime: Regime, mtbf: float, duration: float, runs: int, seed: int) -> NDArray[np.float64]:
    """The ETTR of each of `runs` executions under Poisson failures."""
    rng = np.random.default_rng(seed)
    return np.array([_execute(regime, mtbf, duration, rng) for _ in range(runs)])


def _execute(regime: Regime, mtbf: float, duration: float, rng: np.random.Generator) -> float:
    mean = duration / mtbf
    cycles = int(mean + 10 * math.sqrt(mean)) + 20  # ten deviations more than the duration holds
    recoveries = np.maximum(rng.normal(regime.recovery, regime.jitter, cycles), 0)
    recoveries[0] = 0
    lengths = rng.exponential(mtbf, cycles) + (0 if regime.fails_in_recovery else recoveries)
    failures = np.cumsum(lengths)
    last = int(np.searchsorted(failures, duration))
    # No failure ends the last cycle, so its unsealed work counts too.
    tail = max(duration - (failures[last] - lengths[last]) - recoveries[last], 0) * (1 - regime.overhead)
    return float((regime.kept(lengths[:last] - recoveries[:last]).sum() + tail) / duration)

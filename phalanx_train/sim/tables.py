"""The paper's Tables 3 and 4: ETTR by design, and by recovery time."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from phalanx_train.sim import Track, untracked
from phalanx_train.sim.ettr import DAY, GPU_MTBF, Regime, expected, first_order, monte_carlo

_DURATION = 54 * DAY
_SMALL, _LARGE = 16_384, 131_072
_REMOTE = Regime(interval=600, overhead=0.03, recovery=900, jitter=120)
_PHALANX = Regime(interval=150, overhead=0.007, recovery=75, jitter=10)

# Each row ends with what the paper printed.
_TABLE_3 = [
    (_SMALL, "restart, remote", replace(_REMOTE, interval=1800, overhead=0.01), 0.843),
    (_SMALL, "aggressive remote", _REMOTE, 0.873),
    (_SMALL, "Phalanx", _PHALANX, 0.980),
    (_LARGE, "aggressive remote", _REMOTE, 0.467),
    (_LARGE, "Phalanx", _PHALANX, 0.891),
    (_LARGE, "Phalanx", replace(_PHALANX, interval=60, overhead=0.01), 0.918),
]
_TABLE_4 = [
    (gpus, "Phalanx", replace(_PHALANX, recovery=recovery, jitter=recovery * 10 / 75), printed)
    for gpus, column in (
        (_SMALL, (0.984, 0.980, 0.976, 0.960, 0.935, 0.912, 0.847)),
        (_LARGE, (0.920, 0.891, 0.864, 0.771, 0.654, 0.568, 0.407)),
    )
    for recovery, printed in zip((30, 75, 120, 300, 600, 900, 1800), column, strict=True)
]


@dataclass(frozen=True)
class Row:
    """One row of a table: a design, with its ETTR by Equation 3, as the paper printed it, and as simulated."""

    gpus: int
    design: str
    interval_seconds: float
    overhead: float
    recovery_seconds: float
    equation_3: float
    paper: float
    ettr: float
    margin: float  # half of the 95% confidence interval


@dataclass(frozen=True)
class Tables:
    """Both tables, and the settings with which they were simulated."""

    runs: int
    fails_in_recovery: bool
    late_seals: bool
    table_3: list[Row]
    table_4: list[Row]
    crossover_seconds: int  # the recovery time at which, on 131,072 GPUs, Phalanx falls to the remote design's ETTR


def reproduce(
    runs: int, seed: int, fails_in_recovery: bool = False, late_seals: bool = False, track: Track = untracked
) -> Tables:
    """Simulate each row of both tables. With `late_seals`, a snapshot can be restored only once the next is due."""

    def with_options(regime: Regime) -> Regime:
        return replace(regime, fails_in_recovery=fails_in_recovery, seal_lag=regime.interval if late_seals else 0)

    def row(gpus: int, design: str, regime: Regime, paper: float) -> Row:
        mtbf = GPU_MTBF / gpus
        ratios = monte_carlo(with_options(regime), mtbf, _DURATION, runs, seed)
        margin = 1.96 * float(ratios.std(ddof=1)) / math.sqrt(runs)
        return Row(
            gpus,
            design,
            interval_seconds=regime.interval,
            overhead=regime.overhead,
            recovery_seconds=regime.recovery,
            equation_3=first_order(regime, mtbf),
            paper=paper,
            ettr=float(ratios.mean()),
            margin=margin,
        )

    def is_overtaken(recovery: int) -> bool:
        mtbf = GPU_MTBF / _LARGE
        return expected(with_options(replace(_PHALANX, recovery=recovery)), mtbf) < expected(
            with_options(_REMOTE), mtbf
        )

    return Tables(
        runs,
        fails_in_recovery,
        late_seals,
        table_3=[row(*each) for each in track(_TABLE_3, "Table 3")],
        table_4=[row(*each) for each in track(_TABLE_4, "Table 4")],
        crossover_seconds=bisect_left(range(int(DAY)), True, key=is_overtaken),
    )

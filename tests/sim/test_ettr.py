"""The renewal model, against the paper's figures and against its own closed form."""

from dataclasses import replace

import pytest

from phalanx_train.sim.ettr import DAY, Regime, expected, monte_carlo
from phalanx_train.sim.tables import reproduce

TABLE_3 = [0.843, 0.873, 0.980, 0.467, 0.891, 0.918]
TABLE_4 = [0.984, 0.980, 0.976, 0.960, 0.935, 0.912, 0.847, 0.920, 0.891, 0.864, 0.771, 0.654, 0.568, 0.407]


def test_the_papers_tables_reproduce():
    tables = reproduce(runs=300, seed=0)
    assert [row.ettr for row in tables.table_3] == pytest.approx(TABLE_3, abs=0.003)
    assert [row.ettr for row in tables.table_4] == pytest.approx(TABLE_4, abs=0.003)
    assert [row.equation_3 for row in tables.table_3] == pytest.approx(
        [0.839, 0.871, 0.979, 0.454, 0.890, 0.918], abs=0.0006
    )
    assert tables.crossover_seconds == pytest.approx(1410, rel=0.02)


def test_the_figures_are_drawn_and_follow_the_seed():
    one, again, other = ([row.ettr for row in reproduce(runs=2, seed=seed).table_3] for seed in (1, 1, 2))
    assert one == again
    assert all(mine != theirs for mine, theirs in zip(one, other, strict=True))


@pytest.mark.parametrize("fails_in_recovery", [False, True])
@pytest.mark.parametrize("seal_lag", [0, 150])
def test_the_closed_form_is_what_the_runs_tend_to(fails_in_recovery, seal_lag):
    gentle = Regime(interval=150, overhead=0.02, recovery=400)
    regime = replace(gentle, seal_lag=seal_lag, fails_in_recovery=fails_in_recovery)
    assert monte_carlo(regime, 1400, 54 * DAY, 50, seed=0).mean() == pytest.approx(expected(regime, 1400), abs=0.002)
    assert regime == gentle or expected(regime, 1400) < expected(gentle, 1400) - 0.01

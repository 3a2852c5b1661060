"""The benchmark's arithmetic, on made-up runs whose answers are known."""

from types import SimpleNamespace as Point

import pytest

from benchmarks.peers import chart, readings, results
from benchmarks.peers.contenders import BARE, DEFAULT, NVRX, PHALANX, RANKS, TORCHFT, TUNED
from benchmarks.peers.results import CHURN, PACE


def steps(pids, numbers, first_at, world=RANKS):
    """Ten a second."""
    times = {number: first_at + index / 10 for index, number in enumerate(numbers)}
    return [Point(name="step", pid=pid, step=n, time=at, world=world) for n, at in times.items() for pid in pids]


def birth(pids, **times):
    return [Point(name=name, pid=pid, time=at) for name, at in times.items() for pid in pids]


def test_a_restart_is_split_into_phases_that_add_up():
    old, new = [1, 2, 3, 4], [5, 6, 7, 8]
    points = birth(old, start=0) + steps(old, range(1, 31), 7.0)
    points += birth(new, start=11, built=13, grouped=16) + birth([8], restored=20) + steps(new, range(21, 26), 25.0)
    found = readings.recovery(points, struck_at=10)
    assert (found.value, found.stalled, found.steps_lost) == (15, 15, 10)
    assert list(found.phases.values()) == [1, 2, 3, 4, 5]
    assert readings.recovery(points[: -len(new)], struck_at=10) is None


def test_survivors_that_train_on_are_not_yet_a_recovery():
    points = birth([1, 2, 3, 4], start=0) + steps([1, 2, 3, 4], range(1, 31), 7.0)
    points += birth([5], start=10.5) + steps([1, 2, 3], range(31, 71), 10.3, world=3)
    assert readings.recovery(points, struck_at=10) is None
    found = readings.recovery(points + steps([1, 2, 3, 5], range(71, 80), 14.3), struck_at=10)
    assert (found.value, found.stalled, found.steps_lost) == pytest.approx((4.3, 0.3, 0))


def test_a_step_is_kept_once_and_by_the_share_of_ranks_that_made_it():
    first = steps([1], range(1, 31), 0.0)
    redone = steps([2], range(21, 41), 5.0)
    halved = steps([2], range(41, 51), 7.0, world=RANKS // 2)
    assert readings.kept_steps(first + redone + halved, began=0.95, ended=9) == 30 + 5
    assert readings.kept_steps(first + redone, began=0.95, ended=5.15) == 12  # 23 to 30 are lost, for now
    assert readings.pace(first, 1, 2) == pytest.approx(10)


def trials(kind, figures):
    outcomes = ((each.name, value) for each, values in figures for value in values)
    return [{"trial": kind, "contender": n, "failure" if isinstance(v, str) else "value": v} for n, v in outcomes]


@pytest.mark.parametrize(
    ("kind", "figures", "held"),
    [
        ("dead worker", [(PHALANX, [0.4, 0.5, 9]), (TUNED, [7.5]), (TORCHFT, [5]), (NVRX, [2])], [True] * 3),
        ("dead worker", [(PHALANX, [0.51]), (TUNED, [7.5]), (TORCHFT, [5]), (NVRX, [2, "ended"])], [False] * 3),
        ("dead node", [(PHALANX, [1]), (TUNED, [12]), (DEFAULT, ["ended"])], [True, True]),
        ("dead node", [(PHALANX, [1]), (TUNED, [f"{results.UNSTARTED}: no such file"])], [False]),
        ("drain", [(PHALANX, [1, "ended"])], [False]),
        (PACE, [(PHALANX, [9.8]), (BARE, [10])], [True]),
        (PACE, [(PHALANX, [9.6]), (BARE, [10])], [False]),
        (CHURN, [(PHALANX, [0.91]), (TUNED, [0.4]), (DEFAULT, ["ended"])], [False, True]),
        (CHURN, [(PHALANX, [0.93]), (TORCHFT, [0.94])], [True, False]),
    ],
)
def test_each_target_can_be_met_and_missed(kind, figures, held):
    assert [holds for _, holds in results.verdicts(results.summarize(trials(kind, figures)))] == held


def test_the_chart_shows_a_failure_to_recover_as_that(tmp_path):
    figures = [(PHALANX, [0.5]), (TORCHFT, [7.0, "ended"]), (DEFAULT, ["ended"])]
    chart.draw(results.summarize(trials("dead node", figures)), tmp_path / "peers.svg")
    drawn = (tmp_path / "peers.svg").read_text()
    assert all(label in drawn for label in ("0.50 s", "7.0 s", "1 of 2 failed", "did not recover"))

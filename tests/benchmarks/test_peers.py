"""The benchmark's arithmetic, on made-up runs whose answers are known."""

from types import SimpleNamespace as Point

import pytest

from benchmarks import pace
from benchmarks.peers import chart, readings, results
from benchmarks.peers.contenders import DEFAULT, INPROCESS, NVRX, PHALANX, RANKS, RECOVERABLE, TORCHFT, TUNED
from benchmarks.peers.results import CHURN
from benchmarks.peers.workloads import GPT2, MLP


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


def test_a_recovery_in_place_ends_when_survivors_and_a_standby_have_made_a_new_step():
    old, survivors = [1, 2, 3, 4], [1, 2, 3]
    points = birth([*old, 5], start=0, built=2) + steps(old, range(1, 31), 7.0)
    points += steps(survivors, [31], 10.01)  # whose last collective was over before the fault
    points += birth([*survivors, 5], entered=11, grouped=13, restored=16)
    assert readings.recovery(points + steps(survivors, range(21, 30), 21.0), struck_at=10) is None
    points += steps([5], range(21, 30), 20.95) + steps(survivors, range(21, 30), 21.0)
    found = readings.recovery(points, struck_at=10)
    assert (found.value, found.steps_lost, list(found.phases.values())) == (11, 11, [1, 0, 2, 3, 5])

    # A second fault in the same job: the standby of the first is now a survivor, and the replacement starts afresh.
    points += birth([6], start=23, built=26) + birth([1, 2, 5], entered=22.5) + birth([6], entered=26)
    points += birth([1, 2, 5, 6], grouped=27, restored=28) + steps([1, 2, 5, 6], range(26, 31), 29.0)
    found = readings.recovery(points, struck_at=22)
    assert (found.value, found.steps_lost, list(found.phases.values())) == (7, 4, [1, 3, 1, 1, 1])


def test_an_interval_narrows_with_more_jobs_but_not_with_more_trials_that_only_repeat_their_job():
    def width(jobs):
        low, high = results.interval(jobs, [[1, 1]])
        assert low < 10 < high
        return high - low

    few = [[8], [9], [10], [11], [12]]
    spread_evenly = [[8 + number / 10] for number in range(41)]
    assert width(spread_evenly) < width(few) / 2
    assert width([job * 8 for job in few]) == width(few)
    assert results.interval([[20, 20]], [[2], [2]]) == (10, 10)
    assert results.interval([[20]], few) is None


def test_a_step_is_kept_once_and_by_the_share_of_ranks_that_made_it():
    first = steps([1], range(1, 31), 0.0)
    redone = steps([2], range(21, 41), 5.0)
    halved = steps([2], range(41, 51), 7.0, world=RANKS // 2)
    assert readings.kept_steps(first + redone + halved, began=0.95, ended=9) == 30 + 5
    assert readings.kept_steps(first + redone, began=0.95, ended=5.15) == 12  # 23 to 30 are lost, for now
    assert readings.pace(first, 1, 2) == pytest.approx(10)


def trials(kind, figures):
    outcomes = ((each.name, value) for each, values in figures for value in values)
    return [
        {"trial": kind, "contender": name, "job": job, "failure" if isinstance(value, str) else "value": value}
        for job, (name, value) in enumerate(outcomes)
    ]


@pytest.mark.parametrize(
    ("kind", "figures", "held"),
    [
        ("dead worker", [(PHALANX, [0.4, 0.5, 9]), (TUNED, [7.5]), (TORCHFT, [5]), (NVRX, [2])], [True] * 3),
        ("dead worker", [(PHALANX, [0.51]), (TUNED, [7.5]), (TORCHFT, [5]), (NVRX, [2, "ended"])], [False] * 3),
        ("dead node", [(PHALANX, [1]), (TUNED, [12]), (DEFAULT, ["ended"])], [True, True]),
        ("dead node", [(PHALANX, [1]), (TUNED, [f"{results.UNSTARTED}: no such file"])], [False]),
        ("drain", [(PHALANX, [1, "ended"])], [False]),
        (CHURN, [(PHALANX, [0.91]), (TUNED, [0.4]), (DEFAULT, ["ended"])], [False, True]),
        (CHURN, [(PHALANX, [0.93]), (TORCHFT, [0.94])], [True, False]),
    ],
)
def test_each_target_can_be_met_and_missed(kind, figures, held):
    assert [holds for _, holds in results.verdicts(MLP, results.summarize(trials(kind, figures)))] == held


@pytest.mark.parametrize(
    ("workload", "kind", "ours", "theirs", "held"),
    [
        (MLP, "dead worker", 0.25, [(TUNED, [7.5]), (INPROCESS, [0.2])], [True, True]),
        (MLP, "dead worker", 0.26, [(TUNED, [7.5])], [False]),
        (MLP, "dead node", 0.5, [(TUNED, [12])], [False]),
        (GPT2, "dead worker", 1, [(TUNED, [39]), (INPROCESS, [1.1])], [False, True]),
        (GPT2, "dead node", 1, [(TUNED, [30]), (INPROCESS, [0.9])], [True, False]),
        (MLP, CHURN, 0.925, [], [False]),
        (GPT2, CHURN, 0.8, [(INPROCESS, [0.81]), (TUNED, [0.0])], [True, False]),
    ],
)
def test_the_decorator_has_targets_of_its_own_on_each_workload(workload, kind, ours, theirs, held):
    summary = results.summarize(trials(kind, [(RECOVERABLE, [ours]), *theirs]))
    assert [holds for _, holds in results.verdicts(workload, summary)] == held


@pytest.mark.parametrize(
    ("contender", "ours", "holds"), [(PHALANX, 9.75, True), (PHALANX, 9.6, False), (RECOVERABLE, 9.75, False)]
)
def test_the_pace_can_be_met_and_missed(contender, ours, holds):
    assert pace.judge(contender, [(ours - 1, 9), (ours + 1, 11)])[1] == holds


def test_the_chart_shows_a_failure_to_recover_as_that(tmp_path):
    figures = [(PHALANX, [0.5]), (TORCHFT, [7.0, "ended"]), (DEFAULT, ["ended"])]
    slow = results.summarize(trials("dead worker", [(RECOVERABLE, [0.25])]))
    chart.draw({MLP: results.summarize(trials("dead node", figures)), GPT2: slow}, tmp_path / "peers.svg")
    drawn = (tmp_path / "peers.svg").read_text()
    assert all(
        label in drawn for label in ("0.50 s", "7.0 s", "1 of 2 failed", "did not recover", GPT2.title, "0.25 s")
    )

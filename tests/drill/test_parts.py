"""What a drill decides without running anything."""

import subprocess
import sys

import pytest
import torch

from phalanx_launcher.cli.drill import cluster
from phalanx_launcher.cli.drill.faults import Aim, FaultRequest, Kind, PlannedFault, TooShortError, aimed, schedule
from phalanx_launcher.cli.main import run_operator
from phalanx_train.errors import UsageError
from phalanx_train.worker.drill.digests import digest
from phalanx_train.worker.drill.hook import Committed, Stop


class Holder:
    def __init__(self, **state):
        self.state_dict = lambda: state
        self.load_state_dict = state.update


def differing(one, other):
    ours, theirs = digest({"it": Holder(**one)}), digest({"it": Holder(**other)})
    return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]


def test_faults_without_a_step_are_spread_over_the_run_around_those_with_one():
    assert [fault.step for fault in schedule((), 1, 100)] == [25, 50, 75]
    assert schedule([FaultRequest(Kind.DRAIN), FaultRequest(Kind.KILL_NODE, 2)], 1, 4) == [
        PlannedFault(2, Kind.KILL_NODE),
        PlannedFault(3, Kind.DRAIN),
    ]


def test_a_short_script_gets_the_default_faults_that_fit():
    assert schedule((), 1, 3) == [PlannedFault(2, Kind.KILL_WORKER)]


@pytest.mark.parametrize(
    ("requests", "last"),
    [((), 2), ([FaultRequest(Kind.DRAIN, 9)], 9), ([FaultRequest(Kind.DRAIN), FaultRequest(Kind.DRAIN)], 3)],
)
def test_faults_that_do_not_fit_are_refused(requests, last):
    with pytest.raises(TooShortError, match=f"steps 1 to {last}"):
        schedule(requests, 1, last)


def commits(steps, per_pass=10**9, per_update=1, backwards=1):
    return {n: Committed(n, 0, n % per_pass == 0, n % per_update != 0, backwards) for n in range(1, steps + 1)}


def test_a_script_with_no_passes_and_no_accumulation_gets_no_further_fault():
    assert aimed(schedule((), 1, 100), commits(100), None) == schedule((), 1, 100)


@pytest.mark.parametrize("steps", [3, 4, 7, 8, 14, 31, 48])
@pytest.mark.parametrize("shape", [(5, 1, 2), (6, 3, 1), (7, 2, 1), (1, 1, 1), (20, 1, 1)])
def test_aimed_faults_fall_where_they_say_and_each_at_a_step_of_its_own(steps, shape):
    known = commits(steps, *shape)
    faults = aimed(schedule((), 1, steps), known, None)
    assert len({fault.step for fault in faults}) == len(faults) and all(1 < fault.step < steps for fault in faults)
    for fault in faults:
        if fault.aim in (Aim.LAST_BATCH, Aim.AFTER_PASS):
            assert known[fault.step - 1].ends_pass
        if fault.aim is Aim.ACCUMULATION:
            assert known[fault.step].accumulating or fault.stop is Stop.SECOND_BACKWARD
    if steps > 30 and shape[1:] != (1, 1):
        assert {fault.aim for fault in faults} == {*Aim, None} and len(faults) == 5


def test_one_fault_serves_the_only_end_of_a_pass_and_kills_keep_within_max_restarts():
    (kill,) = [each for each in aimed(schedule((), 1, 40), commits(40, 20), None) if each.kind is Kind.KILL_WORKER]
    assert kill == PlannedFault(21, Kind.KILL_WORKER, Aim.AFTER_PASS, 20, Stop.FIRST_WORK)
    assert sum(each.kind is Kind.KILL_WORKER for each in aimed(schedule((), 1, 40), commits(40, 5, 1, 2), 1)) == 1


def test_each_node_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv(cluster.VISIBLE, "7,5,3,1,0,-1,2")
    assert cluster.share_gpus(cluster.find_gpus(), 2, 2) == [{cluster.VISIBLE: "7,5"}, {cluster.VISIBLE: "3,1"}]
    assert cluster.share_gpus(cluster.find_gpus(), 3, 2) == [{cluster.VISIBLE: ""}] * 3


def test_a_digest_sees_every_bit_and_not_how_it_is_laid_out():
    grid = torch.arange(6.0).view(2, 3).bfloat16()
    same = {"empty": torch.empty(0), "flag": torch.tensor(True), "nan": float("nan"), "big": 2**20000}
    one = same | {"grid": grid, "set": {0, 8}, "zero": torch.tensor(0.0), "order": [*range(100)], "shape": grid}
    other = same | {"grid": grid.T.contiguous().T, "set": {8, 0}, "zero": torch.tensor(-0.0), "order": [*range(101)]}
    assert differing(one, other | {"shape": grid.view(3, 2), "new": {}}) == [
        "it/zero",
        "it/order",
        "it/shape",
        "it/new",
    ]


def test_a_digest_leaves_the_generators_as_they_were():
    drawing = Holder()
    drawing.state_dict = lambda: {"drawn": torch.rand(1)}
    assert digest({"it": drawing}) == digest({"it": drawing})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "name the script"),
        ("--fault meteor a.py", "is not one of kill-worker"),
        ("--fault drain@0 a.py", "not a whole number"),
        ("--fault drain@3 --fault kill-node@3 a.py", "a step of its own"),
        ("--fault drain@3 --stop-after 3 a.py", "does not come before"),
        ("--run-flag cold_dir=runs a.py", "would resume from the first"),
        ("--timeout nan a.py", "not a number of seconds"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        run_operator(["drill", *arguments.split()])


def test_the_command_does_not_import_torch():
    code = "import sys, phalanx_launcher.cli.drill.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""What a drill decides without running anything."""

import subprocess
import sys

import pytest
import torch

from phalanx_launcher.drill import gpus
from phalanx_launcher.drill.faults import Fault, Kind, TooShortError, Wish, schedule
from phalanx_launcher.operate import run_operator
from phalanx_train.errors import UsageError
from phalanx_train.worker.digests import digest


class Holder:
    def __init__(self, **state):
        self.state_dict = lambda: state


def differing(one, other):
    ours, theirs = digest({"it": Holder(**one)}), digest({"it": Holder(**other)})
    return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]


def test_faults_without_a_step_are_spread_over_the_run_around_those_with_one():
    assert [fault.step for fault in schedule((), 1, 100)] == [25, 50, 75]
    assert schedule([Wish(Kind.DRAIN), Wish(Kind.KILL_NODE, 2)], 1, 4) == [(2, Kind.KILL_NODE), (3, Kind.DRAIN)]


def test_a_short_script_gets_the_default_faults_that_fit():
    assert schedule((), 1, 3) == [Fault(2, Kind.KILL_WORKER)]


@pytest.mark.parametrize(
    ("wishes", "last"), [((), 2), ([Wish(Kind.DRAIN, 9)], 9), ([Wish(Kind.DRAIN), Wish(Kind.DRAIN)], 3)]
)
def test_faults_that_do_not_fit_are_refused(wishes, last):
    with pytest.raises(TooShortError, match=f"steps 1 to {last}"):
        schedule(wishes, 1, last)


def test_each_node_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "7,5,3,1,0,-1,2")
    assert gpus.share(gpus.find(), 2, 2) == [{gpus.VISIBLE: "7,5"}, {gpus.VISIBLE: "3,1"}]
    assert gpus.share(gpus.find(), 3, 2) == [{gpus.VISIBLE: ""}] * 3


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
    code = "import sys, phalanx_launcher.drill; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

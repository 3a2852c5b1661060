"""Which processes outlive an epoch, and which rank each takes in the next."""

import random
import signal

import pytest
from msgspec.structs import replace

from phalanx_train.protocol.survivors import (
    Ending,
    Process,
    Stage,
    assign,
    may_outlive,
    mismatch,
    stays,
    suspects_set_up,
)

SURVIVOR = Process(pid=1, stage=Stage.QUIET, local_rank=0, has_entered=True)
STANDBY = Process(pid=2, stage=Stage.QUIET)
SETTING_UP = Process(pid=3)


def envs(workers=1, first=0, size=4):
    return [{"RANK": str(first + n), "LOCAL_RANK": str(n), "WORLD_SIZE": str(size)} for n in range(workers)]


def test_only_a_process_that_has_no_part_in_an_epoch_may_outlive_it():
    for has_entered in (False, True):
        spared = {stage for stage in Stage if may_outlive(Process(pid=1, stage=stage, has_entered=has_entered))}
        assert spared == {Stage.SET_UP, Stage.QUIET}


@pytest.mark.parametrize(
    ("assumed", "expected"),
    [
        ({}, ""),
        ({"RANK": "0", "WORLD_SIZE": "4"}, ""),
        ({"RANK": "0", "WORLD_SIZE": "6"}, "its set-up read WORLD_SIZE, which was 6 and is now 4"),
        ({"GROUP_RANK": "1"}, "its set-up read GROUP_RANK, which was 1 and is now not set"),
    ],
)
def test_a_mismatch_names_what_the_set_up_read_and_has_changed(assumed, expected):
    assert mismatch(replace(SURVIVOR, assumed=assumed), envs()[0]) == expected


ASSIGNMENTS = {
    "no processes": ([], envs(2), [None, None]),
    "no ranks": ([SURVIVOR, STANDBY], [], []),
    "a survivor before a standby": ([SETTING_UP, STANDBY, SURVIVOR], envs(), [1]),
    "a standby that is ready before one that is not": ([SETTING_UP, STANDBY], envs(), [2]),
    "one that is not ready before a new process": ([SETTING_UP], envs(), [3]),
    "a standby fills a dead worker's place": ([STANDBY, replace(SURVIVOR, local_rank=1)], envs(2), [2, 1]),
    "a standby takes only one rank": ([STANDBY], envs(2), [2, None]),
    "a standby for any rank is kept for last": ([STANDBY, replace(STANDBY, pid=4, local_rank=0)], envs(2), [4, 2]),
    "a survivor keeps its local rank": ([replace(SURVIVOR, local_rank=1)], envs(), [None]),
    "a survivor takes another rank": ([SURVIVOR], envs(first=2, size=3), [1]),
    "unless its set-up read the old one": ([replace(SURVIVOR, assumed={"RANK": "0"}), STANDBY], envs(first=2), [2]),
    "a worker that is still inside": ([replace(SURVIVOR, stage=Stage.INSIDE)], envs(), [None]),
    "a worker that is bound": ([replace(SETTING_UP, stage=Stage.BOUND)], envs(), [None]),
}


@pytest.mark.parametrize(("processes", "ranks", "pids"), ASSIGNMENTS.values(), ids=ASSIGNMENTS)
def test_each_rank_goes_to_the_process_that_has_least_left_to_do(processes, ranks, pids):
    assert [process and process.pid for process in assign(processes, ranks)] == pids


def random_process(dice, pid):
    stage, local_rank = dice.choice([*Stage, Stage.QUIET]), dice.choice([None, 0, 1, 2])
    has_entered = stage is Stage.INSIDE or (stage is Stage.QUIET and dice.random() < 0.5)
    earlier = envs(3, dice.choice([0, 3]), dice.choice([6, 9]))[local_rank or 0]
    assumed = {variable: value for variable, value in earlier.items() if dice.random() < 0.2}
    return Process(pid=pid, stage=stage, local_rank=local_rank, has_entered=has_entered, assumed=assumed)


def fits(process, env):
    is_free = process.stage in (Stage.SET_UP, Stage.QUIET)
    return is_free and process.local_rank in (None, int(env["LOCAL_RANK"])) and process.assumed.items() <= env.items()


def readiness(process):
    return 1 + (process.stage is Stage.QUIET) + process.has_entered if process else 0


def test_a_rank_goes_only_to_a_process_that_fits_it_and_no_readier_one_is_left_idle():
    outcomes = set()
    for seed in range(2000):
        dice = random.Random(seed)
        processes = [random_process(dice, pid) for pid in range(dice.randrange(7))]
        ranks = envs(dice.randrange(4), dice.choice([0, 3]), dice.choice([6, 9]))
        chosen = assign(processes, ranks)
        idle = [process for process in processes if process not in chosen]
        assert len(idle) + sum(process is not None for process in chosen) == len(processes), seed
        for process, env in zip(chosen, ranks, strict=True):
            assert process is None or fits(process, env), seed
            assert all(readiness(other) <= readiness(process) for other in idle if fits(other, env)), seed
            outcomes.add(readiness(process))
    assert outcomes == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("ending", "does_stay", "is_suspected"),
    [
        (Ending(), True, False),
        (Ending(exit_code=0), False, False),
        (Ending(exit_code=1), False, True),
        (Ending(exit_code=-signal.SIGSEGV), False, True),
        (Ending(exit_code=-signal.SIGKILL, is_blamed=True), False, False),
        (Ending(exit_code=-signal.SIGKILL, has_raised=True), False, True),
        (Ending(has_raised=True), False, True),
        (Ending(is_blamed=True), False, True),
    ],
)
def test_a_worker_that_fails_goes_and_before_its_first_step_so_do_its_forks(ending, does_stay, is_suspected):
    assert stays(SURVIVOR, ending) == does_stay and not stays(replace(SURVIVOR, stage=Stage.INSIDE), ending)
    assert suspects_set_up(ending, has_trained=False) == is_suspected and not suspects_set_up(ending, has_trained=True)

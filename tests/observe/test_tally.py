"""Effective training time, against an account that remembers every step."""

import random
from itertools import accumulate

import pytest
from msgspec.structs import replace

from phalanx_launcher.observe.tally import MAX_MARKS, EffectiveTime, EpochTime, Tally, effective, extend, thin
from phalanx_train.protocol.records import Job, Phase, Spec, encode

JOB = Job(run=1, key="", spec=Spec("", 1, 1), epoch=1, phase=Phase.RUN)
TALLY = Tally(run=1, epoch=1, began=1000, at=1100, marks=((0, 0), (1, 40), (61, 100)))  # the first step compiles


@pytest.mark.parametrize("every", [1, 50, 1000])
def test_the_tally_follows_uneven_steps_through_rollbacks_at_a_constant_size(every):
    dice, kept, tally, now = random.Random(every), [], None, 0.0
    for epoch in range(1, 13):
        del kept[len(kept) // every * every :]
        first, marks = len(kept), ((len(kept), 0.0),)
        times = [30, *(dice.uniform(0.9, 1.1) + 20 * (dice.random() < 0.005) for _ in range(dice.randrange(700, 1600)))]
        for step, seconds in enumerate(accumulate(times), first + 1):
            if step % 5 == 0 or step == first + len(times):
                marks = thin((*marks, (step, seconds)))
        kept += times
        job = replace(JOB, epoch=epoch)
        tally = extend(tally, EpochTime(now, sum(times), marks), job, now + sum(times))
        spent = effective(tally, job, 0, 0)
        assert spent.elapsed == pytest.approx(now + sum(times))
        assert spent.share == pytest.approx(sum(kept) / spent.elapsed, abs=0.005)
        assert len(tally.marks) <= MAX_MARKS and len(encode(tally)) < 1200
        now += sum(times) + 10


def test_between_epochs_time_runs_on_and_only_sealed_steps_count():
    assert effective(TALLY, JOB, 11, 1103) == EffectiveTime(100, 100, None)
    assert effective(TALLY, replace(JOB, phase=Phase.WAITING), 11, 1200) == EffectiveTime(200, 50, None)
    assert effective(TALLY, replace(JOB, epoch=2), 0, 1200) == EffectiveTime(200, 0, None)
    assert effective(TALLY, replace(JOB, phase=Phase.FAILED), 11, 9999) == EffectiveTime(100, 50, None)


def test_steps_sealed_after_a_dead_writers_last_tally_count_at_its_pace():
    tally = extend(TALLY, EpochTime(1110, 5, ((63, 0), (68, 5))), replace(JOB, epoch=2), 1115)
    assert tally.marks[-1] == (68, pytest.approx(107, abs=1.5))


def test_without_a_state_only_the_time_that_workers_ran_is_known():
    tally = extend(extend(None, EpochTime(0, 50, ()), JOB, 50), EpochTime(70, 30, ()), JOB, 100)
    spent = effective(tally, JOB, 0, 100)
    assert (spent.share, spent.ran, spent.elapsed) == (None, 80, 100)

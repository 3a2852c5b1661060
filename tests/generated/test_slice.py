"""A few of the scripts that `make test-scripts` writes."""

import dataclasses

import pytest

from tests.generated import recipes, trials
from tests.generated.writer import write

SEEDS = (0, 1, 9, 26, 28, 35, 45, 98)  # six shapes of loop, and two slips


@pytest.mark.slow
def test_written_scripts_end_as_under_torchrun_or_are_refused_for_their_slip(tmp_path):
    chosen = [recipes.draw(seed) for seed in SEEDS]
    references = trials.take_references(chosen, tmp_path / "torchrun")
    outcomes = []
    for recipe, reference in zip(chosen, references, strict=True):
        print(recipe, write(recipe), sep="\n\n")
        outcomes.append(trials.run(recipe, reference, tmp_path / f"seed-{recipe.seed}"))
        trials.judge(recipe, reference, outcomes[-1])
    trials.assert_most_resumed(outcomes)

    refusal = next(outcome for outcome in outcomes if outcome.refusal)
    with pytest.raises(AssertionError, match="a script with no slip was refused"):
        trials.judge(chosen[0], references[0], refusal)
    swapped = dict(zip(references[0].digests, reversed(references[0].digests.values()), strict=True))
    with pytest.raises(AssertionError, match="not as under torchrun"):
        trials.judge(chosen[0], dataclasses.replace(references[0], digests=swapped), outcomes[0])


@pytest.mark.slow
def test_no_rank_begins_a_script_while_another_is_in_the_one_before(job):
    slow, after = job.folder / "slow.py", job.folder / "after.py"
    slow.write_text("import os, time\nif os.environ['RANK'] == '1':\n    time.sleep(3)\n    open('ended', 'w').close()")
    after.write_text("import os\nprint(os.path.exists('ended'))")
    trials.run_in_turn(job, [slow, after])
    assert after.with_suffix(".log").read_text().count("True") == recipes.RANKS


def test_the_campaigns_seeds_write_valid_python_with_every_part_and_every_slip():
    drawn = [recipes.draw(seed) for seed in range(300)]
    for recipe in drawn:
        compile(write(recipe), f"seed {recipe.seed}", "exec")
    sound = [recipe for recipe in drawn if not recipe.slip]
    assert {recipe.slip for recipe in drawn} == {None, *recipes.SLIPS}
    assert {recipe.loop for recipe in sound} == {*recipes.LOOPS}
    assert {recipe.optimizer for recipe in sound} == {*recipes.OPTIMIZERS}
    assert {recipe.scheduler for recipe in sound} >= {*recipes.SCHEDULERS}
    assert {recipe.place for recipe in sound} == {*recipes.PLACES}

"""Nothing that a worker began in one epoch reaches the next, and it would without any one of the guards."""

import pytest

from tests.harness import tlc

PROPERTIES = ("StoppedMeansQuiet", "PagesAreFresh", "GroupsAreFresh", "ShardsAreFresh", "SealsAreFresh")
RARE = pytest.mark.campaign

# By what is taken out: a text of the spec, what replaces it, and the properties that each break then.
MUTANTS = {
    "the kill of a worker that is not quiet": (r"Home[p] = n /\ ~MayOutlive(p)", "FALSE", PROPERTIES[:1]),
    "the wait for a worker's word": ('{"SetUp", "Quiet"}', '{"SetUp", "Quiet", "Inside"}', PROPERTIES[:2]),
    "the kill of a bound worker": ('{"SetUp", "Quiet"}', '{"SetUp", "Quiet", "Bound"}', PROPERTIES[:2]),
    "the stop before the report": (r"~agent[n].running /\ agent[n].stopped", "agent[n].stopped", PROPERTIES[:1]),
    "the refusal of an epoch that is stopped": (r"Mine(p).running /\ Mine(p).worker", "Mine(p).worker", PROPERTIES[:1]),
    "the note that a worker is inside": ('!.stage = "Inside", ', "", PROPERTIES[:2]),
    "the wait for a standby's word": ('process[p].stage = "Quiet"', "MayOutlive(p)", PROPERTIES[:2]),
    "the end of the group": ("w.group = 0 ", "TRUE ", ["GroupsAreFresh"]),
    "the wait for snapshots": ("w.copy = {}     ", "TRUE ", ["ShardsAreFresh", "SealsAreFresh"]),
    "the restore": ("IF job.restore > 0 THEN {} ELSE @", "@", PROPERTIES[2:]),
    "the refusal of changed weights": ("job.restore = 0 => w.work = {}", "TRUE", PROPERTIES[2:]),
}
FOREMOST = {
    ("the wait for a worker's word", "StoppedMeansQuiet"): (),
    ("the wait for a worker's word", "PagesAreFresh"): pytest.mark.slow,
    ("the end of the group", "GroupsAreFresh"): pytest.mark.slow,
    ("the wait for snapshots", "ShardsAreFresh"): pytest.mark.slow,
    ("the wait for snapshots", "SealsAreFresh"): pytest.mark.slow,
}


def check(home="<<1>>", epochs=3, invariants=PROPERTIES, **options):
    return tlc.check("Survivors", {"Home": home, "Epochs": epochs}, invariants, **options)


@pytest.mark.parametrize(
    ("home", "epochs"),
    [
        pytest.param("<<1>>", 3, id="one process"),
        pytest.param("<<1, 1>>", 3, id="a standby", marks=RARE),
        pytest.param("<<1, 2>>", 2, id="two nodes", marks=RARE),
    ],
)
def test_nothing_that_a_worker_began_in_one_epoch_reaches_the_next(home, epochs):
    result = check(home, epochs)
    print(f"processes on nodes {home}, {epochs} epochs: {result.states:,} states")
    assert result.broken is None, result.output


@pytest.mark.parametrize(
    ("without", "breaks"),
    [
        pytest.param(without, breaks, marks=FOREMOST.get((without, breaks), RARE), id=f"without {without}: {breaks}")
        for without, (_, _, properties) in MUTANTS.items()
        for breaks in properties
    ],
)
def test_a_mutant_breaks_its_property(without, breaks):
    text, replacement, _ = MUTANTS[without]
    assert check(invariants=[breaks], edit=("Survivors", text, replacement)).broken == breaks

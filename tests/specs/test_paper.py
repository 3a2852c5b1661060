"""The paper's abstract protocol gives the paper's results."""

import pytest

from tests.harness import tlc

INVARIANTS = ("OneOwner", "SealBound", "RunWitness", "RestoreReady")


def check(leaves, **options):
    constants = {"Jobs": "{1, 2}", "LeafCount": leaves, "MaxFail": 2}
    return tlc.check("Paper", constants, INVARIANTS, ["EpochMonotone"], "ReformLive", **options)


@pytest.mark.campaign
def test_six_leaves_have_the_papers_number_of_states():
    result = check(6)
    assert (result.broken, result.states) == (None, 43_070)


@pytest.mark.campaign
def test_seven_leaves_have_the_papers_number_of_states():
    result = check(7, workers=tlc.CORES, timeout=3600)
    assert (result.broken, result.states) == (None, 834_050)


@pytest.mark.slow
def test_without_abort_the_loser_of_a_race_for_the_spare_stays_in_commit():
    result = check(7, spec="CanonicalSpec", edit=("Paper", r"\/ Abort(j) ", ""))
    assert result.broken == "ReformLive"
    assert 'phase |-> "Commit"' in result.output.rpartition("/\\ job = ")[2]

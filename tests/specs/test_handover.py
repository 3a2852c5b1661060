"""Ranks that run freely halt after one step, and would not with the gate or the bid any other way."""

import pytest

from tests.harness import tlc

PROPERTIES = ("NonePasses", "AllHalt")
RARE = pytest.mark.campaign


def check(home="<<1, 2>>", invariants=PROPERTIES, **options):
    return tlc.check("Handover", {"Home": home, "Restored": 1, "Last": 4}, invariants, **options)


@pytest.mark.slow
@pytest.mark.parametrize("home", ["<<1, 2>>", pytest.param("<<1, 1, 2>>", marks=RARE)])
def test_all_ranks_halt_after_one_step_or_all_finish(home):
    result = check(home)
    print(f"ranks on nodes {home}: {result.states:,} states")
    assert result.broken is None, result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("breaks", "text", "replacement"),
    [
        pytest.param("NonePasses", 'Read(n) == duty[n] = "bid"', "Read(n) == TRUE", id="a bid before the gate closes"),
        pytest.param("AllHalt", "Gate(r) # Closed", "Gate(r) >= step[r]", id="no admission past the step"),
        pytest.param("NonePasses", "seen[n]}) + 1", "seen[n]})", id="a bid of the step reached", marks=RARE),
        pytest.param("NonePasses", "IF Gate(r) = Closed", "IF FALSE", id="no wait at a closed gate", marks=RARE),
        pytest.param("NonePasses", "Max({Bid(n) : n \\in Nodes}", "Max({Bid(1)}", id="one node's bid", marks=RARE),
        pytest.param("NonePasses", "![r] = step[r]]", "![r] = step[r] - 1]", id="a step written late", marks=RARE),
    ],
)
def test_a_mutant_breaks_its_property(breaks, text, replacement):
    assert check(invariants=[breaks], edit=("Handover", text, replacement)).broken == breaks

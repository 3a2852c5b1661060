"""The spec of the protocol that we run holds, and fails without any one of its guards and retries."""

import pytest

from tests.harness import tlc
from tests.specs.models import ACTIONS, FULL, INVARIANTS, LIVENESS, QUICK
from tests.specs.mutants import FOREMOST, MUTANTS

SLOWER = {"second fault", "going cold", "old news", "second thoughts"}


@pytest.mark.slow(but=["race"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.campaign] * (name in SLOWER)) for name in QUICK]
)
def test_every_property_holds(name):
    result = QUICK[name].check()
    print(f"{name}: {result.states:,} states")
    assert result.broken is None, result.output


@pytest.mark.campaign
@pytest.mark.parametrize("name", FULL)
def test_every_property_holds_in_a_larger_model(name):
    result = FULL[name].check(workers=tlc.CORES, timeout=7200)
    print(f"{name}: {result.states:,} states")
    assert result.broken is None, result.output


@pytest.mark.slow(but=["without the guard on the job's record"])
@pytest.mark.parametrize(
    "mutant",
    [pytest.param(mutant, marks=() if mutant in FOREMOST else pytest.mark.campaign) for mutant in MUTANTS],
    ids=lambda mutant: f"without {mutant.without}",
)
def test_a_mutant_breaks_its_property(mutant):
    edit = mutant.module, mutant.text, mutant.replacement
    assert (QUICK | FULL)[mutant.model].check(only=mutant.breaks, edit=edit).broken == mutant.breaks


def test_every_property_has_a_mutant_that_breaks_it():
    assert {mutant.breaks for mutant in FOREMOST if mutant.model in QUICK} == {*INVARIANTS, *ACTIONS, *LIVENESS}


def test_every_mutant_finds_its_text_once():
    stale = [each.without for each in MUTANTS if (tlc.SPECS / f"{each.module}.tla").read_text().count(each.text) != 1]
    assert not stale

import pytest

from tests.fences.mutants import MUTANTS
from tests.harness.machine import ROOT


@pytest.mark.parametrize(("file", "check"), [mutant[1:3] for mutant in MUTANTS], ids=range(len(MUTANTS)))
def test_each_check_that_make_mutants_removes_is_still_in_the_source(file, check):
    assert (ROOT / "phalanx_train" / file).read_text().count(check) == 1

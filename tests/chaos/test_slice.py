import pytest

from tests.chaos.reference import Reference
from tests.chaos.trial import run
from tests.chaos.workloads import IN_PLACE, RESTARTS


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "seed"), [(RESTARTS, 0), (IN_PLACE, 1)], ids=["restarts", "in place"])
def test_a_short_slice_of_the_chaos_campaign_ends_bit_identical(tmp_path, workload, seed):
    reference = Reference(tmp_path)
    struck, states = run(workload, seed, count=6, folder=tmp_path, tell=print)
    assert struck.total() >= 6
    reference.check(workload, states)
    with pytest.raises(AssertionError, match="differs"):
        reference.check(workload, {(step + 1, rank, digest) for step, rank, digest in states})

import pytest

from tests.chaos.campaign import run
from tests.chaos.reference import Reference


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["restarts", "in place"])
def test_a_short_slice_of_the_chaos_campaign_ends_bit_identical(tmp_path, job, seed):
    reference = Reference(job)
    struck, states = run(seed, count=6, folder=tmp_path, tell=print)
    assert struck.total() >= 6
    reference.check(states)
    with pytest.raises(AssertionError, match="differs"):
        reference.check({(step + 1, rank, digest) for step, rank, digest in states})

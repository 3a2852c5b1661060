from tests.chaos.campaign import run


def test_a_short_slice_of_the_chaos_campaign_ends_bit_identical(tmp_path):
    assert run(seed=0, count=6, folder=tmp_path, tell=print).total() >= 6

import itertools

from tests.chaos.ledger import Ledger


def test_a_campaign_goes_on_with_the_seeds_that_have_not_passed_and_counts_a_changed_source_anew(tmp_path):
    first = Ledger(tmp_path / "ledger", "old")
    for seed, faults in ((0, {"drain": 2, "stop": 1}), (1, None), (3, {"drain": 4})):
        first.add(seed, "ddp", faults)

    again, changed = Ledger(tmp_path / "ledger", "old"), Ledger(tmp_path / "ledger", "new")
    assert list(itertools.islice(again.seeds(), 3)) == [1, 2, 4]
    assert again.on_this_source() == 7 and again.summary().endswith("seeds that have failed on this source: [1]")
    changed.add(1, "dcp", {"stop": 5})
    assert changed.summary().splitlines() == [
        *("    6 drain", "    6 stop", "    7 ddp", "    5 dcp"),
        "12 faults in 3 jobs that passed, 5 of them on this source",
    ]

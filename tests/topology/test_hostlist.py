import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_train.errors import UsageError
from phalanx_train.topology.hostlist import compress, count, expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[3,001-2],login", "n3 n001 n002 login"),
        ("r[1-2]n[0-1].ib", "r1n0.ib r1n1.ib r2n0.ib r2n1.ib"),
        ("a, b[1, 2]\nc,", "a b1 b2 c"),
        ("100%s[1]", "100%s1"),
    ],
)
def test_expands_as_slurm_does(text, names):
    assert expand(text) == names.split()
    assert count(text) == len(names.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1-2", "unmatched"),
        ("n1]", "unmatched"),
        ("n[[1]]", "unmatched"),
        ("n[]", "a number or a range"),
        ("n[a-c]", "a number or a range"),
        ("n[5-1]", "backwards"),
        ("n[0-1000000]", "limit of 1,000,000"),
        ("n[0-999999999999999999]", "limit of 1,000,000"),
        ("a[1-9999]b[1-9999]c[1-9999]", "limit of 1,000,000"),
        ("a[1-600000],b[1-600000]", "limit of 1,000,000"),
        ("n" * 253 + "[1-9]", "limit of 253"),
        ("[1]" * 1000, "limit of 253"),
    ],
)
def test_refuses_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        expand(text)


def test_a_million_names_are_allowed():
    assert count("r[1-1000]n[1-1000]") == 1_000_000


def test_compresses_runs_and_keeps_their_order():
    assert compress(["n09", "n10", "n11", "n03", "login", "a1.ib", "a2.ib"]) == "n[09-11,03],login,a[1-2].ib"


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("n-019", min_size=1, max_size=4) | st.sampled_from(["n8", "n9", "n10", "n09", "n010"])))
def test_expand_undoes_compress(names):
    assert expand(compress(names)) == names

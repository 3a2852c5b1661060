import json

import pytest

from phalanx_launcher.cli.main import run_operator
from phalanx_train.errors import PhalanxError

FABRIC = """
SwitchName=near Nodes=n[1-4]
SwitchName=far Nodes=n[5-9]
SwitchName=top Switches=near,far
"""


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "topology.conf").write_text(FABRIC)

    def run(flags):
        assert (
            run_operator(["plan", f"--topology={tmp_path / 'topology.conf'}", "--gpus-per-node=8", *flags.split()]) == 0
        )
        said = capsys.readouterr().out
        return json.loads(said) if "--json" in flags else said

    return run


@pytest.mark.parametrize(
    ("flags", "nodes", "moved"),
    [
        ("--ranks 24 --tp 8", "n1 n2 n3", 0),
        ("--ranks 6", "n1", 0),
        ("--ranks 24 --fail n2", "n1 n4 n3", 8),
        ("--ranks 24 --busy n4 --fail n2", "n5 n6 n7", 24),
        ("--ranks 24 --busy n[4,6-9] --fail n2", "n1 n5 n3", 8),
        ("--ranks 24 --min-ranks 16 --busy n[4-9] --fail n3", "n1 n2", 0),
        ("--ranks 32 --spares 1", "n5 n6 n7 n8", 0),
    ],
)
def test_a_placement_or_its_repair(plan, flags, nodes, moved):
    answer = plan(f"{flags} --json")
    assert (answer["nodes"], answer["ranks_moved"]) == (nodes.split(), moved)


def test_it_says_why(plan):
    said = plan("--ranks 24 --busy n4 --fail n2")
    assert "n[5-7]" in said and "a move of the whole gang" in said and "top/far" in said


@pytest.mark.parametrize(
    ("fabric", "warns"),
    [
        (FABRIC, False),
        (FABRIC.replace("SwitchName=top", "#"), True),
        ("BlockName=near Nodes=n[1-4]\nBlockName=far Nodes=n[5-9]", False),
        ("domains:\n  near: n[1-4]\n  far: n[5-9]", False),
    ],
)
def test_only_a_list_of_switches_can_show_that_none_joins_the_gang(plan, tmp_path, monkeypatch, fabric, warns):
    warnings = []
    monkeypatch.setattr("phalanx_launcher.cli.plan.log.warning", lambda *words: warnings.append(words))
    (tmp_path / "topology.conf").write_text(fabric)
    plan("--ranks 72")
    assert bool(warnings) == warns


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--ranks 80", "topology.conf: 10 nodes are needed, and 9 are free"),
        ("--ranks 16 --tp 16", "each within one NVLink domain, and there are 0"),
        ("--ranks 12 --tp 8", "not a whole multiple"),
        ("--ranks 8 --min-ranks 9", "--min-ranks 9 is more than"),
        ("--ranks 0", "--ranks cannot be 0"),
        ("--ranks 8 --busy m1", "--busy names m1"),
        ("--ranks 8 --spares nowhere=1", "--spares nowhere=1"),
        ("--ranks 72 --fail n1", "the job would wait"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_cause(plan, flags, complaint):
    with pytest.raises(PhalanxError, match=complaint):
        plan(flags)

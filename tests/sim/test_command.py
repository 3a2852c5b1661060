"""`phalanx sim`, as a user runs it."""

import json
import subprocess
import sys

import pytest

from phalanx_launcher.cli.main import run_operator
from phalanx_train.errors import UsageError

FABRIC = """
SwitchName=left Nodes=n[1-8]
SwitchName=right Nodes=n[9-16]
SwitchName=top Switches=left,right
"""
FAULTS = [
    {"node_id": node, "event_time": day, "event_type": kind}
    for node in ("n1", "stranger")
    for day, kind in ((1, "fault_start"), (2, "fault_end"))
]


@pytest.fixture
def sim(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "topology.conf").write_text(FABRIC)
    (tmp_path / "faults.json").write_text(json.dumps(FAULTS))
    (tmp_path / "many.json").write_text(json.dumps([FAULTS[0] | {"node_id": index} for index in range(17)]))

    def run(flags):
        assert run_operator(["sim", *flags.split()]) == 0
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "command",
    ["size --nodes 4", "replay faults.json --nodes 64", "placement --nodes 64 --failures 10", "ettr --runs 2"],
)
def test_text_and_plots_are_labelled_as_simulated(sim, tmp_path, command):
    said = sim(f"{command} --plot chart.svg")
    assert all(block.startswith("Simulated: ") for block in said.out.split("\n\n"))
    assert "Simulated: " in (tmp_path / "chart.svg").read_text()
    assert not said.err


def test_advice_for_a_users_own_cluster(sim):
    answer = json.loads(sim("size --topology topology.conf --gpus-per-node 4 --node-mtbf 500 --json").out)
    assert (answer["simulated"], answer["nodes"], answer["gpus"]) == (True, 16, 64)
    assert answer["assumed_seconds"]["node_mtbf"] == 500 * 3600
    assert answer["best"]["spares"] == 2 and 0.9 < answer["best"]["ettr"] < 1


def test_a_replay_on_a_users_own_cluster_says_which_nodes_it_did_not_know(sim):
    answer = json.loads(sim("replay --topology topology.conf faults.json --json").out)
    assert answer["trace"] == {"outages": 2, "nodes": 2, "nodes_placed_at_random": 1, "seconds": 2 * 86_400}
    assert list(answer["policies"]) == ["phalanx", "paper", "blind"]


def test_timings_are_kept_apart_from_what_is_simulated(sim):
    command = "placement --nodes 512 --failures 20 --churn 5 --json"
    plain, timed = json.loads(sim(command).out), json.loads(sim(f"{command} --timings").out)
    assert (
        sum(each["calls"] for each in timed.pop("measured_on_this_machine").values()) == 20 + plain["cluster"]["gangs"]
    )
    assert timed == plain


def test_on_a_terminal_progress_goes_to_stderr_and_leaves_the_json_clean(sim, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    said = sim("ettr --runs 2 --json")
    assert "Table 4" in said.err and len(json.loads(said.out)["table_4"]) == 14


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("size", "--nodes --topology is required"),
        ("size --nodes 131073", "from 1 to 131,072"),
        ("size --nodes 8 --repair nan", "'nan' is not a number"),
        ("size --nodes 8 --snapshot-cost 86400", "must each take less than"),
        ("placement --nodes 3", "the smallest gang has 4 nodes"),
        ("replay faults.json --interval 1", "--snapshot-cost must be less than --interval"),
        ("replay many.json --topology topology.conf", "many.json: the trace names 17 nodes, and the cluster has 16"),
        ("ettr --plot chart.txt", "must end in .png"),
        ("ettr --plot nowhere/chart.png", "there is no folder nowhere"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(sim, command, cause):
    with pytest.raises(UsageError, match=cause):
        sim(command)


def test_without_matplotlib_a_plot_is_refused_with_the_extra_to_install(sim, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[plots\]'"):
        sim("ettr --plot chart.png")


def test_the_other_commands_do_not_wait_for_the_simulators_imports():
    code = "import sys, phalanx_launcher.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"phalanx_train.sim", "numpy", "matplotlib", "torch"}.intersection(loaded)

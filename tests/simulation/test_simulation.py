"""The simulation repeats itself, keeps its old finds, and would find a guard missing from the production code."""

import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from msgspec import structs

from phalanx_train.checkpoint.vault import Vault
from phalanx_train.planner import replan
from phalanx_train.protocol import (
    agent,
    decide,
    decision,
    lifecycle,
    moves,
    reform,
    sealing,
    stops,
    succession,
    survivors,
    trials,
)
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Cause, Fault, Standing
from phalanx_train.protocol.survivors import Stage
from phalanx_train.protocol.view import View
from phalanx_train.store.types import Span, absent, unchanged
from tests.harness.machine import ROOT, TIMEOUT
from tests.simulation import scenario, shards
from tests.simulation.world import World

IS_REACHABLE = property(lambda standing: standing is not Standing.UNREACHABLE)
ALWAYS = absent(Span("nothing"))
SURVIVAL = scenario.FOLDER / "only-a-quiet-worker-outlives-its-epoch.txt"


def unguarded_job(key, revision):
    return ALWAYS if key == Keys.of(key).job else unchanged(key, revision)


def reversed_ranks(repair):
    return repair and replace(repair, placement=replace(repair.placement, nodes=repair.placement.nodes[::-1]))


def hang_at_the_first_stall(view):
    stalled = (node for node, agent in view.live.items() if agent.stall and agent.stall.epoch == view.job.epoch)
    return next((Cause(Fault.HANG, view.job.epoch, node, "planted") for node in stalled), None)


def reports_before_the_fence(node, real=lifecycle.next_action):
    action = real(node)
    if isinstance(action, lifecycle.Fence) and not node.workers:
        return lifecycle.ReportStopped(action.epoch)
    return action


def reports_before_the_stop(node, real=lifecycle.next_action):
    action = real(node)
    if isinstance(action, lifecycle.StopWorkers) and action.fenced and node.record.stopped < node.epoch:
        return lifecycle.ReportStopped(node.epoch)
    return action


def starts_before_the_vault_opens(node, real=lifecycle.next_action):
    return real(structs.replace(node, vault_epoch=node.job.epoch))


def never_reports(node, real=lifecycle.next_action):
    action = real(node)
    return None if isinstance(action, lifecycle.ReportStopped) else action


def spares_also(stage, real=survivors.may_outlive):
    return lambda process: real(process) or process.stage is stage


def findings():
    for seed in range(100):
        try:
            scenario.explore(seed)
        except scenario.ScenarioError as error:
            yield error


def own_ranks(job, holder):
    return [rank for rank in job.ranks(holder) if rank < job.saved_ranks]


@pytest.mark.parametrize("path", sorted(scenario.FOLDER.iterdir()), ids=lambda path: path.stem)
def test_a_scenario_breaks_nothing(path):
    changes, _ = scenario.replay([*scenario.read(path), "settle"])
    assert changes


def test_a_job_does_not_get_past_a_lasting_cut_unless_it_bars_a_node(monkeypatch):
    monkeypatch.setattr(decide, "bar_unreachable", lambda _: None)
    with pytest.raises(AssertionError, match="Recovers"):
        scenario.replay(scenario.read(scenario.FOLDER / "a-cut-that-never-heals-uses-the-spare.txt"))


def test_a_quiet_worker_enters_the_next_epoch_and_any_other_makes_way():
    with World() as world:
        for event in scenario.read(SURVIVAL):
            assert world.play(event), event
        entries = {node: agent.workers.entries for (_, node), agent in world.agents.items()}
    assert entries == {
        "n0": [(1, 1), (2, 1), (3, 2)],  # it stays once, and is then too slow
        "n1": [(1, 1), (2, 2)],  # its standby takes over
        "n2": [(3, 1)],
    }


def test_the_scenario_with_a_slow_worker_fails_if_that_worker_is_spared(monkeypatch):
    monkeypatch.setattr(survivors, "may_outlive", spares_also(Stage.INSIDE))
    with pytest.raises(AssertionError, match="StoppedMeansQuiet"):
        scenario.replay(scenario.read(SURVIVAL))


def test_a_scenario_reads_the_same_as_an_editor_may_save_it(tmp_path):
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf# why\r\n\r\nkill n1  # and why\r\n  settle ")
    assert scenario.read(tmp_path / "saved") == ["kill n1", "settle"]


def test_a_seed_gives_the_same_history_in_every_process():
    program = "from tests.simulation.scenario import explore; print([explore(seed) for seed in range(3)])"
    command = [sys.executable, "-c", program]
    runs = {subprocess.check_output(command, cwd=ROOT, env={"PYTHONHASHSEED": n}, timeout=TIMEOUT) for n in "12"}
    assert len(runs) == 1


@pytest.mark.slow(but=["-no_new_claims--OneOwner", "-sources_of--NoFalseLoss"])
@pytest.mark.parametrize(
    ("module", "name", "stand_in", "broken"),
    [
        (decision, "unchanged", lambda *_: ALWAYS, "EpochsRise"),
        (View, "no_new_claims", lambda _: [], "OneOwner"),
        (agent, "unchanged", unguarded_job, "SealsAreCurrent"),
        (sealing, "is_complete", lambda *_: True, "SealsAreComplete"),
        (Vault, "check", lambda *_: None, "ZombiesAreInert"),
        (Keys, "seals_after", lambda *_: Span("nothing"), "NoDeadBranch"),
        (reform, "sources_of", lambda *_: None, "NoFalseLoss"),
        (View, "waited", math.inf, "VerdictsHaveCause"),
        (succession, "replan", lambda *_: None, "Recovers"),
        (succession, "replan", lambda *args: reversed_ranks(replan(*args)), "SurvivorsKeepRanks"),
        pytest.param(Standing, "is_guess", IS_REACHABLE, "NewcomersAreSound", marks=pytest.mark.campaign),
        pytest.param(Standing, "is_guess", True, "Recovers", marks=pytest.mark.campaign),
        pytest.param(moves, "_escape", lambda _: None, "Vacates", marks=pytest.mark.campaign),
        pytest.param(moves, "_growth", lambda _: None, "Grows", marks=pytest.mark.campaign),
        (decide, "hang", hang_at_the_first_stall, "EpochsEndForCause"),
        (lifecycle, "next_action", reports_before_the_fence, "StoppedMeansFenced"),
        (lifecycle, "next_action", reports_before_the_stop, "StoppedMeansDead"),
        (lifecycle, "next_action", starts_before_the_vault_opens, "WorkersHaveTheirVault"),
        (lifecycle, "next_action", never_reports, "Recovers"),
        (survivors, "may_outlive", spares_also(Stage.INSIDE), "StoppedMeansQuiet"),
        pytest.param(
            survivors, "may_outlive", spares_also(Stage.BOUND), "StoppedMeansQuiet", marks=pytest.mark.campaign
        ),
        pytest.param(survivors, "mismatch", lambda *_: "", "RanksFitTheirProcess", marks=pytest.mark.campaign),
        (trials, "has_failed", lambda _: False, "HoldsStand"),
        pytest.param(trials, "is_excused", lambda _: False, "TrialsAreFree", marks=pytest.mark.campaign),
        (stops, "_is_due", lambda _: True, "StopsLoseNoStep"),
        pytest.param(shards, "inherited_ranks", own_ranks, "ShardsCanBeHad", marks=pytest.mark.campaign),
        pytest.param(sealing, "has_settled", lambda *_: True, "MovesLoseNoStep", marks=pytest.mark.campaign),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_bug_is_found_and_shrunk_to_a_scenario(monkeypatch, tmp_path, module, name, stand_in, broken):
    with monkeypatch.context() as planted:
        planted.setattr(module, name, stand_in)
        found = next((error for error in findings() if re.match(rf"seed \d+ breaks .*{broken}", str(error))), None)
        assert found, f"no seed breaks {broken}"  # a bug may break other properties too, with earlier seeds
        events = scenario.read(found.save(tmp_path))
        assert len(events) < 100
        with pytest.raises(AssertionError, match=broken):
            scenario.replay(events)
    scenario.replay(events)

"""What the production code writes to a store is what the spec allows, and TLC can tell when it is not."""

import msgspec
import pytest
from msgspec.structs import replace

from phalanx_train.protocol import orders
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Checkpoint, Job, Move, Phase, Seal, decode, encode
from phalanx_train.store.types import Put, Span, Txn
from tests.conftest import checked_job
from tests.harness.history import changes_of
from tests.harness.machine import eventually
from tests.protocol.stage import running
from tests.simulation import scenario
from tests.simulation.world import World
from tests.specs.trace import History, validate

SEEDS, CAMPAIGN_TRANSITIONS, BATCH = 15, 100_000, 100


def validate_seeds(seeds):
    """Returns the number of transitions."""
    histories = [History(*scenario.explore(seed)) for seed in seeds]
    divergence = validate(histories)
    assert not divergence, f"seed {seeds[divergence.history]}: {divergence}"
    return sum(len(history.revisions) for history in histories)


@pytest.mark.parametrize("seeds", [SEEDS, pytest.param(40, marks=pytest.mark.campaign)])
def test_simulated_runs_keep_to_the_spec(seeds):
    assert validate_seeds(range(seeds)) > 75 * seeds


def test_the_simulated_runs_that_are_always_checked_have_workers_that_outlive_an_epoch():
    def has_survivor(seed):
        with World() as world:
            for event in scenario.draw(seed):
                world.play(event)
            entrants = ([pid for _, pid in agent.workers.entries] for agent in world.by_peer.values())
            return any(len(set(pids)) < len(pids) for pids in entrants)

    assert any(map(has_survivor, range(SEEDS)))


def test_the_scenario_files_keep_to_the_spec():
    assert not validate([History(*scenario.replay(scenario.read(path))) for path in scenario.FOLDER.iterdir()])


@pytest.mark.slow
def test_a_repair_may_go_ahead_without_a_spare_only_after_the_join_timeout():
    path = scenario.FOLDER / "a-repair-at-the-join-timeout-waits-for-no-spare.txt"
    changes, overdue = scenario.replay(scenario.read(path))
    divergence = validate([History(changes, overdue), History(changes)])
    assert (divergence.history, divergence.broken) == (1, "KeepsToRecords")


@pytest.mark.campaign
def test_a_hundred_thousand_simulated_transitions_keep_to_the_spec():
    transitions = seeds = 0
    while transitions < CAMPAIGN_TRANSITIONS:
        try:
            transitions += validate_seeds(range(seeds, seeds + BATCH))
        except scenario.ScenarioError as error:
            error.save()
            raise
        seeds += BATCH
    print(f"{transitions:,} transitions from {seeds:,} seeds")


@pytest.fixture(scope="module")
def real(etcd, tmp_path_factory):
    """The changes of a job on etcd that loses a worker, then a node, then for a while another, and succeeds."""
    with checked_job(tmp_path_factory.mktemp("trace") / "job", etcd.endpoint) as job:
        holds = [job.points.hold("step", epoch=epoch, step=3 * epoch) for epoch in (1, 2, 3)]
        job.configure("count.py", 12, nnodes=2, snapshot_every=1, lease_ttl=3)
        a, b, c = job.gang("ab", spares="c")
        job.warm(c)
        job.kill_worker(holds[0], sealed=2)
        holds[1].reached(2)
        b.kill()
        holds[2].reached(2)
        job.sealed(8)
        a.freeze()
        eventually(lambda: c.lines(f"waiting: no spare can replace {job.named('a')}"), "the job to wait")
        a.thaw()
        assert (a.exit_code(), c.exit_code()) == (0, 0)
        return changes_of([job])


def test_a_real_run_on_etcd_keeps_to_the_spec(real):
    history = History(real)
    assert all(what in str(history) for what in ('"accuse"', '"expiry"', '"Waiting"', '"unseal"', '"Succeeded"'))
    assert not validate([history])


def commits(changes):
    jobs = ((i, decode(c.key, c.value, Job)) for i, c in enumerate(changes) if c.key == Keys.of(c.key).job)
    return {job.epoch: (index, job) for index, job in reversed(list(jobs)) if job.phase is Phase.RESTORE}


def rewrite_commit(changes, epoch, edit):
    index, job = commits(changes)[epoch]
    changes[index] = replace(changes[index], value=encode(replace(job, **edit(job))))
    return index


def swap_the_ranks(changes):
    return rewrite_commit(changes, 3, lambda job: {"members": job.members[::-1]})


def restore_an_older_seal(changes):
    return rewrite_commit(changes, 2, lambda job: {"restore": Checkpoint(1, job.restore.step - 1)})


def name_no_source(changes):
    return rewrite_commit(changes, 3, lambda _: {"sources": ()})


def commit_before_anyone_has_stopped(changes):
    index, _ = commits(changes)[2]
    changes[:index] = [change for change in changes[:index] if b'"stopped":1' not in (change.value or b"")]
    return commits(changes)[2][0]


def seal_with_an_old_token(changes):
    index = next(i for i, change in enumerate(changes) if "/seals/000000000002" in change.key)
    seal = msgspec.json.decode(changes[index].value, type=Seal)
    changes[index] = replace(changes[index], value=encode(replace(seal, checkpoint=Checkpoint(1, 99))))
    return index


@pytest.mark.slow(but=["restore_an_older_seal"])
@pytest.mark.parametrize(
    "doctor",
    [swap_the_ranks, restore_an_older_seal, name_no_source, commit_before_anyone_has_stopped, seal_with_an_old_token],
)
def test_a_doctored_trace_is_rejected_where_it_was_doctored(real, doctor):
    changes = list(real)
    revision = changes[doctor(changes)].revision
    divergence = validate([History(changes)])
    assert divergence.broken == "KeepsToRecords"
    assert divergence.writes == History(change for change in changes if change.revision <= revision).revisions[-1]


def halt_before_the_greatest_bid(stage):
    stage.order(orders.drain, "b")
    stage.run()
    stage.say("a", bid=Checkpoint(1, 8))
    stage.say("b", bid=Checkpoint(1, 7))
    return {"move": replace(stage.job.move, step=7)}


def take_a_suspect_for_a_sound_spare(stage):
    stage.say("d", suspect="XID 79")
    stage.kill("b")
    (put,) = (
        write
        for write in stage.run(until="Commit").txn.writes
        if isinstance(write, Put) and write.key == stage.keys.job
    )
    job = decode(put.key, put.value, Job)
    return msgspec.structs.asdict(replace(job, members=(job.members[0], stage.agents["d"].peer)))


def stop_for_a_leaver_that_has_a_replacement(stage):
    stage.say("b", leaving="SIGTERM")
    stage.crash("a")
    stage.run()
    return {"move": Move("b", "stopped by SIGTERM", stop="SIGTERM")}


def stop_before_the_step_is_sealed(stage):
    stage.order(orders.stop)
    stage.run()
    return {"phase": Phase.STOPPED}


def end_a_trial_before_its_seal(stage):
    stage.checkpoint(5, ["ab", "ab"])
    stage.order(orders.restart, True)
    stage.run()
    return {"on_trial": False}


@pytest.mark.campaign
@pytest.mark.parametrize(
    "forge",
    [
        halt_before_the_greatest_bid,
        take_a_suspect_for_a_sound_spare,
        stop_for_a_leaver_that_has_a_replacement,
        stop_before_the_step_is_sealed,
        end_a_trial_before_its_seal,
    ],
)
def test_a_forged_decision_about_a_move_is_rejected(forge):
    stage = running("abcd", cold_every=60)
    forged = forge(stage)
    stage.store.transact(Txn((), (Put(stage.keys.job, encode(replace(stage.job, **forged))),)))
    history = History(stage.store.changes(Span.prefix("/"), 1))
    divergence = validate([history])
    assert (divergence.broken, divergence.writes) == ("KeepsToRecords", history.revisions[-1])


@pytest.mark.campaign
def test_a_fit_keeper_may_not_make_way_for_another_spare():
    stage = running("abcd", size=1, replicas=3)
    b, c, d = (stage.agents[node].peer for node in "bcd")
    assert stage.job.keepers == (b, c)
    stage.store.transact(Txn((), (Put(stage.keys.job, encode(replace(stage.job, keepers=(b, d)))),)))
    history = History(stage.store.changes(Span.prefix("/"), 1))
    divergence = validate([history])
    assert (divergence.broken, divergence.writes) == ("KeepsToRecords", history.revisions[-1])

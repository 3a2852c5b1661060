"""Real jobs that meet in one cold folder."""

import signal

import pytest

from tests.harness.machine import eventually

FLAGS = {"snapshot_every": 1, "cold_every": 0, "lease_ttl": 4}


def files(cold):
    return {path: path.read_bytes() for path in cold.rglob("*") if path.is_file() and "pings" not in path.parts}


def await_step(cold, step):
    eventually(lambda: any(cold.glob(f"step-{step:012}-*/manifest.json")), f"step {step} in the cold tier")


def restored(job, epoch=1):
    return {point.step for point in job.points.seen("restored", epoch=epoch)}


def sweep(job, cold, lr, steps, **flags):
    job.configure("sweep.py", lr, steps, "--token", "hunter2", cold_dir=cold, **FLAGS | flags)
    return job.start("a")


def test_a_second_job_is_refused_while_the_first_lives_and_once_it_is_killed_unless_it_asks(make_job, tmp_path):
    cold, first, rival, other, asked = tmp_path / "cold", *(make_job() for _ in range(4))
    hold = first.points.hold("step", step=2)
    owner = sweep(first, cold, 0.1, 9)
    hold.reached()
    await_step(cold, 1)
    before = files(cold)

    node = sweep(rival, cold, 0.001, 9, cold_resume="latest")
    assert node.exit_code() == 2 and "sweep.py 0.1 9 --token ***`" in node.says("is in use by a job")
    owner.kill()
    node = sweep(other, cold, 0.001, 3)
    assert node.exit_code() == 2 and "sweep.py 0.1 9 --token ***`" in node.says("sweep.py 0.001 3 --token ***`")
    assert files(cold) == before and not rival.points.seen("start") and not other.points.seen("start")

    node = sweep(asked, cold, 0.001, 3, cold_resume="latest")
    assert node.exit_code() == 0 and restored(asked) == {1}
    assert node.lines("overrides") == [
        "phalanx: the checkpoint overrides these settings of the script: "
        "optim.param_groups[0].lr is 0.1, not 0.001; sched.T_max is 9, not 3"
    ]
    assert not any(b"hunter2" in data for data in files(cold).values()) and not list(cold.glob("launches/agents/*"))


@pytest.mark.slow
def test_a_folder_that_the_nodes_do_not_share_is_refused_before_the_first_step(job, tmp_path):
    job.configure("count.py", 3, nnodes=2, **FLAGS)
    a, b = (
        job.start(name, f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0}", f"--cold-dir={tmp_path / name}")
        for rank, name in enumerate("ab")
    )
    assert (a.exit_code(), b.exit_code()) == (1, 2) and not job.points.seen("step")
    assert a.lines(f"--cold-dir {tmp_path / 'b'} is not shared") and not (tmp_path / "b").exists()


@pytest.mark.campaign
def test_a_spare_that_cannot_see_or_write_to_the_folder_leaves_and_the_job_goes_on(job, tmp_path):
    hold = job.points.hold("step", step=2)
    job.configure("count.py", 3, **FLAGS)
    a = job.start("a", f"--cold-dir={tmp_path / 'cold'}")
    hold.reached()
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "launches").touch()
    b, c = job.start("b", f"--cold-dir={tmp_path / 'local'}"), job.start("c", f"--cold-dir={tmp_path / 'odd'}")
    assert (b.exit_code(), c.exit_code()) == (2, 2) and b.lines("is not shared") and c.lines("cannot be written to")
    hold.release()
    assert a.exit_code() == 0


@pytest.mark.campaign
def test_agents_that_differ_in_their_arguments_resume_until_one_of_them_changes(make_job, tmp_path):
    for second, codes, step in (("y", [0, 0], {0}), ("z", [2, 1], set()), ("y", [0, 0], {2})):
        job, nodes = make_job(), []
        for rank, (name, argument) in enumerate((("a", "x"), ("b", second))):
            job.configure("count.py", 2, argument, nnodes=2, cold_dir=tmp_path / "cold", **FLAGS)
            nodes.append(job.start(name, f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0}"))
        assert [node.exit_code() for node in nodes] == codes and restored(job) == step
        assert all(node.lines("count.py 2 y`, and this is") for node in nodes) == any(codes)


@pytest.mark.campaign
@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_a_frozen_owner_is_superseded_and_stops_when_it_wakes(make_job, tmp_path, where, request):
    cold = request.getfixturevalue("s3").url if where == "bucket" else tmp_path / "cold"
    first, second = make_job(), make_job()
    hold = first.points.hold("step", step=2)
    old = sweep(first, cold, 0.1, 4, lease_ttl=60)
    hold.reached()
    old.says("step 1 is in the cold tier")
    old.freeze()
    assert sweep(second, cold, 0.1, 4).exit_code() == 0 and restored(second) == {1}
    before = files(tmp_path / "cold")
    old.thaw()
    hold.release()
    assert old.exit_code() == 75 and old.lines("has taken over") and files(tmp_path / "cold") == before


@pytest.mark.campaign
def test_a_job_that_went_back_to_a_step_returns_to_it_after_a_fault(etcd, make_job, tmp_path):
    cold, first, job = tmp_path / "cold", make_job(), make_job(etcd.endpoint)
    first.configure("count.py", 8, cold_dir=cold, cold_keep=8, **FLAGS)
    assert first.start("a").exit_code() == 0
    hold = job.points.hold("step", epoch=1, step=4)
    flags = FLAGS | {"cold_every": 600, "replicas": 1}
    job.configure("count.py", 5, cold_dir=cold, cold_resume=1, **flags)
    a, b = job.gang("a", spares="b")
    hold.reached()
    job.sealed(3)
    b.says("standing by")
    a.kill()
    assert b.exit_code() == 0 and restored(job) == restored(job, 2) == {1}
    assert b.lines("--cold-resume 8 goes on from it") and any(cold.glob("step-000000000008-*/manifest.json"))


@pytest.mark.campaign
def test_a_job_that_is_killed_again_and_again_in_mid_write_ends_with_every_step_taken_once(make_job, tmp_path):
    """count.py checks its sums."""
    cold, resumed = tmp_path / "cold", []
    for last in (False, False, False, True):
        job = make_job()
        job.configure("count.py", 400, nproc_per_node=3, cold_dir=cold, **FLAGS)
        known = set(cold.glob("step-*"))
        node = job.start("a")
        if not last:
            eventually(lambda: node.lines("is in the cold tier"), "a checkpoint")  # noqa: B023
            while node.running:  # until it is stopped with a checkpoint half written
                node.agent.send_signal(signal.SIGSTOP)
                if any(not (each / "manifest.json").exists() for each in set(cold.glob("step-*")) - known):
                    node.kill()
                else:
                    node.agent.send_signal(signal.SIGCONT)
        assert node.exit_code() == (0 if last else -signal.SIGKILL)
        resumed += restored(job)
    assert resumed[0] == 0 and resumed == sorted(set(resumed)) and len(list(cold.glob("step-*"))) == 2

"""Each way in which a job or an agent ends: what is left in the cold tier, and the exit code. See docs/running.md."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch

from phalanx_launcher.cli.main import run_operator
from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.checkpoint.cold.store import ColdStore
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, free_port, tool
from tests.worker.inline import configure

campaign = pytest.mark.campaign


def saved(cold):
    """The step of the newest whole checkpoint."""
    checkpoint = ColdStore(open_backend(str(cold))).newest(lambda _: None)
    return checkpoint and checkpoint.manifest.step


def exit_codes(*nodes):
    return [node.exit_code() for node in nodes]


def held_at_step_4(job, members="ab", spares="", **flags):
    """A job that has sealed step 3."""
    hold = job.points.hold("step", epoch=1, step=4)
    flags = {"nnodes": len(members), "snapshot_every": 1, "cold_dir": job.folder / "cold"} | flags
    job.configure("count.py", 9, **flags)
    nodes = job.gang(members, spares)
    hold.reached(len(members))
    job.sealed(3)
    job.until(lambda view: len(view.live) == len(nodes), "every agent")
    return hold, nodes


def in_mounts(job, mounts, *arguments, **env):
    """Launch in a mount namespace of the test's own. Returns the node, and its view of the job's folder."""
    command = [tool("unshare"), "--map-root-user", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "-"]
    node = job.launch("a", [*command, tool("phalanx-run"), "--no-warm-start", *arguments], **env)
    return node, Path(f"/proc/{node.agent.pid}/cwd")


CHANGES_ITS_STATE = """
    model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.5)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    state = phalanx.State(model=model, optim=optim, sched=sched)
    for epoch in state.epochs(int(os.environ["EPOCHS"])):
        for x in state.batches(loader):
            train(x)
            state.commit()
        sched.step()
    results = [each.clone() for each in net.state_dict().values()]
    if rank == 0:
        torch.save(net.state_dict(), "trained.pt")
    sched.step()
    net.load_state_dict({key: torch.zeros_like(each) for key, each in net.state_dict().items()})
    net.half()
"""


def test_success_saves_the_last_step_as_it_was_before_the_script_changed_it(make_job, tmp_path):
    cold, jobs = tmp_path / "cold", {name: make_job() for name in ("short", "longer", "reference")}
    configure(jobs["reference"], CHANGES_ITS_STATE, 3)
    reference = jobs["reference"].start("a", EPOCHS="3", TEST_PLAIN="1")
    configure(job := jobs["short"], CHANGES_ITS_STATE, 1, nnodes=3, cold_dir=cold, snapshot_every=5)
    job.env["EPOCHS"] = "2"
    assert exit_codes(*job.gang("abc")) == [0, 0, 0] and saved(cold) == 8
    out = tmp_path / "out.safetensors"
    assert run_operator(["export", str(cold), str(out)]) == 0
    torch.testing.assert_close(safetensors.torch.load_file(out), torch.load(job.folder / "trained.pt"), rtol=0, atol=0)

    jobs["longer"].configure(job.folder / "train.py", nproc_per_node=3, cold_dir=cold, snapshot_every=5)
    assert exit_codes(jobs["longer"].start("a", EPOCHS="3"), reference) == [0, 0] and saved(cold) == 12
    assert jobs["longer"].digests() == jobs["reference"].digests()


@campaign
@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(state.step, 6):\n    train()",
        "for x in state.batches(DataLoader(data, 8)):\n    train(x)",
        "while True:\n    if state.step == 6:\n        break\n    train()",
    ],
    ids=["range", "one pass", "break"],
)
def test_a_finished_job_that_is_launched_again_takes_no_step(job, loop):
    body = f"state = phalanx.State(model=model, optim=optim)\n{loop}\n    point('step')\n    state.commit()\n"
    configure(job, body, 1, cold_dir=job.folder / "cold")
    for name in "ab":
        assert job.start(name).exit_code() == 0 and saved(job.folder / "cold") == 6
    assert len(job.points.seen("step")) == 6 and len({each.digest for each in job.points.seen("finished")}) == 1


BREAKS = "if state.step >= last:\n            break"
LONGER = {
    "after the commit": (8, f"train(x)\n        state.commit()\n        {BREAKS}"),
    "at a pass's last batch": (6, f"train(x)\n        state.commit()\n        {BREAKS}"),
    "after a pass": (6, f"{BREAKS}\n        train(x)\n        state.commit()"),
    "at the top of an epoch": (
        6,
        "if state.step >= last:\n            done = True\n            break\n        train(x)\n        state.commit()",
    ),
    "at the top": (8, f"{BREAKS}\n        train(x)\n        state.commit()"),
}


@campaign
@pytest.mark.parametrize("every", [100, 2])
@pytest.mark.parametrize("name", LONGER)
def test_a_run_that_has_broken_out_of_its_loops_goes_on_as_a_longer_one_would_have(job, name, every):
    first, step = LONGER[name]
    body = f"""
sched, last = lr_scheduler.StepLR(optim, 1, 0.5), int(os.environ["LAST"])
loader, done = DataLoader(data, 8, shuffle=True), False
state = phalanx.State(model=model, optim=optim, sched=sched)
for epoch in state.epochs(9):
    for x in state.batches(loader):
        {step}
    sched.step()
    if {"done" if "done" in step else "state.step >= last"}:
        break
"""
    configure(job, body, 1, cold_dir=job.folder / "cold", snapshot_every=every)
    for last in (first, 15):
        assert job.start("a", LAST=str(last)).exit_code() == 0 and saved(job.folder / "cold") == last
    assert job.start("plain", LAST="15", TEST_PLAIN="1").exit_code() == 0
    _, resumed, plain = job.points.seen("finished")
    assert resumed.digest == plain.digest


@campaign
def test_the_last_step_is_saved_though_one_node_ends_long_after_the_other(job):
    hold = job.points.hold("finished", rank=0)
    job.configure("count.py", 7, nnodes=2, snapshot_every=5, cold_dir=job.folder / "cold")
    nodes = job.gang("ab")
    job.until(lambda view: any(agent.done for agent in view.live.values()), "the second node's workers to end")
    hold.release()
    assert exit_codes(*nodes) == [0, 0] and saved(job.folder / "cold") == 7


@campaign
def test_the_last_step_is_saved_though_the_store_was_away_when_it_was_taken(etcd_of_three, make_job):
    job = make_job(etcd_of_three.endpoint)
    finished = job.points.hold("finished")
    hold, (node,) = held_at_step_4(job, "a", lease_ttl=2)
    etcd_of_three.freeze(0, 1, 2)
    node.says("etcd does not answer")
    hold.release()
    finished.reached()
    etcd_of_three.thaw(0, 1, 2)
    node.says("etcd answers again")
    finished.release()
    assert node.exit_code() == 0 and saved(job.folder / "cold") == 9


ENDS = {
    "unequal steps": (
        "for step in range(state.step, 6 + rank):\n    train()\n    state.commit()",
        "rank 1 committed step 7, and rank 0 stopped at step 6",
    ),
    "a step that is not committed": (
        "for step in range(state.step, 9):\n    train()\n    if step == 6:\n        break\n    state.commit()",
        "rank 0 has no snapshot of its last step, 6",
    ),
    "NaN": (
        "for step in range(state.step, 6):\n    train(data / (step < 5))\n    state.commit()",
        "no longer finite at step 6",
    ),
    "a crash after the loop": (
        "for step in range(state.step, 6):\n    train()\n    state.commit()\nraise OSError('no upload')",
        "3 failures in a row",
    ),
    "a refusal": (
        "for step in range(state.step, 9):\n    train()\n    state.commit()\n"
        "    if step == 5:\n        phalanx.State()",
        "only one State",
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[campaign] * (name != "unequal steps")) for name in ENDS])
def test_a_script_without_a_good_last_step_fails_and_leaves_its_newest_seal(job, name):
    loop, complaint = ENDS[name]
    body = f"state = phalanx.State(model=model, optim=optim)\n{loop}\n"
    body = body.replace("    train", "    step == 5 and point('late')\n    train")
    configure(job, body, 2, cold_dir=job.folder / "cold", snapshot_every=4)
    hold, node = job.points.hold("late"), job.start("a")
    job.sealed(4)
    hold.release()
    assert node.exit_code() == 1 and complaint in node.says("the job failed")
    assert saved(job.folder / "cold") == 4


@pytest.mark.slow
def test_a_last_write_that_fails_is_75_on_every_agent_with_the_reason(job):
    hold, nodes = held_at_step_4(job, spares="c", cold_timeout=1, cold_every=0)
    block_writes(job.folder / "cold", step=9)
    hold.release()
    assert exit_codes(*nodes) == [75, 75, 75]
    for node in nodes:
        assert "Not a directory" in node.says("step 9 could not be saved") and not node.lines("succeeded")


def block_writes(cold, step):
    """Put a file where the checkpoint's folder is to be. It has the tag of the earlier ones."""
    earlier = eventually(lambda: next(cold.glob("step-*"), None), "a routine write")
    (path := cold / f"step-{step:012}-{earlier.name.rpartition('-')[2]}").touch()
    return path


def test_a_last_write_that_works_when_it_is_tried_again_is_a_success(job):
    hold, (node,) = held_at_step_4(job, "a", cold_every=0)
    obstacle = block_writes(job.folder / "cold", step=9)
    hold.release()
    node.says("trying again for 60 s")
    obstacle.unlink()
    assert node.exit_code() == 0 and saved(job.folder / "cold") == 9


@campaign
@pytest.mark.parametrize("is_freed", [True, False])
def test_a_full_cold_disk_is_tried_again_until_the_timeout(job, is_freed):
    (job.folder / "cold").mkdir()
    hold = job.points.hold("finished")
    flags = ["--cold-dir=cold", f"--cold-timeout={600 if is_freed else 1}", SCRIPTS / "count.py", 7]
    node, inside = in_mounts(job, "mount -t tmpfs -o size=2m none cold", *flags)
    hold.reached()
    with pytest.raises(OSError, match="No space left"):
        (inside / "cold/junk").write_bytes(bytes(2 << 20))
    hold.release()
    if is_freed:
        assert "No space left on device" in node.says("writing step 7")
        (inside / "cold/junk").unlink()
        assert node.exit_code() == 0 and node.lines("step 7 is in the cold tier")
    else:
        assert node.exit_code() == 75 and "No space left on device" in node.says("step 7 could not be saved")


@campaign
def test_signals_that_cut_the_last_write_short_are_75(job):
    hold, (node,) = held_at_step_4(job, "a", cold_every=0)
    block_writes(job.folder / "cold", step=9)
    hold.release()
    node.says("trying again for 60 s")
    node.agent.send_signal(signal.SIGINT)
    node.agent.send_signal(signal.SIGTERM)
    assert node.exit_code() == 75 and node.lines("has cut the last write to the cold tier short")


FAULTY_AGENT = """
import asyncio, signal, sys
from phalanx_launcher import commands
from phalanx_launcher.agent import loop

async def log_status(view):
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, told.set)
    await told.wait()
    raise ZeroDivisionError("a bug of the agent's")

loop.log_status = log_status
sys.exit(commands.phalanx_run())
"""


def test_an_agent_with_an_error_of_its_own_saves_first_and_the_job_has_lost_a_node(job):
    hold, port = job.points.hold("step", step=4, rank=1), free_port()
    job.configure("count.py", 9, nnodes=2, snapshot_every=1, cold_dir=job.folder / "cold")
    a = job.start("a", "--rdzv-conf=is_host=1", "--node-rank=0")
    b = job.start("b", f"--rdzv-conf=is_host=0,worker_ports={port}-{port + 1}", "--node-rank=1")
    hold.reached()
    with contextlib.ExitStack() as taken:  # which leaves it no new port for a restart
        with contextlib.suppress(OSError):
            taken.enter_context(socket.create_server(("127.0.0.1", port + 1)))
        job.kill_worker(hold, sealed=3)
        assert b.exit_code() == 75 and b.lines("is in use")
    assert saved(job.folder / "cold") == 3 and a.running


@campaign
def test_an_agent_that_meets_a_bug_of_its_own_saves_first(job):
    (job.folder / "faulty.py").write_text(FAULTY_AGENT)
    hold = job.points.hold("step", step=4)
    flags = [f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}", "--snapshot-every=1", "--no-warm-start"]
    command = [tool("python"), job.folder / "faulty.py", *flags, "--cold-dir=cold", SCRIPTS / "count.py", 9]
    node = job.launch("a", command)
    hold.reached()
    job.sealed(3)
    node.agent.send_signal(signal.SIGALRM)
    assert node.exit_code() == 1 and "a bug of the agent's" in node.log and saved(job.folder / "cold") == 3


def test_a_job_goes_on_without_log_files_when_their_folder_is_lost(job):
    logs = job.folder / "logs"
    hold, (node,) = held_at_step_4(job, "a", log_dir=logs, tee=3, snapshot_every=3, duplicate_stdout_filters="x")
    logs.rename(job.folder / "moved")
    logs.touch()
    job.kill_worker(hold)
    assert node.exit_code() == 0 and saved(job.folder / "cold") == 9
    assert node.lines("cannot write to the workers' log folder")


@campaign
@pytest.mark.parametrize("room", ["size=4k", "nr_inodes=2"])
@pytest.mark.parametrize("flag", ["--log-dir=full/logs", "--role=default"], ids=["log folder", "temporary folder"])
def test_a_job_runs_without_log_files_on_a_full_disk(job, room, flag):
    (job.folder / "full").mkdir()
    (job.folder / "loud.py").write_text("print('x' * 10000, 'said')")
    mounts = f"mount -t tmpfs -o {room} none full" + " && touch full/junk" * ("inodes" in room and "log" in flag)
    env = {"TMPDIR": str(job.folder / "full")} if "role" in flag else {}
    node, _ = in_mounts(job, mounts, flag, "--redirects=3", "loud.py", **env)
    assert node.exit_code() == 0 and "x said" in node.log
    assert "No space left" in node.says("cannot write to the workers' log folder")


@campaign
def test_used_up_restarts_leave_the_newest_seal(job):
    hold, nodes = held_at_step_4(job, spares="c", max_restarts=0)
    job.kill_worker(hold)
    assert exit_codes(*nodes) == [1, 1, 1] and saved(job.folder / "cold") == 3


@campaign
def test_sigint_leaves_the_newest_seal(job):
    _, nodes = held_at_step_4(job, shutdown_timeout=2)
    nodes[1].agent.send_signal(signal.SIGINT)
    assert exit_codes(*nodes) == [1, 1] and saved(job.folder / "cold") == 3


@campaign
def test_a_job_that_waits_for_a_node_in_vain_saves_its_shards_from_the_replicas(job):
    job.conf = "join_timeout=15"
    _, (a, b) = held_at_step_4(job)
    b.kill()
    assert a.exit_code() == 75 and a.lines("gave up waiting") and saved(job.folder / "cold") == 3


@campaign
def test_a_job_that_loses_etcd_for_good_saves_its_last_step_and_does_not_claim_success(etcd_of_three, make_job):
    job = make_job(etcd_of_three.endpoint)
    job.conf = "join_timeout=15"
    hold, nodes = held_at_step_4(job, snapshot_every=3, lease_ttl=2)
    etcd_of_three.freeze(0, 1, 2)
    hold.release()
    try:
        assert exit_codes(*nodes) == [75, 75] and saved(job.folder / "cold") == 9
    finally:
        etcd_of_three.thaw(0, 1, 2)


@campaign
def test_shards_that_are_lost_with_their_only_node_are_reported_as_unsaved(job):
    job.conf = "join_timeout=15"
    _, (a, b) = held_at_step_4(job, replicas=1)
    b.kill()
    assert a.exit_code() == 75 and "shards are missing" in a.says("step 3 could not be saved")
    assert saved(job.folder / "cold") is None


@campaign
@pytest.mark.parametrize("way", ["drain", "SIGTERM"])
def test_a_member_that_leaves_hands_its_ranks_over_and_the_job_saves_its_last_step(job, way):
    hold, (a, b, c) = held_at_step_4(job, spares="c")
    if way == "drain":
        b_name = job.named("b")
        command = [tool("phalanx"), "drain", b_name, f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
        job.launch("operator", command)
    else:
        os.kill(b.agent.pid, signal.SIGTERM)
    a.says("handing over")
    hold.release()
    assert exit_codes(a, b, c) == [0, 0 if way == "drain" else 75, 0] and saved(job.folder / "cold") == 9


@campaign
def test_agents_that_cannot_join_or_leave_as_spares_do_not_touch_the_cold_tier(job):
    hold, (a, spare) = held_at_step_4(job, "a", spares="s")
    unfit = job.start("unfit", "--replicas=3")
    spare.agent.terminate()
    assert exit_codes(unfit, spare) == [2, 1] and saved(job.folder / "cold") is None
    hold.release()
    assert a.exit_code() == 0 and saved(job.folder / "cold") == 9


@campaign
def test_a_job_that_never_forms_is_75_and_saves_nothing(job):
    job.configure("count.py", 9, nnodes=2, cold_dir=job.folder / "cold", rdzv_conf="join_timeout=2")
    assert job.start("a").exit_code() == 75 and saved(job.folder / "cold") is None

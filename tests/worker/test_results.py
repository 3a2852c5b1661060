"""Ordinary scripts end as if undisturbed, wherever a snapshot falls due."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

from phalanx_launcher.cli.main import run_operator
from tests.worker.inline import configure

# Each is killed at its point "here" of step 9, once the step that is given has been sealed; and resumes from that.
SCRIPTS = {
    "code after commit": (8, """
        model, sched, own = DDP(net), lr_scheduler.StepLR(optim, 1, 0.9), np.random.default_rng(0)
        state = phalanx.State(model=model, optim=optim, sched=sched)
        for step in range(state.step, 12):
            train(torch.randn(4, 8) + own.normal())
            point("here", step=step + 1)
            state.commit()
            sched.step()
            if state.step % 4 == 0:
                torch.randn(5)
    """),
    "attributes and a global that first change late": (8, """
        class Curriculum:
            def __init__(self):
                self.level, self.part, self.mean, self.hard, self.seen = 0, data[:4], torch.zeros(8), False, []
            def advance(self):
                self.level += 1
                self.part = data[4 * self.level :][:4]
                self.mean.lerp_(torch.randn(8), 0.5)
                self.seen.append(torch.randn(8))
            def batch(self, step):
                if step == 6:
                    self.hard = True
                return (self.part - self.mean + sum(self.seen)) * (2 if self.hard else 1)
        def louder():
            global noise
            noise = 2 * noise
        model, curriculum, noise = DDP(net), Curriculum(), 0.1
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            train(curriculum.batch(step) + noise)
            if step == 4:
                curriculum.advance()
                louder()
            point("here", step=step + 1)
            state.commit()
    """),
    "code after a hand-written inner loop": (8, """
        model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.5)
        state = phalanx.State(model=model, optim=optim, sched=sched)
        def one_epoch():
            for i in range(state.step % 4, 4):
                train(data[i::4])
                point("here", step=state.step + 1)
                state.commit()
        for epoch in range(state.step // 4, 3):
            one_epoch()
            sched.step()
    """),
    "code after batches in a while": (8, """
        model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.5)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        state = phalanx.State(model=model, optim=optim, sched=sched)
        while state.step < 12:
            for x in state.batches(loader):
                train(x)
                point("here", step=state.step + 1)
                state.commit()
            sched.step()
    """),
    "a limit that is tested at the top of both loops": (4, """
        model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.5)
        loader = DataLoader(data, 3, sampler=DistributedSampler(data))
        state = phalanx.State(model=model, optim=optim, sched=sched)
        while state.step < 8:
            for x in state.batches(loader):
                point("here", step=state.step + 1)
                if state.step >= 8:
                    break
                train(x)
                state.commit()
            sched.step()
        results.append(sched.last_epoch)
    """),
    "code between two loops over steps": (8, """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        def fit(steps):
            bar = iter(range(state.step, steps))
            for step in bar:
                train()
                point("here", step=step + 1)
                state.commit()
        fit(5)
        optim.param_groups[0]["lr"] /= 10
        fit(12)
    """),
    "code between two loops, whose start is in a variable": (8, """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        while state.step < 5:
            train()
            state.commit()
        optim.param_groups[0]["lr"] /= 10
        start = state.step
        for step in range(start, 12):
            train()
            point("here", step=step + 1)
            state.commit()
    """),
    "code between two loops over epochs": (8, """
        model, loader = DDP(net), DataLoader(data, 3, sampler=DistributedSampler(data))
        state = phalanx.State(model=model, optim=optim)
        for epoch in state.epochs(1):
            for x in state.batches(loader):
                train(x)
                state.commit()
        optim.param_groups[0]["lr"] /= 10
        print([net(x).sum().item() for x in loader])
        for epoch in state.epochs(1):
            for x in state.batches(loader):
                train(x)
                point("here", step=state.step + 1)
                state.commit()
    """),
    "a commit for each epoch": (8, """
        model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.9)
        state = phalanx.State(model=model, optim=optim, sched=sched)
        for epoch in state.epochs(12):
            for x in DataLoader(data, 24, shuffle=True):
                train(x)
            point("here", step=epoch + 1)
            state.commit()
            sched.step()
    """),
    "accumulation, put off to the optimizer's step": (6, """
        model = DDP(net)
        state, micro = phalanx.State(model=model, optim=optim), 0
        for step in range(state.step, 12):
            backward()
            micro += 1
            if micro % 3 == 0:
                optim.step()
                optim.zero_grad()
            point("here", step=step + 1)
            state.commit()
    """),
    "accumulation, with the gradients": (8, """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            with model.no_sync() if step % 3 < 2 else contextlib.nullcontext():
                backward()
            if step % 3 == 2:
                optim.step()
                optim.zero_grad()
            point("here", step=step + 1)
            state.commit(snapshot=step == 7)
    """),
    "ranks that come to differ": (8, """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            with model.no_sync() if step >= 5 else contextlib.nullcontext():
                train()
            point("here", step=step + 1)
            state.commit()
    """),
    "a target network that first changes late": (8, """
        target = copy.deepcopy(net)
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            train(target(data).detach())
            if step == 6:
                target.load_state_dict(net.state_dict())
            point("here", step=step + 1)
            state.commit()
    """),
    "tensors in a module's plain attributes": (8, """
        class Centred(nn.Module):
            def __init__(self):
                super().__init__()
                self.centre, self.last = torch.zeros(8), None
            def forward(self, x):
                y = x - self.centre + (0 if self.last is None else self.last)
                self.centre.data.lerp_(x.detach().mean(0), 0.1)
                self.last = 0.1 * y.detach()
                return y
        model = DDP(net.append(Centred()))
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            train()
            point("here", step=step + 1)
            state.commit()
    """),
    "a fetch that writes to saved state": (8, """
        model, seen, config = DDP(net), torch.zeros(()), None
        def fetch(first):
            for index in range(first, 6):
                yield data[index::6] + seen.add_(1)
        def main(scale):
            config = locals()
            state = phalanx.State(model=model, optim=optim, seen=seen)
            for epoch in range(state.step // 6, 2):
                for x in fetch(state.step % 6):
                    train(x * config["scale"])
                    point("here", step=state.step + 1)
                    state.commit()
        main(0.1)
    """),
    "PowerSGD": (8, """
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks
        model = DDP(net)
        model.register_comm_hook(hooks.PowerSGDState(None, start_powerSGD_iter=3), hooks.powerSGD_hook)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            train()
            point("here", step=step + 1)
            state.commit()
    """),
    "a static graph with a layer that is unused": (8, """
        net[2].unused = nn.Linear(7, 7)
        model = DDP(net, static_graph=True, bucket_cap_mb=0.002)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            train()
            point("here", step=step + 1)
            state.commit()
    """),
    "sparse gradients": (8, """
        net = nn.Sequential(nn.Embedding(20, 8, sparse=True), *net)
        model, optim = DDP(net), torch.optim.SGD(net.parameters(), 0.1)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            optim.zero_grad()
            model(torch.randint(20, (4,))).square().mean().backward()
            optim.step()
            point("here", step=step + 1)
            state.commit()
    """),
}  # fmt: skip


def plain_digests(make_job, body, ranks):
    plain = make_job()
    configure(plain, body, ranks)
    assert plain.start("a", TEST_PLAIN="1").exit_code() == 0
    return plain.digests()


@pytest.mark.slow(but=["code after commit", "accumulation, with the gradients"])
@pytest.mark.parametrize(("sealed", "body"), SCRIPTS.values(), ids=SCRIPTS)
def test_a_resume_has_the_bits_of_a_run_that_saved_nothing(make_job, sealed, body):
    job = make_job()
    configure(job, body, 3, snapshot_every=4)
    hold = job.points.hold("here", epoch=1, step=9)
    node = job.start("a")
    job.kill_worker(hold, sealed=sealed)
    assert node.exit_code() == 0
    assert min(point.step for point in job.points.seen("here", epoch=2)) == sealed + 1
    assert job.digests() == plain_digests(make_job, body, 3)


@pytest.mark.slow
def test_the_code_between_two_loops_counts_once_after_a_resume_in_each(make_job):
    body = """
        state = phalanx.State(model=model, optim=optim)
        point("resumed", step=state.step)
        while state.step < 4:
            train()
            state.commit()
        optim.param_groups[0]["lr"] /= 10
        while True:
            if state.step >= 12:
                break
            point("here", step=state.step + 1)
            train()
            state.commit()
    """
    job = make_job()
    configure(job, body, 1, snapshot_every=4)
    holds = job.points.hold("here", epoch=1, step=5), job.points.hold("here", epoch=2, step=9)
    node = job.start("a")
    for hold, sealed in zip(holds, (4, 8), strict=True):
        job.kill_worker(hold, sealed=sealed)
    assert node.exit_code() == 0
    assert [point.step for point in job.points.seen("resumed")] == [0, 4, 8]
    assert job.digests() == plain_digests(make_job, body, 1)


# Passes have 4 batches. A script is killed at "here", and resumes from the step that is given.
READS_THE_LOOPS_VARIABLES = {
    "after a pass": (8, 9, """
        for epoch in state.epochs(3):
            losses = []
            for x in state.batches(loader):
                point("here", step=state.step + 1)
                losses.append(train(x))
                state.commit()
            print(sum(losses) / len(losses))
    """),
    "after a pass over a stream, in a function": (8, 9, """
        def one_epoch():
            for x in state.batches(x for x in data.chunk(4)):
                point("here", step=state.step + 1)
                loss = train(x)
                state.commit()
            return loss
        while state.step < 12:
            print(one_epoch())
    """),
    "after a pass, in an endless loop": (9, 11, """
        while True:
            for x in state.batches(loader):
                point("here", step=state.step + 1)
                loss = train(x)
                state.commit()
            print(loss)
            if state.step >= 12:
                break
    """),
    "after the epochs": (8, 13, """
        for epoch in state.epochs(3):
            for x in state.batches(loader):
                loss = train(x)
                state.commit()
        point("here", step=13)
        results.append(loss)
    """),
    "after a range": (8, 13, """
        for step in range(state.step, 12):
            train()
            state.commit()
        point("here", step=13)
        results.append(step)
    """),
    "after a while": (8, 13, """
        while state.step < 12:
            for x in state.batches(loader):
                train(x)
                state.commit()
            reached = state.step
        point("here", step=13)
        results.append(reached)
    """),
}  # fmt: skip


@pytest.mark.slow(but=["after a pass"])
@pytest.mark.parametrize("name", READS_THE_LOOPS_VARIABLES)
def test_code_after_a_loop_finds_the_loops_variables_after_a_resume(make_job, name):
    sealed, killed, loops = READS_THE_LOOPS_VARIABLES[name]
    begin = """
        model, loader = DDP(net), DataLoader(data, 4, sampler=DistributedSampler(data))
        state = phalanx.State(model=model, optim=optim)
        point("resumed", step=state.step)"""
    job = make_job()
    configure(job, begin + loops, 3, snapshot_every=4, max_restarts=1)
    hold = job.points.hold("here", epoch=1, step=killed)
    node = job.start("a")
    hold.reached(3)
    job.kill_worker(hold, sealed=sealed)
    assert node.exit_code() == 0
    assert {point.step for point in job.points.seen("resumed", epoch=2)} == {sealed}
    assert job.digests() == plain_digests(make_job, begin + loops, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "outer",
    [
        "while state.step < 7:",
        pytest.param(
            "for epoch in state.epochs(5):\n            if state.step >= 7: break", marks=pytest.mark.campaign
        ),
    ],
    ids=["while", "break"],
)
def test_no_snapshot_falls_in_a_pass_that_a_resumed_script_would_not_enter(make_job, outer):
    body = f"""
        model, loader = DDP(net), DataLoader(data, 3, sampler=DistributedSampler(data))
        state = phalanx.State(model=model, optim=optim)
        {outer}
            for x in state.batches(loader):
                train(x)
                point("here", step=state.step + 1)
                state.commit()
    """
    job = make_job()
    configure(job, body, 3, snapshot_every=1)
    hold = job.points.hold("here", epoch=1, step=11)
    node = job.start("a")
    job.kill_worker(hold, sealed=6)
    assert node.exit_code() == 0
    assert job.digests() == plain_digests(make_job, body, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "ending"), [("True", "if state.step >= 8: break"), ("not done", "done = state.step >= 8")]
)
def test_a_step_that_breaks_out_of_the_loop_is_kept_only_if_the_script_succeeds(make_job, tmp_path, header, ending):
    body = f"""
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        point("restored", step=state.step, restored=state.restored, run=state.run_id)
        done = False
        while {header}:
            train()
            state.commit()
            {ending}
        point("saving")
    """
    job, relaunched = make_job(), make_job()
    configure(job, body, 3, snapshot_every=4, cold_dir=tmp_path / "cold")
    hold = job.points.hold("saving", epoch=1)
    node = job.start("a")
    hold.reached(3)
    job.kill_worker(hold, sealed=4)
    assert node.exit_code() == 0
    assert job.digests() == plain_digests(make_job, body, 3)

    configure(relaunched, body, 3, cold_dir=tmp_path / "cold", cold_resume="latest")
    assert relaunched.start("a").exit_code() == 0
    starts = [*job.points.seen("restored"), *relaunched.points.seen("restored")]
    assert [(point.step, point.restored) for point in starts[::3]] == [(0, False), (4, True), (8, True)]
    assert len({point.run for point in starts}) == 1


@pytest.mark.parametrize("width", [8, 400_000], ids=["small", "tested in a thread"])
def test_weights_that_are_not_finite_end_the_job_and_the_last_finite_ones_are_kept(job, tmp_path, width):
    body = f"""
        net.mask = nn.Parameter(torch.full(({width}, 4), -math.inf), requires_grad=False)
        net.register_buffer("lowest", torch.zeros(()))
        state = phalanx.State(model=net, optim=optim)
        for step in range(state.step, 12):
            train(data * (math.nan if step == 5 else 1))
            net.lowest.fill_(math.inf)
            state.commit()
    """
    configure(job, body, 1, snapshot_every=2, cold_dir=tmp_path / "cold")
    node = job.start("a")
    assert node.exit_code() == 1
    assert re.search(r"no longer finite at step 6: model/0\.", node.says("the job failed"))
    assert node.lines("step 4 is in the cold tier")
    assert run_operator(["export", str(tmp_path / "cold"), str(tmp_path / "out.safetensors")]) == 0
    assert safetensors.torch.load_file(tmp_path / "out.safetensors")["0.weight"].isfinite().all()


@pytest.mark.slow
def test_a_nan_that_does_not_come_again_is_healed_by_going_back(make_job):
    body = """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 12):
            is_hit = step == 11 and rank == 1 and os.environ["PHALANX_EPOCH"] == "1" and "TEST_PLAIN" not in os.environ
            train(data * (math.nan if is_hit else 1))
            state.commit()
    """
    job = make_job()
    configure(job, body, 3, snapshot_every=4)
    assert job.start("a").exit_code() == 0
    assert job.nodes[0].lines("restart count 1")
    assert job.digests() == plain_digests(make_job, body, 3)


UNEVEN = {
    "join": """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        with model.join():
            for step in range(state.step, (3, 12, 30)[rank]):
                train()
                state.commit()
    """,
    "no collective": """
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, (3, 12, 30)[rank]):
            train()
            state.commit()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("every", ["auto", 5])
@pytest.mark.parametrize("body", UNEVEN.values(), ids=UNEVEN)
def test_ranks_that_commit_unequal_numbers_of_steps_finish(make_job, body, every):
    job = make_job()
    configure(job, body, 3, snapshot_every=every, lease_ttl=2)
    assert job.start("a").exit_code() == 0
    assert job.nodes[0].lines("restart count 0")
    assert job.digests() == plain_digests(make_job, body, 3)


@pytest.mark.slow
def test_seals_go_on_after_a_rank_on_another_node_has_missed_a_snapshot(job):
    body = """
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 4):
            train()
            state.commit(snapshot=step != rank)
        point("done")
    """
    hold = job.points.hold("done")
    configure(job, body, 1, nnodes=2, snapshot_every=100, lease_ttl=2)
    a, b = job.gang("ab")
    hold.reached(2)
    job.sealed(4)
    assert "still lacks another node's shard, so it is not saved" in a.log + b.log
    hold.release()
    assert (a.exit_code(), b.exit_code()) == (0, 0)


def test_the_line_that_mends_a_refused_script_works_with_the_same_cold_folder(make_job, tmp_path):
    body = """
        ema = copy.deepcopy(net)
        state = phalanx.State(model=model, optim=optim{})
        for step in range(state.step, 4):
            train()
            ema.load_state_dict(net.state_dict())
            state.commit()
    """
    refused, mended = make_job(), make_job()
    configure(refused, body.format(""), 1, cold_dir=tmp_path / "cold")
    node = refused.start("a")
    assert node.exit_code() == 1 and "phalanx.State(..., ema=ema)" in node.says("restart count 0")
    configure(mended, body.format(", ema=ema"), 1, cold_dir=tmp_path / "cold")
    assert mended.start("a").exit_code() == 0


@pytest.mark.slow
def test_a_checkpoint_of_other_loops_is_not_taken_for_the_first_epoch(make_job, tmp_path):
    start = "state = phalanx.State(model=model, optim=optim)\n"
    step = "\n        train(x)\n        state.commit(snapshot=True)\n"
    old = start + "for _ in range(state.step // 2, 1):\n    for x in data.split(24)[state.step % 2 :]:" + step
    new = (
        "for _ in state.epochs(2):\n    for x in state.batches(DataLoader(data, 24)):" + step + "assert state.step == 4"
    )
    for body, code in ((old, 0), (start + new, 1), (start + "state.epoch = state.step // 2\n" + new, 0)):
        job = make_job()
        configure(job, body, 1, cold_dir=tmp_path / "cold", cold_resume="latest")
        assert job.start("a").exit_code() == code
        assert bool(job.nodes[0].lines("state.epoch = ")) == bool(code)


@pytest.mark.slow
def test_a_crash_in_the_code_after_a_commit_is_a_crash_and_its_step_is_not_sealed(make_job):
    body = """
        model = DDP(net)
        state = phalanx.State(model=model, optim=optim)
        point("restored", step=state.step)
        for step in range(state.step, 12):
            train()
            state.commit()
            with torch.no_grad():
                assert step != 7 or rank != 1 or os.environ["PHALANX_EPOCH"] != "1"
                dist.all_reduce(net(data))
    """
    job = make_job()
    configure(job, body, 3, snapshot_every=4)
    assert job.start("a").exit_code() == 0
    assert max(point.step for point in job.points.seen("restored", epoch=2)) <= 4


def test_ranks_take_a_snapshot_on_the_same_side_of_a_collective(job):
    body = """
        class Meter:
            def update(self): ...
        model, meter = DDP(net), Meter() if rank == 0 else None
        state = phalanx.State(model=model, optim=optim)
        for step in range(state.step, 3):
            train()
            state.commit(snapshot=True)
            dist.barrier()
            if rank == 0:
                meter.update()
    """
    configure(job, body, 3)
    assert job.start("a").exit_code() == 0


@pytest.mark.slow
def test_a_drain_waits_for_the_optimizers_step_and_for_the_code_after_it(make_job):
    body = """
        model, sched = DDP(net), lr_scheduler.StepLR(optim, 1, 0.99)
        state, micro = phalanx.State(model=model, optim=optim, sched=sched), 0
        point("restored", step=state.step)
        for step in range(state.step, 30):
            point("here", step=step)
            backward()
            micro += 1
            if micro % 5 == 0:
                optim.step()
                optim.zero_grad()
            state.commit()
            sched.step()
    """
    job = make_job()
    hold = job.points.hold("here", epoch=1, step=6)
    configure(job, body, 1, nnodes=3, snapshot_every=100)
    a, _, c, d = job.gang("abc", spares="d")
    hold.reached(3)
    job.warm(d)
    with ThreadPoolExecutor() as pool:
        drain = pool.submit(job.operate, "drain", job.named("c"))
        job.until(lambda view: view.job.move and view.job.move.step, "the step of the move")
        hold.release()
        assert drain.result().returncode == 0
    assert (a.exit_code(), c.exit_code(), d.exit_code()) == (0, 0, 0)
    assert {point.step for point in job.points.seen("restored", epoch=2)} == {10}
    assert job.digests() == plain_digests(make_job, body, 3)


def test_a_step_that_is_set_whether_or_not_there_is_a_checkpoint_is_refused(job):
    configure(job, "state = phalanx.State(model=model, optim=optim)\nstate.step = 5", 1)
    node = job.start("a")
    assert node.exit_code() == 1 and "if not state.restored" in node.says("restart count 0")


@pytest.mark.slow
def test_auto_goes_on_taking_snapshots_when_steps_slow_down(job):
    body = """
        model, ends = DDP(net), torch.zeros(1)
        state = phalanx.State(model=model, optim=optim)
        while not ends:
            train()
            state.commit()
            if state.step >= 300:  # a plan in steps would now be hundreds ahead
                ends += point("slow", step=state.step) == "end"
                dist.all_reduce(ends)
                time.sleep(0.5)
    """
    configure(job, body, 1, nnodes=2)
    job.gang("ab")
    job.points.wait("slow")
    first = job.sealed(301).seals[0].checkpoint.step
    assert job.sealed(first + 1).seals[0].checkpoint.step < 400

"""Runs a recipe's script under torchrun, and under phalanx-run with a kill; and judges the second by the first."""

import contextlib
import os
import random
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

from tests.conftest import checked_job
from tests.generated.recipes import FIRST_STEPS, OPTIMIZERS, RANKS, SCHEDULERS
from tests.generated.writer import write
from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT, eventually, free_port, tool

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Reference:
    """A run under torchrun."""

    digests: dict  # by rank and name
    finite: bool
    fault_steps: list  # those at which the script passes its fault point
    log: str


@dataclass(frozen=True)
class Outcome:
    """A run under phalanx-run."""

    exit_code: int
    digests: dict
    killed_at: int | None
    resumed_from: int | None
    last_step: int
    refusal: str | None

    def __str__(self):
        if self.refusal:
            return f"refused by step {self.last_step + 1}: {self.refusal}"
        return f"killed at step {self.killed_at}, resumed from {self.resumed_from}"


def save(recipe, folder):
    for helper in (SCRIPTS / "probe.py", HERE / "results.py"):
        shutil.copy(helper, folder)
    script = folder / f"train_{recipe.seed}.py"
    script.write_text(write(recipe))
    return script


def take_references(recipes, folder):
    """One for each recipe, all under one torchrun."""
    with checked_job(folder) as job:
        scripts = [save(recipe, folder) for recipe in recipes]
        run_in_turn(job, scripts)
        return [_reference(job, script) for script in scripts]


def run_in_turn(job, scripts):
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    driver, arguments = shutil.copy(HERE / "driver.py", job.folder), [f"{script}:{free_port()}" for script in scripts]
    torchrun = job.launch("torchrun", [tool("torchrun"), *flags, driver, *arguments])
    assert torchrun.exit_code(TIMEOUT + 10 * len(scripts)) == 0, torchrun.log


def _reference(job, script):
    finished = job.points.seen("finished", node=str(script))
    steps = sorted({point.step for point in job.points.seen("fault", node=str(script))})
    digests = {point.rank: point.digest for point in finished}
    return Reference(digests, all(point.finite for point in finished), steps, script.with_suffix(".log").read_text())


def run(recipe, reference, folder):
    assert len(reference.digests) == RANKS, f"the script fails under torchrun:\n{reference.log}"
    assert reference.finite, "the script diverges under torchrun"
    dice = random.Random(f"fault {recipe.seed}")
    every = 1 if recipe.snapshot_every == "auto" else recipe.snapshot_every
    earliest = FIRST_STEPS + 1 if recipe.slip else every + recipe.accumulate
    step = dice.choice([step for step in reference.fault_steps if step >= earliest])

    with checked_job(folder) as job:
        script = save(recipe, folder)
        job.configure(script, nproc_per_node=RANKS, snapshot_every=recipe.snapshot_every)
        hold = job.points.hold("fault", epoch=1, rank=dice.randrange(RANKS), step=step)
        node = job.start("a")
        eventually(lambda: job.points.seen("fault", **hold.fields) or not node.running, f"step {step}")
        if killed := node.running:
            _await_seal(job, step - step % every, timeout=0.5)  # that snapshot may have been put off
            _await_seal(job, 1, timeout=5)
            os.kill(hold.reached().pid, signal.SIGKILL)
        exit_code = node.exit_code()
        repeated = [point.step for point in job.points.seen("step", epoch=2)]
        refusal = re.search(rf"^phalanx.*{script.name}, line \d+: (.*(?:\n +.*)*)", node.log, re.MULTILINE)
        return Outcome(
            exit_code=exit_code,
            digests={point.rank: point.digest for point in job.points.seen("finished", epoch=2)},
            killed_at=step if killed else None,
            resumed_from=min(repeated, default=step) if killed else None,
            last_step=max((point.step for point in job.points.seen("step")), default=0),
            refusal=refusal and refusal[1],
        )


def _await_seal(job, step, timeout):
    def sealed():
        view = job.view()
        return view and view.seals and view.seals[0].checkpoint.step >= step

    with contextlib.suppress(AssertionError):
        eventually(sealed, "a seal", timeout, interval=0.05)


def judge(recipe, reference, outcome):
    if outcome.refusal:
        assert recipe.slip, f"a script with no slip was {outcome}"
        assert outcome.exit_code == 1, f"exit code {outcome.exit_code}, though {outcome}"
        assert outcome.last_step < FIRST_STEPS, f"too late: {outcome}"
        assert re.search(_name_of_slip(recipe), outcome.refusal), f"the {recipe.slip} is not named: {outcome}"
        return
    assert outcome.exit_code == 0, f"exit code {outcome.exit_code}; {outcome}"
    assert outcome.killed_at is not None, "the script ended before its fault"
    different = {
        name
        for rank, digests in reference.digests.items()
        for name, digest in digests.items()
        if outcome.digests.get(rank, {}).get(name) != digest
    }
    assert not different, f"not as under torchrun: {', '.join(sorted(different))}; {outcome}; slip: {recipe.slip}"


def _name_of_slip(recipe):
    return {
        "optimizer": OPTIMIZERS[recipe.optimizer][0],
        "scheduler": SCHEDULERS.get(recipe.scheduler, [None])[0],
        "scaler": "GradScaler",
        "ema": r"\bema\b|AveragedModel|\bNet\b",
        "masters": r"\bmasters\b",
        "loop": r"range\((EPOCHS|STEPS)\)",
        "loader": r"`for .* in (enumerate\()?(self\.)?loader\b",
    }[recipe.slip]


def assert_most_resumed(outcomes):
    """A run that began again from step 0 is exact whatever State does, so it shows nothing."""
    starts = [outcome.resumed_from for outcome in outcomes if not outcome.refusal]
    resumed = sum(map(bool, starts))
    assert resumed >= 0.75 * len(starts), f"only {resumed} of {len(starts)} runs resumed from a checkpoint"

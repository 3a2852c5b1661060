"""Writes the scripts of a range of seeds, and kills each once. It must end exact, or be refused for its slip."""

import argparse
import contextlib
import multiprocessing
import shutil
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.generated import trials
from tests.generated.recipes import draw
from tests.generated.writer import write


def try_one(recipe, reference, root):
    """The outcome, or else what went wrong. A failure keeps its folder and its log."""
    folder, log_path = root / f"seed-{recipe.seed}", root / f"seed-{recipe.seed}.log"
    with open(log_path, "w") as log, contextlib.redirect_stdout(log):
        print(recipe, write(recipe), sep="\n\n")
        try:
            outcome = trials.run(recipe, reference, folder)
            trials.judge(recipe, reference, outcome)
        except Exception as error:
            traceback.print_exc(file=log)
            return None, f"{error}".partition("\n")[0] + f"; the script and its output are in {log_path}"
    shutil.rmtree(folder)
    log_path.unlink()
    return outcome, None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="seed; default 0")
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last; by default only the first is run")
    parser.add_argument("--parallel", type=int, default=3, help="jobs at once")
    parser.add_argument("--show", action="store_true", help="print the scripts, and run none")
    flags = parser.parse_args()
    recipes = [draw(seed) for seed in range(flags.first, flags.first + 1 if flags.end is None else flags.end)]
    if not recipes:
        parser.error("the range has no seeds")
    if flags.show:
        print(*map(write, recipes), sep="\n\n")
        return 0

    root = Path(tempfile.mkdtemp(prefix="phalanx-scripts-")).resolve()
    print(f"running {len(recipes)} scripts under torchrun; the logs are in {root}", flush=True)
    with open(root / "torchrun.log", "w") as log, contextlib.redirect_stdout(log):
        references = trials.take_references(recipes, root / "torchrun")
    passed, failed = [], []
    with ProcessPoolExecutor(flags.parallel, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(try_one, recipes, references, [root] * len(recipes))
        for recipe, (outcome, failure) in zip(recipes, results, strict=True):
            print(f"seed {recipe.seed}", f"FAILED: {failure}" if failure else outcome, flush=True)
            if failure:
                failed.append(recipe.seed)
            else:
                passed.append(outcome)
    refused = sum(bool(outcome.refusal) for outcome in passed)
    resumed = sum(bool(outcome.resumed_from) for outcome in passed)
    print(
        f"{len(recipes)} scripts: {len(passed) - refused} exact ({resumed} of them from a checkpoint), "
        f"{refused} refused for their slip, {len(failed)} failed{f': seeds {failed}' if failed else ''}"
    )
    trials.assert_most_resumed(passed)
    if not failed:
        shutil.rmtree(root)
    return int(bool(failed))

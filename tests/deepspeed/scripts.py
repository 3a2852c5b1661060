"""Runs the scripts that it reads as JSON, under State's checks and with no agent, and writes how each ended.

They share one process, since importing DeepSpeed takes longer than all of them.
"""

import gc
import json
import os
import runpy
import sys
import textwrap
import traceback
from pathlib import Path

import torch
from torch.optim import optimizer

import phalanx_train as phalanx
from phalanx_train.shards.tree import flatten, unflatten
from phalanx_train.worker.checks.script import EARLY, Checks
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents import engines, weights
from phalanx_train.worker.contents.gradients import Gradients
from phalanx_train.worker.contents.tracked import TrackedObjects, load_into
from tests.harness.job import SCRIPTS

SET_UP = """\
import copy
import deepspeed, torch
from torch import nn
from zero_models import BF16, FP16, SPLIT, Net, make_engine, whole_state
import phalanx_train as phalanx

torch.manual_seed(0)
data = torch.randn(24, 7)


def train(engine, x=data[:4]):
    engine.backward(engine(x))
    engine.step()

"""


class Checked(phalanx.State):
    def __init__(self, /, **objects):
        super().__init__(**objects)
        self.tracked, maker = TrackedObjects(engines.expand(objects)), sys._getframe(1)
        held = self.tracked.held
        self._checks, self._count = Checks(self.tracked, ScriptAnalysis(maker, self, held), maker, True), 0
        optimizers = [each for each in held if isinstance(each, torch.optim.Optimizer)]
        self.gradients = Gradients(lambda: weights.weights_of(held), optimizers, lambda: True, self.tracked.engines)

    def commit(self):
        super().commit()
        self._count += 1
        self.gradients.commit()
        self._checks.left_out.commit()
        if self._count in EARLY:
            self._checks.run(sys._getframe(1), self._count, self._count)
            self.saved()

    def saved(self):
        tensors, tree = flatten(self.tracked.capture(self._count))
        return unflatten(tree, lambda path: tensors[path].detach().clone())

    @torch.no_grad()
    def load(self, saved, resized=False):
        for engine in self.tracked.engines:
            engine.check(saved.get(engine.name, {}), resized)
        for name, each in self.tracked.objects.items():
            load_into(each, saved[name])
        for engine in self.tracked.engines:
            engine.restored()

    def first_not_finite(self):
        tensors, _ = flatten(self.tracked.capture(self._count))
        addresses = set(map(weights.address, weights.weights_of(self.tracked.held)))
        return weights.first_not_finite({k: each for k, each in tensors.items() if weights.address(each) in addresses})


def outcome(path):
    gc.freeze()  # what earlier scripts have left on the heap is not this one's
    optimizer._global_optimizer_post_hooks.clear()
    try:
        runpy.run_path(str(path), run_name="__main__")
    except phalanx.StateError as error:
        return f"refused: {error}"
    except Exception:
        return traceback.format_exc()
    return "ran"


def main(folder):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    sys.path.append(str(SCRIPTS))
    from zero_models import join

    join()
    phalanx.State = Checked
    outcomes = {}
    for index, (name, body) in enumerate(json.load(sys.stdin).items()):
        (path := folder / f"train{index}.py").write_text(SET_UP + textwrap.dedent(body))
        outcomes[name] = outcome(path)
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

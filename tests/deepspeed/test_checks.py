"""Which DeepSpeed scripts are refused, and which run. They have real engines, on one rank and with no agent."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness.machine import ROOT

pytestmark = pytest.mark.slow

STATE = "state = phalanx.State(engine=engine)\n"
STEPS = "for step in range(state.step, 4):\n    train(engine)\n"
COMMIT = "    state.commit()\n"
LOOP = STEPS + COMMIT
ZERO2, ZERO3 = "engine = make_engine(2, {}, BF16)\n", "engine = make_engine(3, SPLIT)\n"
NO_SCHEDULER = "engine = make_engine(3, SPLIT, {'scheduler': None})\n"
SCHEDULER = NO_SCHEDULER + "sched = torch.optim.lr_scheduler.StepLR(engine.basic_optimizer, 1)\n"
SAVED = STATE + "for _ in range({}):\n    train(engine)\nsaved = state.saved()\n"
LOAD = STATE + "state.load(saved)\n"
TEACHER = "teacher = make_engine(3, SPLIT, {'scheduler': None}, optimizer=None)\n"
AVERAGES = (
    "    for mine, theirs in zip(teacher.parameters(), engine.parameters()):\n"
    "        mine.ds_tensor.lerp_(theirs.ds_tensor, 0.1)\n"
)
ACCELERATE = (
    "from accelerate.scheduler import AcceleratedScheduler\n"
    "from accelerate import Accelerator\n"
    "from accelerate.utils import DeepSpeedOptimizerWrapper\n"
    "Accelerator(cpu=True)\n" + SCHEDULER + "optim = DeepSpeedOptimizerWrapper(engine.optimizer)\n"
    "sched = AcceleratedScheduler(sched, optim)\n"
)
# DeepSpeed's Adam for CPUs would have to be compiled. This does in its place what its C++ does with a beta's powers.
RUNNING_POWERS = """
class DeepSpeedCPUAdam(torch.optim.AdamW):
    count, power = 0, torch.tensor(1.0)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                step = self.state[each]["step"] = self.state[each].get("step", 0) + 1
                beta = torch.tensor(group["betas"][1])
                if step != self.count:
                    self.count, self.power = step, self.power * beta if step == self.count + 1 else beta**step
                each -= 1e-4 * each.grad / (1 - self.power)

    def __setstate__(self, state):
        vars(self).update(state)

def resumed(saved, steps):
    engine = make_engine(2, {}, {"scheduler": None, "gradient_accumulation_steps": 1}, DeepSpeedCPUAdam)
    state = phalanx.State(engine=engine)
    if saved:
        state.load(saved)
    engine.eval()
    for _ in range(steps):
        train(engine)
    return state.saved(), engine.basic_optimizer.power

start, _ = resumed(None, 0)
whole, resumed_once = resumed(start, 40)[1], resumed(resumed(start, 38)[0], 2)[1]
assert whole == resumed_once != torch.tensor(0.999) ** 39 * torch.tensor(0.999)
"""

ALLOWED = {
    "the engine under any name": ZERO3 + "state = phalanx.State(model=engine)\n" + LOOP,
    "its parts passed too": ZERO3 + "state = phalanx.State(engine=engine, model=engine.module, optim=engine.optimizer, "
    "given=engine.basic_optimizer, sched=engine.lr_scheduler)\n"
    "assert list(state.tracked.objects) == ['model', 'engine.deepspeed']\n" + LOOP,
    "a loop from the engine's count": ZERO2 + STATE + "for step in range(engine.global_steps, 4):\n"
    "    train(engine)\n    train(engine)\n" + COMMIT,
    "a scheduler of the script's": SCHEDULER + "state = phalanx.State(engine=engine, sched=sched)\n" + LOOP,
    "accelerate's wrappers": ACCELERATE + "state = phalanx.State(model=engine, optim=optim, sched=sched)\n" + LOOP,
    "a frozen engine": ZERO3 + TEACHER + STATE + STEPS + "    teacher.eval()\n    teacher(data)\n" + COMMIT,
    "a frozen engine in bf16": ZERO2 + "teacher = make_engine(0, {}, BF16 | {'scheduler': None}, optimizer=None)\n"
    + STATE + STEPS + "    teacher.eval()\n    teacher(data)\n" + COMMIT,
    "an optimizer with powers of its own": RUNNING_POWERS,
    "an average in State": ZERO3 + TEACHER + "state = phalanx.State(engine=engine, ema=teacher)\n"
    + STEPS + AVERAGES + COMMIT + "state.load(state.saved())\n",
    "an untracked engine": ZERO2 + "probe = phalanx.untracked(make_engine(2))\n" + STATE + STEPS
    + "    train(probe)\n" + COMMIT,
    "a backward pass by the loss itself": ZERO2 + STATE + "engine(data).backward()\nengine.step()\n"
    "assert state.saved()['engine.deepspeed']['accumulating']\n",
    "a batch size that has been set": ZERO2 + STATE + "engine.set_train_batch_size(12)\nsaved = state.saved()\n"
    + ZERO2 + LOAD + "assert engine.gradient_accumulation_steps() == 3\n",
    "another number of micro-batches": ZERO2 + SAVED.format(2)
    + "engine = make_engine(2, {}, BF16 | {'gradient_accumulation_steps': 3})\n" + LOAD
    + "steps = [train(engine) or engine.global_steps for _ in range(3)]\nassert steps == [1, 1, 2], steps\n",
    "a weight that is not finite": ZERO3 + STATE + "assert not state.first_not_finite()\n"
    "engine.wide.weight.ds_tensor[0] = torch.nan\n"
    "assert state.first_not_finite() == 'engine.deepspeed/weights/wide.weight'\n",
    "autocast's loss scale": "CAST = {'torch_autocast': {'enabled': True, 'dtype': 'float16'}}\n"
    "engine = make_engine(0, {}, CAST)\n" + SAVED.format(4) + "scaler = engine.torch_autocast_z0_gradscaler\n"
    "engine = make_engine(0, {}, CAST)\n"
    "assert engine.torch_autocast_z0_gradscaler.state_dict() != scaler.state_dict()\n"
    + LOAD + "assert engine.torch_autocast_z0_gradscaler.state_dict() == scaler.state_dict()\n",
}  # fmt: skip

LEFT_OUT = "`engine` (DeepSpeedEngine) keeps master weights and optimizer state to itself"
REFUSED = {
    "only its model and optimizer": (
        ZERO2 + "state = phalanx.State(model=engine.module, optim=engine.basic_optimizer)\n" + LOOP,
        LEFT_OUT,
    ),
    "only its model, at stage 3": (ZERO3 + "state = phalanx.State(model=engine.module)\n" + LOOP, LEFT_OUT),
    "inside a module": (ZERO2 + "state = phalanx.State(model=nn.Sequential(engine))\n" + LOOP, LEFT_OUT),
    "inside a list": (ZERO2 + "phalanx.State(all=[engine])\n", "all/0, a DeepSpeed engine inside a dict or list"),
    "a second engine": (ZERO2 + "critic = make_engine(2)\n" + STATE + LOOP, "phalanx.State(..., critic=critic)"),
    "a scheduler left out": (SCHEDULER + STATE + LOOP, "`sched` (StepLR) sets the learning rate"),
    "accelerate's scheduler left out": (ACCELERATE + STATE + LOOP, "`sched` (AcceleratedScheduler) sets the learning"),
    "an average in a dict": (
        ZERO2 + "shadow = copy.deepcopy(dict(engine.module.state_dict()))\n" + STATE + STEPS
        + "    for name, each in engine.module.state_dict().items():\n        shadow[name].lerp_(each, 0.5)\n" + COMMIT,
        "`shadow`",
    ),
    "an average under ZeRO 3": (
        ZERO3 + TEACHER + STATE + STEPS + AVERAGES + COMMIT,
        "`teacher` (DeepSpeedEngine) changes as the model trains",
    ),
    "a loop that begins again": (
        ZERO2 + STATE + "for step in range(4):\n    train(engine)\n" + COMMIT,
        "would begin again",
    ),
    "a commit before the step": (
        ZERO2 + STATE + "for step in range(state.step, 12):\n    engine.backward(engine(data))\n" + COMMIT
        + "    engine.step()\n",
        "call state.commit() after engine.step()",
    ),
    "going on without an accumulation's gradients": (
        ZERO2 + SAVED.format(3) + ZERO2 + LOAD + "train(engine)\n",
        "ended while the DeepSpeed engine `engine` was accumulating",
    ),
    "a pipeline": (
        "engine = make_engine(0, model=deepspeed.PipelineModule([nn.Linear(7, 7)], num_stages=1))\n"
        "deepspeed.utils.groups.mpu = None\n" + STATE,
        "with a pipeline engine",
    ),
    "MoE": (
        "from deepspeed.moe.layer import MoE\nengine = make_engine(0, model=MoE(7, nn.Linear(7, 7)))\n" + STATE,
        "with MoE layers",
    ),
    # The engine is told afterwards, since it would need a compiled extension for it.
    "NVMe": (
        "engine = make_engine(3, {'offload_param': {'device': 'cpu'}})\n"
        "engine.zero_offload_param().device = deepspeed.runtime.zero.offload_config.OffloadDeviceEnum.nvme\n" + STATE,
        "with offload to NVMe",
    ),
    "Muon": (
        "engine = make_engine(2, {'reduce_scatter': False}, "
        "{'optimizer': {'type': 'Muon', 'params': {'lr': 0.1, 'torch_adam': True}}}, None)\n" + STATE,
        "with the Muon optimizer",
    ),
    "an unknown optimizer of DeepSpeed's": (
        ZERO2 + "engine.optimizer.__class__ = type('ZenFlow', (type(engine.optimizer),), {})\n" + STATE,
        "with the optimizer ZenFlow",
    ),
    "an optimizer that is not torch's": (
        "engine = make_engine(0)\nengine.optimizer = engine.basic_optimizer = object()\n" + STATE,
        "with an optimizer that is no torch.optim.Optimizer",
    ),
    "a missing name": (ZERO2 + "del engine.micro_steps\n" + STATE, "which has no micro_steps; it is tested with"),
    "a parameter group that is added": (
        "engine = make_engine(0, {}, {'scheduler': None})\n" + STATE
        + "engine.optimizer.add_param_group({'params': engine.frozen.parameters()})\n" + LOOP,
        "whose optimizer has been given more parameters",
    ),
    "another stage": (
        ZERO2 + SAVED.format(2) + "engine = make_engine(1, {}, BF16)\n" + LOAD,
        "engine has ZeRO stage 1, but 2 in the checkpoint",
    ),
    "another model at stage 3": (
        ZERO3 + SAVED.format(2) + "net = Net()\nnet.wide = nn.Linear(19, 7)\n"
        "engine = make_engine(3, SPLIT, model=net)\n" + LOAD,
        "engine.wide.bias is torch.float32 (7,) in the script, but torch.float32 (19,) in the checkpoint",
    ),
    "other sub-groups": (ZERO3 + SAVED.format(2) + "engine = make_engine(3)\n" + LOAD, "other ZeRO settings"),
    "a resize of state that cannot be cut": (
        "engine = make_engine(2, optimizer=torch.optim.Adafactor)\n" + SAVED.format(2) + "state.load(saved, True)\n",
        "cannot go on at another world size: ZeRO has partitioned the state of Adafactor",
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("zero"), ALLOWED | {name: body for name, (body, _) in REFUSED.items()}
    command = [sys.executable, "-m", "tests.deepspeed.scripts", folder]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, input=json.dumps(scripts), text=True, cwd=ROOT, env=env, timeout=200, check=True)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", ALLOWED)
def test_it_runs(outcomes, name):
    assert outcomes[name] == "ran", outcomes[name]


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(outcomes, name):
    assert outcomes[name].startswith("refused: ") and REFUSED[name][1] in outcomes[name], outcomes[name]

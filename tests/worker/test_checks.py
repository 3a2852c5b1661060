"""Which scripts are refused, and which just run. The checks are run in this process, with no agent."""

import gc
import runpy
import sys
import textwrap

import pytest
from torch.optim import optimizer

import phalanx_train as phalanx
from phalanx_train.worker.checks.script import EARLY, Checks
from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.contents.tracked import TrackedObjects
from tests.worker.inline import script


class Checked(phalanx.State):
    def __init__(self, /, **objects):
        super().__init__(**objects)
        contents, maker = TrackedObjects(objects), sys._getframe(1)
        self._checks, self._count = Checks(contents, ScriptAnalysis(maker, self, contents.held), maker, True), 0

    def commit(self):
        super().commit()
        self._count += 1
        self._checks.left_out.commit()
        if self._count in EARLY:
            self._checks.run(sys._getframe(1), self._count, self._count)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(body):
        (tmp_path / "train.py").write_text(script(body))
        return runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")

    monkeypatch.setattr(phalanx, "State", Checked, raising=False)
    monkeypatch.setattr(optimizer, "_global_optimizer_post_hooks", optimizer.OrderedDict())
    gc.freeze()  # what other tests have left on the heap is not this script's
    yield run
    gc.unfreeze()


STATE = "state = phalanx.State(model=model, optim=optim)\n"
LOADER = "loader = DataLoader(data, 8)\n"
STEPS = "for step in range(state.step, 12):\n    train()\n"
COMMIT = "    state.commit()\n"
EPOCHS = LOADER + STATE + "for epoch in state.epochs(2):\n"
STEP_IN_PASS = "        train(x)\n        state.commit()\n"
EMA = "    for mine, theirs in zip({}, net.parameters()):\n        mine.data.lerp_(theirs.data, 0.1)\n"
TRAINER = """
class Trainer:
    def __init__(self):
        self.count, self.best = 0, math.inf
        self.state = phalanx.State(model=model, optim=optim)
    def fit(self):
        for step in range(self.state.step, 12):
            loss = float(train())
            self.count += 1
            self.after(loss)
            self.state.commit()
    def after(self, loss):
        {}
Trainer().fit()
"""
SETS_RATE = "optim.param_groups[0]['lr'] = 0.1 / self.count"
ONE_EPOCH = (
    "def one_epoch():\n    total = 0.0\n    for x in state.batches(loader):\n        total += float(train(x))\n"
    "        state.commit()\n    return total / len(loader)\n" + EPOCHS + "    mean = one_epoch()\n"
)
SHARDS = (
    "class Shards:\n    def __init__(self):\n        self.at = 0\n    def take(self):\n        self.at += 4\n"
    "        return data[self.at - 4 : self.at]\nshards = Shards()\n"
)
TAKES = "for step in range(state.step, 12):\n    train(shards.take())\n" + COMMIT

RUNNING = (
    "class Running:\n    def __init__(self):\n        self.mean = {}\n    def scale(self, x):\n        {}\n"
    "        return x - self.mean\nrunning = Running()\n"
    + STATE + "for step in range(state.step, 12):\n    train(running.scale(data))\n" + COMMIT
)  # fmt: skip
DECAY = "class Decay:\n    def __init__(self):\n        self.by = 1\n    def more(self):\n        self.by += 1\n"
DECAYS = STEPS + "    train(data / decay.by)\n    if step == 11:\n        decay.more()\n" + COMMIT
QUEUE = "queue = torch.zeros(4, 8)\n"
SCALE = "scale = 1.0\n" + STATE + STEPS + "    if step {}:\n        scale = 0.1\n    train(data * scale)\n" + COMMIT
METER = (
    "class Meter:\n    def reset(self):\n        self.sum = 0\n    def update(self, x):\n        self.sum += x\n"
    "meter = Meter()\nmeter.reset()\n"
)
DECIDES = "{0}if meter.sum > 0:\n{0}    torch.save({{}}, os.devnull)\n"
PREFETCHER = """
class Prefetcher:
    def __init__(self, loader):
        self.loader = loader
    def __iter__(self):
        self.batches = iter(self.loader)
        self.preload()
        while (batch := self.take()) is not None:
            yield batch
    def preload(self):
        self.ahead = next(self.batches, None)
    def take(self):
        batch = self.ahead
        self.preload()
        return batch
def prefetch(batches):
    held = None
    for ahead in batches:
        if held is not None:
            yield held
        held = ahead
    yield held
def doubled(batches):
    for each in batches:
        twice = 2 * each
        yield twice
"""
FETCHES = PREFETCHER + EPOCHS + "    for x in {}:\n" + STEP_IN_PASS

SCORES = STATE + STEPS + "    if step % 5 == 0:\n        score = {'loss': 1}\n"
STOPS = "    loss = train()\n    state.commit()\n    if loss < 0:\n        break\n"
FIT = (
    "def fit(steps):\n    for step in range(state.step, steps):\n        loss = train()\n        state.commit()\n"
    "    return loss\n"
)
SETS_UP_IN_FIT = """
class Trainer:
    def fit(self):
        {}
        state = phalanx.State(model=model, optim=optim)
        for epoch in state.epochs(2):
            {}
            for x in state.batches(loader):
                loss = float(train(x))
                {}
                state.commit()
            {}
            if {}:
                self.best = loss
                torch.save({{}}, os.devnull)
loader = DataLoader(data, 8)
Trainer().fit()
"""

AVERAGE = """
class Average:
    def __init__(self):
        self.count = 0
    def update(self, kept, live):
        if self.count < 5:
            {}
        self.count += 1
    def report(self, other):
        print(other)
average, ema = Average(), copy.deepcopy(net)
state = phalanx.State(model=model, optim=optim, ema=ema)
""" + STEPS + "    average.update(ema, net)\n" + COMMIT  # fmt: skip
ENVS = """
class Walk:
    def __init__(self):
        self.rng, self.at = np.random.default_rng(0), np.zeros(8, "f")
    def reset(self):
        self.at = np.zeros(8, "f")
        return self.at
    def step(self):
        self.at = self.at + 1
        return self.at
class Mean:
    def __init__(self):
        self.mean, self.count = np.zeros(8, "f"), 0
    def update(self, x):
        {}
class Envs:
    def __init__(self):
        self.all, self.rms = [Walk(), Walk()], Mean()
    def step(self):
        seen = np.stack([env.reset() if env.rng.random() > 2 else env.step() for env in self.all])
        self.rms.update(seen)
        return seen - self.rms.mean
envs = Envs()
state = phalanx.State(model=model, optim=optim, {})
for step in range(state.step, 12):
    train(torch.tensor(envs.step()))
    state.commit()
"""
WALKS, RMS = "all=[vars(each) for each in envs.all]", "rms=vars(envs.rms)"
BOTH_AT_ONCE = "self.mean, self.count = self.mean + x[0], 1"
ANNEALS = (
    "class Rate:\n    def __init__(self):\n        self.n = 1\n    def tick(self):\n        self.n += 1\n"
    "    {}(self):\n        return 1 / self.n\nrate = Rate()\n"
    + STATE + STEPS + "    rate.tick()\n    train(data * {})\n" + COMMIT
)  # fmt: skip
HISTORY = "losses, steps = [], []\n{}" + STEPS + "    losses.append(float(train()))\n    steps.append(step)\n" + COMMIT
AHEAD = (
    "progress = {{'x': data}}\nstate = phalanx.State(model=model, optim=optim, progress=progress)\n{}\n"
    + STEPS + "    train(progress['x'])\n    progress['x'] = torch.randn(4, 8)\n" + COMMIT
)  # fmt: skip

REFUSED = {
    "a count that decides what a method does to its arguments": (
        AVERAGE.format("kept.load_state_dict(live.state_dict())"),
        r"`average.count` is carried.*average=vars\(average\)",
    ),
    "a count that decides what a method does to its argument's parameters": (
        AVERAGE.format("for each in kept.parameters(): each.data = each.data / 2"),
        "`average.count` is carried",
    ),
    "environments in a list in an object": (
        ENVS.format(BOTH_AT_ONCE, RMS),
        r"`envs.all\[0\].at` is carried.*all=\[vars\(each\) for each in envs.all\]",
    ),
    "environments in a dict": (
        SHARDS + "by_name = {'a': Shards()}\n" + STATE + TAKES.replace("shards.", "by_name['a']."),
        r"by_name=\[vars\(each\) for each in by_name.values\(\)\]",
    ),
    "statistics in an object in an object, set in one line": (
        ENVS.format(BOTH_AT_ONCE, WALKS),
        r"`envs.rms.mean` is carried.*rms=vars\(envs.rms\)",
    ),
    "statistics that are worked out in a variable first": (
        ENVS.format("delta = x[0] - self.mean; new = delta / 2; self.mean = new", WALKS),
        "`envs.rms.mean` is carried",
    ),
    "a count behind a property": (ANNEALS.format("@property\n    def now", "rate.now"), "`rate.n` is carried"),
    "a count behind a call of the object": (ANNEALS.format("def __call__", "rate()"), "`rate.n` is carried"),
    "a hidden state in a tuple": (
        "hidden = data, data\n" + STATE + STEPS + "    train(hidden[0])\n"
        "    hidden = tuple(net(each).detach() for each in hidden)\n" + COMMIT,
        "`hidden` is carried",
    ),
    "an observation in a dict that is replaced": (
        "seen = {'x': data}\n" + STATE + STEPS + "    train(seen['x'])\n    seen = {'x': torch.randn(8)}\n" + COMMIT,
        "`seen` is carried",
    ),
    "lists that are saved after the loop": (
        HISTORY.format(STATE) + "torch.save({'losses': losses, 'steps': steps}, os.devnull)",
        r"`losses` is carried.*losses=losses.*The same goes for `steps`",
    ),
    "a list whose mean is saved after the loop": (
        HISTORY.format(STATE) + "summary = {}\nsummary['mean'] = np.mean(losses)\ntorch.save(summary, os.devnull)",
        "`losses` is carried",
    ),
    "a list that is returned and saved": (
        STATE + "def fit():\n" + textwrap.indent(HISTORY.format(""), "    ") + "    return losses\n"
        "history = fit()\ntorch.save(history, os.devnull)",
        "`losses` is carried",
    ),
    "a first value that is given over the restored one": (
        AHEAD.format("progress['x'] = torch.randn(4, 8)"),
        r"`progress\['x'\]` is set at line \d+, after the State.*before the State",
    ),
    "noise that is drawn after the State": (
        STATE + "noise = torch.randn(4, 8)\n" + STEPS + "    train(noise)\n" + COMMIT,
        r"`torch.randn` draws at line \d+, after the State.*before the State",
    ),
    "a seed that is set after the State": (
        STATE + "torch.manual_seed(1)\n" + STEPS + COMMIT,
        r"`torch.manual_seed` is called at line \d+, after the State.*before the State",
    ),
    "a seed that a helper sets after the State": (
        "def reseed():\n    np.random.seed(1)\n" + STATE + "reseed()\n" + STEPS + "    np.random.rand()\n" + COMMIT,
        "`np.random.seed` is called",
    ),
    "enumerate around a logger": (
        "def logged(batches, every):\n    yield from batches\n" + EPOCHS
        + "    for i, x in enumerate(logged(state.batches(loader), 2), 1):\n        train(x / i)\n" + STEP_IN_PASS,
        r"in logged\(state.batches\(loader\).enumerate\(1\), 2\):`",
    ),
    "a best score whose first value is in the function that updates it": (
        SETS_UP_IN_FIT.format("self.best = math.inf", "", "", "", "loss < self.best"),
        "`self.best` is carried",
    ),
    "a sum over a pass that is reset in the function that adds to it, and decides a save": (
        SETS_UP_IN_FIT.format("", "self.sum = 0", "self.sum += loss", "", "self.sum > 0"),
        "`self.sum` is carried",
    ),
    "a score that is set at some steps and logged at all": (
        SCORES + "    print(score)\n" + COMMIT,
        "`score` is set only where `step % 5 == 0`.*before the loop",
    ),
    "a variable of one phase, and then another phase": (
        STATE + "while state.step < 5:\n    loss = train()\n" + COMMIT + "print(loss)\n" + STEPS + COMMIT,
        "`loss` is set only in `while.*later loop.*before the loop",
    ),
    "a phase that may stop early, and then another": (
        STATE + "for step in range(state.step, 5):\n" + STOPS + STEPS + COMMIT,
        "`for step in range.*may end at line .*would enter it again.*state.epochs",
    ),
    "a result of a function that is called for each phase": (STATE + FIT + "fit(5)\nfit(12)", "`loss` is set only in"),
    "a class that fetches ahead": (
        FETCHES.format("Prefetcher(state.batches(loader))"),
        r"`Prefetcher` .* ahead.*state\.batches\(Prefetcher\(loader\)\)",
    ),
    "a generator that fetches ahead": (
        FETCHES.format("prefetch(fed)").replace("    for x", "    fed = iter(state.batches(loader))\n    for x"),
        "`prefetch` .* ahead",
    ),
    "a centre that is copied over": (
        QUEUE + STATE + STEPS + "    queue.copy_(0.9 * queue + data[:4])\n    train(queue)\n" + COMMIT,
        "`queue` is carried",
    ),
    "a centre in an attribute that is copied over": (
        RUNNING.format("torch.zeros(8)", "self.mean[:] = 0.9 * self.mean + x[0]"),
        "`running.mean` is carried",
    ),
    "a meter of a whole pass that decides": (
        METER + EPOCHS + "    meter.reset()\n    for x in state.batches(loader):\n        meter.update(1)\n"
        + STEP_IN_PASS + DECIDES.format("    "),
        "`meter.sum` is carried",
    ),
    "an average in an attribute": (
        RUNNING.format("0.0", "self.mean = 0.9 * self.mean + float(x.mean())"),
        "`running.mean` is carried",
    ),
    "a tensor in an attribute, changed in place": (
        RUNNING.format("torch.zeros(8)", "self.mean.mul_(0.9).add_(x[0])"),
        r"`running.mean` is carried.*running=vars\(running\)",
    ),
    "an array in an attribute": (
        RUNNING.format("np.zeros(8, 'f')", "self.mean += 1").replace("- self.mean", "- torch.tensor(self.mean)"),
        "`running.mean` is carried",
    ),
    "a late counter of an object that is made after the State": (
        DECAY + STATE + "decay = Decay()\n" + DECAYS,
        "`decay.by` is carried.*before the State",
    ),
    "a late counter that is set after the State": (
        DECAY + "decay = Decay()\n" + STATE + "decay.by = 2\n" + DECAYS,
        "`decay.by` is carried",
    ),
    "a late counter that chooses what cannot be saved": (
        DECAY + "        self.draw = torch.distributions.Normal(0, self.by)\ndecay = Decay()\ndecay.more()\n"
        + STATE + DECAYS.replace("decay.by", "decay.draw.sample()"),
        "`decay.draw` is carried",
    ),
    "a ring of batches in an attribute": (
        RUNNING.format("torch.zeros(48, 8); self.at = 0", "self.mean[self.at] = x[0]; self.at = (self.at + 1) % 48"),
        r"`running.(at|mean)` is carried.*running=vars\(running\)",
    ),
    "a queue in a tensor": (
        QUEUE + STATE + STEPS + "    queue[step % 4] = torch.randn(8)\n    train(queue)\n" + COMMIT,
        r"`queue` is carried.*queue=queue",
    ),
    "a centre that is changed in place": (
        QUEUE + STATE + STEPS + "    queue.lerp_(data[:4], 0.1)\n    train(queue)\n" + COMMIT,
        r"`queue` is carried.*queue=queue",
    ),
    "counts in a dict": (
        "seen = {0: 1, 1: 1}\n" + STATE + STEPS + "    seen[step % 2] += 1\n    train(data / seen[0])\n" + COMMIT,
        r"`seen` is carried.*seen=seen",
    ),
    "a value that is set at one step": (SCALE.format("== 5"), "`scale` is carried"),
    "a value that is set now and then": (SCALE.format("% 5 == 0"), "`scale` is carried"),
    "a dict that was not given": (
        "progress = {'n': 0}\n" + STATE + STEPS + "    progress['n'] += 1\n    train(data / progress['n'])\n" + COMMIT,
        r"progress=progress",
    ),
    "a best score that begins as None": (
        "best = None\n" + STATE + STEPS + COMMIT + "    if best is None or step < best:\n        best = step\n"
        "        torch.save({}, os.devnull)",
        "`best` is carried",
    ),
    "a best score by min": (
        TRAINER.format("if loss < self.best: torch.save({}, os.devnull)\n        self.best = min(self.best, loss)"),
        "`self.best` is carried",
    ),
    "the best weights, for after the loop": (
        STATE + STEPS + COMMIT + "    if step == 5:\n        kept = copy.deepcopy(net.state_dict())\n"
        "net.load_state_dict(kept)",
        "`kept` keeps weights",
    ),
    "a counter in an attribute": (TRAINER.format(SETS_RATE), "`self.count` is carried"),
    "a best score in an attribute": (
        TRAINER.format("if loss < self.best:\n            self.best = loss\n            torch.save({}, os.devnull)"),
        "`self.best` is carried",
    ),
    "a place in the data in an attribute": (SHARDS + STATE + TAKES, r"`shards.at`.*shards=vars\(shards\)"),
    "a global counter": (
        "n = 0\ndef noise():\n    global n\n    n += 1\n    return data / n\n"
        + STATE
        + "for step in range(state.step, 12):\n    train(noise())\n"
        + COMMIT,
        "`n` is carried",
    ),
    "a replay buffer": (
        "memory = []\n"
        + STATE
        + STEPS
        + "    memory.append(torch.randn(8))\n    train(torch.stack(memory))\n"
        + COMMIT,
        "`memory` is carried",
    ),
    "an array": (
        "seen = np.zeros(8, 'f')\n" + STATE + STEPS + "    seen = seen + 1\n    train(torch.tensor(seen))\n" + COMMIT,
        "`seen` is carried",
    ),
    "a sum that is returned and decides": (ONE_EPOCH + "    if mean < 0:\n        break", "`total` is carried"),
    "a counter that starts from the epoch": (
        EPOCHS + "    n = epoch * len(loader)\n    for x in state.batches(loader):\n        n += 1\n"
        "        optim.param_groups[0]['lr'] = 0.1 / n\n" + STEP_IN_PASS,
        "`n` is carried",
    ),
    "a best score that is worked out with the step": (
        "best = math.inf\n" + STATE + STEPS + "    score = abs(step - 3)\n    if score < best:\n        best = score\n"
        "        torch.save({}, os.devnull)\n" + COMMIT,
        "`best` is carried",
    ),
    "a batch that is fetched a step ahead": (
        "x = torch.randn(4, 8)\n" + STATE + STEPS + "    loss = train(x)\n    x = torch.randn(4, 8)\n" + COMMIT,
        "`x` is carried",
    ),
    "an epoch loop that begins again": (
        LOADER + STATE + "print(state.step)\nfor epoch in range(2):\n    for x in loader:\n" + STEP_IN_PASS,
        r"`for epoch in range\(2\)` \(line \d+\) would begin again.*state\.epochs.*state\.batches.*untracked",
    ),
    "batches without epochs": (
        LOADER + STATE + "for epoch in range(2):\n    for x in state.batches(loader):\n" + STEP_IN_PASS,
        r"for epoch in range\(2\)",
    ),
    "epochs without batches": (EPOCHS + "    for x in loader:\n" + STEP_IN_PASS, "for x in loader"),
    "a resume of the script's own": (
        LOADER + STATE + "start = int(os.environ.get('START', 0))\nfor epoch in range(start, 2):\n"
        "    for x in state.batches(loader):\n" + STEP_IN_PASS,
        r"range\(start, 2\)",
    ),
    "a loop in a caller": (
        STATE
        + "def once():\n    train()\n"
        + COMMIT
        + "def main():\n    for step in range(12):\n        once()\nmain()",
        r"for step in range\(12\)",
    ),
    "a counter of its own": (STATE + "n = 0\nwhile n < 12:\n    train()\n    n += 1\n" + COMMIT, "while n < 12"),
    "a list that begins again": (
        STATE + "for step, x in zip(range(state.step, 6), data.split(8)):\n    train(x)\n" + COMMIT,
        "zip",
    ),
    "so many batches an epoch": (
        EPOCHS + "    for x in itertools.islice(state.batches(loader), 5):\n" + STEP_IN_PASS,
        "islice",
    ),
    "a count beside the batches": (
        EPOCHS + "    for _, x in zip(range(5), state.batches(loader)):\n" + STEP_IN_PASS,
        "zip",
    ),
    "a stop that is not the loop's end": (
        STATE + "for _ in range(12):\n    train()\n" + COMMIT + "    if state.step == 99:\n        break",
        r"range\(12\)",
    ),
    "enumerate's index": (
        EPOCHS + "    for i, x in enumerate(state.batches(loader)):\n        backward(x)\n"
        "        if (i + 1) % 4 == 0 or i + 1 == len(loader):\n            optim.step()\n            state.commit()",
        r"`i` in .* state\.batches\(loader\)\.enumerate\(\)",
    ),
    "a counter that sets the learning rate": (
        "n = 0\n" + STATE + STEPS + "    n += 1\n    lr = 0.1 / n\n    for group in optim.param_groups:\n"
        "        group['lr'] = lr\n" + COMMIT,
        "`n` is carried",
    ),
    "a best score that decides a save": (
        "best = math.inf\n" + STATE + STEPS + "    if (loss := float(backward())) < best:\n        best = loss\n"
        "        torch.save(net.state_dict(), os.devnull)\n" + COMMIT,
        r"`best` is carried.*progress=progress.*untracked",
    ),
    "an optimizer": (
        "state = phalanx.State(model=model)\n" + STEPS + COMMIT,
        r"`optim` \(AdamW\).*phalanx\.State\(\.\.\., optim=optim\).*phalanx\.untracked\(optim\)",
    ),
    "the model": ("state = phalanx.State(optim=optim)\n" + STEPS + COMMIT, r"`net` \(Sequential\) is trained by"),
    "a scheduler": ("steps = lr_scheduler.StepLR(optim, 5)\n" + STATE + STEPS + COMMIT, r"steps=steps"),
    "the outer scheduler": (
        "both = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optim, 5)])\n" + STATE + STEPS + COMMIT,
        "`both`",
    ),
    "a scheduler's optimizer": (
        "optim = torch.optim.SGD(net.parameters())\nsched = lr_scheduler.StepLR(optim, 50)\n"
        "state = phalanx.State(model=model, sched=sched)\n" + STEPS + COMMIT,
        r"`optim` \(SGD\)",
    ),
    "a scaler": (
        "scaler = torch.amp.GradScaler('cpu')\n" + STATE + STEPS + "    scaler.scale(torch.ones(()))\n" + COMMIT,
        "`scaler`",
    ),
    "an average that has not begun": (
        "swa = torch.optim.swa_utils.AveragedModel(net)\n" + STATE + STEPS + COMMIT,
        "`swa`",
    ),
    "a copy that changes through .data": (
        "ema = copy.deepcopy(net)\n" + STATE + STEPS + EMA.format("ema.parameters()") + COMMIT,
        r"`ema` \(Sequential\) changes",
    ),
    "a dict of averages": (
        "shadow = copy.deepcopy(net.state_dict())\n" + STATE + STEPS + EMA.format("shadow.values()") + COMMIT,
        "`shadow`",
    ),
    "master weights": (
        "master = [each.detach().clone().requires_grad_() for each in net.parameters()]\n"
        "optim = torch.optim.SGD(master)\n" + STATE + STEPS + COMMIT,
        "master weights",
    ),
    "an optimizer that is made later": (
        STATE + STEPS + "    if step == 5:\n        optim = torch.optim.Adam(net.parameters())\n" + COMMIT,
        r"\(Adam\) has state",
    ),
}  # fmt: skip

RUN = {
    "a seed after the State, of a generator that training leaves alone": STATE + "np.random.seed(1)\n" + STEPS + COMMIT,
    "a seed after the State, only at the start": STATE + "if not state.restored: torch.manual_seed(1)\n" + STEPS
    + COMMIT,
    "a seed after the State, and in each step": STATE + "torch.manual_seed(1)\n"
    "for step in range(state.step, 12):\n    torch.manual_seed(step)\n    train()\n" + COMMIT,
    "noise after the State, from a generator of its own": STATE
    + "noise = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))\n" + STEPS + "    train(noise)\n" + COMMIT,
    "a count that decides only what a method prints": AVERAGE.format("print(kept)"),
    "environments and their statistics in State": ENVS.format(BOTH_AT_ONCE, f"{WALKS}, {RMS}"),
    "meters in a logger": METER + "class Logger:\n    def __init__(self):\n        self.meters = {'loss': meter}\n"
    "    def show(self):\n        print([each.sum for each in self.meters.values()])\nlogger = Logger()\ndel meter\n"
    + STATE + STEPS + "    logger.meters['loss'].update(1)\n    logger.show()\n" + COMMIT,
    "lists in State that are saved after the loop": HISTORY.format(STATE.replace("optim)", "optim, losses=losses)"))
    + "print(steps)\ntorch.save(losses, os.devnull)",
    "times that are saved after the loop": HISTORY.format(STATE).replace("losses", "step_times")
    + "torch.save(step_times, os.devnull)",
    "a list that is made anew before it is saved": HISTORY.format(STATE)
    + "losses = [1.0]\ntorch.save(losses, os.devnull)",
    "a first value that is given only at the start": AHEAD.format("if not state.restored: progress['x'] = data + 1"),
    "a first value that is worked out from the step": AHEAD.format("progress['x'] = data + state.step"),
    "a setting that the loop does not change": AHEAD.format("progress['note'] = 1"),
    "a sum over a pass that is only logged": SETS_UP_IN_FIT.format(
        "", "self.sum = 0", "self.sum += loss", "print(self.sum)", "epoch"
    ),
    "a sum that is reset and made between two commits, and decides a save": SETS_UP_IN_FIT.format(
        "self.sum = 0", "", "", "self.sum = 0\n            for _ in [1]:\n                self.sum += 1", "self.sum > 0"
    ),
    "a score that is logged at every other evaluation": SCORES + "    if step % 10 == 0:\n        print(score)\n"
    + COMMIT,
    "a score that is set at every step, by an option": "every = 1\n" + SCORES.replace("% 5", "% every")
    + "    print(score)\n" + COMMIT,
    "a score that is logged where it is set": SCORES + "        print(score)\n" + COMMIT,
    "a score that is logged at all steps, with a first value": "score = None\n" + SCORES + "    print(score)\n"
    + COMMIT,
    "a score that is also set at a process's first step": STATE + "first = state.step\n" + STEPS
    + "    if step % 5 == 0 or step == first:\n        score = 1\n    print(score)\n" + COMMIT,
    "a phase that may stop early, under a flag in State, and then another": "progress = {'warm': False}\n"
    + STATE.replace("optim=optim", "optim=optim, progress=progress")
    + "if not progress['warm']:\n  for step in range(state.step, 11):\n" + STOPS + "progress['warm'] = True\n"
    + STEPS + COMMIT,
    "epochs that may stop early, and then another phase": STATE + "for epoch in state.epochs(11):\n" + STOPS
    + STEPS + COMMIT,
    "a result of the only phase, and a last commit": STATE + FIT + "fit(12)\nstate.commit()",
    "a variable of one phase, with a first value": "loss = None\n" + STATE
    + "while state.step < 11:\n    loss = train()\n" + COMMIT + "print(loss)\n" + STEPS + COMMIT,
    "a prefetcher under state.batches": FETCHES.format("state.batches(Prefetcher(loader))"),
    "a generator that hands each batch on": FETCHES.format("doubled(state.batches(loader))"),
    "a tensor that is resized and drawn": QUEUE + STATE + STEPS + "    queue.resize_(4, 8).normal_()\n"
    "    train(queue)\n" + COMMIT,
    "a tensor that is drawn and scaled": QUEUE + STATE + STEPS + "    queue.data.bernoulli_(0.5)\n    queue.mul_(2)\n"
    "    train(queue)\n" + COMMIT,
    "an attribute that is filled and scaled": RUNNING.format("torch.zeros(8)", "self.mean.fill_(1); self.mean.mul_(2)"),
    "a tensor that is drawn in its own shape": QUEUE + STATE + STEPS
    + "    queue.copy_(torch.randn_like(queue) + torch.ones(queue.shape))\n    train(queue)\n" + COMMIT,
    "an evaluation's meter": METER + STATE + STEPS + "    if step % 2 == 0:\n        meter.reset()\n"
    "        for x in range(step):\n            meter.update(x)\n" + DECIDES.format("        ") + COMMIT,
    "a setting that is capped once": DECAY + "decay, most = Decay(), 4\ndecay.by = min(decay.by, most)\n"
    + STATE + STEPS + "    train(data / decay.by)\n" + COMMIT,
    "an evaluation that fetches ahead": FETCHES.format("state.batches(loader)")
    + "    for x in prefetch(state.batches(data.split(4))):\n        net(x)",
    "a loop's variable that is set again": EPOCHS + "    for x in state.batches(loader):\n" + STEP_IN_PASS
    + "        if state.step % 2 == 0:\n            x = data\n",
    "a value that is set from one step on": SCALE.format(">= 5"),
    "a value that is set in both branches": SCALE.format("== 5").replace("0.1", "0.1\n    else:\n        scale = 2"),
    "a value that is used only at the steps that set it": "score = 0.0\n" + STATE + STEPS
    + "    if step % 2 == 0:\n        score = 1.0\n    if step % 2 == 0 and score > 0:\n"
    "        torch.save({}, os.devnull)\n" + COMMIT,
    "a flag that ends the loop": "done = False\n" + STATE + STEPS + COMMIT + "    if step == 11:\n        done = True\n"
    "    if done:\n        break",
    "an input that one method sets and another scales": RUNNING.format("None", "self.mean = self.mean * 2")
    .replace("running = ", "    def load(self):\n        self.mean = torch.randn(8)\nrunning = ")
    .replace("    train(", "    running.load()\n    train("),
    "a late counter, which is saved": DECAY + "decay = Decay()\n" + STATE + DECAYS,
    "a late counter of an object that is reset": DECAY + "    reset = __init__\n" + STATE + "decay = Decay()\n"
    + DECAYS.replace("decay.more()", "decay.reset()\n        decay.more()"),
    "a counter that the loop never reaches": DECAY + STATE + "decay = Decay()\n" + STEPS
    + "    train(data / decay.by)\n" + COMMIT,
    "a tensor that each step fills": QUEUE + STATE + STEPS + "    for row in range(4):\n        queue[row] = row\n"
    "    queue[0] = step\n    queue[1:] = 2\n    train(queue)\n" + COMMIT,
    "a tensor that each step overwrites first": QUEUE + STATE + STEPS + "    queue.copy_(data[:4])\n    queue.mul_(2)\n"
    "    train(queue)\n" + COMMIT,
    "a cache": QUEUE + STATE + STEPS + "    at = step % 4\n    if not queue[at].any():\n        queue[at] = data[at]\n"
    "    train(queue[at])\n" + COMMIT,
    "a saved weight under another name": "bias = net[0].bias.data\n" + STATE + STEPS + "    bias.mul_(0.9)\n"
    "    train(data * bias[0])\n" + COMMIT,
    "sums in a tensor that are only logged": QUEUE + STATE + STEPS + "    queue[0] += train()\n    print(queue)\n"
    + COMMIT,
    "a deque and an array in State": "import collections\nmemory, seen = collections.deque(maxlen=3), np.zeros(2)\n"
    "state = phalanx.State(model=model, optim=optim, memory=memory, seen=seen)\n" + STEPS
    + "    memory.append(data[step])\n    seen[step % 2] += 1\n    train(torch.stack(list(memory)) * seen[0])\n"
    + COMMIT,
    "a sum beside a score in a dict": "stats = {'sum': 0}\n" + STATE + STEPS + "    stats['sum'] += 1\n"
    "    stats['score'] = step\n    if stats['score'] > 99:\n        break\n" + COMMIT,
    "a comprehension's variable": STATE + STEPS + "    train(sum(x for x in data))\n    x = data\n" + COMMIT,
    "pairs as the batches": EPOCHS + "    for x, y in state.batches(list(zip(data, data))):\n" + STEP_IN_PASS,
    "a list that each step empties": "xs = []\n" + STATE + STEPS + "    xs.append(data)\n    train(torch.cat(xs))\n"
    "    del xs[:]\n" + COMMIT,
    "an object that each step resets": SHARDS.replace("shards =", "    reset = __init__\nshards =")
    + "def play(step):\n    shards.reset()\n    return torch.cat([shards.take() for _ in range(step + 1)])\n"
    + STATE + STEPS + "    train(play(step))\n" + COMMIT,
    "an attribute that is only logged": TRAINER.format("print(self.count)"),
    "an attribute that is set from the step": TRAINER.format(SETS_RATE).replace(
        "    def fit(self):", "    def fit(self):\n        self.count = self.state.step"
    ),
    "an object's attributes in State": SHARDS
    + "state = phalanx.State(model=model, optim=optim, shards=vars(shards))\n" + TAKES,
    "a sum that is returned and logged": ONE_EPOCH + "    print(mean)",
    "a list that is only kept": "losses = []\n" + STATE + STEPS
    + "    losses.append(net(data).sum().item())\n" + COMMIT,
    "an index for a function that prints": "def tell(index):\n    print(index)\n" + EPOCHS
    + "    for i, x in enumerate(state.batches(loader)):\n        tell(i)\n" + STEP_IN_PASS,
    "a break that an option turns off": "import argparse\nargs = argparse.Namespace(dry_run=False)\n" + EPOCHS
    + "    for i, x in enumerate(state.batches(loader)):\n" + STEP_IN_PASS
    + "        if i % 2 == 0:\n            if args.dry_run:\n                break",
    "a phase that trains and one that does not": EPOCHS + "    for phase in ['train', 'val']:\n"
    "        for x in state.batches(loader):\n            if phase == 'train':\n                train(x)\n"
    "                state.commit()",
    "steps": STATE + STEPS + COMMIT,
    "a start that is passed on": STATE + "def fit(first):\n    for step in range(first, 12):\n        train()\n"
    "        state.commit()\nbegin = state.step\nfit(begin)",
    "a class": "class Fit:\n    def __init__(self):\n        self.state = phalanx.State(model=model, optim=optim)\n"
    "    def run(self):\n        while self.state.step < 12:\n            train()\n            self.state.commit()\n"
    "Fit().run()",
    "a break at the last step": STATE + "while True:\n    train()\n" + COMMIT
    + "    if state.step >= 12:\n        break",
    "a count with a break": STATE + "for n in itertools.count():\n    train()\n    print(n)\n" + COMMIT
    + "    if state.step == 12:\n        break",
    "steps that are skipped": STATE + "for step in range(12):\n    if step < state.step:\n        continue\n"
    "    train()\n" + COMMIT,
    "an epoch in a dict": "at = {'epoch': 0}\nstate = phalanx.State(model=model, optim=optim, at=at)\n"
    "for epoch in range(at['epoch'], 12):\n    train()\n    at['epoch'] += 1\n" + COMMIT,
    "islice": LOADER + STATE + "for epoch in range(state.step // len(loader), 2):\n"
    "    for x in itertools.islice(loader, state.step % len(loader), None):\n" + STEP_IN_PASS,
    "a generator of random batches": STATE + "def endless():\n    while True:\n        yield torch.randn(4, 8)\n"
    "for x in endless():\n    train(x)\n" + COMMIT + "    if state.step >= 12:\n        break",
    "an untracked loop": STATE + "for step in phalanx.untracked(range(12)):\n    train()\n" + COMMIT,
    "sums and indices that are only logged": EPOCHS + "    total, n = 0.0, 0\n"
    "    for i, x in enumerate(state.batches(loader)):\n        total += train(x)\n        n += 1\n"
    "        mean = total / n\n        if i % 2 == 0:\n            print(i, mean, optim.param_groups[0]['lr'])\n"
    "        state.commit()",
    "accumulation by enumerate": EPOCHS + "    for i, x in enumerate(state.batches(loader)):\n        backward(x)\n"
    "        if (i + 1) % 2 == 0:\n            optim.step()\n            optim.zero_grad()\n        state.commit()",
    "accumulation in a function": "def once(x, index):\n    backward(x)\n    if index % 2:\n        optim.step()\n"
    + EPOCHS + "    for i, x in enumerate(state.batches(loader)):\n        once(x, i)\n        state.commit()",
    "a teacher, even one in training mode": "teacher = nn.Sequential(copy.deepcopy(net), nn.BatchNorm1d(8))\n"
    + STATE + STEPS + "    teacher(data)\n" + COMMIT,
    "a copy of the best weights": STATE + STEPS + "    kept = copy.deepcopy(net)\n" + COMMIT,
    "two optimizers": "critic = nn.Linear(8, 1)\nother = torch.optim.Adam(critic.parameters())\n"
    "state = phalanx.State(model=model, critic=critic, optims=[optim, other])\n" + STEPS
    + "    critic(data).mean().backward()\n    other.step()\n" + COMMIT,
    "an optimizer with nothing to lose": "optim = torch.optim.SGD(net.parameters())\n"
    "state = phalanx.State(model=model)\n" + STEPS + COMMIT,
    "a probe that is trained within a step": STATE + STEPS + "    probe = nn.Linear(8, 1)\n"
    "    fit = torch.optim.Adam(probe.parameters())\n    probe(data).sum().backward()\n    fit.step()\n" + COMMIT,
    "an untracked average": "ema = phalanx.untracked(copy.deepcopy(net))\n" + STATE + STEPS
    + EMA.format("ema.parameters()") + COMMIT,
    "a scaler that is off": "scaler = torch.amp.GradScaler('cpu', enabled=False)\n" + STATE + STEPS + COMMIT,
    "a wrapper that saves them": "class App:\n    def __init__(self):\n        self.net, self.optim = net, optim\n"
    "    def state_dict(self):\n        return {'net': net.state_dict(), 'optim': optim.state_dict()}\n"
    "    def load_state_dict(self, saved):\n        pass\nstate = phalanx.State(app=App())\n" + STEPS + COMMIT,
}  # fmt: skip


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_resume_would_lose_is_refused_with_its_name_and_the_fix(run, body, message):
    with pytest.raises(phalanx.StateError, match=message):
        run(body)


@pytest.mark.parametrize("body", RUN.values(), ids=RUN)
def test_a_script_that_resumes_exactly_just_runs(run, body, monkeypatch):
    commits = []
    monkeypatch.setattr(Checks, "run", lambda self, *given, run=Checks.run: commits.append(run(self, *given)))
    run(body)
    assert len(commits) == len(EARLY)

"""Code between the State and the loop: which is refused, and which just runs."""

import sys

import pytest

import phalanx_train as phalanx
from tests.worker.test_checks import COMMIT, STATE, STEPS, run  # noqa: F401

# ruff: noqa: F811
LOOP = STEPS + COMMIT
FIT = "def fit(state):\n    {}\n    for step in range(state.step, 12):\n        {}\n        state.commit()\n"
COUNTED = "p = {'n': 0}\nstate = phalanx.State(model=model, optim=optim, p=p)\n"
COUNTS = "p['n'] += 1; train()"
TRAINER = """
class Trainer:
    def __init__(self):
        self.p = {{'n': 0}}
        self.state = phalanx.State(model=model, optim=optim, p=self.p)
        {}
    def fit(self):
        {}
        for step in range(self.state.step, 12):
            self.p['n'] += 1
            train()
            self.state.commit()
trainer = Trainer()
{}
trainer.fit()
torch.manual_seed(9)
"""
FORKED = "def sample():\n    with torch.random.fork_rng(devices=[]):\n        torch.manual_seed(1)\n"
NOISE = "noise = torch.randn(4, 8)\n"
UNDOES = "g = torch.Generator()\ndef sample():\n    kept = {}\n    {}\n    {}\n" + STATE + "sample()\n" + STEPS
UNDOES += "    torch.rand(1, generator=g), np.random.rand()\n" + COMMIT
CROP = "class Crop:\n    def set_seed(self, seed): self.seed = seed\ncrop = Crop()\n"
NAMED_TRAIN = """
one_step = train
def train():
    p = {{'n': 0}}
    state = phalanx.State(model=model, optim=optim, p=p)
    model.train()
    {}
    for step in range(state.step, 12):
        p['n'] += 1
        one_step({})
        state.commit()
train()
"""
CLASSES = """
class Env:
    def __init__(self): self.reset()
    def reset(self): torch.manual_seed(1)
class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset()
    def reset(self): pass
"""
SEEDS, DRAWS = "torch.manual_seed(1)\n", "    train(torch.randn(4, 8, generator=g))\n"
LATE = "`g` was made after the State"
SEED, DRAW, VALUE = "manual_seed` is called", "draws at line", "is set at line"

MANY_CALLS = "".join(f"def f{n}(): f{n + 1}(), f{n + 1}()\n" for n in range(12)) + "def f12(): pass\n"
UNDECIDED = "len(data) > 99"
EVALUATE = "def evaluate(): return float(data[torch.randint(len(data), (4,))].mean())\n"
NOISY = "class Noisy(nn.Module):\n    def forward(self, x):\n        {}\nnoisy = Noisy()\n"
ONLY_EVALUATES = EVALUATE + "def main():\n    " + STATE + "    {}\n            evaluate()\n            return\n"
ONLY_EVALUATES += "    for step in range(state.step, 12):\n        train()\n        state.commit()\nmain()"
FORK = "with torch.random.fork_rng(devices=[]):\n"
METERS = "class Env:\n    def reset(self): np.random.rand()\nclass Meter:\n    def reset(self): pass\nenv = Env()\n"
RESETS = STEPS + "    env.reset()\n" + COMMIT

REFUSED = {
    "an evaluation that the loop repeats": (
        EVALUATE + STATE + "score = evaluate()\n" + STEPS + "    if step % 5 == 0: score = evaluate()\n" + COMMIT,
        DRAW,
    ),
    "a warm-up with the name of the loop's batch": (
        STATE + "x = torch.randn(4, 8)\nmodel(x)\n" + STEPS + "    x = data[:4]\n    train(x)\n" + COMMIT,
        DRAW,
    ),
    "a seed in a module that is imported whole": ("import helpers\n" + STATE + "helpers.begin(0)\n" + LOOP, SEED),
    "a seed in a function that has returned, by its own variable": (
        "def begin(seed):\n    " + STATE + "    if seed is not None: torch.manual_seed(seed)\n    return state\n"
        "seed = None\nstate = begin(1)\n" + LOOP,
        SEED,
    ),
    "a seed under a name that is the step's elsewhere": (
        "def show(n): pass\nn = 1\n" + STATE + f"if n: {SEEDS}" + STEPS + "    show(step)\n" + COMMIT,
        SEED,
    ),
    "a seed under a condition that it changes": (
        "seed = None\n" + STATE + "if seed is None: seed = 1; torch.manual_seed(seed)\n" + LOOP,
        SEED,
    ),
    "a draw with no generator": (STATE + "z = torch.randn(4, 8, generator=None)\n" + LOOP, DRAW),
    "a draw in place": (STATE + "z = torch.empty(4, 8).normal_()\n" + LOOP, DRAW),
    "a draw in a module": (NOISY.format("return torch.randn_like(x)") + STATE + "noisy(data)\n" + LOOP, DRAW),
    "a seed of a generator in a dict": (
        "gens = {'g': torch.Generator()}\n"
        + STATE
        + "gens['g'].manual_seed(0)\n"
        + STEPS
        + "    torch.rand(1, generator=gens['g'])\n"
        + COMMIT,
        SEED,
    ),
    "a draw within fork_rng that a buffer keeps": (
        "kept = []\n" + STATE + FORK + f"    {NOISE}    kept.append(noise)\n" + STEPS + "    train(kept[0])\n" + COMMIT,
        DRAW,
    ),
    "a draw under an option that is on": (
        EVALUATE + "cfg = {'n': 2}\n" + STATE + "if cfg['n'] > 0: evaluate()\n" + LOOP,
        DRAW,
    ),
    "a draw by one of several objects": (
        METERS + "every = [Meter(), env, Meter()]\n" + STATE + "for each in every: each.reset()\n" + RESETS,
        DRAW,
    ),
    "a seed that may be undone": (
        UNDOES.format("torch.get_rng_state()", "torch.manual_seed(1)", f"if {UNDECIDED}: torch.set_rng_state(kept)"),
        SEED,
    ),
    "a helper's seed after many calls": (MANY_CALLS + f"def begin(): {SEEDS}" + STATE + "f0()\nbegin()\n" + LOOP, SEED),
    "a seed of the default generator": (STATE + "torch.default_generator.manual_seed(1)\n" + LOOP, SEED),
    "a seed in the loop's function": (FIT.format("torch.manual_seed(3)", "train()") + STATE + "fit(state)", SEED),
    "a first value in the loop's function": (FIT.format("p['n'] = 0", COUNTS) + COUNTED + "fit(state)", VALUE),
    "a seed in the constructor": (TRAINER.format("torch.manual_seed(3)", "pass", ""), SEED),
    "a seed in a method": (TRAINER.format("pass", "torch.manual_seed(3)", ""), SEED),
    "a seed between the two": (TRAINER.format("pass", "pass", "torch.manual_seed(3)"), SEED),
    "a first value in the constructor": (TRAINER.format("self.p['n'] = 0", "pass", ""), VALUE),
    "a first value in a method": (TRAINER.format("pass", "self.p['n'] = 0", ""), VALUE),
    "an annotated first value": (FIT.format("pass", COUNTS) + COUNTED + "p['n']: int = 0\nfit(state)", VALUE),
    "a seed after an annotated State": (STATE.replace(" =", ": object =", 1) + "torch.manual_seed(1)\n" + LOOP, SEED),
    "a seed in a `with` around the loop": (
        FIT.format("pass", "train()") + STATE + "with torch.enable_grad():\n    torch.manual_seed(1)\n    fit(state)",
        SEED,
    ),
    "a seed by an imported name": ("from torch import manual_seed\n" + STATE + "manual_seed(1)\n" + LOOP, SEED),
    "a seed, and another at some steps": (
        STATE + "torch.manual_seed(1)\n" + STEPS + "    if step == 99: torch.manual_seed(2)\n" + COMMIT,
        SEED,
    ),
    "a seed of a generator that is saved": (
        "g = torch.Generator()\n" + STATE + "g.manual_seed(1)\n" + STEPS + "    torch.rand(1, generator=g)\n" + COMMIT,
        SEED,
    ),
    "a draw from a generator that is saved": (
        "rng = np.random.default_rng(0)\n" + STATE + "by = rng.normal()\n" + STEPS + "    train(data * by)\n" + COMMIT,
        DRAW,
    ),
    "a draw after another generator's seed": (
        STATE + "np.random.seed(0)\n" + NOISE + STEPS + "    train(noise)\n" + COMMIT,
        DRAW,
    ),
    "a draw with the name of a helper's variable": (
        f"def more():\n    {NOISE}    return noise\n" + STATE + NOISE + STEPS + "    train(noise + more())\n" + COMMIT,
        DRAW,
    ),
    "a printed draw from the generator of training": (STATE + NOISE + "print(noise)\n" + LOOP, DRAW),
    "a seed, and numpy's state put back": (
        UNDOES.format("np.random.get_state()", "torch.manual_seed(1)", "np.random.set_state(kept)"),
        SEED,
    ),
    "a saved generator's seed, and torch's state put back": (
        UNDOES.format("torch.get_rng_state()", "g.manual_seed(1)", "torch.set_rng_state(kept)"),
        SEED,
    ),
    "a seed, and a saved generator's state put back": (
        UNDOES.format("g.get_state()", "torch.manual_seed(1)", "g.set_state(kept)"),
        SEED,
    ),
    "numpy's seed within fork_rng": (
        STATE + "with torch.random.fork_rng():\n    np.random.seed(1)\n" + STEPS + "    np.random.rand()\n" + COMMIT,
        "random.seed` is called",
    ),
    "a library's set_seed beside a method of that name": (
        "from engine import set_seed\n" + CROP + STATE + "set_seed(3)\n" + LOOP,
        "set_seed` is called",
    ),
    "the same through its module": (
        "import engine\n" + CROP + STATE + "engine.set_seed(3)\n" + LOOP,
        "seed` is called",
    ),
    "the same in a helper that imports it": (
        "def begin():\n    from engine import set_seed\n    set_seed(3)\n" + CROP + STATE + "begin()\n" + LOOP,
        "set_seed` is called",
    ),
    "a seed that depends on the resume": (STATE + "torch.manual_seed(1 + state.restored)\n" + LOOP, SEED),
    "a helper that is told of the resume, and seeds all the same": (
        "def begin(fresh):\n    if fresh: print()\n    torch.manual_seed(1)\n"
        + STATE
        + "begin(not state.restored)\n"
        + LOOP,
        SEED,
    ),
    "a draw that is scaled only at the start": (
        STATE + "noise = torch.randn(4, 8) * (1 if state.restored else 2)\n" + STEPS + "    train(noise)\n" + COMMIT,
        DRAW,
    ),
    "a seed, and another behind an early return": (
        "def reseed(n):\n    if n < 99: return\n    torch.manual_seed(n)\n"
        + STATE
        + "torch.manual_seed(1)\n"
        + STEPS
        + "    reseed(step)\n"
        + COMMIT,
        SEED,
    ),
    "a seed after model.train(), in a function of that name": (NAMED_TRAIN.format("torch.manual_seed(0)", ""), SEED),
    "a draw there": (NAMED_TRAIN.format("z = torch.randn(4, 8)", "z"), DRAW),
    "a first value there": (NAMED_TRAIN.format("p['n'] = 0", "data * p['n']"), VALUE),
    "a seed after the definition of the loop": (STATE + FIT.format("pass", "train()") + SEEDS + "fit(state)", SEED),
    "a seed, and a state put back in the loop": (
        FIT.format(SEEDS.strip(), "train(); torch.set_rng_state(torch.get_rng_state())") + STATE + "fit(state)",
        SEED,
    ),
    "a seed within a fork_rng around the loop": (
        FIT.format("pass", "train()") + STATE + f"with torch.random.fork_rng():\n    {SEEDS}    fit(state)",
        SEED,
    ),
    "a seed, and another after each step's draws": (
        STATE + SEEDS + STEPS + "    torch.manual_seed(step)\n" + COMMIT,
        SEED,
    ),
    "a seed, and another after a `continue`": (
        STATE
        + SEEDS
        + "for step in range(state.step, 12):\n    if step < 99:\n        train()\n        state.commit()\n"
        "        continue\n    torch.manual_seed(step)\n",
        SEED,
    ),
    "a seed, and another in a loop that may not run": (
        STATE
        + SEEDS
        + "for step in range(state.step, 12):\n    for n in range(0): torch.manual_seed(n)\n    train()\n"
        + COMMIT,
        SEED,
    ),
    "a seed under an option": (
        "seed = 1\n" + STATE + "if seed is not None:\n    torch.manual_seed(seed)\n" + LOOP,
        SEED,
    ),
    "a seed under a condition that is not known": (STATE + f"if os.getpid():\n    {SEEDS}" + LOOP, SEED),
    "a seed through an alias": ("import torch as th\n" + STATE + "th.manual_seed(1)\n" + LOOP, SEED),
    "numpy's seed, as `random`": (
        "from numpy import random\n" + STATE + "random.seed(1)\n" + STEPS + "    np.random.rand()\n" + COMMIT,
        "random.seed` is called",
    ),
    "a seed in a constructor that follows the State": (
        f"class Noise:\n    def __init__(self): {SEEDS}" + STATE + "noise = Noise()\n" + LOOP,
        SEED,
    ),
    "a seed of a generator that is passed on": (
        "g = torch.Generator()\ndef begin(it): it.manual_seed(1)\n" + STATE + "begin(g)\n" + STEPS + DRAWS + COMMIT,
        SEED,
    ),
    "a seed, and then a fork_rng": (FORKED + STATE + SEEDS + "sample()\n" + LOOP, SEED),
    "a seed, and then a state that is kept and put back": (
        STATE + SEEDS + "kept = torch.get_rng_state()\nmodel(data)\ntorch.set_rng_state(kept)\n" + LOOP,
        SEED,
    ),
    "a seed in a base class's constructor": (
        CLASSES + "class Noisy(Env):\n    def __init__(self): super().__init__()\n" + STATE + "Noisy()\n" + LOOP,
        SEED,
    ),
    "a seed in a base class's method": (
        CLASSES + "class Noisy(Env):\n    def __init__(self): self.reset()\n" + STATE + "Noisy()\n" + LOOP,
        SEED,
    ),
    "a shuffle": ("import random\nitems = [1, 2]\n" + STATE + "random.shuffle(items)\n" + LOOP, DRAW),
    "a draw that is not kept": (STATE + "model(torch.randn(4, 8))\n" + LOOP, DRAW),
    "a draw in a helper": (
        f"def more():\n    {NOISE}    return noise\n" + STATE + "z = more()\n" + STEPS + "    train(z)\n" + COMMIT,
        DRAW,
    ),
    "a draw within fork_rng, with no seed": (
        STATE + f"with torch.random.fork_rng():\n    {NOISE}" + STEPS + "    train(noise)\n" + COMMIT,
        DRAW,
    ),
    "a draw after a seed that is undone": (
        FORKED + STATE + "sample()\n" + NOISE + STEPS + "    train(noise)\n" + COMMIT,
        DRAW,
    ),
    "the second target's first value": (FIT.format("pass", COUNTS) + COUNTED + "n = p['n'] = 0\nfit(state)", VALUE),
    "a generator that is made after the State": (STATE + "g = torch.Generator()\n" + STEPS + DRAWS + COMMIT, LATE),
    "a generator that is made again": (
        "g = torch.Generator()\n" + STATE + "g = torch.Generator()\n" + STEPS + DRAWS + COMMIT,
        LATE,
    ),
    "a generator in an object that is made after the State": (
        "class Noise:\n    def __init__(self): self.all = [np.random.default_rng(0)]\n"
        + STATE
        + "noise = Noise()\n"
        + STEPS
        + "    train(data * noise.all[0].normal())\n"
        + COMMIT,
        r"noise.all\[0\]` was made after the State",
    ),
}

RUN = {
    "a lambda on the way to the loop": FIT.format("pass", "train()") + STATE + "(lambda: fit(state))()",
    "a comprehension on the way to the loop": FIT.format("pass", "train()") + STATE + "[fit(state) for _ in 'a']",
    **{
        f"a draw under `{test}`": EVALUATE + f"cfg = {config}\n" + STATE + f"if {test}: evaluate()\n" + LOOP
        for test, config in {
            "cfg['first']": "{'first': False}",
            "cfg.get('first')": "{}",
            "cfg['steps'] > 0": "{'steps': 0}",
            "cfg.eval.first": "__import__('omegaconf').OmegaConf.create({'on': False, 'eval': {'first': '${on}'}})",
            "cfg.first": "type('Config', (dict,), {'__getattr__': dict.get})(first=False)",
        }.items()
    },
    "a warm-up within fork_rng": STATE + FORK + f"    {NOISE}    model(noise)\n" + LOOP,
    "an evaluation within fork_rng": EVALUATE + "def report(x): pass\n" + STATE + FORK + "    score = evaluate()\n"
    "report(score)\n" + LOOP,
    "a context manager in a module that is imported whole": EVALUATE + "import helpers\n" + STATE
    + "with helpers.seeded(0): evaluate()\n" + LOOP,
    "a context manager that is a class": EVALUATE + "class Seeded:\n    def __enter__(self):\n"
    f"        self.kept = torch.get_rng_state()\n        {SEEDS}"
    "    def __exit__(self, *_): torch.set_rng_state(self.kept)\n" + STATE + "with Seeded(): evaluate()\n" + LOOP,
    "fork_rng as a decorator": f"@torch.random.fork_rng(devices=[])\ndef sample(): {SEEDS}" + STATE + "sample()\n"
    + LOOP,
    "a method of an item": METERS + "meters = {'a': Meter()}\n" + STATE + "meters['a'].reset()\n" + RESETS,
    "a method of each item": METERS + "def clear(every):\n    for each in every: each.reset()\nmeters = [Meter()]\n"
    + STATE + "clear(meters)\n" + RESETS,
    "a branch that returns from a with": ONLY_EVALUATES.format(f"if {UNDECIDED}:\n        with torch.no_grad():"),
    "a case that returns": ONLY_EVALUATES.format("match len(data):\n        case 0:"),
    "a module that draws only in training": NOISY.format("if self.training: torch.rand(1)") + STATE
    + "noisy.eval()\nnoisy(data)\nnoisy.train()\n" + LOOP,
    "a late generator in a dict, which each step seeds": STATE + "gens = {'g': torch.Generator()}\n" + STEPS
    + "    gens['g'].manual_seed(step)\n" + COMMIT,
    "a late generator that a module seeds": STATE + NOISY.format("self.g.manual_seed(x)")
    + "noisy.g = torch.Generator()\n" + STEPS + "    noisy(step)\n" + COMMIT,
    "a state that is kept and put back under one condition": UNDOES.format(
        "torch.get_rng_state() if len(data) else None", SEEDS.strip(), "if len(data): torch.set_rng_state(kept)"
    ),
    "a seed that is made and undone under one condition": UNDOES.format(
        "torch.get_rng_state()", "pass", "if len(data): torch.manual_seed(1); torch.set_rng_state(kept)"
    ),
    "a draw and a seed after an imported loop": "from engine import fit\n" + STATE + "fit(state, train)\n"
    "samples = model(torch.randn(2, 8))\ntorch.manual_seed(0)",
    "a seed after a method's loop": TRAINER.format("pass", "pass", ""),
    "a seed before the State, in the loop's function": "def main():\n    torch.manual_seed(1)\n    " + STATE
    + "    for step in range(state.step, 12):\n        train()\n        state.commit()\nmain()\ntorch.manual_seed(2)",
    "a seed within fork_rng": FORKED + STATE + "sample()\n" + LOOP,
    "a draw within fork_rng": STATE + f"with torch.random.fork_rng(devices=[]):\n    torch.manual_seed(1)\n    {NOISE}"
    + STEPS + "    train(noise)\n" + COMMIT,
    "a seed that is undone": "def sample():\n    kept = torch.get_rng_state()\n    torch.manual_seed(1)\n"
    "    torch.set_rng_state(kept)\n" + STATE + "sample()\n" + LOOP,
    "a helper that seeds only at the start": "def begin(fresh):\n    if fresh: torch.manual_seed(1)\n" + STATE
    + "begin(not state.restored)\n" + LOOP,
    "a method that is called set_seed": CROP + STATE + "crop.set_seed(3)\n" + LOOP,
    "such a method, in a helper": CROP + "def begin(it):\n    it.set_seed(3)\n" + STATE + "begin(crop)\n" + LOOP,
    "a function that is called set_seed": "def set_seed(n): print(n)\n" + STATE + "set_seed(3)\n" + LOOP,
    "numpy's seed, undone": UNDOES.format("np.random.get_state()", "np.random.seed(1)", "np.random.set_state(kept)"),
    "a saved generator's seed, undone": UNDOES.format("g.get_state()", "g.manual_seed(1)", "g.set_state(kept)"),
    "a helper that returns early in a resume": "def begin(resumed):\n    if resumed: return\n    torch.manual_seed(1)\n"
    + STATE + "begin(state.restored)\n" + LOOP,
    "a helper with a guard of its own": f"def begin(it):\n    if not it.restored: {SEEDS}" + STATE + "begin(state)\n"
    + LOOP,
    "a guard on the step": TRAINER.format("pass", f"if self.state.step == 0: {SEEDS}", ""),
    "a guard in a variable": STATE + f"fresh = not state.restored\nif fresh: {SEEDS}" + LOOP,
    "a seed that a default turns off": "def test(seed=None):\n    if seed is not None: torch.manual_seed(seed)\n"
    + STATE + "test()\n" + LOOP,
    "a seed that an option turns off": "mode = 'fit'\n" + STATE + f"if mode == 'test' and os.getpid(): {SEEDS}" + LOOP,
    "a seed in a branch that exits": STATE + f"if not os.getpid():\n    {SEEDS}    sys.exit()\n" + LOOP,
    "a seed in a branch that returns": "def main():\n    " + STATE + f"    if not os.getpid():\n        {SEEDS}"
    "        return\n    for step in range(state.step, 12):\n        train()\n        state.commit()\nmain()",
    "a seed in a lambda": STATE + "loader = DataLoader(data, worker_init_fn=lambda n: torch.manual_seed(n))\n" + LOOP,
    "a seed in a nested function": f"def make():\n    def begin(n): {SEEDS}    return begin\n" + STATE + "make()\n"
    + LOOP,
    "a seed in a generator function": f"def items():\n    {SEEDS}    yield\n" + STATE + "later = items()\n" + LOOP,
    "a helper's seed within fork_rng": f"def begin(): {SEEDS}" + STATE + "with torch.random.fork_rng():\n    begin()\n"
    + LOOP,
    "a draw within a context manager that seeds": "@contextlib.contextmanager\ndef seeded():\n"
    f"    kept = torch.get_rng_state()\n    {SEEDS}    try: yield\n    finally: torch.set_rng_state(kept)\n" + STATE
    + f"with seeded():\n    {NOISE}" + STEPS + "    train(noise)\n" + COMMIT,
    "a seed that the module undoes": STATE + "kept = torch.get_rng_state()\n" + SEEDS + NOISE
    + "torch.set_rng_state(kept)\n" + STEPS + "    train(noise)\n" + COMMIT,
    "another class's method of the same name": f"class Env:\n    def reset(self): {SEEDS}class Meter:\n"
    "    def reset(self): pass\nenv, meter = Env(), Meter()\n" + STATE + "meter.reset()\n" + LOOP,
    "a function with the name of a module's method": f"def eval(): {SEEDS}" + STATE + "model.eval()\nmodel.train()\n"
    + LOOP,
    "an object that is called random": "class Pool:\n    def sample(self): return 1\nrandom = Pool()\n" + STATE
    + "by = random.sample()\n" + STEPS + "    train(data * by)\n" + COMMIT,
    "a function that calls itself": "def down(n):\n    if n > 0: down(n - 1)\n" + STATE + "down(3)\n" + LOOP,
    "a seed at the top of each step of a pass": "loader = DataLoader(data, 8)\n" + STATE + SEEDS
    + "for epoch in state.epochs(2):\n    for x in state.batches(loader):\n        optim.zero_grad()\n"
    "        torch.manual_seed(hash((epoch, state.step)) % 99)\n        train(x)\n        state.commit()",
    "a late generator that training leaves alone": STATE + "g = torch.Generator()\nz = torch.randn(4, 8, generator=g)\n"
    + STEPS + "    train(z)\n" + COMMIT,
    "a late generator that each step seeds": STATE + "g = torch.Generator()\n" + STEPS + "    g.manual_seed(step)\n"
    + DRAWS + COMMIT,
    "a generator for each step": STATE + STEPS + "    g = torch.Generator().manual_seed(step)\n" + DRAWS + COMMIT,
    "a late generator that is untracked": STATE + "g = phalanx.untracked(torch.Generator())\n" + STEPS + DRAWS + COMMIT,
    "a late name for torch's generator": STATE + "g = torch.default_generator\n" + STEPS + DRAWS + COMMIT,
    "a late loader's generator": STATE + "g = torch.Generator()\nloader = DataLoader(data, 24, True, generator=g)\n"
    "for epoch in state.epochs(6):\n    for x in state.batches(loader):\n        train(x)\n        state.commit()",
    "a constructor that calls its base's and a method": CLASSES + STATE + "meter = Meter()\n" + LOOP,
    "a seed only at the start": STATE + "state.restored or torch.manual_seed(1)\n" + LOOP,
    "a helper that seeds each step": "def reseed(n):\n    torch.manual_seed(n)\n" + STATE + "reseed(0)\n"
    "for step in range(state.step, 12):\n    reseed(step)\n    train()\n" + COMMIT,
    "a printed draw from another generator": "import random\n" + STATE + "name = random.randint(0, 9)\nprint(name)\n"
    + LOOP,
    "seeds in a data set and in a loader's workers": "class Items:\n"
    "    def __getitem__(self, index): torch.manual_seed(index)\ndef seed_worker(n): torch.manual_seed(n)\n" + STATE
    + "options = dict(dataset=Items(), worker_init_fn=seed_worker)\n" + LOOP,
    "a draw only at the start": STATE + "z = None if state.restored else torch.randn(3)\n" + LOOP,
    "a first value that each step sets before it reads it": COUNTED + "p['n'] = 0\n" + STEPS
    + "    p['n'] = step\n    train(data * p['n'])\n" + COMMIT,
    "a first value from a copy of the step": FIT.format("pass", COUNTS) + COUNTED
    + "start = state.step\np['n'] = start\nfit(state)",
}  # fmt: skip


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    """The user's modules with a loop and with helpers, and an installed one's `set_seed`."""
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "seeds.py").write_text("import torch\ndef set_seed(n): torch.manual_seed(n)\n")
    fit = FIT.format("pass", "train()").replace("(state)", "(state, train)")
    (tmp_path / "engine.py").write_text("from seeds import set_seed\n" + fit)
    (tmp_path / "helpers.py").write_text(
        "import contextlib, torch\ndef begin(n): torch.manual_seed(n)\n@contextlib.contextmanager\ndef seeded(n):\n"
        "    with torch.random.fork_rng(devices=[]):\n        begin(n)\n        yield\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(installed)
    yield
    for name in ("engine", "seeds", "helpers"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_resume_would_do_again_is_refused(run, body, message):
    with pytest.raises(phalanx.StateError, match=f"{message}.*before the State"):
        run(body)


@pytest.mark.parametrize("body", RUN.values(), ids=RUN)
def test_what_is_the_same_in_a_resume_just_runs(run, body):
    run(body)

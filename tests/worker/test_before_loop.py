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
SEED, DRAW, VALUE = "manual_seed` is called", "draws at line", "is set at line"

REFUSED = {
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
}

RUN = {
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
    """A package of the user's with a loop, and an installed one's `set_seed`."""
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "seeds.py").write_text("import torch\ndef set_seed(n): torch.manual_seed(n)\n")
    fit = FIT.format("pass", "train()").replace("(state)", "(state, train)")
    (tmp_path / "engine.py").write_text("from seeds import set_seed\n" + fit)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(installed)
    yield
    sys.modules.pop("engine", None)
    sys.modules.pop("seeds", None)


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_resume_would_do_again_is_refused(run, body, message):
    with pytest.raises(phalanx.StateError, match=f"{message}.*before the State"):
        run(body)


@pytest.mark.parametrize("body", RUN.values(), ids=RUN)
def test_what_is_the_same_in_a_resume_just_runs(run, body):
    run(body)

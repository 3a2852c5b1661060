"""What the drill finds changed at the next call of a recoverable function, after all else has been put back."""

import functools
import sys
import sysconfig
import types

import pytest

from phalanx_train.worker.drill import leaks
from phalanx_train.worker.recovery.objects import Objects
from phalanx_train.worker.recovery.tensors import CannotPutBackError

LIBRARY = """
import functools
calls, _memo = 0, {}
def draw():
    global calls
    calls += 1
def look_up(key):
    return _memo.setdefault(key, 1)
class Tool:
    def __init__(self, **attributes):
        vars(self).update(attributes)
    @functools.cached_property
    def size(self):
        return 3
"""
IMPORTS = "import logging, pathlib, random, numpy as np, torch, library, phalanx_train as phalanx\n"
TOKENIZER = "import tokenizers; native = lambda: tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0}, 'a'))\n"
WRAPPED = f"{TOKENIZER}import transformers; it = transformers.PreTrainedTokenizerFast(tokenizer_object=native())"

FINE_TUNING = """
import argparse, datasets, transformers
from torch.utils.tensorboard import SummaryWriter
parser, writer = argparse.ArgumentParser(), SummaryWriter()
flags, data = parser.parse_args([]), datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4]]}).with_format("torch")
net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
optim, compiled = torch.optim.AdamW(net.parameters()), torch.compile(torch.nn.Linear(1, 1), backend="eager")
def step():
    for batch in torch.utils.data.DataLoader(data.shuffle(0), 2):
        (loss := net(batch["ids"], labels=batch["ids"]).loss + compiled(torch.ones(1)).sum()).backward()
        optim.step()
        writer.add_scalar("loss", loss.item())
    writer.close()
"""


@pytest.fixture
def found(monkeypatch, tmp_path):
    def module(name, file, source):
        monkeypatch.setitem(sys.modules, name, made := types.ModuleType(name))
        made.__file__ = str(file)
        exec(source, vars(made))
        return made

    def found(set_up, body):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(leaks, "belongs_with", lambda _, name: name == "s")
        module("library", f"{sysconfig.get_path('purelib')}/library.py", LIBRARY)
        (file := tmp_path / "s.py").write_text(f"{IMPORTS}{set_up}\ndef train():\n    {body}\n")
        script = module("s", file, file.read_text())
        call, objects = functools.partial(script.train), Objects(lambda name: name == "s", 1 << 30)
        objects.keep([script], [])
        first = leaks.Fingerprint(call)
        call()
        found.refusal = ""
        try:
            objects.put_back()
        except CannotPutBackError as error:
            found.refusal = str(error)
        return [(each.variable, each.place, each.is_likely) for each in leaks.Fingerprint(call).leaks_since(first)]

    return found


@pytest.mark.parametrize(
    ("set_up", "body", "variable", "place"),
    [
        ("it = library.Tool(count=0)", "it.count += 1", "s.it.count", "object"),
        ("it = library.Tool()", "it.mean_ = 1", "s.it", "object"),
        ("it = {'a': library.Tool(w=torch.zeros(2))}", "it['a'].w[1] = 1", "s.it['a'].w", "object"),
        ("it = library.Tool(w=np.zeros(2))", "it.w[1] = 1", "s.it.w", "object"),
        ("it = library.Tool(dice=random.Random(0))", "it.dice.random()", "s.it.dice", "object"),
        ("it = torch.nn.Linear(1, 1); it._t = library.Tool(n=0)", "it._t.n = 1", "s.it._t.n", "object"),
        ("import pandas; it = pandas.DataFrame({'a': [1, 2]})", "it.loc[1, 'a'] = 3", "s.it", "object"),
        (f"{TOKENIZER}it = native()", "it.add_tokens(['b'])", "s.it", "object"),
        ("rows = [[n] for n in range(2000)]", "rows[1001].append(0)", "s.rows[1001]", "item"),
        ("", "globals()['n'] = globals().get('n', 0) + 1", "s.n", "name"),
        ("", "library.draw()", "library.calls", "global"),
        ("del library; from library import draw", "draw()", "library.calls", "global"),
        pytest.param(WRAPPED, "it.add_tokens(['b'])", "s.it", "object", marks=pytest.mark.slow),
    ],
)
def test_what_is_not_put_back_is_named(found, set_up, body, variable, place):
    assert found(set_up, body) == [(variable, place, True)]


@pytest.mark.parametrize(
    ("set_up", "body"),
    [
        ("log = logging.getLogger('drilled')", "log.info('a'); log.setLevel(log.level + 1)"),
        ("import tqdm; bar = tqdm.tqdm(mininterval=99)", "bar.update()"),
        ("import io; file = io.StringIO()", "print(1, file=file)"),
        ("import os; path = pathlib.Path('a') / 'b'", "str(path), hash(path)"),
        ("it = library.Tool()", "it.size"),
        ("it = phalanx.untracked(library.Tool(count=0))", "it.count += 1"),
        ("net, seen = torch.nn.Linear(1, 1), {float('nan')}", "net.weight.data += 1; net.eval(); seen.add(1)"),
        ("import pandas; it = pandas.DataFrame({'a': [1, 2]})", "it['a'].sum(), it.loc[1]"),
        pytest.param(WRAPPED, "it('a a', truncation=True, max_length=1)", marks=pytest.mark.slow),
        pytest.param(FINE_TUNING, "step()", marks=pytest.mark.slow, id="fine-tuning"),
    ],
)
def test_an_ordinary_script_raises_no_alarm(found, set_up, body):
    assert found(set_up, body) == []


@pytest.mark.parametrize(
    ("set_up", "body", "stays"),
    [
        ("it = library.Tool(count=0)", "it.count += 1", False),
        ("it = {'a': library.Tool(w=np.zeros(2))}", "it['a'].w[1] = 1", False),
        ("import pandas; it = pandas.DataFrame({'a': [1, 2]})", "it['a'] = it['a'] * 2", False),
        (f"{TOKENIZER}it = native()", "it.add_tokens(['b'])", False),
        ("import multiprocessing; it = multiprocessing.Value('i', 0)", "it.value = 1", False),
        ("it = phalanx.untracked(library.Tool(count=0))", "it.count += 1", True),
        ("it = library.Tool(_memo={})", "it._memo[1] = it.size", True),
        ("net = torch.nn.Linear(1, 1); it = library.Tool(net=net)", "net.weight.data += 1", True),
        ("import tqdm; it = tqdm.tqdm(mininterval=99)", "it.update()", True),
        pytest.param(WRAPPED, "it('a a', truncation=True, max_length=1)", True, marks=pytest.mark.slow),
        pytest.param(FINE_TUNING, "step()", True, marks=pytest.mark.slow, id="fine-tuning"),
    ],
)
def test_a_worker_does_not_stay_if_it_has_changed_another_librarys_object(found, set_up, body, stays):
    found(set_up, body)
    assert found.refusal == ("" if stays else "the function changed data in `it` that has no copy")


def test_a_librarys_cache_and_a_global_that_is_only_assigned_are_unlikely_to_matter(found):
    assert found("", "global device; device = library.look_up(1)") == [
        ("library._memo", "global", False),
        ("s.device", "name", False),
    ]

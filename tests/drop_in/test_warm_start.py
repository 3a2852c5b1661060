"""A script cannot tell a warm start from torchrun's cold one, or else it gets a cold one and a line on why."""

import re
import textwrap

import pytest

from tests.drop_in.twins import assert_same, twins
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually
from tests.harness.releases import skip_unless_torchrun_has

THREADS = "import torch\nprint('@', torch.get_num_threads())\n"

ENDINGS = """
import atexit, glob, os, signal, sys, threading, time
rank = int(os.environ["RANK"])
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that each comes to its own end
open(f"here-{rank}", "w").close()
while len(glob.glob("here-*")) < 8:
    time.sleep(0.01)
atexit.register(print, "at exit")
unflushed = open(f"unflushed-{rank}", "w")
unflushed.write("text")
def fail():
    raise KeyError("chained") from OSError(5, "cause")
if rank == 0:
    threading.Thread(target=lambda: (time.sleep(0.2), print("a thread outlives the script"))).start()
elif rank == 1:
    sys.exit("a message")
elif rank == 2:
    sys.exit(42)
elif rank == 3:
    raise KeyboardInterrupt
elif rank == 4:
    sys.excepthook = lambda kind, error, trace: print("hook", kind, trace.tb_frame.f_code.co_name)
    fail()
elif rank == 5:
    os._exit(7)
elif rank == 6:
    import broken
else:
    fail()
"""

CHILDREN = """
import multiprocessing, torch
class Answer:
    def __init__(self, value):
        self.value = value
def square(number):
    return Answer(number * number)
class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return square(index).value
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("@", pool.apply(square, [7]).value)
    for method in ("fork", "spawn"):
        print("@", method, list(torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=method)))
"""


def test_every_way_to_end_leaves_the_same_output_files_and_exit_codes(make_job):
    skip_unless_torchrun_has("--event-log-handler")
    theirs, ours = twins(make_job, {"ends.py": ENDINGS, "broken.py": "def (:\n"})
    for twin in (theirs, ours):
        twin.start("--nproc-per-node 8 -r 3 --log-dir logs --event-log-handler console ends.py")
    assert ours.outcome() == theirs.outcome()
    codes = re.findall(r'"source": "WORKER".*exit_code\\": (-?\d+)', ours.log)
    assert list(map(int, codes)) == [0, 1, 42, -2, 1, 7, 1, 1]
    assert "cold" not in ours.log


@pytest.mark.slow
def test_multiprocessing_and_loader_workers_can_spawn(make_job):
    ours, outcome = assert_same(
        make_job, "children.py", files={"children.py": CHILDREN}, TMPDIR=None, PET_LOG_DIR="logs"
    )
    assert outcome.exit_codes == [0] and len(outcome.said[0]) == 3 and "cold" not in ours.log


@pytest.mark.slow(but=["before imports"])
@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"s.py": f"import os\nprint('@ once')\nos.environ['OMP_NUM_THREADS'] = '2'\n{THREADS}"}, None),
        pytest.param(
            {"s.py": f"import os, torch\nos.environ['OMP_NUM_THREADS'] = str(2)\n{THREADS}"},
            None,
            marks=pytest.mark.campaign,
        ),
        (
            {
                "s.py": f"print('@ once')\nimport setup\n{THREADS}",
                "setup.py": "import os\nos.environ['OMP_NUM_THREADS'] = str(2)",
            },
            "start cold: the script sets OMP_NUM_THREADS, which torch reads",
        ),
        pytest.param(
            {"s.py": f"import os\nos.environ['_'.join(['OMP', 'NUM', 'THREADS'])] = '2'\n{THREADS}"},
            "start cold: before it imports torch, the script sets variables whose names only running it would tell",
            marks=pytest.mark.campaign,
        ),
        pytest.param(
            {"s.py": f"import os\ndef tune():\n    os.environ[str('OMP_NUM_THREADS')] = '2'\ntune()\n{THREADS}"},
            "start again, cold, so their first lines run twice: OMP_NUM_THREADS is not as it was",
            marks=pytest.mark.campaign,
        ),
        pytest.param(
            {
                # It does not import torch, which fixes the folder as it loads if dill is installed.
                "s.py": "import os, tempfile\nos.mkdir('t')\nos.environ[str('TMPDIR')] = os.path.abspath('t')\n"
                "print('@', tempfile.gettempdir())"
            },
            None,
            marks=pytest.mark.campaign,
        ),
        (
            {
                "s.py": "import os, torch\ndef main():\n    os.environ['TORCHDYNAMO_VERBOSE'] = '1'\n"
                "    print('@', torch._dynamo.config.verbose)\nmain()"
            },
            "start cold: the script sets TORCHDYNAMO_VERBOSE, which torch._dynamo reads",
        ),
        (
            {"s.py": "import sympy\nprint('@', sympy.mine)", "sympy.py": "mine = 1"},
            "sympy.py shadows the preloaded sympy",
        ),
        pytest.param(
            {
                "s.py": "import sys\nsys.path.insert(0, 'lib')\nimport sympy\nprint('@', sympy.mine)",
                "lib/sympy.py": "mine = 1",
            },
            "sympy.py shadows the preloaded sympy",
            marks=pytest.mark.campaign,
        ),
    ],
    ids=[
        "before imports",
        "after them",
        "in a module",
        "by a computed name",
        "in a function",
        "TMPDIR",
        "before a lazy import",
        "shadow",
        "vendored",
    ],
)
def test_what_a_script_does_before_its_imports_has_its_effect(make_job, files, says):
    ours, outcome = assert_same(make_job, "s.py", files=files)
    assert outcome.exit_codes == [0] and outcome.said[0]
    lines = ours.job.nodes[0].lines("cold")
    assert len(lines) == 1 and says in lines[0] if says else not lines


def write(folder, **modules):
    folder.mkdir(exist_ok=True)
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))


@pytest.mark.slow
def test_the_zygote_learns_only_what_a_fork_can_use_and_edits_are_seen(job):
    installed, script = job.folder / "site-packages", job.folder / "train.py"
    loaded_in = "import os; pid = os.getpid()\n"
    write(
        installed,
        heavy=f"{loaded_in}import __main__ as main\n"
        "print('heavy says hello'); os.environ['SET_BY_HEAVY'] = 'yes'; home = os.getenv('ITS_HOME')",
        ranked=loaded_in + "rank = os.environ.get('RANK')",
        copier=loaded_in + "rank = dict(os.environ).get('RANK')",
        tuned=loaded_in + "level = os.getenv('LEVEL')",
        threaded=loaded_in + "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        seeder=loaded_in + "import random; random.seed(0)",
        parser=loaded_in + "import argparse; argparse.ArgumentParser().parse_known_args()",
        logger=loaded_in + "import logging; logging.basicConfig()",
        doubler=loaded_in + "import torch; torch.set_default_dtype(torch.float64)",
        reader=loaded_in + "open('own.py').close()",
        scratcher=loaded_in + "import tempfile; tempfile.mkdtemp()",
        writer=loaded_in + "with open('journal', 'a') as file: file.write('x')",
        unused="open('imported', 'w')",
    )
    write(job.folder, own="edition = 1")
    script.write_text(
        textwrap.dedent("""
        import importlib.util, os
        os.environ["ITS_HOME"] = "/there"
        import heavy, ranked, copier, threaded, seeder, parser, logger, doubler, reader, scratcher, writer, own
        assert heavy.main.heavy is heavy
        os.environ[str.upper("level")] = "high"
        import tuned
        from probe import point
        importlib.util.find_spec("unused")
        modules = (heavy, ranked, copier, tuned, threaded, seeder)
        preloaded = [module.__name__ for module in modules if module.pid != os.getpid()]
        read = [heavy.home, os.environ["SET_BY_HEAVY"], ranked.rank, copier.rank, tuned.level]
        point("loaded", preloaded=preloaded, read=read, editions=[own.edition, 1])
        """)
    )
    holds = [job.points.hold("loaded", epoch=epoch) for epoch in (1, 2)]
    job.configure(script, max_restarts=2)
    node = job.start("a", PYTHONPATH=f"{installed}:{SCRIPTS}")
    node.says("warm, now with heavy")
    write(job.folder, own="edition = 22")
    script.write_text(script.read_text().replace("own.edition, 1", "own.edition, 2"))
    job.kill_worker(holds[0])
    holds[1].reached()
    (installed / "heavy.py").write_text((installed / "heavy.py").read_text() + " # upgraded")
    job.kill_worker(holds[1])

    assert node.exit_code() == 0
    points = job.points.seen("loaded")
    assert [point.preloaded for point in points] == [[], ["heavy"], []]
    assert [point.editions for point in points] == [[1, 1], [22, 2], [22, 2]]
    assert [point.read for point in points] == [["/there", "yes", "0", "0", "high"]] * 3
    assert node.log.count("heavy says hello") == 3 and not (job.folder / "imported").exists()
    assert node.lines("start cold: heavy has changed on disk")
    refusals = dict(re.findall(r": (\w+) is not preloaded, so each restart imports it: it (.*) as it loads", node.log))
    assert refusals.pop("copier").startswith("reads ")
    assert refusals.pop("scratcher").startswith("makes ") and (job.folder / "journal").read_text() == "xxx"
    assert refusals == {
        "parser": "reads sys.argv",
        "logger": "sets up the root logger",
        "doubler": "changes torch's defaults",
        "reader": f"reads {job.folder}/own.py",
        "writer": f"writes {job.folder}/journal",
        "ranked": "reads RANK",
        "tuned": "reads LEVEL",
        "threaded": "starts a thread",
        "seeder": "seeds or draws random numbers",
    }


@pytest.mark.slow
def test_torch_is_learnt_though_it_loads_our_plugin_from_an_editable_install(job):
    write(job.folder / "site-packages", last="")
    write(
        job.folder,
        train="""
        import sys, torch
        preloaded = "torch.distributed.checkpoint" in sys.modules
        import torch.distributed.checkpoint, last
        from probe import point
        point("loaded", preloaded=preloaded)
        """,
    )
    hold = job.points.hold("loaded", epoch=1)
    job.configure(job.folder / "train.py", max_restarts=1)
    node = job.start("a", PYTHONPATH=f"{job.folder / 'site-packages'}:{SCRIPTS}")
    node.says("warm, now with last")
    job.kill_worker(hold)

    assert node.exit_code() == 0 and not node.lines("is not preloaded")
    assert [point.preloaded for point in job.points.seen("loaded")] == [False, True]


@pytest.mark.campaign
def test_a_transformers_job_restarts_warm_on_a_spare(job):
    script = job.folder / "train.py"
    script.write_text(
        textwrap.dedent("""
        import sys, torch
        preloaded = {"transformers.trainer", "transformers.models.gpt2.modeling_gpt2"} <= sys.modules.keys()
        from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments
        from probe import point
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=12, vocab_size=9, n_positions=8))
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
        arguments = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
        point("trained", preloaded=preloaded, loss=Trainer(model, arguments, train_dataset=data).train().training_loss)
        """)
    )
    hold = job.points.hold("trained", epoch=1)
    job.configure(script, rdzv_conf="is_host=0")
    env = {"PYTHONPATH": str(SCRIPTS), "HF_HUB_OFFLINE": "1"}
    spare, member = job.start("s", "--node-rank=9", "--rdzv-conf=is_host=1", **env), job.start("m", **env)
    hold.reached()
    eventually(lambda: any("transformers" in line for line in spare.lines("warm, now with")), "the spare to learn", 120)
    member.kill()

    assert spare.exit_code() == 0
    first, second = job.points.seen("trained")
    assert (first.preloaded, second.preloaded, second.node, second.loss) == (False, True, "s", first.loss)

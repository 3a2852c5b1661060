"""examples/finetune.py: its held-out loss falls, faults change none of its bits, and bad text is refused."""

import json
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.machine import ROOT, tool
from tests.jobs.test_install import install, run

EXAMPLE = ROOT / "examples" / "finetune.py"
TINY = "--cpu", "--context=32", "--lr=0.01"


@pytest.fixture(scope="module")
def finetune():
    from examples import finetune  # here, since every test process would pay for transformers at collection

    return finetune


@pytest.fixture
def tiny_model(tmp_path):
    """A GPT-2 with random weights, whose tokens are bytes."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    sizes = {"vocab_size": len(vocabulary), "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(tmp_path / "tiny")
    GPT2Tokenizer(vocab=vocabulary, merges=[], model_max_length=64).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def held_out_losses(log):
    """Before and after, for each run in the log."""
    return [tuple(map(float, pair)) for pair in re.findall(r"held-out loss: ([\d.]+) before, ([\d.]+) after", log)]


def drill(job, phalanx, example, *arguments, flags=(), timeout):
    """Lose a worker and a node, and return the held-out losses, which both runs must have printed alike."""
    logs = job.folder / "logs"
    faults = ["--fault=kill-worker", "--fault=kill-node", f"--log-dir={logs}", f"--timeout={timeout}", "--json"]
    node = job.launch("drill", [phalanx, "drill", *faults, *flags, example, *arguments])
    assert node.exit_code(2 * timeout) == 0
    report = json.loads(node.log[re.search(r"^\{", node.log, re.MULTILINE).start() :])
    assert report["verdict"] == "identical"
    assert [each["fault"] for each in report["recoveries"]] == ["kill-worker", "kill-node"]
    assert all(each["resumed_from"] > 0 for each in report["recoveries"])
    clean, faulty = held_out_losses("".join(path.read_text() for path in logs.rglob("*.log")))
    assert clean == faulty
    return clean


@pytest.mark.slow
def test_a_tiny_model_learns_the_users_text_and_is_saved(job, tiny_model, tmp_path):
    (tmp_path / "book.txt").write_text("It was the best of times, it was the worst of times. " * 10)
    arguments = f"--model={tiny_model}", f"--text={tmp_path / 'book.txt'}", "--tokens=all", *TINY
    job.configure(EXAMPLE, *arguments, snapshot_every=5, no_warm_start=True)
    node = job.start("a")
    assert node.exit_code(200) == 0
    assert "of the text's 530 tokens, 448 are trained on and 64 held out" in node.log
    ((before, after),) = held_out_losses(node.log)
    assert after < before - 0.2
    start, end = (load_file(folder / "model.safetensors") for folder in (tiny_model, job.folder / "tuned"))
    assert not any(torch.equal(start[name], end[name]) for name in start)


@pytest.mark.campaign
@pytest.mark.timeout(900)
def test_a_tiny_model_learns_through_the_loss_of_a_worker_and_a_node(job, tiny_model):
    arguments = f"--model={tiny_model}", "--tokens=768", *TINY
    flags = "--nnodes=3", "--nproc-per-node=1", "--snapshot-every=1"
    before, after = drill(job, tool("phalanx"), EXAMPLE, *arguments, flags=flags, timeout=400)
    assert after < before - 0.2


@pytest.mark.campaign
@pytest.mark.timeout(2400)
def test_from_a_wheel_distilgpt2_learns_through_the_loss_of_a_worker_and_a_node(job, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    commands = install(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    example = shutil.copy(EXAMPLE, job.folder)
    shutil.rmtree(source)

    job.env["PYTHONPATH"] = None
    before, after = drill(job, commands / "phalanx", example, flags=["--snapshot-every=3"], timeout=1000)
    assert after < before - 0.1
    assert (job.folder / "tuned" / "model.safetensors").exists()


def test_a_byte_order_mark_and_crlf_read_as_clean_text(finetune, tmp_path):
    text = "Ein Café.\n\nZwei Cafés.\n"
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert finetune.read_text(tmp_path / "windows.txt") == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*book.txt: No such file"),
        (b"", "book.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "book.txt is empty"),
        ("Café au lait".encode("latin-1"), r"book.txt is not UTF-8 text \(see byte 3\)"),
        ("Tea".encode("utf-16"), "book.txt is not UTF-8 text"),
        ("Tea".encode("utf-16-le"), "book.txt is not UTF-8 text"),
    ],
)
def test_a_file_that_is_not_text_is_refused(finetune, tmp_path, content, message):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.read_text(tmp_path / "book.txt")


def test_the_shortest_text_holds_out_its_last_sample_and_a_shorter_is_refused(finetune):
    train, held_out = finetune.split(list(range(32)), context=4)
    assert (train.flatten().tolist(), held_out.tolist()) == (list(range(28)), [[28, 29, 30, 31]])
    with pytest.raises(SystemExit, match="31 tokens, and --context 4 needs 32"):
        finetune.split(list(range(31)), context=4)

"""How the files of a drill's runs are compared. Each run here is a function that writes some."""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from phalanx_launcher.cli.drill import files
from phalanx_launcher.cli.drill.report import FileDifference
from tests.harness.releases import RELEASE


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def perform(written, foreign=None, ignored=()):
        """Each is a dict of values by path; `foreign` is another program's."""
        folder = tmp_path / "drill" / str(time.monotonic_ns())
        folder.mkdir(parents=True)
        (folder / "0.written").write_bytes(b"".join(os.fsencode(Path(name).absolute()) + b"\0" for name in written))
        began = time.time() - 0.02 if foreign else time.time() + 60
        for name, value in (written | (foreign or {})).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            torch.save(value, name) if name.endswith((".pt", ".pth")) else Path(name).write_text(json.dumps(value))
        return files.scan(folder, began, (), ignored)

    return perform


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def checkpoint(weight, **others):
    return {"w": weight, "args": argparse.Namespace(lr=1), "best": np.float64(0.5), "order": np.arange(3)} | others


@pytest.mark.parametrize(
    ("write", "entry"),
    [
        (lambda weight, path: torch.save(checkpoint(weight), path), "w"),
        (lambda weight, path: torch.save({"a": [weight]}, path, _use_new_zipfile_serialization=False), "a/0"),
        (lambda weight, path: torch.save(checkpoint(weight, trap=Trap()), path), "tensors"),
        (lambda weight, path: save_file({"a": torch.ones(1), "w": weight, "z": torch.ones(1)}, path), "w"),
        (lambda weight, path: np.save(path, weight.numpy()), "array"),
        (lambda weight, path: np.savez_compressed(path, a=np.ones(1), w=weight.numpy()), "w"),
        (lambda weight, path: Path(path).write_text(json.dumps({"w": weight.tolist()})), "w/1"),
    ],
    ids=["torch", "old torch", "objects", "safetensors", "npy", "npz", "json"],
)
def test_one_bit_of_one_entry_is_found_and_no_code_in_a_file_is_run(write, entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = []
    for index, zero in enumerate((0.0, 0.0, -0.0)):
        write(torch.tensor([1.0, zero]), f"file{index}")
        (path,) = tmp_path.glob(f"file{index}*")
        found.append(files.digests_of(str(path)))
    if entry == "a/0" and RELEASE >= (2, 16):  # which loads that format only by running what is in it
        assert found == [None] * 3
        return
    assert found[0] == found[1] and [key for key in found[0] if found[0][key] != found[2][key]] == [entry]
    assert not (tmp_path / "sprung").exists()
    path.write_bytes(path.read_bytes()[:12])
    assert files.digests_of(str(path)) != found[2]


def test_a_plain_value_is_named_with_both_runs_values_and_so_is_a_file_that_one_run_wrote(run, tmp_path):
    far = str(tmp_path / "far" / "best.pt")
    clean = run({far: {"w": torch.ones(1), "best": np.float32(1), "count": 4}, "epoch3.pt": 1, "score.txt": 0.5})
    faulted = run({far: {"w": torch.zeros(1), "best": np.float32(1), "count": 2}, "extra.pt": 1, "score.txt": 0.25})
    assert files.compare(clean, faulted).differences == [
        FileDifference(far, "count", "4", "2", 2),
        FileDifference("epoch3.pt", None, "written", "nothing", 0),
        FileDifference("extra.pt", None, "nothing", "written", 0),
        FileDifference("score.txt", "value", "0.5", "0.25", 1),
    ]


def test_logs_times_and_trainers_records_raise_no_alarm(run):
    def written(n):
        names = ["train.log", "metrics.jsonl", "log.json", f"runs/events.out.tfevents.{n}", "__pycache__/a.pyc"]
        names += ["c/trainer_state.json", "c/training_args.bin", "c/rng_state_0.pth", "time.txt", "mine/skip.pt"]
        result = {"loss": 1, "train_runtime": n, "samples_per_second": n, "modules": ["q", "v"][::n], "own": n}
        return dict.fromkeys(names, n) | {"results.json": result, f"2026-01-0{n + 2}_10-11-12/model.pt": torch.ones(1)}

    comparison = files.compare(*(run(written(n), ignored=["mine", "*.json/own"]) for n in (1, -1)))
    assert not comparison.differences and comparison.compared == ["2026-01-03_10-11-12/model.pt", "results.json"]
    assert "train.log" in comparison.unread


def test_what_differs_between_two_clean_runs_is_not_blamed_on_the_faults(run):
    runs = [run({"r.json": {"took": n, "count": count}, f"{'abc'[n]}.pt": 1}) for n, count in enumerate((4, 2, 4))]
    comparison = files.compare(*runs)
    assert comparison.differences == [FileDifference("r.json", "count", "4", "2", 1)]
    assert comparison.varying == ["a.pt", "b.pt"]


def test_a_file_that_no_worker_was_seen_to_write_counts_only_if_it_keeps_step_with_the_runs(run):
    runs = [run({}, {"theirs.pt": n, f"theirs{n}.pt": 0, "by_a_child.pt": n % 2}) for n in range(3)]
    assert files.compare(*runs) == files.FileComparison([FileDifference("by_a_child.pt", "value", "0", "1", 1)])

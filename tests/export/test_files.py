"""The files of an export: their sizes, the memory that they take, and what becomes of those that were there."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from phalanx_train.checkpoint.export import pretrained
from phalanx_train.errors import PhalanxError, UsageError
from tests.export.saved import assert_same, captured, export, names, save
from tests.harness.machine import TIMEOUT

SIZES = {"one": "5GB", "two": "0.8KB", "four": "400"}  # of each file, for so many

# Prints by how many MiB each export has raised the peak of this process's resident memory so far.
MEASURE = """
import contextlib, io, re, sys, safetensors.torch, torch.distributed.checkpoint
from phalanx_launcher.cli.main import run_operator
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
small, large, out = sys.argv[1:]
for kind in ("safetensors", "dcp"):
    run_operator(["export", small, out + "/small", "--format", kind])
before = peak()
for kind, size in (("safetensors", "64MiB"), ("dcp", "64MiB"), ("safetensors", "1GB")):
    run_operator(["export", large, out + "/large", "--format", kind, "--max-file-size", size, "--force"])
    print(peak() - before)
"""


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(4)))


@pytest.fixture
def old(tmp_path):
    return save(tmp_path / "old", captured(model=model(0)))


@pytest.fixture
def new(tmp_path):
    return save(tmp_path / "new", captured(model=model(1)))


def contents(folder):
    return {name: (folder / name).is_file() and (folder / name).read_bytes() for name in names(folder)}


def loaded(folder):
    """The weights, found in the order in which `from_pretrained` looks; None if it would find none."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    if (index := folder / "model.safetensors.index.json").exists():
        return {key: load_file(folder / name)[key] for key, name in json.loads(index.read_text())["weight_map"].items()}
    return None


def test_a_folder_has_numbered_files_above_the_limit_and_a_named_file_is_never_split(old, tmp_path):
    report = export(old, out := tmp_path / "out", "--max-file-size=800")
    assert names(out) == [*(f"model-0000{n}-of-00002.safetensors" for n in (1, 2)), "model.safetensors.index.json"]
    assert json.loads(Path(report["file"]).read_text())["metadata"] == {"total_size": 1600}
    assert_same(loaded(out), model(0).state_dict())
    (plain := tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in out.iterdir()} == {plain.stat().st_mode}

    export(old, tmp_path / "single" / "w.safetensors", "--max-file-size=500")
    assert names(tmp_path / "single") == ["w.safetensors"]
    assert_same(load_file(tmp_path / "single" / "w.safetensors"), model(0).state_dict())


@pytest.mark.slow
def test_an_export_takes_the_memory_of_one_file(old, tmp_path):
    large = save(tmp_path / "cold", {"model": {str(n): torch.ones(1).expand(1 << 20) for n in range(64)}})  # 256 MiB
    command = [sys.executable, "-c", MEASURE, old, large, tmp_path]
    # Otherwise glibc moves such tensors to its heap, of which it keeps up to 30 MiB more by chance.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 17)}
    in_files, as_dcp, in_one = map(int, subprocess.check_output(command, env=env, timeout=TIMEOUT).split())
    assert in_files <= 80 and as_dcp <= 80 and in_one >= 240


@pytest.mark.parametrize(("before", "after"), list(itertools.product(SIZES, repeat=2)))
def test_force_leaves_none_of_the_older_export_and_all_other_files(old, new, tmp_path, before, after):
    export(new, fresh := tmp_path / "fresh", "--max-file-size", SIZES[after])
    export(old, out := tmp_path / "out", "--max-file-size", SIZES[before])
    for folder, name in itertools.product((out, fresh), ("tokenizer.json", "config.json", "model-ema.safetensors")):
        (folder / name).write_text("the user's")
    untouched = contents(out)
    with pytest.raises(UsageError, match="is there already; --force replaces it"):
        export(new, out, "--max-file-size", SIZES[after])
    assert contents(out) == untouched
    export(new, out, "--max-file-size", SIZES[after], "--force")
    assert contents(out) == contents(fresh)


def test_force_leaves_none_of_an_older_dcp_export(old, new, tmp_path):
    export(old, out := tmp_path / "out", "--format=dcp", "--max-file-size=400")
    with pytest.raises(UsageError, match=r"\.metadata is there already"):
        export(new, out, "--format=dcp")
    export(new, out, "--format=dcp", "--force")
    assert names(out) == [".metadata", "__0_0.distcp"]


@pytest.mark.parametrize(("before", "after"), [("one", "two"), ("two", "two"), ("four", "one")])
def test_an_export_that_is_killed_at_any_rename_leaves_no_mixture_and_loses_nothing(old, new, tmp_path, before, after):
    export(old, out := tmp_path / "out", "--max-file-size", SIZES[before])
    originals, rename, left = contents(out), Path.rename, []

    def rename_and_copy(path, target):
        left.append(shutil.copytree(out, tmp_path / f"killed{len(left)}"))
        return rename(path, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        export(new, out, "--max-file-size", SIZES[after], "--force")
    assert len(left) == len(originals) + len(names(out))
    assert_same(loaded(left[0]), model(0).state_dict())
    assert [loaded(folder) for folder in left[1:]] == [None] * (len(left) - 1)
    for folder in left:
        assert set(originals.values()) <= set(contents(folder).values())
        with pytest.raises(UsageError, match=r"is there already|was killed, and the files .* are in"):
            export(new, folder)
        export(new, folder, "--max-file-size", SIZES[after], "--force")
        assert contents(folder) == contents(out)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), PermissionError(errno.EPERM, "not permitted")], ids=repr)
@pytest.mark.parametrize("moment", range(6))
def test_an_export_that_fails_at_any_rename_puts_the_old_files_back(old, new, tmp_path, monkeypatch, moment, error):
    export(old, out := tmp_path / "out", "--max-file-size=800")
    originals, rename, calls = contents(out), Path.rename, itertools.count()

    def failing(path, target):
        if next(calls) != moment:
            return rename(path, target)
        if isinstance(error, KeyboardInterrupt):
            rename(path, target)
        raise error

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises((KeyboardInterrupt, PhalanxError)):
        export(new, out, "--max-file-size=800", "--force")
    assert contents(out) == originals


@pytest.mark.parametrize("target", ["", "model.safetensors"])
def test_sigterm_while_it_writes_leaves_the_folder_as_it_was(old, new, tmp_path, monkeypatch, target):
    export(old, out := tmp_path / "out")
    originals, save_file = contents(out), pretrained.save_file

    def save_and_stop(*arguments):
        save_file(*arguments)
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(pretrained, "save_file", save_and_stop)
    with pytest.raises(PhalanxError, match="stopped by SIGTERM"):
        export(new, out / target, "--force")
    assert contents(out) == originals and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("kind", ["safetensors", "dcp"])
def test_a_write_that_fails_is_one_line_and_leaves_the_folder_as_it_was(old, tmp_path, kind):
    export(old, out := tmp_path / "out", "--format", kind)
    originals, large = contents(out), save(tmp_path / "large", captured(model=nn.Linear(1000, 1000)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, limits[1]))
    try:
        with pytest.raises(PhalanxError, match=r"cannot export .*File too large"):
            export(large, out, "--format", kind, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == originals


def test_a_second_export_to_a_folder_is_refused_while_the_first_writes(old, tmp_path):
    (out := tmp_path / "out").mkdir()
    descriptor = os.open(out, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with pytest.raises(UsageError, match="another export is writing"):
            export(old, out, "--force")
    finally:
        os.close(descriptor)
    assert not names(out)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["w.safetensors", "--format=dcp"], "writes a folder"),
        (["notes.txt"], "is a file"),
        ([".", "--force"], r"model\.safetensors is a folder"),
        (["adapter", "--force"], "would mix a whole model and an adapter"),
        *((["out", f"--max-file-size={size}"], "is not a size") for size in ("0", "5G", "-1", "GB", "1e9")),
    ],
)
def test_a_target_or_a_size_that_cannot_work_is_refused(old, tmp_path, monkeypatch, arguments, says):
    for name in ("notes.txt", "model.safetensors/notes.txt", "adapter/adapter_config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("the user's")
    monkeypatch.chdir(tmp_path)
    originals = contents(tmp_path)
    with pytest.raises(UsageError, match=says):
        export(old, *arguments)
    assert contents(tmp_path) == originals

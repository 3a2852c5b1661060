"""The cold format: what a crash, damage or a stranger's file can do to it."""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx_launcher.cli.main import run_operator
from phalanx_train.checkpoint.cold.backend import Folder, open_backend
from phalanx_train.checkpoint.cold.launch import step_of
from phalanx_train.checkpoint.cold.store import ColdStore, DamagedError
from phalanx_train.checkpoint.export import shards as export_shards
from phalanx_train.errors import PhalanxError, UsageError
from tests.cold.writer import content, newest, save
from tests.harness.machine import ROOT, TIMEOUT

VERSION_1 = Path(__file__).parent / "version-1"

# Forks a writer for each call into C that writing makes, kills it there, and keeps what it left.
KILLER = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from phalanx_train.checkpoint.cold.backend import Folder
from phalanx_train.checkpoint.cold.store import ColdStore
from tests.cold.writer import save
root = Path(sys.argv[1])
for moment in itertools.count():
    shutil.copytree(root / "before", root / str(moment))
    if os.fork() == 0:
        calls = itertools.count()
        def die(frame, event, function):
            changes = ("open", "mkdir", "write", "flush", "fsync", "replace", "link", "unlink", "rmdir")
            if event == "c_return" and function.__name__ in changes and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        cold_store = ColdStore(Folder(root / str(moment)))
        cold_store.launch = cold_store.registry.last_launch()
        sys.setprofile(die)
        save(cold_store, 3)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.fixture
def cold_store(tmp_path):
    cold_store = ColdStore(Folder(tmp_path / "before"))
    for step in (1, 2):
        save(cold_store, step)
    return cold_store


def manifest_of(cold_store):
    return cold_store.backend.root / cold_store.folders()[0] / "manifest.json"


def test_a_kill_at_any_moment_of_a_write_leaves_a_good_checkpoint(cold_store, tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, tmp_path], cwd=ROOT, check=True, timeout=TIMEOUT)
    steps = [newest(ColdStore(Folder(tmp_path / str(moment)))) for moment in range(len(list(tmp_path.iterdir())) - 1)]
    assert len(steps) > 40 and [step for step, _ in itertools.groupby(steps)] == [2, 3]


@pytest.mark.slow
def test_a_bucket_keeps_two_checkpoints_and_one_manifest_wins(s3):
    cold_store = ColdStore(open_backend(s3.url))
    folders = [save(cold_store, step) for step in (1, 2, 3)]
    assert newest(cold_store) == 3 and cold_store.folders() == folders[:0:-1]
    assert not cold_store.finish(folders[-1], 3, 3)
    save(cold_store, 4, size=40 << 20, ranks=1)  # in several parts
    assert cold_store.newest(print).shard(0).view == content(4, 0, 40 << 20)


def test_pruning_keeps_the_good_checkpoint_and_not_a_newer_damaged_one(cold_store):
    next(manifest_of(cold_store).parent.glob("rank-00001*")).write_bytes(b"cut")
    save(cold_store, 3)
    assert list(map(step_of, cold_store.folders())) == [3, 1]


def test_pruning_leaves_other_files_and_later_steps_alone(cold_store):
    for name in ("notes", "step-1", "step-000000000009-ffffffff"):
        (cold_store.backend.root / name).mkdir()
    save(cold_store, 3)
    left = sorted(path.name[:17] for path in cold_store.backend.root.iterdir())
    assert left == ["launches", "notes", "step-000000000002", "step-000000000003", "step-000000000009", "step-1"]


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda shard, _: shard.write_bytes(b"x" * 100), "has 100 bytes, not 5000"),
        (lambda shard, _: shard.unlink(), "is missing"),
        (lambda _, manifest: manifest.unlink(), "is half written"),
        (lambda _, manifest: manifest.write_text(manifest.read_text()[:50]), "not a Phalanx manifest"),
        (lambda _, manifest: manifest.write_text('{"weight_map": {}}'), "not a Phalanx manifest"),
        (lambda shard, m: m.write_text(m.read_text().replace(shard.stem[-16:], "../../../secrets")), "xxh3"),
    ],
    ids=["truncated", "missing", "no manifest", "cut manifest", "foreign", "pointing outside"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(cold_store, damage, says):
    manifest, warnings = manifest_of(cold_store), []
    damage(next(manifest.parent.glob("rank-00001*")), manifest)
    assert newest(cold_store, warnings) == 1
    assert len(warnings) == 1 and says in warnings[0] and str(manifest.parent) in warnings[0]


def test_saved_work_is_never_dropped_in_silence(cold_store):
    with pytest.raises(DamagedError, match="no cold checkpoint can be loaded"):
        cold_store.newest(print, spoilt=cold_store.folders())
    manifest_of(cold_store).write_text('{"phalanx_format": 2}')
    with pytest.raises(PhalanxError, match="has format 2, and this Phalanx reads up to 1"):
        cold_store.newest(print)


def test_any_manifest_gives_a_true_checkpoint_or_a_clear_error(cold_store):
    manifest = manifest_of(cold_store)
    text = manifest.read_bytes()

    @given(st.integers(0, len(text)), st.integers(0, 4), st.binary(max_size=4))
    def check(at, cut, junk):
        manifest.write_bytes(text[:at] + junk + text[at + cut :])
        with contextlib.suppress(PhalanxError):
            assert newest(cold_store) in (1, 2)

    check()


@pytest.mark.parametrize("location", ["", "ftp://host/x", "s3://", "s3://key:secret@bucket/x"])
def test_a_location_that_cannot_work_is_refused_without_its_secrets(location):
    with pytest.raises(UsageError) as refusal:
        open_backend(location)
    assert "secret" not in str(refusal.value)


def test_a_checkpoint_of_version_1_exports(tmp_path, capsys):
    kept = shutil.copytree(next(VERSION_1.iterdir()), tmp_path / "best")
    assert run_operator(["export", str(kept), str(tmp_path / "w.safetensors"), "--module=sharded", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 2
    weights = safetensors.torch.load_file(tmp_path / "w.safetensors")
    assert torch.equal(weights["weight"], torch.arange(15.0).view(5, 3) - 1.25)


def test_export_checks_each_shard_of_a_stage_once(tmp_path, monkeypatch):
    ranks, check = [], export_shards._CheckedFile
    monkeypatch.setattr(export_shards, "_CheckedFile", lambda cold, rank: ranks.append(rank) or check(cold, rank))
    kept = ROOT / "tests/cold/version-1"
    assert run_operator(["export", str(kept), str(tmp_path / "w.safetensors"), "--module=sharded"]) == 0
    assert ranks == [0, 1]


def test_export_names_a_corrupt_shard_and_writes_nothing(tmp_path):
    (shard,) = Path(shutil.copytree(VERSION_1, tmp_path / "cold")).glob("*/rank-00001*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(PhalanxError, match=f"{shard} is corrupt"):
        run_operator(["export", str(shard.parent), str(tmp_path / "w.safetensors"), "--module=sharded"])
    assert [path.name for path in tmp_path.iterdir()] == ["cold"]

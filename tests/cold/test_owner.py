"""A cold folder belongs to one run: who may resume from it, and what each launch may delete."""

import concurrent.futures
import contextlib
import itertools
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from phalanx_launcher.config.options import parse_options
from phalanx_train.checkpoint.cold import registry
from phalanx_train.checkpoint.cold.backend import Folder, open_backend
from phalanx_train.checkpoint.cold.launch import Request, step_of
from phalanx_train.checkpoint.cold.registry import OwnerStatus
from phalanx_train.checkpoint.cold.store import ColdStore, DamagedError
from phalanx_train.checkpoint.cold.takeover import take
from phalanx_train.errors import PhalanxError, SupersededError, UsageError
from phalanx_train.util.command import describe, masked
from tests.cold.writer import SALT, command, end, newest, own, relaunch, save
from tests.harness.machine import ROOT, TIMEOUT

HERE = Path(__file__).parent

# Forks a launch for each call into C that changes the folder, kills it there, and keeps what it left.
KILLER = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from phalanx_train.checkpoint.cold.backend import Folder
from phalanx_train.checkpoint.cold.store import ColdStore
from tests.cold.writer import command, end, own, save
root, resume = Path(sys.argv[1]), eval(sys.argv[2])
command("train.py")
for moment in itertools.count():
    shutil.copytree(root / "before", root / str(moment))
    if os.fork() == 0:
        calls = itertools.count()
        def die(frame, event, function):
            changes = ("mkdir", "write", "flush", "fsync", "replace", "link", "unlink", "rmdir")
            if event == "c_return" and function.__name__ in changes and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(die)
        cold_store = own(ColdStore(Folder(root / str(moment))), resume=resume)
        save(cold_store, 5)
        save(cold_store, 6)
        end(cold_store)
        os._exit(0)
    if not os.WIFSIGNALED(status := os.wait()[1]):
        sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.fixture
def cold_store(tmp_path):
    """A live launch of `train.py`, with steps 3 and 4."""
    cold_store = own(ColdStore(Folder(tmp_path / "before")))
    for step in (3, 4):
        save(cold_store, step)
    return cold_store


def steps(cold_store):
    return sorted(map(step_of, cold_store.folders()))


def files(cold_store):
    return {path: path.read_bytes() for path in cold_store.backend.root.rglob("*") if path.is_file()}


def usurp(backend, **request):
    """Take the folder, as a launch does that has had no answer from the owner."""
    cold_store = ColdStore(backend)
    number = cold_store.registry.owner()[0] + 1
    cold_store.launch = take(cold_store, f"{number:016}", number, Request(**request), [command("train.py")], SALT)
    return cold_store


def as_release_0_2_left_it(cold_store):
    shutil.rmtree(cold_store.backend.root / "launches")


@contextlib.contextmanager
def answering(cold_store, status):
    done = threading.Event()

    def answer():
        while not done.wait(0.02):
            cold_store.registry.answer_pings(status())

    with concurrent.futures.ThreadPoolExecutor() as pool:
        task = pool.submit(answer)
        try:
            yield
        finally:
            done.set()
        task.result()


@pytest.mark.slow(but=["from a step"])
@pytest.mark.parametrize(
    ("resume", "old_release", "resumed", "left"),
    [(None, False, [4, 5, 6], [8, 9]), (3, False, [4, 3, 5, 6], [3, 4, 8, 9]), (None, True, [4, 5, 6], [3, 8, 9])],
    ids=["relaunch", "from a step", "from release 0.2"],
)
def test_a_kill_at_any_moment_of_a_takeover_a_write_or_a_prune_leaves_a_folder_that_resumes_at_once(
    cold_store, tmp_path, resume, old_release, resumed, left
):
    as_release_0_2_left_it(cold_store) if old_release else end(cold_store)
    subprocess.run([sys.executable, "-c", KILLER, tmp_path, repr(resume)], cwd=ROOT, check=True, timeout=3 * TIMEOUT)
    found = []
    for moment in range(len(list(tmp_path.iterdir())) - 1):
        after = ColdStore(Folder(tmp_path / str(moment)))
        assert not (owner := after.registry.owner()) or after.registry.status(owner[1].id) is OwnerStatus.GONE
        exported = newest(after)
        found.append(newest(own(after)))
        assert found[-1] == exported
        for step in (8, 9):
            save(after, step)
        assert steps(after) == ([8, 9] if resume and found[-1] == 4 else left)  # 4: killed before it went back
    assert len(found) > 60 and [step for step, _ in itertools.groupby(found)] == resumed


class Interrupted:
    """A backend that runs `interruption` just before one of the calls to it."""

    def __init__(self, backend, moment, interruption):
        self._backend, self._left, self._interruption = backend, moment, interruption

    def __getattr__(self, name):
        self._left -= 1
        if self._left == -1:
            self._interruption()
        return getattr(self._backend, name)


@pytest.mark.slow(but=["2"])
@pytest.mark.parametrize("keep", [1, 2])
def test_a_takeover_at_any_moment_of_the_old_owners_work_keeps_what_it_resumes_from_and_all_that_it_writes(
    tmp_path, keep
):
    for moment in itertools.count():
        backend, seen = Folder(tmp_path / str(moment)), {}
        first = own(ColdStore(backend), keep=keep)
        save(first, 4)

        def interruption(backend=backend, seen=seen):
            seen["new"] = usurp(backend, keep=2)
            seen["step"] = newest(seen["new"])
            seen["folder"] = save(seen["new"], seen["step"] + 1)

        old, saved = ColdStore(Interrupted(backend, moment, interruption)), 4
        old.launch = first.launch
        with contextlib.suppress(SupersededError):
            for step in (7, 10):
                save(old, step)
                saved = step
        if not seen:
            break
        assert seen["step"] >= saved and seen["step"] in steps(first)
        assert seen["new"].newest(print).folder == ColdStore(backend).newest(print).folder == seen["folder"]
    assert moment > 40


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_an_owner_that_was_superseded_can_neither_write_nor_prune(where, tmp_path, request):
    backend = open_backend(request.getfixturevalue("s3").url if where == "bucket" else str(tmp_path))
    old = own(ColdStore(backend))
    folder = save(old, 1)
    new = usurp(backend)
    for attempt in (lambda: save(old, 2), lambda: old.finish(folder, 1, 3), lambda: old.discard(folder)):
        with pytest.raises(SupersededError, match="has taken over"):
            attempt()
    assert steps(new) == [1] and newest(new) == 1
    for step in (2, 3):
        save(new, step)
    assert steps(relaunch(new)) == [2, 3]


def test_of_launches_that_race_for_a_folder_one_wins(tmp_path):
    start = threading.Barrier(8)

    def race(index):
        start.wait(TIMEOUT)
        with contextlib.suppress(UsageError):
            return take(ColdStore(Folder(tmp_path)), f"{index:016}", 1, Request(), [command("train.py")], SALT)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(race, range(8)))
    assert ColdStore(Folder(tmp_path)).registry.last_launch() == winner


@pytest.fixture
def elsewhere(monkeypatch):
    """From here on this process is on another machine, and cannot tell whether the owner's process lives."""
    return lambda: monkeypatch.setattr(registry, "_machine", lambda: "f" * 16)


def test_an_owner_that_answers_keeps_its_folder(cold_store, elsewhere):
    elsewhere()
    before = files(cold_store)
    with (
        answering(cold_store, lambda: OwnerStatus.RUNNING),
        pytest.raises(UsageError, match=r"in use by .*`train\.py`"),
    ):
        own(ColdStore(cold_store.backend), resume="latest")
    assert {path: data for path, data in files(cold_store).items() if "pings" not in path.parts} == before


def test_a_silent_owner_keeps_its_folder_only_if_its_process_is_seen_to_run(cold_store, elsewhere):
    with pytest.raises(UsageError, match="in use by"):
        own(ColdStore(cold_store.backend), silence=0)
    elsewhere()
    assert newest(own(ColdStore(cold_store.backend), silence=0)) == 4


def test_a_launch_waits_for_the_last_checkpoint_of_a_job_that_is_ending(cold_store, caplog):
    caplog.set_level("INFO")

    def status():
        if "waiting for the job" in caplog.text and 5 not in steps(cold_store):
            save(cold_store, 5)
            end(cold_store)
        return OwnerStatus.ENDING

    with answering(cold_store, status):
        assert newest(own(ColdStore(cold_store.backend))) == 5


@pytest.mark.parametrize(
    ("recorded", "launched", "resumes"),
    [
        (["a.py 1"], ["a.py 1"], True),
        (["a.py 1"], ["./a.py 1"], True),
        (["a.py 1"], [f"{Path.cwd()}/a.py 1"], True),
        (["a.py 1", "a.py 2"], ["a.py 2", "a.py 1", "a.py 1"], True),
        (["a.py 1"], ["a.py 2"], False),
        (["a.py 1"], ["b.py 1"], False),
        (["a.py 1 2"], ["a.py 12"], False),
        (["a.py 1", "a.py 2"], ["a.py 1", "a.py 3"], False),
    ],
)
def test_only_the_same_command_resumes_unasked(tmp_path, recorded, launched, resumes):
    cold_store = own(ColdStore(Folder(tmp_path)), *recorded)
    save(cold_store, 1)
    end(cold_store)
    if not resumes:
        before = files(cold_store)
        with pytest.raises(UsageError, match=f"`{recorded[-1]}`.*`{launched[-1]}`.*--cold-resume latest"):
            relaunch(cold_store, *launched)
        assert files(cold_store) == before
        cold_store = relaunch(cold_store, *launched, resume="latest")
    assert newest(relaunch(cold_store, *launched)) == 1


def test_a_smaller_gang_does_not_forget_the_other_nodes_commands(cold_store):
    cold_store = relaunch(cold_store, "a.py 1", "a.py 2", resume="latest")
    assert newest(relaunch(relaunch(cold_store, "a.py 1"), "a.py 1", "a.py 2")) == 4


def test_a_folder_with_no_checkpoint_takes_any_command(tmp_path):
    assert relaunch(own(ColdStore(Folder(tmp_path)), "a.py --tpyo"), "a.py --typo").newest(print) is None


def test_after_a_resume_from_a_step_later_checkpoints_are_kept_and_named_but_not_used(cold_store):
    save(cold_store, 9)
    cold_store, warnings = relaunch(cold_store, resume=4), []
    assert newest(cold_store, warnings) == 4 and "kept but not used; --cold-resume 9" in warnings[0]
    cold_store = relaunch(cold_store)
    assert newest(cold_store) == 4
    save(cold_store, 5)
    assert newest(cold_store) == newest(ColdStore(cold_store.backend)) == 5
    cold_store = relaunch(cold_store, resume="latest")
    assert newest(cold_store) == 5
    ours = [save(cold_store, step) for step in (9, 10, 11)]
    assert steps(cold_store) == [4, 9, 10, 11] and ours[0] not in cold_store.folders()
    assert newest(relaunch(cold_store, resume=9)) == 9


def test_a_step_that_is_missing_or_corrupt_is_not_replaced_by_another(cold_store):
    with pytest.raises(UsageError, match=r"no good checkpoint of step 2 .* steps 4, 3"):
        relaunch(cold_store, resume=2)
    cold_store = relaunch(cold_store, resume=3)
    with pytest.raises(DamagedError, match="no cold checkpoint can be loaded"):
        cold_store.newest(print, spoilt=cold_store.launch.inherited)
    shutil.rmtree(cold_store.backend.root / cold_store.launch.inherited[0])
    with pytest.raises(DamagedError, match="has gone"):
        cold_store.newest(print)
    with pytest.raises(UsageError, match="--cold-resume STEP takes one of steps 4"):
        relaunch(cold_store)


@pytest.mark.parametrize(
    ("submission", "requeued", "step"), [("71", True, 5), ("71", False, 3), ("72", True, 3), ("", False, 3)]
)
def test_a_requeued_job_does_not_go_back_to_its_step_again(cold_store, submission, requeued, step):
    save(cold_store := relaunch(cold_store, resume=3, submission="71"), 5)
    assert newest(relaunch(cold_store, resume=3, submission=submission, requeued=requeued)) == step


def test_slurms_requeue_is_told_from_a_new_submission(monkeypatch, tmp_path):
    words = [f"--cold-dir={tmp_path}", "--cold-resume=3", "--cold-keep=5", __file__]
    monkeypatch.setenv("SLURM_JOB_ID", "71")
    assert parse_options(words).cold == Request(3, 5, "71", False)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert parse_options(words).cold == Request(3, 5, "71", True)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--cold-resume=latest", "--cold-resume needs --cold-dir"),
        ("--cold-keep=3", "--cold-keep needs --cold-dir"),
        ("--cold-dir=cold --cold-resume=last", "neither `latest` nor a step"),
        ("--cold-dir=cold --cold-resume=0", "neither `latest` nor a step"),
        ("--cold-dir=cold --cold-keep=0", "1 or more"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, says):
    with pytest.raises(UsageError, match=says):
        parse_options([*flags.split(), __file__])


@pytest.mark.parametrize("keep", [1, 4])
def test_a_run_keeps_as_many_checkpoints_as_it_was_last_told_to(cold_store, keep):
    cold_store = relaunch(relaunch(cold_store, keep=keep))
    for step in range(5, 10):
        save(cold_store, step)
    assert steps(cold_store) == list(range(10 - keep, 10))
    cold_store.prune(10)  # to make room on a full disk
    assert newest(cold_store) == 9


def test_a_checkpoint_that_was_copied_in_is_never_deleted_and_is_used_only_if_asked_for(cold_store, tmp_path):
    other = ColdStore(Folder(tmp_path / "other"))
    for folder in (save(other, 1), save(other, 6)):
        shutil.copytree(other.backend.root / folder, cold_store.backend.root / folder)
    cold_store = relaunch(cold_store)
    assert newest(cold_store) == 4
    for step in (7, 8):
        save(cold_store, step)
    assert steps(cold_store) == [1, 6, 7, 8] and newest(relaunch(cold_store, resume=6)) == 6


def test_a_folder_of_release_0_2_resumes_under_any_command_and_falls_back_as_before(cold_store):
    as_release_0_2_left_it(cold_store)
    cold_store = own(ColdStore(cold_store.backend), "other.py")
    assert newest(cold_store) == 4 and cold_store.newest(print, spoilt=cold_store.folders()[:1]).manifest.step == 3


def test_a_job_goes_on_saving_to_a_folder_that_was_emptied_and_still_owns_it(cold_store):
    shutil.rmtree(cold_store.backend.root)
    save(cold_store, 5)
    with pytest.raises(UsageError, match="belongs to the run"):
        relaunch(cold_store, "other.py")
    assert newest(relaunch(cold_store)) == 5


@pytest.mark.parametrize(
    ("text", "says"),
    [(b"", "is damaged"), (b'{"phalanx_format": 1}', "is damaged"), (b'{"phalanx_format": 2}', "upgrade it")],
)
@pytest.mark.parametrize("file", ["000001-claim.json", "000001-launch.json"])
def test_a_record_that_cannot_be_read_is_named(cold_store, file, text, says):
    (cold_store.backend.root / "launches" / file).write_bytes(text)
    with pytest.raises(PhalanxError, match=f"{file} .*{says}"):
        relaunch(cold_store)


def test_the_launch_records_of_format_1_open(tmp_path):
    """Steps 3 and 9 of `train.py --lr 0.1`; then, from step 3, step 5 of `train.py --lr 0.01 --token hunter2`."""
    cold_store = ColdStore(Folder(shutil.copytree(HERE / "launches-1", tmp_path / "cold")))
    with pytest.raises(UsageError, match=r"`train.py --lr 0.01 --token \*\*\*`.* in a part that is not shown"):
        own(cold_store, "train.py --lr 0.01 --token hunter3")
    assert own(cold_store, "train.py --lr 0.01 --token hunter2").newest(print).manifest.step == 5
    for step in (10, 11):
        save(cold_store, step)
    assert steps(cold_store) == [3, 9, 10, 11]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("--lr 0.1 --max-tokens 512 --tokenizer gpt2 data/train.jsonl", None),
        ("--use-auth-token --lr 0.1", None),
        ("--hub_token abc --steps 9", "--hub_token *** --steps 9"),
        ("--api-key=abc --db.password=a=b", "--api-key=*** --db.password=***"),
        ("logger.wandb_key=abc lr=1", "logger.wandb_key=*** lr=1"),
        ('{"lr":1,"clientSecret":"abc"}', '{"lr":1,"clientSecret":***'),
        ("https://me:p@ss@host/a https://host/b?X-Amz-Signature=abc&x=1", "https://***@host/a https://host/b?***"),
        ("hf_" + "aB3" * 11 + " 0123456789abcdef0123456789abcdef01234567", "hf_*** ***"),
        ("--login me/open-sesame /home/me", "--login me/*** /home/me"),
    ],
)
def test_secrets_are_masked(typed, shown):
    environment = {"MY_TOKEN": "open-sesame", "PWD": "/home/me", "SHORT_KEY": "me"}
    assert " ".join(masked(typed.split(), environment)) == (shown or typed)


def test_any_argument_can_be_recorded_and_is_shown_on_one_line():
    described = describe(["a\udcff.py", "two\nlines", "\udcff", "x y" * 9999], SALT)
    assert str(described).startswith(r"'a\udcff.py' 'two\nlines' '\udcff' 'x y") and len(str(described).encode()) < 5000

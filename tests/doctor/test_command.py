"""The command as a whole: its lines, its exit code, its flags, and what it keeps to itself."""

import re
import signal
import sys

import pytest

from phalanx_launcher.cli import main
from phalanx_launcher.cli.doctor.checks import NAMES
from phalanx_launcher.cli.doctor.command import endpoint_of
from phalanx_launcher.cli.doctor.redaction import known_secrets, redact
from phalanx_launcher.config.options import parse_options
from phalanx_train.errors import UsageError
from phalanx_train.store.endpoint import Endpoint
from tests.harness.machine import eventually

campaign = pytest.mark.campaign


@pytest.mark.slow
def test_a_sound_machine_without_a_gpu_passes_what_it_can_try_and_is_left_as_it_was(doctor, tmp_path):
    result = doctor.plain(PET_COLD_DIR=tmp_path / "cold/run", PET_NNODES="4")
    statuses = {name: status for status, name in reversed(re.findall(r"^(\w+) +(\w+) {2,}", result.printed, re.M))}
    assert statuses.pop("torch") in ("ok", "warning")  # it may be newer than any that was tested
    expected = dict.fromkeys(set(NAMES) - {"torch"}, "ok") | dict.fromkeys(("nvml", "cuda", "abort"), "skipped")
    assert (result.code, statuses) == (0, expected), result.printed
    assert result.printed.count("was not tried") == 3
    assert result.printed.endswith("0 failed, 3 skipped.\n")
    assert not list(doctor.home.iterdir())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "modules", "scratch"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os; print('bad instruction'); os.kill(os.getpid(), 4)", "(Illegal instruction), after `bad instr"),
        pytest.param("raise ModuleNotFoundError('No module named torch')", "No module named torch", marks=campaign),
        pytest.param("raise OSError('libcublas.so.12: no such file')", "libcublas.so.12", marks=campaign),
        pytest.param("import os; os._exit(0)", "exited with 0", marks=campaign),
        pytest.param("import threading; threading.Event().wait()", "no end within 10 s", marks=campaign),
    ],
)
def test_a_broken_torch_fails_its_line_and_the_checks_that_need_none_go_on(doctor, source, cause):
    doctor.plant("torch", f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{source}")
    result = doctor("torch,memory,job", *["--timeout=10"] * ("wait" in source))
    assert result.says("torch", "failed", "importing torch", cause)
    assert result.says("memory", "ok")
    assert result.says("job", "skipped", "needs a torch")


@campaign
def test_the_store_and_the_cold_folder_are_checked_without_torch(doctor, tmp_path):
    doctor.plant("torch", "raise ImportError")
    result = doctor.plain("--json", f"--cold-dir={tmp_path}")
    passed = [check["check"] for check in result.checks if check["status"] == "ok"]
    assert (result.code, passed) == (1, ["python", "secret", "store", "cold", "memory"])
    assert tuple(check["check"] for check in result.checks) == NAMES


@campaign
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_check_that_hangs_and_leaves_nothing(doctor, tmp_path, number):
    begun = tmp_path / "begun"
    doctor.plant(
        "torch", f"import signal; signal.signal(15, signal.SIG_IGN); open({str(begun)!r}, 'w'); signal.pause()"
    )
    process = doctor.start("--only=torch")
    eventually(begun.exists, "the import of torch")
    process.send_signal(number)
    assert doctor.finish(process).code == 1


def test_an_error_is_printed_on_one_line_without_the_secrets_that_it_repeats(doctor, tmp_path):
    (file := tmp_path / "password").write_text("hidden-in-a-file\n")
    (doctor.home / ".phalanx").mkdir()
    (doctor.home / ".phalanx/secret").write_text("hidden-at-home")
    env = {"AWS_SECRET_ACCESS_KEY": "hidden/key", "PHALANX_ETCD_PASSWORD": "hidden words"}
    said = "\x1b[2J\nhidden-in-a-file hidden-at-home hidden%2Fkey hidden words hidden-conf hidden/url http://a:hidden@b"
    doctor.plant("torch", f"raise ImportError({said!r})")
    flags = "--rdzv-endpoint=etcd://me:hidden/url@127.0.0.1:1", f"--rdzv-conf=password=hidden-conf,password_file={file}"
    result = doctor("torch,store", *flags, **env)
    assert result.says("torch", "failed", r"\x1b[2J *** *** *** *** *** *** http://***@b")
    assert result.says("store", "failed", "takes no user, and no password")
    assert "Traceback" in result["torch"]["output"]
    assert "hidden" not in result.printed


def test_masks_leave_paths_switches_and_other_words_alone(tmp_path):
    environment = {"PWD": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "PHALANX_ETCD_PASSWORD": "or"}
    secrets = set(known_secrets([], "", environment))
    assert redact(f"{tmp_path}: error 1, 'or'", secrets) == f"{tmp_path}: error 1, '***'"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only=gpu"], "'gpu' is not one of python"),
        (["--state-size=nan"], "not a number of GiB"),
        (["--timeout=0"], "seconds above 0"),
        (["--rdzv-backend=zookeeper"], "must be one of"),
        (["--rdzv-conf", "user=me,", "password=hidden"], "unrecognized arguments: password=***;"),
        (["--rdzv=etcd://me:hidden@host"], "etcd://***@host could match"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        main.run_operator(["doctor", *flags])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--master-port=1234",
        "--master-addr=::1 --master-port=1234",
        "--rdzv-backend=c10d",
        "--rdzv_endpoint=127.0.0.2 --master-port=1234",
        "--rdzv-backend=etcd-v2 --rdzv-endpoint=127.0.0.2",
        "--rdzv-backend=etcd",
        "--standalone --rdzv-endpoint=127.0.0.2",
    ],
)
def test_the_flags_name_the_store_that_they_name_to_the_launcher(flags):
    flags = [*flags.split(), "--rdzv-id=one"]
    launched = parse_options([*flags, "--log-dir=/dev/null", "--no-python", sys.executable]).settings.endpoint
    assert Endpoint.parse(endpoint_of(main._parser().parse_args(["doctor", *flags]))) == launched


@campaign
def test_a_check_that_cannot_start_in_time_is_skipped_and_any_long_timeout_works(doctor):
    assert doctor("memory", "--timeout=1e12").says("memory", "ok")
    doctor.plant("sitecustomize", "import signal, sys; sys.flags.safe_path and signal.pause()")  # in its children alone
    result = doctor.plain("--only=memory", "--timeout=0.1")
    assert result.printed.startswith("skipped  memory    starting the check: no end within 0.1 s")
    assert "Nothing was checked" in result.printed

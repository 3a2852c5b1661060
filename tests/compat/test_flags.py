"""The command line on a torch that is older or newer than the installed one."""

import argparse
import logging
import socket

import pytest
from torch.distributed.argparse_util import env
from torch.distributed.run import get_args_parser

from phalanx_launcher.config.options import parse_options
from phalanx_train.compat import torchrun
from phalanx_train.errors import UsageError


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    """Parsing makes a log folder, and may set OMP_NUM_THREADS."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def newer(monkeypatch):
    def parser():
        made = get_args_parser()
        made.add_argument("--warp-factor", "--warp_factor", action=env, type=int, default=1)
        made.add_argument("--engage", action="store_true")
        made.add_argument("--boast", action="version", version="torchrun")
        return made

    monkeypatch.setattr(torchrun, "get_args_parser", parser)


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("--warp-factor 1", "--warp-factor"),
        ("--warp_factor=9", "--warp-factor"),
        ("--warp-f 9 --nproc-per-node 2", "--warp-factor"),
        ("--engage", "--engage"),
        ("--boast", "--boast"),
    ],
)
def test_a_flag_that_a_newer_torchrun_adds_is_refused_by_name(newer, words, flag):
    with pytest.raises(UsageError, match=f"^{flag} is a flag of torchrun that phalanx-run does not have"):
        parse_options([*words.split(), __file__])


def test_such_a_flag_is_refused_as_a_variable_too_but_not_as_an_argument_of_the_script(newer, monkeypatch):
    assert parse_options([__file__, "--engage"]).command[-1] == "--engage"
    monkeypatch.setenv("PET_WARP_FACTOR", "9")
    with pytest.raises(UsageError, match=r"^PET_WARP_FACTOR, which stands for --warp-factor, is a flag"):
        parse_options([__file__])


def test_the_flags_that_the_launcher_carries_out_itself_work_on_every_torch(monkeypatch, caplog):
    flags = "--shutdown-timeout=7 --signals_to_handle=SIGUSR1 --event-log-handler=console --virtual-local-rank"
    config = parse_options([*flags.split(), "--log-line-prefix-template=$rank", __file__]).torchrun
    assert (config.shutdown_timeout, config.signals_to_handle, config.event_log_handler) == (7, "SIGUSR1", "console")
    assert (config.virtual_local_rank, config.log_line_prefix_template) == (True, "$rank")
    assert parse_options([__file__]).torchrun.shutdown_timeout == 30
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "9")
    assert parse_options([__file__]).torchrun.shutdown_timeout == 9
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "-9")
    with pytest.raises(UsageError, match="-9"):
        parse_options([__file__])


def test_a_flag_that_takes_a_newer_torch_says_so(monkeypatch):
    def parser():
        made = argparse.ArgumentParser()
        for action in get_args_parser()._actions:
            if action.dest not in ("help", "numa_binding"):
                made._add_action(action)
        return made

    monkeypatch.setattr(torchrun, "get_args_parser", parser)
    with pytest.raises(UsageError, match=r"^--numa-binding needs a newer torch than"):
        parse_options(["--numa-binding", "node", __file__])


def test_a_master_port_that_was_not_given_is_not_taken_from_torchruns_default(monkeypatch, caplog):
    def parser():
        made = get_args_parser()
        made.set_defaults(master_port=29500)  # as up to torch 2.11
        return made

    monkeypatch.setattr(torchrun, "get_args_parser", parser)
    monkeypatch.setattr(logging.getLogger("phalanx_launcher"), "propagate", True)
    assert parse_options([__file__]).settings.endpoint.members[0].port == 0
    parse_options(["--rdzv-backend=c10d", "--exit-barrier-timeout=5", __file__])
    assert [line.split()[0] for line in caplog.messages if "no effect" in line] == ["--exit-barrier-timeout"]


def test_a_teed_line_can_name_its_host(job):
    (job.folder / "says.py").write_text("print('hello')")
    job.configure(job.folder / "says.py", tee=1, log_line_prefix_template="${hostname}:${rank}:")
    node = job.start("a")
    assert node.exit_code() == 0 and f"{socket.gethostname()}:0:hello" in node.log

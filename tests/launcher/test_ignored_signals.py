"""A signal that the launcher inherits as ignored, as SIGHUP under nohup, stays ignored."""

import signal

import pytest

from tests.harness.job import SCRIPTS
from tests.harness.machine import tool
from tests.launcher.test_options import parse, scratch  # noqa: F401


@pytest.mark.parametrize(
    ("ignored", "flags", "env", "handled"),
    [
        ("SIGHUP", [], "", "SIGTERM SIGINT SIGQUIT"),
        ("SIGQUIT", [], "", "SIGTERM SIGINT SIGHUP"),
        ("SIGHUP", ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT"], "", "SIGTERM SIGINT SIGHUP SIGQUIT"),
        ("SIGHUP", [], "SIGHUP", "SIGHUP"),
    ],
)
def test_an_ignored_signal_is_handled_only_if_it_is_named(monkeypatch, ignored, flags, env, handled):
    monkeypatch.setattr(
        signal, "getsignal", lambda number: signal.SIG_IGN if number.name == ignored else signal.SIG_DFL
    )
    if env:
        monkeypatch.setenv("PET_SIGNALS_TO_HANDLE", env)
    assert [number.name for number in parse(*flags).signals] == handled.split()


@pytest.mark.slow
def test_a_job_under_nohup_outlives_a_sighup_to_each_of_its_processes(job):
    hold = job.points.hold("formed")
    node = job.launch("a", [tool("nohup"), tool("phalanx-run"), SCRIPTS / "plain.py"])
    hold.reached()
    for process in (node.agent, *node.agent.children(recursive=True)):
        process.send_signal(signal.SIGHUP)
    hold.release()
    assert node.exit_code() == 0
    assert [point.epoch for point in job.points.seen("finished")] == [1]

"""The user's own check."""

import asyncio
import secrets
import subprocess
import sys

import pytest

from phalanx_launcher.agent.health import command
from phalanx_launcher.agent.health.monitor import MAX_VERDICT, HealthMonitor
from phalanx_train.errors import UsageError
from tests.harness.machine import TIMEOUT, eventually, marked

# As in an agent, orphans become its children. It has one child of its own, whose exit code must keep.
SUBREAPER = """
import asyncio, subprocess, sys
from phalanx_launcher.agent.health.monitor import HealthMonitor
from phalanx_launcher.util.processes import adopt_orphans, descendants
adopt_orphans()
other = subprocess.Popen(["sh", "-c", "exit 7"])
print(asyncio.run(HealthMonitor(sys.argv[1], 10).check()), other.wait(), descendants())
"""


@pytest.fixture(autouse=True)
def started(monkeypatch, tmp_path):
    """Gives the names of the test's live processes. None may outlive it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_HEALTH", mark := secrets.token_hex(8))
    yield lambda: [process.name() for process in marked("TEST_HEALTH", mark)]
    eventually(lambda: not marked("TEST_HEALTH", mark), "the check's processes to end", timeout=10)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("echo fine; cat; wait", ""),
        ("echo first; echo ' fan 3 ' >&2; echo; exit 3", "the health check exited 3: fan 3"),
        ("false", "the health check exited 1"),
        ("kill -9 $$", "the health check was killed by signal 9"),
        (r"printf 'a\377\033[2J\000'; false", "the health check exited 1: a\ufffd\\x1b[2J\\x00"),
        ("seq 500000; false", "the health check exited 1: 500000"),
        ("A=1 true", ""),
        ("f () { true; }; f", ""),
        ("if true; then true; fi", ""),
        ("no-such-program || true", ""),
    ],
)
async def test_the_verdict_has_the_ending_and_the_last_line(text, verdict):
    assert await HealthMonitor(text, 10).check() == verdict


async def test_a_long_line_is_cut():
    verdict = await HealthMonitor("head -c 3000000 /dev/zero; false", 10).check()
    assert verdict.startswith("the health check exited 1: \\x00") and len(verdict) == MAX_VERDICT


@pytest.mark.parametrize(
    ("text", "interval", "message"),
    [
        (" ", 10, "it is empty"),
        ("no-such-program --quick", 10, "no program no-such-program"),
        ("./plain", 10, "not executable"),
        ("echo 'open", 10, "cannot run --health-check: .*sh"),
        ("true", 0, "would never run"),
    ],
)
def test_a_command_that_cannot_run_is_refused_at_once(tmp_path, text, interval, message):
    (tmp_path / "plain").touch()
    with pytest.raises(UsageError, match=message):
        HealthMonitor(text, interval)


async def test_a_command_that_does_not_end_is_killed_with_all_that_it_started(monkeypatch, started):
    monkeypatch.setattr(command, "TIME_LIMIT", 1)
    text = "trap '' TERM; sleep 100 & timeout 100 sleep 100 & echo waiting; wait"
    assert await HealthMonitor(text, 10).check() == "the health check did not end in 1 s: waiting"
    eventually(lambda: not started(), "its processes to end", timeout=10)


def test_a_subreaper_is_left_with_no_orphan_or_zombie_and_keeps_its_other_children():
    text = "mkfifo up; sleep 100 & timeout 100 sh -c 'echo >up; sleep 100' >/dev/null 2>&1 & cat up; false"
    output = subprocess.check_output([sys.executable, "-c", SUBREAPER, text], text=True, timeout=TIMEOUT)
    assert output == "the health check exited 1 7 []\n"


def test_the_command_dies_with_an_agent_that_is_killed(started):
    with subprocess.Popen([sys.executable, "-c", SUBREAPER, "sleep 100 & sleep 100"]) as agent:
        eventually(lambda: started().count("sleep") == 2, "the command")
        agent.kill()
    eventually(lambda: not started(), "the command to end", timeout=10)


async def test_the_command_ends_with_the_watch_and_that_is_no_fault(started, watching):
    health = HealthMonitor("sleep 100", 0.01)
    async with watching(health) as told:
        await asyncio.to_thread(eventually, lambda: "sleep" in started(), "the command")
    eventually(lambda: not started(), "the command to end", timeout=10)
    assert told.empty() and await health.check() == ""


async def test_those_who_ask_during_a_run_share_the_next(tmp_path):
    health = HealthMonitor(
        "test ! -e sick; code=$?; echo >>runs; until test -e go; do sleep 0.01; done; exit $code", 10
    )
    first = asyncio.create_task(health.check())
    await asyncio.to_thread(eventually, (tmp_path / "runs").exists, "the first run")
    (tmp_path / "sick").touch()
    later = asyncio.gather(*(health.check() for _ in range(3)))
    first.cancel()
    await asyncio.sleep(0.05)
    (tmp_path / "go").touch()
    assert await later == ["the health check exited 1"] * 3
    assert (tmp_path / "runs").read_text() == "\n\n"

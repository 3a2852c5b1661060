"""The probe for `--health-check`: a shell command that must exit 0.

It has a session of its own and no worker's variables, so it is not killed with the workers. The agent adopts its
orphans, so they are reaped here, each by its own pid.
"""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import subprocess

import psutil

from phalanx_train.errors import UsageError
from phalanx_train.util.aio import in_background

TIME_LIMIT = 30.0
_GRACE = 1.0  # seconds for killed processes to die. One that is stuck in a driver never does
_TAIL = 4096
_CHUNK = 1 << 20  # all that a pipe can hold
_SHELL = "/bin/sh"
# A guard kills the group when its input closes, so that the command does not outlive an agent that is killed.
_GUARDED = f'exec 3<&0 </dev/null; ( (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & ); exec {_SHELL} -c "$1" 3<&-'


class CommandProbe:
    """Runs the user's command, and kills all that it has started when it ends or runs out of time."""

    def __init__(self, text: str) -> None:
        if problem := _why_unrunnable(text):
            raise UsageError(f"cannot run --health-check: {problem}")
        self.timeout = TIME_LIMIT + 2 * _GRACE
        self._text = text
        self._run: _Process | None = None
        self._found = ""
        self._stopped = False

    async def run(self) -> str:
        """Run the command once, and return what is wrong, or ""."""
        if self._stopped:
            return self._found
        if self._run and not self._run.reaped:  # stuck, as in a driver, and others would pile up behind it
            return self._found
        try:
            run = self._run = _Process(self._text)
        except OSError as error:
            return f"the health check could not start: {error.strerror}"
        code = await run.finish()
        if not self._stopped:
            output = f": {run.last_line}" if run.last_line else ""
            self._found = "" if code == 0 else f"the health check {_ending(code)}{output}"
        return self._found

    def stop(self) -> None:
        """Kill the command if it is running, and never run it again."""
        self._stopped = True
        if self._run:
            self._run.kill()


class _Process:
    def __init__(self, text: str) -> None:
        self.reaped = False
        self._tail = b""
        self._killed = False
        command = [_SHELL, "-c", _GUARDED, "sh", text]
        self._shell = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._shell.stdin and self._shell.stdout
        self._guard_input, self._output = self._shell.stdin, self._shell.stdout
        os.set_blocking(self._output.fileno(), False)

    @property
    def last_line(self) -> str:
        return (self._tail.decode(errors="replace").strip().splitlines() or [""])[-1].strip()

    async def finish(self) -> int | None:
        """The shell's exit code, or None if it ran out of time."""
        loop, code = asyncio.get_running_loop(), None
        loop.add_reader(self._output, lambda: self._read() or loop.remove_reader(self._output))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIME_LIMIT):
                    code = await in_background(self._wait)
        finally:
            loop.remove_reader(self._output)
            self.kill()
            self._guard_input.close()
            with contextlib.closing(self._output):
                self._read()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE):
                    await in_background(self._reap)
        return code

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with contextlib.suppress(OSError):
                os.killpg(self._shell.pid, signal.SIGKILL)

    def _read(self) -> bool:
        """Take some output, and say whether more may come."""
        chunk = self._output.read(_CHUNK)
        self._tail = (self._tail + (chunk or b""))[-_TAIL:]
        return chunk != b""

    def _wait(self) -> int:
        """Wait for the shell's exit code without reaping it, so that its group's and session's id is not reused."""
        end = os.waitid(os.P_PID, self._shell.pid, os.WEXITED | os.WNOWAIT)
        assert end
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def _reap(self) -> None:
        """Kill and reap the whole session, since some programs, such as `timeout`, make a group of their own."""
        try:
            self._wait()
            for _ in range(10):
                if not (strays := _others_in_session(self._shell.pid)):
                    break
                for pid in strays:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                for pid in strays:
                    with contextlib.suppress(ChildProcessError):  # not ours until its parent has died
                        os.waitpid(pid, 0)
            self._shell.wait()
        finally:
            self.reaped = True


def _others_in_session(leader: int) -> list[int]:
    """The other pids in a session. Asking each process is much quicker than reading the process tree."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != leader and os.getsid(pid) == leader:
                found.append(pid)
    return found


def _ending(code: int | None) -> str:
    if code is None:
        return f"did not end in {TIME_LIMIT:g} s"
    return f"exited {code}" if code > 0 else f"was killed by signal {-code}"


def _why_unrunnable(text: str) -> str | None:
    """Why the command cannot run, as far as can be told without running it; or None."""
    if not text.strip():
        return "it is empty"
    try:
        if (parsed := _ask_shell("-n", "-c", text)).returncode:
            return parsed.stderr.strip().partition("\n")[0]
        if "||" in text or not (first := re.match(r"\s*([\w./+-]+)(?:\s*$|\s+[^\s(]|[;&|])", text)):
            return None
        word = first[1]
        if shutil.which(word) or ("/" not in word and not _ask_shell("-c", 'command -v -- "$0"', word).returncode):
            return None
    except (OSError, ValueError) as error:
        return str(error)
    return f"there is no program {word}, or it is not executable"


def _ask_shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [_SHELL, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )

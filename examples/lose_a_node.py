"""Train the GPT example on two local nodes and a spare, and kill the second node halfway: `make run`."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import psutil

STEPS = 200
LAUNCHER = Path(sys.executable).with_name("phalanx-run")
SCRIPT = Path(__file__).with_name("train_gpt.py")


def start(name: str, position: int, port: int) -> "subprocess.Popen[str]":
    flags = {
        "nnodes": 2,
        "nproc-per-node": 2,
        "node-id": name,
        "node-rank": position,  # past the last node, it makes a spare
        "rdzv-endpoint": f"localhost:{port}",
        "snapshot-every": 5,
    }
    command = [str(LAUNCHER), *(f"--{flag}={value}" for flag, value in flags.items())]
    # The three nodes share this machine, so they cannot each have its first two GPUs.
    command += [str(SCRIPT), f"--steps={STEPS}", "--cpu"]
    return subprocess.Popen(command, stdout=subprocess.PIPE if position == 0 else None, text=True)


def kill(node: "subprocess.Popen[str]") -> None:
    """The agent and all below it, with no time to say goodbye."""
    if node.poll() is None:
        agent = psutil.Process(node.pid)
        for process in [agent, *agent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = first, second, spare = [start(name, rank, port) for rank, name in enumerate(("one", "two", "spare"))]
    try:
        assert first.stdout
        for line in first.stdout:
            print(line, end="", flush=True)
            if line.split()[:2] == ["step", str(STEPS // 2)] and second.poll() is None:
                print("\n*** kill -9 of node two ***\n", flush=True)
                kill(second)
        return first.wait() or spare.wait()
    finally:
        for node in nodes:
            kill(node)


if __name__ == "__main__":
    sys.exit(main())

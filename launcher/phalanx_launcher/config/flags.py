"""The command line of `phalanx-run`: torchrun's own parser, with Phalanx's flags added.

To add a flag:

1. Declare it in `_add_phalanx_flags`, below. The variable PET_<FLAG> then sets it too.
2. Pass its value on in `parse_options` (options.py): to `Spec` if all of a job's agents must agree on it, to
   `Settings` if it is about how this node joins the job, and otherwise to `Options`.
3. Add its row to docs/reference.md, which tests/manual compares with this parser.
"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from torch.distributed.argparse_util import check_env, env

from phalanx_launcher.util.arguments import seconds, whole
from phalanx_train.compat import torchrun
from phalanx_train.errors import UsageError

MAX_REPLICAS = 16
MAX_LEASE_TTL = 3600
COLD_EVERY = 600.0
COLD_TIMEOUT = 60.0
HEALTH_INTERVAL = 10.0
_PLACEHOLDER = "\0"  # no real argument can hold it


def _steps_or_auto(text: str) -> int | None:
    try:
        return None if text == "auto" else whole(1)(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is neither `auto` nor a number of steps, 1 or more") from None


def _step_or_latest(text: str) -> int | str:
    try:
        return text if text == "latest" else whole(1)(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is neither `latest` nor a step, 1 or more") from None


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)


def _parser() -> ArgumentParser:
    parser = torchrun.parser()
    parser.prog = "phalanx-run"
    parser.description = "torchrun, with recovery from the loss of a worker or a node"
    parser.error = _refuse  # type: ignore[method-assign]
    # Phalanx must know whether these were given, so they lose torchrun's defaults.
    unset = ["max_restarts", "node_rank", "master_addr", "master_port"]
    unset += ["monitor_interval", "start_method", "signals_to_handle"]
    parser.set_defaults(**{name: None for name in unset if f"PET_{name.upper()}" not in os.environ})
    _add_phalanx_flags(parser)
    return parser


def _add_phalanx_flags(parser: ArgumentParser) -> None:
    ours = parser.add_argument_group("Phalanx")

    def add(flag: str, metavar: str | None, explanation: str, action: Any = env, **options: Any) -> None:
        names = dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"])
        ours.add_argument(*names, help=explanation, action=action, metavar=metavar, **options)

    def switch(flag: str, explanation: str) -> None:
        add(flag, None, explanation, check_env)

    add("node-id", "NAME", "This node's name. Jobs on one store share the nodes that have one.")
    add(
        "spares-in-nnodes",
        "N",
        "How many of the --nnodes are spares, where a platform sets that to the number of its pods (default 0).",
        type=whole(0),
        default="0",
    )
    add("topology", "FILE", "A file that describes the fabric. Repeat it to merge several.", action="append")
    add("topology-path", "A/B/C", "This node's place in the fabric, widest domain first.")
    for flag, kind in (("tp", "tensor"), ("pp", "pipeline")):
        add(flag, "N", f"The degree of {kind} parallelism (default 1).", type=whole(1), default="1")
    add(
        "snapshot-every",
        "N|auto",
        "Steps between snapshots, or `auto` (the default): as often as a 2%% cost allows; more after faults.",
        type=_steps_or_auto,
        default="auto",
    )
    add(
        "replicas",
        "N",
        "RAM copies of each shard, the owner's included (default 2).",
        type=whole(1, MAX_REPLICAS),
        default="2",
    )
    add("replica-interface", "NAME", "The network interface by which shards travel between nodes.")
    add(
        "cold-dir",
        "PATH|URL",
        "A shared folder, or an s3://, gs:// or az:// URL, for checkpoints that outlast the job.",
    )
    add("cold-every", "SECONDS", f"The time between cold checkpoints (default {COLD_EVERY:g}).", type=seconds)
    add(
        "cold-timeout",
        "SECONDS",
        f"How long the job's last cold write is tried again, if it fails (default {COLD_TIMEOUT:g}).",
        type=seconds,
        default=str(COLD_TIMEOUT),
    )
    add(
        "cold-resume",
        "latest|STEP",
        "Go on from the cold tier although the script or its arguments have changed, or from an earlier step.",
        type=_step_or_latest,
    )
    add("cold-keep", "N", "The cold checkpoints to keep (default 2).", type=whole(1))
    add(
        "lease-ttl",
        "SECONDS",
        "How long a silent node keeps its place (default 5).",
        type=whole(2, MAX_LEASE_TTL),
        default="5",
    )
    add(
        "hang-timeout",
        "SECONDS",
        "How long the job may make no progress (default 600, from the first commit(); other scripts opt in). "
        "0 turns it off.",
        type=seconds,
    )
    add("health-check", "COMMAND", "A command that must exit 0 for this node to be given ranks.")
    add(
        "health-interval",
        "SECONDS",
        f"The time between health probes (default {HEALTH_INTERVAL:g}). 0 turns them off.",
        type=seconds,
        default=str(HEALTH_INTERVAL),
    )
    switch("replace-stragglers", "Move the job off a node that is slow, where a spare can take its ranks.")
    add("events-file", "FILE", "Append this agent's events to a file, as JSON lines.")
    add("metrics-port", "[HOST:]PORT", "Serve Prometheus metrics.")
    switch("no-warm-start", "Start each worker as a new interpreter, not as a fork of the zygote.")
    switch("no-fence", "Do not check the RRP epoch on every collective.")


def _expand_abbreviation(word: str) -> str:
    """Expand a flag's abbreviation as torchrun would, although a Phalanx flag may begin the same way."""
    name, equals, value = word.partition("=")
    meant = [flag for flag in torchrun.own_flags() if name.startswith("--") and flag.startswith(name)]
    return meant[0] + equals + value if len(meant) == 1 else word


def parse_flags(argv: Sequence[str]) -> Namespace:
    """Parse the command line. Everything after the script's name is the script's, even if it looks like a flag."""
    try:
        parser = _parser()
    except ValueError as error:
        raise UsageError(f"a PET_* variable for a switch must be 0 or 1 ({error})") from None
    for index, word in enumerate(argv):
        if not word.startswith("-"):
            dashes = ["--"] if list(argv[index + 1 : index + 2]) == ["--"] else []  # argparse may drop them
            flags = parser.parse_args([*map(_expand_abbreviation, argv[: index + 1]), *dashes, _PLACEHOLDER])
            if flags.training_script != _PLACEHOLDER:
                flags.training_script_args[-1:] = argv[index + 1 + len(dashes) :]
                return flags
    return parser.parse_args(argv)

"""The command line of `phalanx-run`: torchrun's own parser, with Phalanx's flags added.

To add a flag:

1. Declare it in `_add_phalanx_flags`, below. With `action=env`, the variable PET_<FLAG> sets it too.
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

    def add(flag: str, explanation: str, **options: Any) -> None:
        ours.add_argument(*dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"]), help=explanation, **options)

    add("node-id", "This node's name. Jobs on one store share the nodes that have one.", action=env, metavar="NAME")
    add("topology", "A file that describes the fabric. Repeat it to merge several.", action="append", metavar="FILE")
    add("topology-path", "This node's place in the fabric, widest domain first.", action=env, metavar="A/B/C")
    for flag, kind in (("tp", "tensor"), ("pp", "pipeline")):
        add(flag, f"The degree of {kind} parallelism (default 1).", action=env, type=whole(1), default="1", metavar="N")
    add(
        "snapshot-every",
        "Steps between snapshots, or `auto` (the default): as often as a 2%% cost allows.",
        action=env,
        type=_steps_or_auto,
        default="auto",
        metavar="N|auto",
    )
    add(
        "replicas",
        "RAM copies of each shard, the owner's included (default 2).",
        action=env,
        type=whole(1, MAX_REPLICAS),
        default="2",
        metavar="N",
    )
    add("replica-interface", "The network interface by which shards travel between nodes.", action=env, metavar="NAME")
    add(
        "cold-dir",
        "A shared folder, or an s3://, gs:// or az:// URL, for checkpoints that outlast the job.",
        action=env,
        metavar="PATH|URL",
    )
    add(
        "cold-every",
        f"The time between cold checkpoints (default {COLD_EVERY:g}).",
        action=env,
        type=seconds,
        metavar="SECONDS",
    )
    add(
        "cold-timeout",
        f"How long the job's last cold write is tried again, if it fails (default {COLD_TIMEOUT:g}).",
        action=env,
        type=seconds,
        default=str(COLD_TIMEOUT),
        metavar="SECONDS",
    )
    add(
        "cold-resume",
        "Go on from the cold tier although the script or its arguments have changed, or from an earlier step.",
        action=env,
        type=_step_or_latest,
        metavar="latest|STEP",
    )
    add("cold-keep", "The cold checkpoints to keep (default 2).", action=env, type=whole(1), metavar="N")
    add(
        "lease-ttl",
        "How long a silent node keeps its place (default 5).",
        action=env,
        type=whole(2, MAX_LEASE_TTL),
        default="5",
        metavar="SECONDS",
    )
    add(
        "hang-timeout",
        "How long the job may make no progress (default 600, from the first commit(); other scripts opt in). "
        "0 turns it off.",
        action=env,
        type=seconds,
        metavar="SECONDS",
    )
    add("health-check", "A command that must exit 0 for this node to be given ranks.", action=env, metavar="COMMAND")
    add(
        "health-interval",
        f"The time between health probes (default {HEALTH_INTERVAL:g}). 0 turns them off.",
        action=env,
        type=seconds,
        default=str(HEALTH_INTERVAL),
        metavar="SECONDS",
    )
    add(
        "replace-stragglers",
        "Move the job off a node that is slow, where a spare can take its ranks.",
        action=check_env,
    )
    add("events-file", "Append this agent's events to a file, as JSON lines.", action=env, metavar="FILE")
    add("metrics-port", "Serve Prometheus metrics.", action=env, metavar="[HOST:]PORT")
    add("no-warm-start", "Start each worker as a new interpreter, not as a fork of the zygote.", action=check_env)
    add("no-fence", "Do not check the RRP epoch on every collective.", action=check_env)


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

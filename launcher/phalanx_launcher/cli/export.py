"""`phalanx export`: writes a cold checkpoint in the formats that other tools load."""

import contextlib
import json
import logging
import re
import signal
import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.checkpoint.cold.launch import step_of
from phalanx_train.checkpoint.cold.store import MANIFEST, ColdCheckpoint, ColdStore
from phalanx_train.checkpoint.export import destination
from phalanx_train.errors import ExitCode, PhalanxError, UsageError

log = logging.getLogger(__name__)

_UNITS = {"": 1, "B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", start=1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


class _Written(NamedTuple):
    module: str | None  # None if it is the whole state
    tensors: int
    main: Path
    files: list[Path]


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx export`."""
    parser.description = "Write a cold checkpoint for from_pretrained, PEFT, load_state_dict, dcp.load or Lightning."
    parser.add_argument(
        "source", metavar="COLD", help="a --cold-dir, for its newest checkpoint, or one checkpoint in it"
    )
    parser.add_argument("target", metavar="OUT", type=Path, help="a folder, or a .safetensors or .ckpt file")
    parser.add_argument(
        "--format", choices=("safetensors", "dcp"), default="safetensors", help="dcp is torch.distributed.checkpoint's"
    )
    parser.add_argument("--module", metavar="NAME", help="its name in State, or a path such as app/model")
    parser.add_argument("--ranks", metavar="A[-B]", help="read only these, where ranks hold different weights")
    parser.add_argument(
        "--max-file-size", metavar="SIZE", type=_size, default="5GB", help="of each file in a folder (default: 5GB)"
    )
    parser.add_argument("--force", action="store_true", help="replace an export that is there")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    try:
        _check_target(flags)
        checkpoint = _find(flags.source)
        with _stopping_on_signals():
            written = _export(checkpoint, _ranks(flags.ranks, len(checkpoint.manifest.shards)), flags)
    except OSError as error:
        raise PhalanxError(f"cannot export {flags.source} to {flags.target}: {error}") from None
    step = checkpoint.manifest.step
    if flags.json:
        report = {"source": str(checkpoint), "step": step, "file": str(written.main), "tensors": written.tensors}
        print(json.dumps(report | {"module": written.module, "files": list(map(str, written.files))}))
    else:
        log.info("wrote %d tensors of step %d to %s", written.tensors, step, written.main)
    return ExitCode.SUCCESS


def _check_target(flags: Namespace) -> None:
    if flags.target.suffix not in (".safetensors", ".ckpt"):
        if flags.target.exists() and not flags.target.is_dir():
            raise UsageError(f"{flags.target} is a file; OUT must be a folder, or end in .safetensors or .ckpt")
    elif flags.format == "dcp":
        kind = flags.target.suffix.removeprefix(".")
        raise UsageError(f"--format dcp writes a folder, and {flags.target} is the name of a {kind} file")
    else:
        destination.check_vacant(flags.target, flags.force)


def _export(checkpoint: ColdCheckpoint, ranks: range, flags: Namespace) -> _Written:
    # These import torch.
    from phalanx_train.checkpoint.export import lightning, pretrained
    from phalanx_train.checkpoint.export.shards import ColdShards
    from phalanx_train.checkpoint.export.weights import select_weights

    shards, target, limit = ColdShards(checkpoint), flags.target, flags.max_file_size
    weights = None if flags.format == "dcp" and flags.module is None else select_weights(shards, ranks, flags.module)
    if weights is None or flags.format == "dcp":
        from phalanx_train.checkpoint.export import dcp

        plan = dcp.plan_weights(weights, limit) if weights else dcp.plan_state(shards, ranks, limit)
    elif target.suffix == ".safetensors":
        tensors, keys = weights.tensors, list(weights.tensors.wholes)
        destination.write_file(target, lambda to: pretrained.write_safetensors(to, tensors, keys, limit), flags.force)
        return _Written(weights.name, len(keys), target, [target])
    elif target.suffix == ".ckpt":
        destination.write_file(target, lambda to: lightning.write(to, weights, shards.shard(ranks[0])), flags.force)
        return _Written(weights.name, len(weights.tensors.wholes), target, [target])
    else:
        plan = pretrained.plan_folder(weights, target, limit, flags.force)
    destination.write_folder(target, plan, flags.force)
    files = [target / name for name in plan.files]
    return _Written(weights.name if weights else None, plan.tensors, target / plan.main, files)


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP an error, so that an export that they stop removes its draft, as after Ctrl-C."""

    def stop(number: int, _: object) -> None:
        raise PhalanxError(f"stopped by {signal.Signals(number).name}")

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, stop)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([A-Z]*)", text.upper())
    if not match or (size := int(float(match[1]) * _UNITS.get(match[2], 0))) < 1:
        raise ArgumentTypeError(f"{text[:80]!r} is not a size such as 5GB or 500MiB")
    return size


def _find(source: str) -> ColdCheckpoint:
    is_copy = "://" not in source and Path(source, MANIFEST).is_file()
    parent, separator, folder = (str(Path(source).resolve()) if is_copy else source.rstrip("/")).rpartition("/")
    if is_copy or step_of(folder) is not None:
        return ColdCheckpoint(open_backend(parent + separator or "."), folder)
    if volume := ColdStore(open_backend(source)).newest(lambda problem: log.warning("%s", problem)):
        return volume
    raise UsageError(f"{source} has no Phalanx checkpoint")


def _ranks(text: str | None, count: int) -> range:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text or f"0-{count - 1}")
    if not match or not int(match[1]) <= int(match[2] or match[1]) < count:
        raise UsageError(f"--ranks must be A or A-B, from 0 to {count - 1}, not {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)

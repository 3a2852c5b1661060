"""`phalanx export`: writes a cold checkpoint's weights as safetensors."""

import json
import logging
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.checkpoint.cold.launch import step_of
from phalanx_train.checkpoint.cold.store import MANIFEST, ColdCheckpoint, ColdStore
from phalanx_train.errors import ExitCode, PhalanxError, UsageError

log = logging.getLogger(__name__)


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx export`."""
    parser.description = "Write a module of a cold checkpoint as ordinary safetensors, whole and without its wrappers."
    parser.add_argument(
        "source", metavar="COLD", help="a --cold-dir, for its newest checkpoint, or one checkpoint in it"
    )
    parser.add_argument("target", metavar="OUT", type=Path, help="a .safetensors file, or a folder for from_pretrained")
    parser.add_argument("--module", metavar="NAME", help="its name in State, if there are several")
    parser.add_argument("--ranks", metavar="A[-B]", help="read only these, where ranks hold different weights")
    parser.add_argument("--force", action="store_true", help="replace a file that is there")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    is_file = flags.target.suffix == ".safetensors"
    weights = flags.target if is_file else flags.target / "model.safetensors"
    if weights.exists() and not flags.force:
        raise UsageError(f"{weights} is there already; --force replaces it")
    try:
        volume = _find(flags.source)
        ranks = _ranks(flags.ranks, len(volume.manifest.shards))
        from phalanx_train.checkpoint.export import Exporter  # it imports torch

        exporter = Exporter(volume, ranks, flags.module)
        weights.parent.mkdir(parents=True, exist_ok=True)
        count = exporter.write(weights)
        config = weights.with_name("config.json")
        if not is_file and (flags.force or not config.exists()) and (text := exporter.config()):
            config.write_text(text)
    except OSError as error:
        raise PhalanxError(f"cannot export {flags.source} to {flags.target}: {error}") from None
    if flags.json:
        print(json.dumps({"source": str(volume), "step": volume.manifest.step, "file": str(weights), "tensors": count}))
    else:
        log.info("wrote %d tensors of step %d to %s", count, volume.manifest.step, weights)
    return ExitCode.SUCCESS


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

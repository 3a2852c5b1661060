"""Tries, in throwaway forks, which of the script's imports the zygote can do for it.

A lesson is what a worker did, in order: `name` is an import, `=NAME` a variable that differed from the
zygote's from then on, and `-name` a package that came from somewhere else than the zygote would take it.
"""

import contextlib
import importlib.util
import os
import signal
import sys
import traceback
from typing import NoReturn

from phalanx_launcher.util.processes import die_with
from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.fork_safety import watching
from phalanx_launcher.zygote.messages import Preloaded, Refusal
from phalanx_launcher.zygote.preloaded import PreloadedModules, file_of
from phalanx_launcher.zygote.source import is_installed, is_standard

_TIME_LIMIT = 120  # seconds for one import
_PASSED_OVER = "\n"  # the import fails, as it must have in the script


def has_candidates(import_trace: list[str]) -> bool:
    return any(map(_is_installed, {entry.partition(".")[0] for entry in import_trace if entry not in sys.modules}))


def start(preloaded: PreloadedModules, import_trace: list[str]) -> int:
    """Returns a pipe on which a `Preloaded` will come, unless the audition is killed."""
    verdict, writer = os.pipe()
    zygote = os.getpid()
    if os.fork() == 0:
        try:
            die_with(zygote)
            os.nice(10)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            with open(writer, "wb") as pipe:
                pipe.write(messages.encode(_trial_import(preloaded, import_trace)))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    return verdict


def _trial_import(preloaded: PreloadedModules, import_trace: list[str]) -> Preloaded:
    learnt = Preloaded(len(import_trace), [], {})
    changed: set[str] = set()
    foreign = {entry[1:] for entry in import_trace if entry.startswith("-")}
    for entry in import_trace:
        package = entry.partition(".")[0]
        if entry.startswith("="):
            changed.add(entry[1:])
        elif entry not in sys.modules and package not in {*foreign, *learnt.refused} and _is_installed(package):
            flaw = _in_a_fork(preloaded, entry, changed - preloaded.exports.keys(), foreign)
            if not flaw:
                learnt.modules.append(entry)
            elif flaw != _PASSED_OVER:
                learnt.refused[package] = Refusal(entry, flaw)
    for package, refusal in list(learnt.refused.items()):
        refusal.in_part = package in sys.modules
        if refusal.module in sys.modules:  # a later package has brought it in, harmlessly
            del learnt.refused[package]
    return learnt


def _is_installed(package: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        if package.isidentifier() and (spec := importlib.util.find_spec(package)):
            return all(map(is_installed, spec.submodule_search_locations or [spec.origin or ""]))
    return False


def _in_a_fork(preloaded: PreloadedModules, name: str, changed: set[str], foreign: set[str]) -> str:
    """Import `name`, or say what is wrong with it. If nothing is, it is the fork that returns."""
    reader, writer = os.pipe()
    parent = os.getpid()
    if child := os.fork():
        os.close(writer)
        _, status = os.waitpid(child, 0)
        os.set_blocking(reader, False)
        with open(reader, "rb", buffering=0) as pipe:
            flaw = pipe.read(4096)
        if not flaw and status == 0:  # the fork has finished the audition
            os._exit(0)
        return flaw.decode() if flaw else "crashes or hangs as it loads"

    def refuse(flaw: str) -> NoReturn:
        os.write(writer, flaw.encode(errors="replace")[:1000])
        os._exit(1)

    def on_read(variable: str) -> None:
        if variable in changed:
            refuse(f"reads {variable} as it loads")

    die_with(parent)
    signal.alarm(_TIME_LIMIT)
    env, modules = preloaded.env, set(sys.modules)
    preloaded.env = dict.fromkeys(changed, "") | env  # so that copying the whole environment counts as reading them
    with watching(lambda flaw: refuse(f"{flaw} as it loads")):
        try:
            preloaded.load(name, on_read)
        except BaseException:
            refuse(_PASSED_OVER)
    preloaded.env = env
    for variable in sorted(changed & preloaded.exports.keys()):
        refuse(f"sets {variable}, which the script has set")
    for module in sys.modules.keys() - modules:
        file = file_of(sys.modules[module])
        if module in foreign or (file and not is_installed(file) and not is_standard(file)):
            refuse(f"imports {module}, which is not an installed package")
    signal.alarm(0)
    os.close(reader)
    os.close(writer)
    return ""

"""Tries, in throwaway forks, which of the script's imports the zygote can do for it."""

import contextlib
import importlib.util
import os
import signal
import sys
import traceback
from typing import NoReturn

from msgspec import Struct

from phalanx_launcher.util.processes import die_with
from phalanx_launcher.zygote import messages
from phalanx_launcher.zygote.fork_safety import watching
from phalanx_launcher.zygote.messages import ChangedVariable, ForeignPackage, Import, Preloaded, Refusal, TraceEntry
from phalanx_launcher.zygote.preloaded import PreloadedModules, file_of
from phalanx_launcher.zygote.source import is_installed, is_standard

_TIME_LIMIT = 120  # seconds for one import
_MAX_REASON = 1000  # characters, so that a message fits in a pipe that is not yet read


class _Unsafe(Struct, tag=True):
    """The module must not be preloaded."""

    why: str


class _ImportFails(Struct, tag=True):
    """The import raises, as it must have in the script, so it is skipped without a warning."""


def has_candidates(import_trace: list[TraceEntry]) -> bool:
    """Whether the trace names a module of an installed package that is not loaded yet."""
    modules = {entry.name for entry in import_trace if isinstance(entry, Import)} - sys.modules.keys()
    return any(map(_is_installed, {module.partition(".")[0] for module in modules}))


def start(preloaded: PreloadedModules, import_trace: list[TraceEntry]) -> int:
    """Start a trial in a fork. Returns a pipe on which a `Preloaded` will come, unless the trial is killed."""
    reader, writer = os.pipe()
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
    return reader


def _trial_import(preloaded: PreloadedModules, import_trace: list[TraceEntry]) -> Preloaded:
    result = Preloaded(len(import_trace), [], {})
    changed: set[str] = set()
    foreign = {entry.name for entry in import_trace if isinstance(entry, ForeignPackage)}
    for entry in import_trace:
        if isinstance(entry, ChangedVariable):
            changed.add(entry.name)
        elif isinstance(entry, Import) and entry.name not in sys.modules:
            package = entry.name.partition(".")[0]
            if package not in {*foreign, *result.refused} and _is_installed(package):
                match _in_a_fork(preloaded, entry.name, changed - preloaded.exports.keys(), foreign):
                    case None:
                        result.modules.append(entry.name)
                    case _Unsafe(why):
                        result.refused[package] = Refusal(entry.name, why)
    for package, refusal in list(result.refused.items()):
        refusal.in_part = package in sys.modules
        if refusal.module in sys.modules:  # a later package has brought it in, harmlessly
            del result.refused[package]
    return result


def _is_installed(package: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        if package.isidentifier() and (spec := importlib.util.find_spec(package)):
            return all(map(is_installed, spec.submodule_search_locations or [spec.origin or ""]))
    return False


def _in_a_fork(
    preloaded: PreloadedModules, name: str, changed: set[str], foreign: set[str]
) -> _Unsafe | _ImportFails | None:
    """Import `name` in a fork, and return what is wrong with it.

    If nothing is, it is the fork that returns, with None, and it goes on with the trial with the module loaded.
    """
    reader, writer = os.pipe()
    parent = os.getpid()
    if child := os.fork():
        os.close(writer)
        _, status = os.waitpid(child, 0)
        os.set_blocking(reader, False)
        with open(reader, "rb", buffering=0) as pipe:
            sent = pipe.read()
        if not sent and status == 0:  # the fork has gone on, and has finished the whole trial
            os._exit(0)
        if not sent:
            return _Unsafe("crashes or hangs as it loads")
        problem: _Unsafe | _ImportFails = messages.decode(sent.splitlines()[0], _Unsafe | _ImportFails)
        return problem

    def give_up(problem: _Unsafe | _ImportFails) -> NoReturn:
        os.write(writer, messages.encode(problem))
        os._exit(1)

    def refuse(why: str) -> NoReturn:
        give_up(_Unsafe(why[:_MAX_REASON]))

    def on_read(variable: str) -> None:
        if variable in changed:
            refuse(f"reads {variable} as it loads")

    die_with(parent)
    signal.alarm(_TIME_LIMIT)
    env, modules = preloaded.env, set(sys.modules)
    preloaded.env = dict.fromkeys(changed, "") | env  # so that copying the whole environment counts as reading them
    with watching(lambda why: refuse(f"{why} as it loads")):
        try:
            preloaded.load(name, on_read)
        except BaseException:
            give_up(_ImportFails())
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
    return None

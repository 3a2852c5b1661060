"""The modules that a zygote has imported, and the conditions under which a worker may use them."""

import atexit
import contextlib
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from phalanx_launcher.zygote.source import GENERATION_VARIABLE, ScriptSource, is_standard
from phalanx_train.compat import linux, templates
from phalanx_train.compat.rank_holders import HOLDERS, DeferredRank
from phalanx_train.worker.recovery import variables

# DDP imports torch._dynamo on first use, and that alone takes longer than the rest of a recovery.
# Parts of torch load our plugin, and could not be preloaded if that came with them from an editable install.
CORE = (
    "torch",
    "torch._dynamo",
    "phalanx_train.worker.state",
    "phalanx_train.worker.recovery.decorator",
    "phalanx_train.worker.compile_cache",
    "phalanx_train.compat.default_group",
    "phalanx_train.plugin",
)

# What torch's native libraries read as they load, which cannot be traced; and what the `_SCANNERS` look for.
_UNTRACED = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "MKLDNN_", "DNNL_", "ONEDNN_", "OPENBLAS_", "GOTO_", "NPY_", "ATEN_", "TQDM_"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "TORCH_SHOW_CPP_STACKTRACES", "TORCH_CUSTOM_TERMINATE"),
    *("TORCH_ALLOW_TF32_", "TORCH_BLAS_", "TORCH_LINALG_", "TORCH_ROCM_", "NETWORKX_", "FSSPEC"),
)
# Modules that go through all variables. `platform` only hands them to `file`, as DeepSpeed's cpuinfo loads.
_SCANNERS = ("tqdm.utils", "networkx.utils.backends", "fsspec.config", "platform")
# Where the `HOLDERS` look for the rank as they load. They are imported without it, and each worker then sets it.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
# This module, which Lightning imports, draws so many bits from Python's generator as it loads, to number its links.
_DRAWS, _DRAWN_BITS = "rich.style", 24
# Asking the CUDA runtime whether there is a GPU would make it unusable in a fork; asking NVML does not.
FORK_SAFE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class PreloadedModules:
    """What a zygote has imported, with the variables that the imports read and the output they wrote."""

    def __init__(self, prologue: Mapping[str, str]) -> None:
        self.env = {**os.environ, **prologue}
        """The environment in which everything is imported: the one that the script will have made by then."""
        self.exports: dict[str, str] = {}  # what the script's packages have set as they loaded
        self.drawing: str | None = None  # the package whose import has made the draw of `_DRAWS`
        self._readers: dict[str, str] = {}  # by variable: the import that first read it
        self._output = {1: b"", 2: b""}
        self._bare = set(sys.modules)
        self._stamps: dict[str, tuple[str, int | None]] = {}  # by package: its file, and when that was written
        self._files: dict[str, int | None] = {}  # of every module, and when each was written
        self._generation: str | None = None  # the last in which none of those had changed

    def load(self, name: str, on_read: Callable[[str], None] | None = None) -> None:
        """Import a module in the script's environment. `on_read` is called for each variable it reads."""
        reader = name if name in CORE else name.partition(".")[0]

        def record_read(variable: str) -> None:
            self._readers.setdefault(variable, reader)
            if on_read:
                on_read(variable)

        given = FORK_SAFE | self.env | self.exports
        before = None if _DRAWS in sys.modules or "." in name else random.getstate()
        with frozen_afterwards(), self._capturing_output(), _environment(given, record_read) as left:
            importlib.import_module(name)
        if before and _DRAWS in sys.modules and _after_draw(before) == random.getstate():
            self.drawing = name
            random.setstate(before)  # each worker makes that draw itself
        templates.postpone_folder()
        if name not in CORE:  # torch sets its one variable again when it needs it
            self.exports |= dict(left.items() - given.items())
        for package, module in list(sys.modules.items()):
            if (file := file_of(module)) and file not in self._files:
                self._files[file] = _written_at(file)
            if package not in self._stamps and "." not in package and file:
                self._stamps[package] = file, self._files[file]

    def predict_mismatch(self, script: ScriptSource, env: Mapping[str, str]) -> str | None:
        """Why a fork would not behave as a new interpreter would, going by the script's source; or None."""
        for package, (file, written_at) in self._stamps.items():
            if package not in sys.stdlib_module_names and _written_at(file) != written_at:
                return f"{package} has changed on disk"
        if (generation := env.get(GENERATION_VARIABLE)) != self._generation:  # too slow for every recovery
            for file, written_at in self._files.items():
                if not is_standard(file) and _written_at(file) != written_at:
                    return f"{file} has changed on disk"
            self._generation = generation
        for variable, value, after, before in script.writes():
            if variable is None:
                if "torch" in before:
                    return "before it imports torch, the script sets variables whose names only running it would tell"
                continue
            reader = self._reader_of(variable)
            if reader and reader not in after and (value is None or value != self.env.get(variable)):
                return f"the script sets {variable}, which {reader} reads as it loads"
        return self.mismatch({**env, **script.prologue()}, [] if sys.flags.safe_path else [script.folder])

    def changed_in(self, env: Mapping[str, str]) -> set[str]:
        """The variables that are not as they were for the imports."""
        return {variable for variable, _ in {**FORK_SAFE, **env}.items() ^ (FORK_SAFE | self.env).items()}

    def mismatch(self, env: Mapping[str, str], new_folders: Iterable[str]) -> str | None:
        """Why the imports would have differed in `env`, with `new_folders` first on `sys.path`; or None."""
        for variable in sorted(self.changed_in(env)):
            if reader := self._reader_of(variable):
                return f"{variable} is not as it was when {reader} was preloaded"
        for folder in new_folders:
            with contextlib.suppress(OSError):
                for package in {name.partition(".")[0] for name in os.listdir(folder or ".")} & self._stamps.keys():
                    spec = PathFinder.find_spec(package, [folder])
                    if spec and spec.origin and not os.path.samefile(spec.origin, self._stamps[package][0]):
                        return f"{spec.origin} shadows the preloaded {package}"
        return None

    def fork(self) -> int:
        """Fork in the script's environment, since LLVM's OpenMP (conda's torch) rereads variables at a fork."""
        with _environment(self.env, lambda _: None):
            return os.fork()

    def hide(self) -> dict[str, ModuleType]:
        """Remove the preloaded modules from `sys.modules`, except the standard library's, and return them."""
        names = [name for name in sys.modules if name not in self._bare and name != "__mp_main__"]
        return {name: sys.modules.pop(name) for name in names if name.partition(".")[0] not in sys.stdlib_module_names}

    def replay(self, modules: Mapping[str, ModuleType]) -> None:
        """Repeat in this worker the imports' side effects: the variables they set, the rank, and their output."""
        os.environ.update(self.exports)
        for name, variable in HOLDERS.items():
            if holder := getattr(modules.get(name), "rank_zero_only", None):
                holder.rank = DeferredRank(variable) if variables.watched else int(os.environ.get(variable, 0))
        for stream, output in self._output.items():
            with contextlib.suppress(OSError):
                os.write(stream, output)

    def replay_draw(self) -> None:
        """Draw what importing the `drawing` package would, for a script that has seeded the generator before that."""
        random.getrandbits(_DRAWN_BITS)

    def _reader_of(self, variable: str) -> str | None:
        return "torch" if variable.startswith(_UNTRACED) else self._readers.get(variable)

    @contextlib.contextmanager
    def _capturing_output(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stream in self._output:
                held, original = linux.memfd_create("output"), os.dup(stream)
                os.dup2(held, stream)
                stack.callback(self._release, stream, original, held)
            yield

    def _release(self, stream: int, original: int, held: int) -> None:
        os.dup2(original, stream)
        os.close(original)
        self._output[stream] += os.pread(held, os.fstat(held).st_size, 0)
        os.close(held)


def file_of(module: object) -> str | None:
    """A module's file, found without making a lazy module load."""
    with contextlib.suppress(AttributeError):
        spec = object.__getattribute__(module, "__spec__")
        return spec.origin if spec.has_location else None
    return None


def _after_draw(state: tuple[Any, ...]) -> tuple[Any, ...]:
    generator = random.Random()
    generator.setstate(state)
    generator.getrandbits(_DRAWN_BITS)
    return generator.getstate()


def _written_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


@contextlib.contextmanager
def frozen_afterwards() -> Iterator[None]:
    """Turn the garbage collector off for the block, and freeze what the block has made.

    It is for imports, a third of whose time the collector would take, then and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # so that a worker's collector does not touch, and so copy, the pages that it shares
        gc.enable()
        # nanobind, which Triton is built with, prints pages of leaks at exit unless its classes have been collected.
        if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
            atexit.register(gc.unfreeze)


@contextlib.contextmanager
def _environment(values: Mapping[str, str], on_read: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Apply `values` to the environment for the block, and trace reads. The yielded dict gets its final state."""
    plain: Any = type(os.environ)

    class Traced(plain):  # type: ignore[misc]
        def __getitem__(self, variable: str) -> Any:
            reader = sys._getframe(2).f_globals.get("__name__")
            if reader in HOLDERS and variable in _RANK_VARIABLES:
                raise KeyError(variable)
            if reader not in _SCANNERS:
                on_read(variable)
            return super().__getitem__(variable)

    before, left = dict(os.environ), dict[str, str]()
    os.environ.update(values)
    os.environ.__class__ = Traced
    try:
        yield left
    finally:
        os.environ.__class__ = plain
        left.update(os.environ)
        for variable in left.keys() - before.keys():
            del os.environ[variable]
        os.environ.update(before)

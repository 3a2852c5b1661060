"""Under `--hang-timeout`, has a worker that starts cold count its collectives, from when it has imported torch.

Python runs this because its folder is first on PYTHONPATH. It takes that back, and runs the file that it has hidden.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterTorch:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        at = sys.meta_path.index(self)
        del sys.meta_path[at]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(at, self)  # the caller may only be asking whether torch is installed
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_watch(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                execute(module)
                with contextlib.suppress(ImportError):  # another interpreter may lack Phalanx
                    importlib.import_module("phalanx_train.worker.watch").watch()

            spec.loader.exec_module = execute_then_watch  # type: ignore[method-assign]
        return spec


def _step_aside() -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    if rest := [path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != folder]:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _step_aside()

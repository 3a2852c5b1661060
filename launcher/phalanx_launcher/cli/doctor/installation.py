"""The checks of Python, torch, and the GPUs that torch sees."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from collections import Counter

from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Fact, Finding, Reports
from phalanx_train import __version__
from phalanx_train.compat import linux
from phalanx_train.compat.versions import NEWEST_TESTED, OLDEST, dotted, release

_BESIDE = "transformers", "accelerate", "numpy"


def check_python() -> Reports:
    """Report the versions of Python and the packages, and check that pidfd_open is allowed."""
    versions = [f"Phalanx {__version__}", f"Python {platform.python_version()} at {sys.executable}"]
    versions.append(f"{platform.system()} {platform.release()} on {platform.machine()}")
    for name in _BESIDE:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    fix = "use Linux 5.3 or later, and let this container call pidfd_open"
    yield CheckStage("python", f"{', '.join(versions)}; watching a process", fix)
    os.close(linux.pidfd_open(os.getpid()))
    yield Finding("python", CheckStatus.OK, ", ".join(versions))


def check_torch() -> Reports:
    """Check that torch imports, is recent enough, and has the private names that Phalanx uses."""
    install = f"install a torch of {dotted(OLDEST)} or later, with torch.distributed, for {sys.executable}"
    yield CheckStage("torch", "importing torch", install)
    import torch
    import torch.distributed as dist

    found = f"torch {torch.__version__} at {os.path.dirname(torch.__file__)}"
    if release(torch.__version__) < OLDEST or not dist.is_available():
        why = "is too old" if release(torch.__version__) < OLDEST else "has no torch.distributed"
        yield Finding("torch", CheckStatus.FAILED, f"{found} {why}", install)
        return
    yield CheckStage("torch", f"looking for the private names of {found}")
    from phalanx_train.compat.features import missing

    tested = f"upgrade Phalanx, or use a torch from {dotted(OLDEST)} to {dotted(NEWEST_TESTED)}"
    if release(torch.__version__) > NEWEST_TESTED:
        yield Finding("torch", CheckStatus.WARNING, f"{found} is newer than any that Phalanx was tested on", tested)
    else:
        yield Finding("torch", CheckStatus.OK, found)
    for each in missing():
        detail = f"{each.feature} needs {each.name}, which it lacks, so {each.consequence}"
        yield Finding("torch", CheckStatus.WARNING, detail, tested)
    yield Fact("torch", True)


def check_cuda(in_nvml: int) -> Reports:
    """Check that torch can use the GPUs that NVML shows, and has NCCL. It makes no context on any GPU."""
    fix = "install a build of torch for CUDA that the driver supports, and check CUDA_VISIBLE_DEVICES"
    yield CheckStage("cuda", "starting CUDA", fix)
    import torch
    import torch.distributed as dist
    from torch.cuda import nccl

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "the CPU alone"
    if not torch.cuda.is_available():
        if not in_nvml:
            yield Finding("cuda", CheckStatus.SKIPPED, f"there is no GPU; torch is built for {build}")
            return
        if torch.version.cuda:
            yield CheckStage("cuda", f"starting {build} on the GPUs that NVML shows", fix, CheckStatus.WARNING)
            torch.cuda.init()  # for its error, which has the cause
        yield Finding("cuda", CheckStatus.WARNING, f"NVML shows GPUs, and torch, built for {build}, can use none", fix)
        return
    models = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    detail = ", ".join([*(f"{count} x {model}" for model, count in models.items()), build])
    yield Fact("gpus", models.total())
    if dist.is_nccl_available():
        yield Fact("nccl", True)
        yield Finding("cuda", CheckStatus.OK, f"{detail}, NCCL {'.'.join(map(str, nccl.version()))}")
    else:
        yield Finding("cuda", CheckStatus.WARNING, f"{detail}, and no NCCL", "install a build of torch that has NCCL")

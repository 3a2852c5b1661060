"""The check of NVIDIA's driver."""

import contextlib

import pynvml

from phalanx_launcher.agent.health.gpus import Gpus, VisibleGpu, Xids, visible_gpus
from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Fact, Finding, Reports
from phalanx_launcher.util.text import some
from phalanx_train.topology.nvml import clique

_IDLE_BYTES = 2 << 30  # more than a driver keeps for itself


def check_nvml() -> Reports:
    """Run the GPU health probes once, and count the GPUs that something else is using."""
    yield CheckStage("nvml", "asking NVIDIA's driver", "see whether `nvidia-smi` answers; reset the GPUs, or reboot")
    try:
        pynvml.nvmlInit()
        gpus = visible_gpus()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        yield Finding("nvml", CheckStatus.SKIPPED, f"there is no NVIDIA driver ({error}), so no GPU would be probed")
        return
    except pynvml.NVMLError as error:
        fix = "make `nvidia-smi` work here; after a driver's upgrade, reboot"
        yield Finding("nvml", CheckStatus.WARNING, f"NVML does not start ({error}), so no GPU would be probed", fix)
        return
    if not gpus:
        yield Finding("nvml", CheckStatus.SKIPPED, "the driver has no GPU, or CUDA_VISIBLE_DEVICES leaves none")
        return
    yield Fact("gpus in NVML", len(gpus))
    yield Fact("busy gpus", sum(map(_is_busy, gpus)))
    if fault := Xids().check() or Gpus().check():
        fix = "reset or replace that GPU, or leave it out of CUDA_VISIBLE_DEVICES"
        yield Finding("nvml", CheckStatus.FAILED, f"{fault}, so this node would be given no ranks", fix)
        return
    domain, notices = clique()
    notices += [f"NVML cannot reach GPU {gpu.number}, so it would not be probed" for gpu in gpus if not gpu.handle]
    if notices:
        yield Finding(
            "nvml", CheckStatus.WARNING, "; ".join(notices), "see `nvidia-smi -q`, and the fabric manager's log"
        )
        return
    detail = f"the health probes find no fault in {some(len(gpus), 'GPU')}"
    with contextlib.suppress(pynvml.NVMLError):
        detail += f", with driver {pynvml.nvmlSystemGetDriverVersion()}"
    yield Finding("nvml", CheckStatus.OK, detail + (f", in NVLink domain {domain}" if domain else ""))


def _is_busy(gpu: VisibleGpu) -> bool:
    """Whether the GPU is in use. In a container, NVML may not list others' processes, but it counts their memory."""
    if gpu.handle:
        with contextlib.suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # a driver older than the call
            if pynvml.nvmlDeviceGetComputeRunningProcesses(gpu.handle):
                return True
        with contextlib.suppress(pynvml.NVMLError):
            return bool(pynvml.nvmlDeviceGetMemoryInfo(gpu.handle).used > _IDLE_BYTES)
    return False

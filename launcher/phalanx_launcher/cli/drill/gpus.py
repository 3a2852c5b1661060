"""Shares this machine's GPUs between the local nodes."""

import contextlib
import os
from itertools import takewhile

VISIBLE = "CUDA_VISIBLE_DEVICES"


def find() -> list[str]:
    if (visible := os.environ.get(VISIBLE)) is not None:
        names = (name.strip() for name in visible.split(","))
        return list(takewhile(lambda name: name and not name.startswith("-"), names))  # as CUDA reads it
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):  # no driver
        pynvml.nvmlInit()
        try:
            return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    return []


def share(gpus: list[str], nodes: int, workers: int) -> list[dict[str, str]]:
    """The variables of each place in the gang. NCCL refuses two ranks on a GPU, so too few are all hidden."""
    if len(gpus) < nodes * workers:
        return [{VISIBLE: ""} if gpus else {}] * nodes
    return [{VISIBLE: ",".join(gpus[place * workers : (place + 1) * workers])} for place in range(nodes)]

"""The check of snapshots."""

import torch

from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Finding, Reports, require
from phalanx_train.shards.buffer import Buffer
from phalanx_train.worker.snapshot.copier import CopyOutcome, copier_for

_ELEMENTS = 1 << 22
_STEPS = 4  # the copier uses its side stream only after it has observed one step


def check_snapshot(gpus: int) -> Reports:
    """Check that a worker's copier takes exact snapshots of a small model, into a vault's buffer, as it trains."""
    device = torch.device("cuda", 0) if gpus else torch.device("cpu")
    yield CheckStage(
        "snapshot", f"making a model on {device}", "check the GPU with `nvidia-smi`" if gpus else "check torch"
    )
    weight = torch.nn.Parameter(torch.rand(_ELEMENTS, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    tensors = {"weight": weight.detach(), "statistics": torch.rand(_ELEMENTS, device=device)}
    buffer = Buffer(sum(tensor.nbytes for tensor in tensors.values()))
    views = dict(zip(tensors, torch.frombuffer(buffer.view, dtype=torch.float32).split(_ELEMENTS), strict=True))

    yield CheckStage("snapshot", f"copying from {device} to the vault")
    copier = copier_for(device, [optimizer])
    copier.prepare(buffer, buffer.view)
    for _ in range(_STEPS):
        expected = {path: tensor.clone() for path, tensor in tensors.items()}
        outcomes: list[CopyOutcome] = []
        copier.copy({path: (views[path], tensors[path]) for path in tensors}, tensors, outcomes.append, urgent=False)
        tensors["statistics"].add_(1)  # the next step, which must not reach this snapshot
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        copier.join()
        require(outcomes == [CopyOutcome.WHOLE], outcomes[0].value if outcomes else "the copier gave no answer")
        require(all(torch.equal(views[path], expected[path].cpu()) for path in tensors), "the copy is not exact")

    if not gpus:
        yield Finding("snapshot", CheckStatus.OK, "snapshots from the CPU are exact; pinned memory was not tried")
    elif views["weight"].is_pinned():
        yield Finding(
            "snapshot", CheckStatus.OK, "snapshots from the GPU into pinned memory are exact, as training goes on"
        )
    else:
        detail = "snapshots from the GPU are exact, but the vault cannot be pinned, so training waits for each"
        yield Finding(
            "snapshot", CheckStatus.WARNING, detail, "see whether `ulimit -l` or the container limits pinning"
        )

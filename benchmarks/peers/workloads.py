"""What the contenders train. `scripts/workload.py` has the models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    timeout: int  # seconds, after which a job has failed to start or to recover
    slow: bool = False  # training pauses while spares get ready, which would otherwise fight it for the cores
    compiles: bool = False  # each node has a disk of its own for the caches

    def fetch(self) -> None:
        """Download what it needs, so that no job waits for the network."""
        if self is GPT2:
            from huggingface_hub import snapshot_download

            snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])


MLP = Workload("mlp", "Quick set-up", 60)
GPT2 = Workload("gpt2", "Slow set-up", 150, slow=True)
COMPILED = Workload("compiled", "Compiled", 300, slow=True, compiles=True)
WORKLOADS = (MLP, GPT2)

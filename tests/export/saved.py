"""Saves a cold checkpoint without a job, and exports it."""

import contextlib
import io
import json

import torch
import xxhash

from phalanx_launcher.cli.main import run_operator
from phalanx_train.shards.layout import ChunkMetadata, Grid, ShardLayout, TensorMetadata
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.contents.tracked import TrackedObjects

ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


def captured(**objects):
    """One rank's state, as a State of these objects saves it."""
    return TrackedObjects(objects).capture(1)


@torch.no_grad()
def save(folder, *states, pp=1):
    """Write one shard for each state, with all of its tensors."""
    shards = []
    for state in states:
        tensors, tree = flatten(state)
        wholes = {path: TensorMetadata.of(path, each) for path, each in tensors.items()}
        layout = ShardLayout(
            wholes, {path: ChunkMetadata.of(each) for path, each in wholes.items()}, len(tree), Grid(1, pp)
        )
        shard = memoryview(bytearray(layout.size))
        layout.write_frame(shard, tree)
        for path, view in layout.views(shard).items():
            view.copy_(tensors[path])
        shards.append(shard)
    return save_shards(folder, *shards)


def save_shards(folder, *shards):
    """Write these bytes as the ranks' shards."""
    folder.mkdir()
    entries = []
    for rank, shard in enumerate(shards):
        entries.append({"size": len(shard), "xxh3": xxhash.xxh3_64_hexdigest(shard)})
        (folder / f"rank-{rank:05}-{entries[-1]['xxh3']}.safetensors").write_bytes(shard)
    (folder / "manifest.json").write_text(json.dumps({"phalanx_format": 1, "step": 1, "shards": entries}))
    return folder


def export(*arguments):
    """Run `phalanx export`, and return its report."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run_operator(["export", *map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def pretrained(folder, tokens=None, **options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model

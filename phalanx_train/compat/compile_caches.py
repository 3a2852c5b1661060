"""torch's compile caches, an entry at a time. torch calls an entry an artifact.

`save_cache_artifacts` is of no use for that. It returns all that there is, and of the bytes from a second call
`load_cache_artifacts` drops what the first call had; so it would also spoil the script's own call.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch


def watch(before_compile: Callable[[], None], on_artifact: Callable[[str, str, bytes], None]) -> None:
    """Have these called as each compile begins, and with the kind, key and bytes of each artifact that it uses."""
    cache: Any = importlib.import_module("torch.compiler._cache")
    record = cache.CacheArtifactManager.record_artifact

    def record_and_tell(artifact_type: str, key: str, content: Any) -> None:
        record(artifact_type, key, content)
        serializer = cache.AppendingByteSerializer(serialize_fn=cache._serialize_single_cache)
        serializer.append((artifact_type, [cache.CacheArtifactFactory.encode_create(artifact_type, key, content)]))
        on_artifact(artifact_type, key, bytes(serializer.to_bytes()))

    cache.CacheArtifactManager.record_artifact = staticmethod(record_and_tell)

    # Not a registered callback, which `torch.compiler.reset` would drop. Without it, only a waiting spare loads.
    with contextlib.suppress(ImportError, AttributeError):
        handler = importlib.import_module("torch._dynamo.callback").CompilationCallbackHandler
        start = handler.run_start_callbacks

        def tell_and_start(*arguments: Any, **named: Any) -> None:
            before_compile()
            start(*arguments, **named)

        handler.run_start_callbacks = tell_and_start


def folder() -> str:
    """Where this process has its caches now."""
    return str(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def default_folder() -> str:
    """Where they are without TORCHINDUCTOR_CACHE_DIR."""
    return str(importlib.import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir())


def load(data: bytes) -> list[str]:
    """Have torch put an artifact into its caches, and return the keys of the compiled graphs in it."""
    info = torch.compiler.load_cache_artifacts(data)
    return list(info.inductor_artifacts) if info else []


def build_kernels(key: str) -> None:
    """Compile the C++ kernels of a cached graph for the CPU. Artifacts hold a GPU's binaries, but only their source."""
    caches = importlib.import_module("torch._inductor.codecache")
    for graph, *_ in caches.FxGraphCache.iterate_over_candidates(True, None, key):
        if set(graph.device_types) <= {"cpu"}:
            caches.PyCodeCache.load(graph.source_code)

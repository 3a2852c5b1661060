# From the repository's root: docker build --file k8s/Dockerfile --tag IMAGE .
# The image serves the example and the gang controller. BASE may be any image with Python 3.11 or later, and
# keeps its own torch, which must be 2.6 or later. The default has no compiler, which torch.compile needs.
ARG BASE=python:3.12-slim
FROM ${BASE}

# GKE mounts the GPU's driver there, and without it a script would find no GPU.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
# Without libibverbs, NCCL uses TCP in place of InfiniBand or RoCE.
RUN ldconfig --print-cache | grep --quiet libibverbs || ! command -v apt-get \
    || (apt-get update && apt-get install --yes --no-install-recommends ibverbs-providers && rm -r /var/lib/apt/lists)

COPY pyproject.toml constraints.txt README.md LICENSE /tmp/phalanx/
COPY phalanx_train /tmp/phalanx/phalanx_train
COPY launcher /tmp/phalanx/launcher
RUN (! python -c 'import torch' 2>/dev/null || sed --in-place '/^torch==/d' /tmp/phalanx/constraints.txt) \
    && PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir --constraint /tmp/phalanx/constraints.txt /tmp/phalanx \
    && rm -r /tmp/phalanx \
    && (getent passwd 1000 || useradd --uid 1000 --create-home phalanx) \
    && install --directory --owner 1000 /workspace

COPY examples /workspace/examples
WORKDIR /workspace
USER 1000
CMD ["phalanx", "--help"]

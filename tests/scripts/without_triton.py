"""Lets torchtitan be imported beside a torch for CPUs. Only its kernels for mixtures of experts need Triton."""

import sys
import types

kernels = sys.modules["torchtitan.models.moe.kernels"] = types.ModuleType("torchtitan.models.moe.kernels")
kernels.generate_permute_indices = None

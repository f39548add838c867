"""Compiles every launch of the fused forward pass for the compute capability in argv[1], without a GPU.

Prints each kernel's name and its bytes of shared memory, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from latenthive.actors.engine import triton_kernels as kernels
from latenthive.actors.engine.kernels import HeadLayout

target, shared_bytes = GPUTarget("cuda", int(sys.argv[1]), 32), []


def compile_instead_of_launching(kernel, grid):
    def compile_kernel(*args, **options):
        shared_bytes.append((kernel.__name__, kernel.warmup(*args, grid=grid, **options).metadata.shared))

    return compile_kernel


triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
triton.JITFunction.__getitem__ = compile_instead_of_launching

heads, indices = HeadLayout(32, 8, 128), torch.zeros(4, 4, dtype=torch.int32)
hidden, qkv, kv_cache = (torch.zeros(s, dtype=torch.bfloat16) for s in ((4, 2560), (4, 48 * 128), (16, 64, 128)))
kernels.add_and_normalize(hidden.float(), hidden, hidden[0], 1e-6)
kernels.multiply_gated(hidden)
kernels.rotate_and_store(qkv, kv_cache, indices, torch.zeros(4, 64, 2), torch.zeros(40, 128), 1e-6, heads)
for config, split_count in ((kernels.PREFILL_CONFIG, 1), (kernels.DECODE_CONFIG, 4)):
    kernels.compute_attention(qkv, kv_cache, indices, indices, heads, config, split_count)
print(json.dumps(shared_bytes))

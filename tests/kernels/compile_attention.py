"""Compiles a layer's kernels as `compile_all` does. Its arguments: GPU generation, type, layer, type of the cache."""

import sys

import torch

from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions, Branches
from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.ops import triton_ops
from fusegraph.kernels.rope.general import RopeVariant
from fusegraph.kernels.rope.reference import HeadNorms
from tests.kernels.compile_all import ints, main

# Of published models: heads, KV heads, the size of a key, options.
LAYERS = {
    "gpt-oss": (64, 8, 64, AttentionOptions(window=128, sinks=torch.zeros(64))),
    "mistral": (32, 8, 128, AttentionOptions(window=4096)),
    "gemma4-sliding": (16, 8, 256, AttentionOptions(scale=1.0, window=1024)),
    "gemma4-full": (16, 2, 512, AttentionOptions(scale=1.0)),
    "latent": (20, 1, 576, AttentionOptions(scale=0.1, latent_dim=512)),
}


def launch(layer, dtype, fp8):
    ops, (heads, kv_heads, dim, options) = triton_ops(), LAYERS[layer]
    scales, rotations = torch.ones(2) if fp8 else None, torch.zeros(8, 64)
    pool = torch.zeros(32, 1 if options.latent_dim else 2, kv_heads, dim, dtype=FP8 if fp8 else dtype)
    query, weight = torch.zeros(32, heads, dim, dtype=dtype), torch.zeros(512, dtype=dtype)
    if options.latent_dim:
        ops.latent_rope_and_store(
            query[..., :64], query[:, 0], weight, 1e-6, rotations, 1, ints(32), pool, ints(32), scales
        )
    else:
        variant = RopeVariant(dim // 2, keys_as_values=True, value_norm=True, query_growth=0.1, growth_period=16384)
        ops.general_rope_and_store(
            query, rotations, ints(32), pool, ints(32), HeadNorms(weight, weight, 1e-6), variant, scales
        )
    steps = [
        (32, {"tail": ints(32, 17)}),
        (8, {}),
        (16, {}),
        (1, {}),
        (4, {"starts": ints(5)}),
        (1, {"branches": Branches(ints(2, 8), *ints(3, 4))}),
    ]
    for sequences, more in steps:
        view = AttentionMetadata(ints(2, 8), ints(sequences), ints(sequences), ints(32), **more)
        ops.attend(query, pool, view, options._replace(cache_scales=scales))


if __name__ == "__main__":
    cache, layer = sys.argv.pop(), sys.argv.pop()
    main(lambda dtype: launch(layer, dtype, fp8=cache == "fp8"))

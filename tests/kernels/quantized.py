"""Random quantized weights of each kind that the kernels are compiled for."""

import torch

from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.quant.weight import Encoding, QuantizedWeight, pack

# The encoding, the group and the rows of a block. No group means a scale for each row.
KINDS = {
    "FP8 rows": (Encoding.FP8, None, 1),
    "FP8 blocks": (Encoding.FP8, 128, 128),
    "FP8 cut blocks": (Encoding.FP8, 32, 16),
    "INT4": (Encoding.INT4, 128, 1),
    "INT4 zeros 128": (Encoding.INT4, 128, 1),
    "INT4 zeros": (Encoding.INT4, 32, 1),
    "NVFP4": (Encoding.NVFP4, 16, 1),
    "MXFP4": (Encoding.MXFP4, 32, 1),
}


def random_weight(kind, shape, dtype, device="cpu", seed=0):
    """`shape` is `[experts, rows, inputs]` or `[rows, inputs]`. Every code occurs, and a product is about 1."""
    (encoding, group, block_rows), (*experts, rows, inputs) = KINDS[kind], shape
    generator = torch.Generator().manual_seed(seed)

    def between(low, high, *size):
        return torch.empty(*experts, *size).uniform_(low, high, generator=generator)

    codes = between(0, 2**encoding.bits, rows, inputs).byte()
    codes[codes & 0x7F == 0x7F] = 0  # FP8's NaN
    unit = inputs**-0.5 / (100 if encoding is Encoding.FP8 else 4)
    tensors = {"codes": pack(codes.view(-1, inputs), encoding.bits).view(*experts, rows, -1)}
    if group is None or encoding is Encoding.NVFP4:
        tensors["row_scales"] = unit * between(0.5, 2, rows)
    if group is not None:
        scales = between(0.5, 2, -(-inputs // group), -(-rows // block_rows))
        tensors["scales"] = {
            Encoding.FP8: unit * scales,
            Encoding.INT4: (unit * scales).to(dtype),
            Encoding.NVFP4: (scales**4 / 4).to(FP8).view(torch.uint8),
            Encoding.MXFP4: (127.5 + (unit * scales).log2()).byte(),
        }[encoding]
    if "zeros" in kind:
        tensors["zeros"] = between(0, 16, *scales.shape[-2:]).byte()
    on_device = {name: each.to(device) for name, each in tensors.items()}
    fp8 = encoding is Encoding.FP8
    return QuantizedWeight(encoding, inputs, **on_device, group=group or 128, block_rows=block_rows, fp8_inputs=fp8)


def relative_error(actual, exact):
    return float((actual.float() - exact.float()).norm() / exact.float().norm())


def exact_in_fp8(x):
    """Each group has a peak of 448 times a power of two, which differs from token to token."""
    exact = (64 * x.clamp(-6, 6)).to(FP8).to(x.dtype)
    exact[:, ::32] = 448
    return exact / 2 ** (5 + torch.arange(len(x), device=x.device) % 3)[:, None]

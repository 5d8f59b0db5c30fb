"""The LoRA kernels against their reference."""

from itertools import accumulate

import pytest
import torch

from fusegraph.kernels.lora.reference import LoraStacks
from fusegraph.kernels.ops import REFERENCE


@pytest.mark.parametrize(
    ("tokens", "widths", "inputs", "rank", "count", "gated"),
    [
        (1, [40], 1100, 16, 2, False),
        (3, [72, 72], 12000, 16, 2, True),
        pytest.param(2, [40], 6000, 64, 1, False, marks=pytest.mark.full),
        (9, [296, 24, 24], 72, 5, 3, False),
        pytest.param(150, [40, 24], 72, 5, 3, False, marks=pytest.mark.full),
        (7, [264, 264], 600, 8, 2, True),
        pytest.param(13, [130, 64, 3, 3], 600, 40, 11, False, marks=pytest.mark.full),
        pytest.param(2200, [16], 1030, 8, 1, False, marks=pytest.mark.full),
        pytest.param(300, [136, 136], 72, 16, 2, True, marks=pytest.mark.full),
        pytest.param(5, [72], 4200, 256, 1, False, marks=pytest.mark.full),
    ],
)
def test_each_token_gets_its_own_adapter(target, tokens, widths, inputs, rank, count, gated):
    bounds = (0, *accumulate(widths))
    down = target.random(count, len(widths), rank, inputs) / inputs**0.5
    stacks = LoraStacks(down, target.random(count, bounds[-1], rank) / rank**0.5, bounds)
    x, before = target.random(tokens, inputs + 8)[:, :inputs], target.random(tokens, bounds[-1])
    slots = target.ints([(count - token) % (count + 1) for token in range(tokens)])
    x[slots == 0] = torch.nan  # no other token may notice
    actual, expected = before.clone(), before.to(torch.float32, copy=True)
    by_slot, wanted = (ops.sort_tokens(slots, count) for ops in (target.ops, REFERENCE))
    assert all(map(torch.equal, by_slot, wanted))
    actual = target.ops.add_adapters(actual, x, stacks, by_slot, gated)
    wide = LoraStacks(down.float(), stacks.up.float(), bounds)
    expected = REFERENCE.add_adapters(expected, x.float(), wide, wanted, gated)
    target.assert_close(actual / (1 + 3 * gated), expected / (1 + 3 * gated))  # a gate multiplies the error of its `up`
    plain = target.ops.silu_mul(before) if gated else before
    assert torch.equal(actual[slots == 0], plain[slots == 0]) and not torch.equal(actual, plain)

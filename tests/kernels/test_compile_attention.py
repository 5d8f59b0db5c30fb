"""Attention's options compile, and its widest heads fit the shared memory of each card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.early_reads import may_come_before_the_wait
from tests.support.cards import CARDS


# 86 has the least shared memory. Like 80, it has no FP8 type.
@pytest.mark.full
@pytest.mark.parametrize(
    ("generation", "dtype", "layer", "cache"),
    [
        (90, "bfloat16", "mistral", "auto"),
        (90, "bfloat16", "mistral", "fp8"),
        (90, "bfloat16", "gemma4-full", "auto"),
        (90, "bfloat16", "latent", "auto"),
        (90, "float16", "latent", "fp8"),
        (80, "bfloat16", "gpt-oss", "fp8"),
        (86, "bfloat16", "gemma4-sliding", "auto"),
        (86, "bfloat16", "gemma4-full", "auto"),
        (86, "bfloat16", "gemma4-full", "fp8"),
        (86, "bfloat16", "latent", "auto"),
        (86, "float32", "gemma4-full", "auto"),
    ],
)
def test_a_layer_compiles(generation, dtype, layer, cache, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_attention", str(generation), dtype, layer, cache],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    assert {"_ragged", "_split", "_balanced", "_branching", "_merge"} <= {kernel["name"] for kernel in compiled}
    assert [kernel for kernel in compiled if kernel["shared"] > CARDS[generation].shared_bytes] == []
    assert all(copies > 0 for kernel in compiled for copies in kernel["copiesAhead"]), "a loop waits for each block"
    assert all(
        may_come_before_the_wait(kernel["name"], each) for kernel in compiled for each in kernel.get("beforeWait", ())
    )

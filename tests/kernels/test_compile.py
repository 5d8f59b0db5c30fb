"""The interpreter accepts code that the compiler rejects, so every kernel is also compiled."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusegraph import kernels
from tests.kernels.early_reads import READ_EARLY, may_come_before_the_wait
from tests.support.cards import CARDS

QWEN3_8B, SMOLLM2, WIDEST = (32, 8, 128, 151936), (9, 3, 64, 49152), (4, 1, 256, 300)


# The cards 86 and 89 get the same kernels, and have the least shared memory.
@pytest.mark.parametrize(
    ("generation", "dtype", "shape"),
    [
        (90, "bfloat16", QWEN3_8B),
        *(pytest.param(each, "bfloat16", QWEN3_8B, marks=pytest.mark.full) for each in (80, 89, 100, 120)),
        *(
            pytest.param(generation, dtype, shape, marks=pytest.mark.full)
            for generation in (86, 90)
            for dtype, shape in (("float16", SMOLLM2), ("float32", QWEN3_8B), ("bfloat16", WIDEST))
        ),
    ],
)
def test_every_kernel_compiles(generation, dtype, shape, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", *map(str, (generation, dtype, *shape))]
    done = subprocess.run(
        command,
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)

    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*triton.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert all(kernel["cubin"] > 0 for kernel in compiled)
    assert [kernel for kernel in compiled if kernel["shared"] > CARDS[generation].shared_bytes] == []

    # A slight change to attention's loop stops Triton from copying both keys and values ahead, with the same results.
    attention = [kernel for kernel in compiled if kernel["name"] in ("_ragged", "_split", "_balanced", "_branching")]
    assert all(set(kernel["copiesAhead"]) == {2} for kernel in attention), attention

    # The next turn would overwrite those registers, which gives wrong sums now and then.
    assert [kernel for kernel in compiled if kernel["registersInFlight"]] == []

    early = {(kernel["name"], access) for kernel in compiled for access in kernel.get("beforeWait", ())}
    assert all(may_come_before_the_wait(*each) for each in early), early
    assert {name for name, _ in early} == (set(READ_EARLY) if generation >= 90 else set())

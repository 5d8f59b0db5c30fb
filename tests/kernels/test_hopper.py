"""The CUDA C++ kernels. Nothing interprets them, so without a GPU they are only compiled."""

from itertools import accumulate

import pytest
import torch

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import SILU
from fusegraph.kernels.attention import hopper as attention
from fusegraph.kernels.attention.reference import AttentionMetadata, Branches
from fusegraph.kernels.gemm import hopper as hopper_gemm
from fusegraph.kernels.gemm import reference as gemm
from fusegraph.kernels.gemm import triton as gemm_triton
from fusegraph.kernels.gemm.operands import GemmKind
from fusegraph.kernels.nvrtc import compiler, launch
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import Attending, AttentionTile, Gemm, HopperTile, Tuning
from tests.kernels.conftest import Target
from tests.kernels.test_attention import check, mixed_step, paged

WIDE, SHARED = HopperTile(128, 192, 3), HopperTile(128, 256, 4, sharers=2)
SMALL, SPLIT, BOTH = HopperTile(32, 64, 4), HopperTile(32, 64, 3, splits=4), HopperTile(64, 128, 4, 2, 2)
HEAD = HopperTile(128, 128, 7, sharers=2)
HEADS = [(16, 8), (9, 3), (2, 2), (7, 1)]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def hopper(request, monkeypatch):
    """A target whose attention is Hopper's at every load, and that lists the kernels it has launched."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    loads = {Attending(kind, 128, 1): AttentionTile(64, 64, 4, 2, 2) for kind in ("prefill", "beams")}
    monkeypatch.setattr(tuning, "of_device", lambda device: Tuning(True, {}, loads, frozenset(loads)))
    target, original = Target("cuda", request.param), launch.Kernel.launch
    target.launched = []
    monkeypatch.setattr(
        launch.Kernel, "launch", lambda *given: target.launched.append(given[0].name) or original(*given)
    )
    return target


def check_gemm(target, rows, outputs, inputs, tile, gated, biased):
    x = target.random(rows, inputs + 8)[:, :inputs]
    weight = target.random(outputs * (1 + gated), inputs) / inputs**0.5
    bias = target.random(len(weight)) if biased else None
    reference = gemm.gated_linear if gated else gemm.linear
    expected = reference(x.float(), weight.float(), bias.float() if biased else None)
    target.assert_close(gemm_triton.multiply(x, weight, bias, gated, tile), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("gated", "biased"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("tile", [WIDE, SHARED, SMALL, SPLIT, BOTH], ids=str)
def test_gemms(hopper, tile, gated, biased):
    sizes = [(1, 8, 256), (33, 200, 328), (256, 512, 1024), (2200, 2312, 264)]  # the last has many tiles for a block
    for size in sizes:
        check_gemm(hopper, *size, tile, gated, biased)
    assert hopper.launched == ["hopper_product"] * len(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [WIDE, SPLIT], ids=str)
def test_only_the_columns_of_the_buffer_are_written(hopper, tile):
    x, weight, actual = hopper.random(37, 256), hopper.random(72, 256) / 16, hopper.random(37, 104)
    expected = actual.clone()
    gemm_triton.multiply(x, weight, None, False, tile, actual[:, 8:80])
    gemm.linear(x, weight, None, expected[:, 8:80])
    hopper.assert_close(actual, expected)
    assert hopper.launched == ["hopper_product"]


@pytest.mark.gpu
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("tile", "tokens", "heads", "kv_heads", "dim"),
    [
        (HEAD, 1100, 16, 8, 128),
        (HEAD, 5, 1, 1, 128),
        (HopperTile(32, 128, 3), 41, 9, 3, 128),
        (HEAD, 5, 4, 2, 64),
        (HEAD, 300, 0, 8, 128),
    ],
)
def test_a_gemm_rotates_and_stores_heads_of_128(hopper, monkeypatch, tile, tokens, heads, kv_heads, dim, normed):
    monkeypatch.setattr(tuning, "of_device", lambda device: Tuning(True, {Gemm(2048, 1, 1, False, True): tile}))
    x, weight = hopper.random(tokens, 200), hopper.random((heads + 2 * kv_heads) * dim, 200) / 14
    bias = None if normed else hopper.random(len(weight))
    pool, angles = hopper.random(tokens + 9, 2, kv_heads, dim), hopper.random(50, dim // 2).float()
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = HeadNorms(hopper.random(dim), hopper.random(dim), 0.1) if normed else None
    positions = hopper.ints(torch.randint(50, (tokens,), generator=hopper.generator))
    slots = hopper.ints(torch.randperm(len(pool), generator=hopper.generator)[:tokens])
    wide, expected_pool = (x.float(), weight.float(), None if normed else bias.float()), pool.float()
    expected = REFERENCE.project_and_store(*wide, rotations, positions, expected_pool, slots, norms)
    qkv = hopper.ops.project_and_store(x, weight, bias, rotations, positions, pool, slots, norms)
    hopper.assert_close(qkv[:, :heads], expected[:, :heads])
    hopper.assert_close(pool, expected_pool)
    assert hopper.launched == ["hopper_product"] * (dim == 128)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(4, 70, 256), (4, 64, 260), (4, 64, 64)])
def test_a_gemm_that_does_not_fit_goes_to_cublas(hopper, size):
    check_gemm(hopper, *size, SPLIT, False, False)
    assert hopper.launched == []


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
@pytest.mark.parametrize(
    ("chunks", "padding"),
    [
        ([(0, 150)], 0),
        ([(0, 0)], 16),
        ([(140, 37), (0, 1), (64, 64), (15, 2), (0, 0), (0, 0)], 24),
        ([(0, 2100), (0, 0), (1000, 1300), (0, 256)], 300),
        ([(7 * index, index % 5) for index in range(70)], 3),
    ],
)
def test_ragged_prefill(hopper, heads, kv_heads, chunks, padding):
    pool, paging = paged(hopper, [start + count for start, count in chunks], kv_heads, 128)
    positions = [start + offset for start, count in chunks for offset in range(count)] + [0] * padding
    starts = hopper.ints([0, *accumulate(count for _, count in chunks)])
    check(hopper, len(positions), heads, pool, AttentionMetadata(*paging, hopper.ints(positions), starts=starts))
    assert hopper.launched == ["hopper_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
@pytest.mark.parametrize(
    ("contexts", "width", "strides", "depths"),
    [
        ([1000], 256, [256], [2]),
        ([3], 128, [100], [9]),
        ([70, 0, 128], 136, [136, 1, 5], [1, 0, 7]),
        ([700, 33, 256, 129, 1, 515], 256, [256, 256, 70, 200, 256, 3], [1, 2, 3, 4, 5, 2]),
    ],
)
def test_beams(hopper, heads, kv_heads, contexts, width, strides, depths):
    scratch, tokens = 400, len(contexts) * width
    pool, pages = paged(hopper, contexts, kv_heads, 128, scratch)
    search_rows = 1 + torch.randperm(len(contexts), generator=hopper.generator)
    ancestors = torch.zeros(len(contexts) + 1, width * max(depths), dtype=torch.int32)  # slot 0 is NaN
    for search_row, stride, depth in zip(search_rows, strides, depths, strict=True):
        slots = torch.randint(scratch, (stride * depth,), generator=hopper.generator)
        ancestors[search_row, : stride * depth] = len(pool) - scratch + slots
    branches = Branches(*map(hopper.ints, (ancestors, search_rows, strides, depths)))
    view = AttentionMetadata(*pages, hopper.ints(contexts).repeat_interleave(width), branches=branches)
    check(hopper, tokens, heads, pool, view)
    assert hopper.launched == ["hopper_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 1500])
def test_a_chain_that_reuses_its_buffers_replays_to_the_same_bits(hopper, tokens):
    pool, paging = paged(hopper, [tokens + 300], 8, 128)
    view = AttentionMetadata(*paging, hopper.ints(range(300, tokens + 300)), starts=hopper.ints([0, tokens]))
    start, up, down = hopper.random(tokens, 2048), hopper.random(4096, 2048) / 45, hopper.random(2048, 2048) / 45
    scale = torch.ones_like(start[0])

    def chain(pause):
        x, residual = start, start.clone()
        for first, second in ((SHARED, SPLIT), (SMALL, BOTH), (BOTH, WIDE)):
            x = pause(hopper.ops.add_rms_norm(x, residual, scale, 1e-6))
            x = pause(gemm_triton.multiply(x, up, None, True, first))
            x = pause(hopper.ops.attend(x.view(tokens, 16, 128), pool, view)).flatten(1)
            x = pause(gemm_triton.multiply(x, down, None, False, second))
        return x

    expected, graph = chain(lambda x: torch.cuda.synchronize() or x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda x: x)
    wrong = torch.zeros((), device="cuda")
    for _ in range(2000):
        graph.replay()
        wrong += (got != expected).any()
    assert wrong.item() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("chunk", "real"), [((0, 200), 56), ((3000, 250), 3), ((0, 1), 64)])
def test_a_round_that_runs_beside_the_prompts_replays_to_the_same_bits(hopper, chunk, real):
    """Each layer's queries, and its newest keys and values, are written just before, to the same memory."""
    contexts = [0] * (64 - real) + [40 + 1500 * (row % 9 == 0) + 7 * row for row in range(real)]
    pool, prompts, round = mixed_step(hopper, [chunk], contexts, 1, 256, 8, 128)
    start, projection = hopper.random(256, 4096), hopper.random(6144, 4096) / 64
    pages = round.page_table[round.rows, round.positions // 16]
    slots = torch.cat([torch.zeros_like(pages).repeat(3), (16 * pages + round.positions % 16) * (round.context > 0)])
    rotations, positions = hopper.random(1, 128).float(), torch.zeros_like(slots)

    def chain(pause):
        x = start
        for _ in range(4):
            qkv = pause(gemm_triton.multiply(x, projection, None, False, SHARED)).view(256, 48, 128)
            pause(hopper.ops.rope_and_store(qkv, rotations, positions, pool, slots, None))
            x = pause(hopper.ops.attend_mixed(qkv[:, :32], pool, prompts, round)).flatten(1)
        return x, qkv

    (expected, qkv), graph = chain(lambda x: torch.cuda.synchronize() or x), torch.cuda.CUDAGraph()
    exact = REFERENCE.attend_mixed(qkv[:, :32].float(), pool.float(), prompts, round)
    hopper.assert_close(expected, exact.flatten(1))
    with torch.cuda.graph(graph):
        got, _ = chain(lambda x: x)
    wrong = torch.zeros((), device="cuda")
    for _ in range(1000):
        graph.replay()
        wrong += (got != expected).any()
    assert wrong.item() == 0 and "hopper_attention" in hopper.launched


@pytest.mark.parametrize(
    "kernel",
    [
        attention.kernel(False, 4, 8, torch.bfloat16),
        attention.kernel(True, 3, 2, torch.float16),
        hopper_gemm.kernel(SHARED, GemmKind(torch.bfloat16, SILU)),
        hopper_gemm.kernel(HEAD, GemmKind(torch.bfloat16), rotated=True),
        hopper_gemm.kernel(BOTH, GemmKind(torch.float16, biased=True)),
    ],
    ids=["prefill", "beams", "gated", "rotated", "split"],
)
def test_a_kernel_compiles_with_no_spill_and_no_loss_of_overlap(kernel):
    """The assembler only warns when it has to wait after each product, or to ignore a change of registers."""
    cubin, log = compiler.compile_source(kernel.source)
    assert kernel.name.encode() in cubin
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log, log


def test_a_cubin_is_compiled_once_for_each_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled, original = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda source: compiled.append(source) or original(source))
    one, other = (f'extern "C" __global__ void {name}() {{}}' for name in ("one", "other"))
    cubins = [compiler.cubin_of(source) for source in (one, other, one)]
    assert compiled == [one, other]
    assert cubins[0] == cubins[2] != cubins[1]
    with pytest.raises(RuntimeError, match='identifier "unknown" is undefined'):
        compiler.cubin_of("__global__ void broken() { unknown(); }")

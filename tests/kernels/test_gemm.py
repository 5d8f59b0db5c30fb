import pytest
import torch

from fusegraph.kernels import tuning
from fusegraph.kernels.gemm import reference as gemm
from fusegraph.kernels.gemm import triton as gemm_triton
from fusegraph.kernels.ops import triton_ops
from fusegraph.kernels.tuning import Gemm, Tile, Tuning

ONE_ROW, FEW_ROWS = Tile(2, 128, 4, 1), Tile(32, 64, 4, 3)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)], ids=["plain", "chained"])
def dependent_launch(request, monkeypatch):
    if request.param and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs Hopper")
    monkeypatch.setattr(tuning, "of_device", lambda device: Tuning(request.param, {}))


@pytest.mark.parametrize(("gated", "biased"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "tile"),
    [
        (1, 7, 300, ONE_ROW),
        (1, 4, 128, ONE_ROW),
        (1, 1, 24, ONE_ROW),
        (1, 32, 64, FEW_ROWS),
        (5, 70, 200, FEW_ROWS),
        (33, 40, 24, FEW_ROWS),
        (3, 40, 24, None),
    ],
)
def test_gemms(target, dependent_launch, rows, outputs, inputs, tile, gated, biased):
    x = target.random(rows, inputs + 8)[:, :inputs]
    weight = target.random(outputs * (1 + gated), inputs) / inputs**0.5
    bias = target.random(len(weight)) if biased else None
    reference = gemm.gated_linear if gated else gemm.linear
    expected = reference(x.float(), weight.float(), bias.float() if biased else None)
    target.assert_close(gemm_triton.multiply(x, weight, bias, gated, tile), expected)


@pytest.mark.parametrize(("rows", "tile"), [(1, ONE_ROW), (5, FEW_ROWS), (5, None)])
def test_only_the_columns_of_the_buffer_are_written(target, rows, tile):
    x, weight, actual = target.random(rows, 64), target.random(21, 64) / 8, target.random(rows, 40)
    expected = actual.clone()
    gemm_triton.multiply(x, weight, None, False, tile, actual[:, 3:24])
    expected[:, 3:24] = x.float() @ weight.float().T
    target.assert_close(actual, expected)


def test_the_operations_use_the_devices_tiles_for_16_bit_types(target, monkeypatch):
    tiles = {Gemm(16, 32, 32, False): FEW_ROWS, Gemm(1, 32, 32, True): ONE_ROW}
    used, multiply = [], gemm_triton.multiply
    monkeypatch.setattr(tuning, "of_device", lambda device: Tuning(False, tiles))
    monkeypatch.setattr(gemm_triton, "multiply", lambda *given: used.append(given[4]) or multiply(*given))
    x, weight = target.random(1, 48), target.random(20, 48) / 7
    target.assert_close(target.ops.linear(x, weight, None), gemm.linear(x, weight, None))
    target.assert_close(target.ops.gated_linear(x, weight, None), gemm.gated_linear(x, weight, None))
    assert used == ([None, None] if target.dtype == torch.float32 else [FEW_ROWS, ONE_ROW])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "tile"), [(1, Tile(2, 1024, 4, 1)), (4, FEW_ROWS)])
def test_a_chain_that_reuses_its_buffers_replays_to_the_same_bits(dependent_launch, rows, tile):
    ops, generator = triton_ops(), torch.Generator("cuda").manual_seed(0)
    start, *weights = (
        torch.randn(count, 2048, generator=generator, device="cuda").div(45).bfloat16() for count in (rows, 4096, 2048)
    )
    scale = torch.ones_like(start[0])

    def chain(pause):
        x, residual = start, start.clone()
        for _ in range(8):
            x = pause(ops.add_rms_norm(x, residual, scale, 1e-6))
            x = pause(gemm_triton.multiply(x, weights[0], None, True, tile))
            x = pause(gemm_triton.multiply(x, weights[1], None, False, tile))
        return x

    expected, graph = chain(lambda x: torch.cuda.synchronize() or x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda x: x)
    wrong = torch.zeros((), device="cuda")
    for _ in range(10_000):
        graph.replay()
        wrong += (got != expected).any()
    assert wrong.item() == 0

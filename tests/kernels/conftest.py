import pytest
import torch

from fusegraph.kernels.ops import triton_ops

# The interpreter's bfloat16 arithmetic is wrong, so that type is checked on a GPU only.
TARGETS = [
    pytest.param(("cpu", torch.float32), id="interpreted-float32"),
    pytest.param(("cpu", torch.float16), id="interpreted-float16", marks=pytest.mark.full),
    pytest.param(("cuda", torch.float32), id="float32", marks=pytest.mark.gpu),
    pytest.param(("cuda", torch.float16), id="float16", marks=pytest.mark.gpu),
    pytest.param(("cuda", torch.bfloat16), id="bfloat16", marks=pytest.mark.gpu),
]


class Target:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self.ops = triton_ops()
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape):
        return torch.randn(*shape, generator=self.generator).to(self.device, self.dtype)

    def ints(self, values):
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)

    def assert_close(self, actual, expected):
        tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[self.dtype]
        torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.fixture(params=TARGETS)
def target(request):
    if request.param[0] == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, Triton compiles and does not interpret")
    return Target(*request.param)

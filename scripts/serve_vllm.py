"""`vllm serve`, with `--load-format dummy` drawing its weights as Fusegraph draws a shape's. Run it in vLLM's Python.

vLLM's own dummy weights all lie within 0.001 of 0, the norms' too. A router's bias then outweighs its input, or the
input fades to nothing, so that all tokens go to the same few experts and a step reads only those.

python scripts/serve_vllm.py FOLDER --load-format dummy --port 8001
"""

import sys
from typing import Any

import torch
from vllm.entrypoints.cli.main import main
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

DEVIATION = 0.02
MXFP4_EXPONENT = 120  # gives random codes about that deviation
ONES = ("norm.weight", "norm_1.weight", "norm_2.weight", "router.scale", "per_expert_scale", "layer_scalar")

_draw_dummies = DummyModelLoader.load_weights


def draw_weights(loader: DummyModelLoader, model: torch.nn.Module, config: Any) -> None:
    _draw_dummies(loader, model, config)
    for name, tensor in model.state_dict().items():
        if name.endswith(ONES):
            tensor.fill_(1)
        elif tensor.dtype == torch.uint8 and "scale" in name:
            tensor.fill_(MXFP4_EXPONENT)
        elif tensor.is_floating_point() and "scale" not in name:
            tensor.normal_(0, DEVIATION)


DummyModelLoader.load_weights = draw_weights  # also in the engine's process, which imports this file

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()

"""Has auto-round write a checkpoint in GPTQ's or AWQ's format, and save the weights that it rounded them to.

It patches transformers and writes into the working directory, so it runs as a program of its own.
"""

import gc
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers.modeling_utils  # noqa: F401 (it looks for `datasets`, and must not find the empty one)
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(source, out, tokenizer, kind, options):
    sys.modules["datasets"] = MagicMock(__spec__=MagicMock())  # rounding to the nearest needs no calibration data
    gc.collect = lambda *generation: 0  # it collects several times for each layer, which takes most of its time
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    settings = {"bits": 4, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "amp": False} | json.loads(options)
    rounder = AutoRound(model, AutoTokenizer.from_pretrained(tokenizer), low_cpu_mem_usage=False, **settings)
    rounded, _ = rounder.quantize()
    save_file({name: each.clone() for name, each in rounded.state_dict().items()}, Path(out, "rounded.safetensors"))
    rounder.save_quantized(str(Path(out, "quantized")), format=kind)


if __name__ == "__main__":
    main(*sys.argv[1:])

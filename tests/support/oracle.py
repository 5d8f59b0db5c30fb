"""What transformers computes for a checkpoint."""

from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache


@cache
def oracle(folder, dtype=torch.float32, device="cpu"):
    only_whole = '"mistral3"' in Path(folder, "config.json").read_text()  # no class reads its text model alone
    model = (AutoModelForImageTextToText if only_whole else AutoModelForCausalLM).from_pretrained(folder, dtype=dtype)
    if model.config.model_type == "gpt_oss":  # transformers 5.17 clamps at 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)
    return model.to(device).eval()


@torch.no_grad()
def oracle_logits(folder, prompt, answer, dtype=torch.float32, device="cpu"):
    """The logits that each token of `answer` follows from, in one uncached pass."""
    tokens = torch.tensor([[*prompt, *answer[:-1]]], device=device)
    return oracle(folder, dtype, device)(tokens, use_cache=False).logits[0, len(prompt) - 1 :].float().cpu()


def _rounded(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@torch.no_grad()
def fp8_logits(folder, prompt, tokens, scales=(1, 1)):
    """Like `oracle_logits`, through a cache that rounds what it is given."""
    model = oracle(folder)

    class Rounding(DynamicCache):
        def update(self, keys, values, *rest, **more):
            return super().update(_rounded(keys, scales[0]), _rounded(values, scales[1]), *rest, **more)

    ids = torch.tensor([[*prompt, *tokens[:-1]]])
    return model(ids, past_key_values=Rounding(config=model.config), use_cache=True).logits[0, len(prompt) - 1 :]


def assert_greedy(folder, prompts, answers, count):
    """Each answer has `count` tokens, and each of them is the oracle's first choice."""
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert len(tokens) == count
        logits = oracle_logits(folder, prompt, tokens)
        gap = float((logits.amax(-1) - logits[range(count), tokens]).max())
        assert tokens == logits.argmax(-1).tolist(), f"a token is {gap:.1e} below the best; under 1e-5 that is a tie"

"""What transformers computes for a checkpoint."""

from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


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


def assert_greedy(folder, prompts, answers, count):
    """Each answer has `count` tokens, and each of them is the oracle's first choice."""
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert len(tokens) == count
        logits = oracle_logits(folder, prompt, tokens)
        gap = float((logits.amax(-1) - logits[range(count), tokens]).max())
        assert tokens == logits.argmax(-1).tolist(), f"a token is {gap:.1e} below the best; under 1e-5 that is a tie"

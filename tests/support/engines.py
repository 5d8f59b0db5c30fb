"""Starting engines on each platform, and running requests through them."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch

from fusegraph.core.request import Caller, ModelFiles, Request, Sampling
from fusegraph.core.settings import Settings
from fusegraph.engine.builder import build_engine
from fusegraph.kernels.ops import REFERENCE, triton_ops
from tests.support.tape import tape_platform

PLATFORMS = ["eager", "tape", pytest.param("cuda", marks=pytest.mark.gpu)]
GRAPH_PLATFORMS = PLATFORMS[1:]
CHEAP_PLATFORMS = ["eager", pytest.param("tape", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
LIMITS = {"maxBatchSize": 4, "maxPrefillTokens": 64, "maxContextTokens": 256}

_ids = itertools.count()


def start(folder, platform="eager", draft=None, dtype="float32", weights="Checkpoint", **spec):
    """`platform` is "eager" (the CPU product), "tape", "interpreter" (the tape over Triton's kernels) or "cuda"."""
    settings = settings_for(folder, platform, draft, dtype, weights, **spec)
    return build_engine(settings, ModelFiles(folder, draft), platform=platform_for(platform))


def settings_for(folder, platform="eager", draft=None, dtype="float32", weights="Checkpoint", **spec):
    spec = {"model": {"uri": str(folder), "dtype": dtype, "weights": weights}, "memory": {"kvCacheMiB": 1}} | spec
    spec["limits"] = {key: value for key, value in (LIMITS | spec.get("limits", {})).items() if value is not None}
    spec["gpu"] = {"count": int(platform == "cuda")}
    if draft is not None:
        spec["mtp"] = spec.get("mtp", {}) | {"draft": {"uri": str(draft)}}
    if "mtp" in spec:
        spec["mtp"] = {"adaptive": False} | spec["mtp"]  # or what a test sees would depend on the clock
    return Settings.model_validate(spec)


def platform_for(name):
    if name not in ("tape", "interpreter"):
        return None
    return tape_platform(REFERENCE if name == "tape" else triton_ops())


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    finish: str | None = None
    cached: int = 0
    runs: list = field(default_factory=list)  # how many tokens each output held
    logprobs: list = field(default_factory=list)
    error: str | None = None
    beams: list | None = None
    fault: str | None = None
    prompt_logprobs: tuple | None = None


def greedy(max_tokens, **more):
    return Sampling(max_tokens=max_tokens, temperature=0, **more)


def submit(engine, prompt, sampling, session=None, adapter=None, **caller):
    request = Request(next(_ids), prompt, sampling, session, caller=Caller(tag=session, **caller), adapter=adapter)
    engine.submit(request)
    return request.id


def advance(engine, answers):
    for output in engine.step():
        answer = answers[output.id]
        assert answer.finish is None, "output after the end"
        if output.prompt_logprobs is not None:
            assert output.tokens and not answer.tokens, "prompt log-probabilities without the first tokens"
            answer.prompt_logprobs = output.prompt_logprobs
        answer.tokens += output.tokens
        answer.runs.append(len(output.tokens))
        answer.logprobs += output.logprobs or []
        answer.beams, answer.fault = output.beams, output.error and output.fault
        answer.finish, answer.cached, answer.error = output.finish, output.cached_tokens, output.error


def drain(engine, answers=None):
    answers = defaultdict(Answer) if answers is None else answers
    while engine.busy:
        advance(engine, answers)
    status = engine.status()
    kv = status["kv"]
    assert kv["freeTokens"] == kv["totalTokens"] or status["sessions"]["open"], "pages leaked"
    return answers


def leave_only(engine, blocks):
    """Take all but so many of the pool's blocks away. Returns a function that gives them back."""
    pool = engine.scheduler.blocks
    withheld = pool.take(pool.total - blocks)
    return lambda: [pool.give_back(block) for block in withheld]


def answer(engine, prompts, sampling):
    """Run the prompts together. `sampling` is one for all, or a list."""
    each = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
    ids = [submit(engine, prompt, own) for prompt, own in zip(prompts, each, strict=True)]
    answers = drain(engine)
    return [answers[request_id] for request_id in ids]


def generate(engine, prompts, sampling):
    return [each.tokens for each in answer(engine, prompts, sampling)]


def logits_along(engine, prompt, count):
    """Decode greedily, and return the tokens and the `[count, vocab]` logits that the steps left in their buffer."""
    submit(engine, prompt, greedy(count, ignore_eos=True))
    engine._ahead = 0  # or the next step would overwrite them
    buffer = engine._runner.decoder.logits._buffers[None]
    tokens, logits = [], []
    while engine.busy:
        for output in engine.step():
            tokens += output.tokens
            logits.append(buffer[: engine.capacity.vocab_size].float().cpu().clone())
    return tokens, torch.stack(logits)


def random_prompts(lengths, seed=0, vocab=300):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocab, (length,), generator=generator).tolist() for length in lengths]

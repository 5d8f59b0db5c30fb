"""Attention and FFN workers as `fusegraph serve` processes, whose answers can be read as token ids."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import tokenizers

from tests.server.serving import eventually
from tests.support.engines import random_prompts
from tests.support.oracle import assert_greedy

PROMPTS = random_prompts([5, 70, 16, 33])
COUNT = 12
SETTINGS = (
    *("model.dtype=float32", "memory.kvCacheMiB=8", "limits.maxBatchSize=4", "limits.maxPrefillTokens=64"),
    "disaggregation.ffn.attentionPerFfn=2",
)


def flags(*settings):
    return [f"--set={each}" for each in settings]


def with_numbers(folder, out):
    """A copy of a checkpoint whose tokenizer writes each token as its id."""
    out = shutil.copytree(folder, out, dirs_exist_ok=True)
    vocab = {str(token): token for token in range(json.loads((out / "config.json").read_text())["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(out / "tokenizer.json"))
    return out


def complete(server, prompt):
    response = server.complete(prompt=prompt, max_tokens=COUNT, temperature=0, ignore_eos=True)
    assert response.status_code == 200, response.text
    return [int(word) for word in response.json()["choices"][0]["text"].split()]


def assert_answers(model, *servers):
    """All of them at once, and each with several requests at once."""
    pairs = [(server.ready(), prompt) for server in servers for prompt in PROMPTS]
    with ThreadPoolExecutor(len(pairs)) as threads:
        answers = list(threads.map(complete, *zip(*pairs, strict=True)))
    assert_greedy(model, [prompt for _, prompt in pairs], answers, COUNT)


def total(servers, *names):
    return sum(server.status()["ffn"][name] for server in servers for name in names)


def served(ffns):
    return total(ffns, "tokens"), total(ffns, "exchanges")


def assert_nothing_local(attention, ffns, layers, before=(0, 0)):
    """Every layer of every step went to an FFN worker. `before` is what those had served for others."""

    def sent():
        return before[0] + total(attention, "tokens"), before[1] + total(attention, "replayed", "eager")

    eventually(lambda: sent() == served(ffns))
    for server in attention:
        status = server.status()
        steps = status["graphs"]["replays"] + status["graphs"]["eagerRuns"]
        exchanges = status["ffn"]["replayed"] + status["ffn"]["eager"]
        # Start-up makes one pass that is no step, and every pass can be split in two.
        assert 0 < steps * layers < exchanges <= 2 * (steps + 1) * layers, (steps, exchanges)
        assert status["ffn"]["overlapped"] > 0
        assert status["kv"]["freeTokens"] == status["kv"]["totalTokens"]

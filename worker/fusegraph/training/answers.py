"""Makes the training data, by having the engine answer the prompts."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from fusegraph.core.request import Request, Sampling
from fusegraph.engine.engine import Engine
from fusegraph.errors import InvalidSettings, RequestRejected
from fusegraph.text.tokenizer import Tokenizer, load_tokenizer
from fusegraph.training.recipe import Recipe

log = logging.getLogger(__name__)

TrainingPrompt = Sequence[Mapping[str, Any]] | Sequence[int]

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and one of the model's answers to it, as token ids."""

    prompt: Sequence[int]
    answer: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


def encode(prompts: Sequence[TrainingPrompt], folder: Path) -> list[tuple[int, ...]]:
    """The distinct prompts as token ids. A repeat could land on both sides of the split, and flatter the estimate."""
    is_chat = [len(prompt) > 0 and isinstance(prompt[0], Mapping) for prompt in prompts]
    tokenizer = load_tokenizer(folder) if any(is_chat) else None
    templated = tokenizer is not None and _has_template(tokenizer)
    if tokenizer is not None and not templated:
        log.info("The model has no chat template, so it continues the prompts as plain text")
    encoded = []
    for number, (prompt, chat) in enumerate(zip(prompts, is_chat, strict=True), 1):
        if isinstance(prompt, str) or len(prompt) == 0:
            raise InvalidSettings(f"Prompt {number} must be a list of messages or of token ids, and not empty.")
        if tokenizer is None or not chat:
            encoded.append(tuple(cast(Sequence[int], prompt)))
            continue
        messages = cast(Sequence[Mapping[str, Any]], prompt)
        try:
            if templated:
                encoded.append(tuple(tokenizer.encode_chat(messages)))
            else:
                encoded.append(tuple(tokenizer.encode("\n\n".join(message["content"] for message in messages))))
        except RequestRejected as error:
            raise InvalidSettings(f"Prompt {number} cannot be used. {error}") from None
    return list(dict.fromkeys(encoded))


def _has_template(tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    except RequestRejected:
        return False
    return True


def answer(
    engine: Engine, prompts: list[tuple[int, ...]], recipe: Recipe, progress: Callable[[int, int], None]
) -> tuple[list[Example], list[Example]]:
    """Answers the prompts. Returns the examples to train on, and greedy ones of other prompts to judge by."""
    context = engine.capacity.max_context_tokens
    usable = [prompt for prompt in prompts if len(prompt) + 2 <= context]
    if len(usable) < 2:
        raise InvalidSettings(
            f"Training needs at least 2 different prompts that fit the context of {context} tokens, "
            f"and there are {len(usable)}. A useful head takes thousands."
        )
    if skipped := len(prompts) - len(usable):
        log.warning("Skipping %d of the prompts: they fill the context of %d tokens", skipped, context)
    chance = random.Random(recipe.seed)
    chance.shuffle(usable)
    held_out = min(max(round(_HELD_OUT_SHARE * len(usable)), 1), _MOST_HELD_OUT)
    # The greedy answers run together, because one sampled row makes the whole step pay for sampling.
    asked = [(prompt, 0.0) for prompt in usable]
    asked += [(prompt, recipe.temperature) for prompt in usable[held_out:] for _ in range(recipe.answers - 1)]
    requests = []
    for index, (prompt, temperature) in enumerate(asked):
        length = min(recipe.answer_tokens, context - len(prompt))
        requests.append(Request(index, list(prompt), Sampling(length, temperature, seed=chance.getrandbits(63))))

    began = time.monotonic()
    answers = _run(engine, requests, progress)
    seconds, tokens = time.monotonic() - began, sum(map(len, answers))
    log.info("Wrote %d answers, %d tokens, in %.1f s (%.0f tokens/s)", len(answers), tokens, seconds, tokens / seconds)
    examples = [Example(request.prompt, tokens) for request, tokens in zip(requests, answers, strict=True)]
    return examples[held_out:], examples[:held_out]


def _run(engine: Engine, requests: list[Request], progress: Callable[[int, int], None]) -> list[list[int]]:
    """Returns each request's tokens. Unlike `LLM` it makes no text, which would cost more than a small model's step."""
    answers: list[list[int]] = [[] for _ in requests]
    waiting, finished = iter(requests), 0
    room = 2 * engine.capacity.max_batch_size
    while finished < len(requests):
        for request in itertools.islice(waiting, room):
            engine.submit(request)
        room = 0
        for output in engine.step():
            answers[output.id] += output.tokens
            if output.finish is not None:
                room += 1
        finished += room
        progress(finished, len(requests))
    return answers

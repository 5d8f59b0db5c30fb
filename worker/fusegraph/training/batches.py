"""Examples of like length, padded into batches that stay on the device."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fusegraph.training.answers import Example

ALIGNMENT = 16  # attention kernels copy a mask whose rows are not aligned


@dataclass(frozen=True, slots=True, eq=False)
class TrainingBatch:
    """Examples that are padded to one width, for one update."""

    tokens: Tensor  # [sequences, width + steps]; the last columns are padding for the steps to look ahead into
    scored: Tensor  # [scored]: indices into [sequences * width] of the positions whose next token is to be drafted
    spans: list[int]  # how many scored positions each sequence has
    width: int
    first_scored: int  # the lowest scored position in any sequence


def make_batches(examples: list[Example], steps: int, batch_tokens: int, device: torch.device) -> list[TrainingBatch]:
    useful = [example for example in examples if _scored(example, steps)]
    useful.sort(key=lambda example: (_width(example), len(example.prompt)), reverse=True)
    return [_batch(group, steps, device) for group in _groups(useful, batch_tokens)]


def choose_vocabulary(examples: list[Example], size: int, vocab_size: int) -> Tensor:
    """The ids that the head can draft, in rising order: the answers' commonest, then the prompts', then the lowest."""
    in_answers = Counter(token for example in examples for token in example.answer)
    in_prompts = Counter(token for example in examples for token in example.prompt)
    ranked = sorted(range(vocab_size), key=lambda token: (-in_answers[token], -in_prompts[token]))
    return torch.tensor(sorted(ranked[:size]))


def rarest_token(examples: list[Example], vocab_size: int) -> int:
    """The highest id among those that the examples use least."""
    counts = Counter(token for example in examples for token in (*example.prompt, *example.answer))
    return min(reversed(range(vocab_size)), key=counts.__getitem__)


def _scored(example: Example, steps: int) -> range:
    # The answer's first token is never drafted, and the last step reads a feature from `steps` positions back.
    return range(max(len(example.prompt), steps), len(example) - 1)


def _width(example: Example) -> int:
    return -(-len(example) // ALIGNMENT) * ALIGNMENT


def _groups(widest_first: list[Example], batch_tokens: int) -> Iterator[list[Example]]:
    start = 0
    while start < len(widest_first):
        count = max(batch_tokens // _width(widest_first[start]), 1)
        yield widest_first[start : start + count]
        start += count


def _batch(group: list[Example], steps: int, device: torch.device) -> TrainingBatch:
    width = _width(group[0])
    tokens = np.zeros((len(group), width + steps), np.int64)
    for row, example in zip(tokens, group, strict=True):
        row[: len(example)] = [*example.prompt, *example.answer]
    spans = [_scored(example, steps) for example in group]
    scored = np.concatenate([row * width + np.arange(span.start, span.stop) for row, span in enumerate(spans)])
    return TrainingBatch(
        tokens=torch.from_numpy(tokens).to(device),
        scored=torch.from_numpy(scored).to(device),
        spans=list(map(len, spans)),
        width=width,
        first_scored=min(span.start for span in spans),
    )

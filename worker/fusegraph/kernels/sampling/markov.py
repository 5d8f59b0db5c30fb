"""Greedy drafts under a plain Markov head, which biases each draft's logits by the token before."""

import torch
from torch import Tensor


def markov_drafts(
    logits: Tensor, anchors: Tensor, embedding: Tensor, weight: Tensor, token_ids: Tensor | None
) -> Tensor:
    """The int32 `[rows, steps]` drafts that follow the tokens `anchors`, as the target's ids.

    Each step's bias, `weight @ embedding[token before]`, is added to the contiguous `[rows, steps, vocab]` logits.
    `token_ids` has the target's id for each of their columns. Unless those rise, a tie may go either way.
    """
    drafts = [anchors]
    for own in logits.unbind(1):
        own += embedding.index_select(0, drafts[-1]) @ weight.T
        best = own.argmax(-1).int()
        drafts.append(best if token_ids is None else token_ids.index_select(0, best))
    return torch.stack(drafts[1:], dim=1)

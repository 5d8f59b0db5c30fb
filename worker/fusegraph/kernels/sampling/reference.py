"""Chooses tokens, for the target and for drafts. The logits are split evenly among the entries of `rows`."""

import torch
from torch import Tensor

from fusegraph.core.step_plan import NO_TOKEN
from fusegraph.kernels.sampling import noise, tables
from fusegraph.kernels.sampling.scores import adjusted, tempered
from fusegraph.kernels.sampling.tables import SamplingTable

LEAST_RESIDUAL = 1e-20  # the share of a probability that is left even if rounding makes both distributions equal


def argmax(logits: Tensor) -> Tensor:
    """The first largest entry of each row, as int32."""
    return logits.argmax(-1).int()


def top_chance(logits: Tensor) -> Tensor:
    """The probability of each row's likeliest token, in float32."""
    # Row by row: a copy of a wide round's logits takes hundreds of MiB, which no estimate has.
    return 1 / torch.stack([(row - row.max()).exp_().sum(dtype=torch.float32) for row in logits])


def residual(target: Tensor, proposal: Tensor) -> Tensor:
    """What a rejected draft is replaced from, not normalized. A proposal that is NaN takes nothing away."""
    return torch.maximum(target - proposal.nan_to_num(0), target * LEAST_RESIDUAL)


def sample(
    logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable, offsets: Tensor | None = None
) -> Tensor:
    """The int32 token that follows each position, from contiguous `[tokens, vocab]` logits.

    A draft stands if the result equals it. In most rows the result is simply the target's own draw. In a row that
    resamples it is the draft with probability min(1, p / q), and else a draw from the residual; so it too follows p.

    It is `NO_TOKEN` if any logit is NaN or plus infinity, even one that a mask bans.

    Where rows have unequal shares, `rows` names each token's, and `offsets` counts the drafts before it.
    """
    width = len(logits) // len(rows)
    every = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    chosen = torch.empty_like(positions)
    for index, (row, position) in enumerate(zip(rows.repeat_interleave(width).tolist(), positions, strict=True)):
        settings, offset = table.settings[row], index % width if offsets is None else int(offsets[index])
        has_draft = offset < table.drafted[row] and (offsets is not None or offset < width - 1)
        scores = adjusted(logits[index], table, row, int(position), offset)
        if settings[tables.TEMPERATURE]:
            scores = tempered(scores, settings)
            if settings[tables.RESAMPLES] and has_draft:
                assert table.proposals is not None
                target, proposal, draft = (
                    scores.softmax(0),
                    table.proposals[row, offset],
                    table.tokens[row, position + 1],
                )
                scores = residual(target, proposal).log()
                if noise.uniform(settings, noise.ACCEPT, position, draft) * proposal[draft] < target[draft]:
                    scores[draft] = torch.inf
            scores = scores + noise.gumbel(settings, noise.TARGET, position, every)
        chosen[index] = scores.argmax() if logits[index].max() < torch.inf else NO_TOKEN
    return chosen


def draw(logits: Tensor, token_ids: Tensor | None, rows: Tensor, positions: Tensor, settings: Tensor) -> Tensor:
    """Draw each row's draft at its temperature alone, as an index into its logits. `token_ids` are their target ids.

    A row that does not resample uses the very noise that the target will, so that the two agree as often as they can.
    """
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    chosen = argmax(logits)
    for index, own in enumerate(settings[rows]):
        if temperature := own.view(torch.float32)[tables.TEMPERATURE]:
            stream = noise.DRAFT if own[tables.RESAMPLES] else noise.TARGET
            scores = logits[index].float() / temperature + noise.gumbel(own, stream, positions[index], token_ids)
            chosen[index] = scores.argmax()
    return chosen

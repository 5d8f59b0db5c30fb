"""How many prompt tokens a step may compute. The planner fills a step up to that, and the runner captures for it."""

from dataclasses import dataclass
from functools import cached_property

from fusegraph.core import buckets

# Every running answer waits for the whole step, so a mixed step is kept smaller than a prefill. But much below this
# size the GEMMs of experts are bound by reading their weights.
EFFICIENT_TOKENS = 2048
BALANCED_TOKENS = 256  # a GPU multiplies a matrix by so many tokens in about the time that it takes to read it
SPREAD = 2  # a mixed step takes at least one in so many of the prompt tokens that wait


@dataclass(frozen=True)
class TokenBudget:
    """The sizes of a step that follow from `limits.maxPrefillTokens` and the model."""

    max_prefill_tokens: int
    speculates: bool = False
    sparsity: float = 1  # the tokens of a step, over those that one expert gets

    @property
    def max_mixed_tokens(self) -> int:
        """The most tokens of a mixed step, in which prompts and a round share one forward pass."""
        return max(self.max_prefill_tokens // 2, min(self.max_prefill_tokens, EFFICIENT_TOKENS))

    @property
    def max_round_tokens(self) -> int:
        """The largest round in a mixed step. A larger one would crowd the prompts out, so it has a pass of its own."""
        return self.max_mixed_tokens // 2

    @cached_property
    def mixed_sizes(self) -> list[int]:
        """The sizes that a mixed step is padded to."""
        ladder = buckets.MIXED_TOKENS_WITH_DRAFTS if self.speculates else buckets.MIXED_TOKENS
        return buckets.buckets(ladder, self.max_mixed_tokens)

    def for_prompts(self, round_tokens: int, backlog: int) -> int:
        """The prompt tokens of a step whose round has that many, drafts included, while a `backlog` of them waits.

        Every round reads the weights anyway, so the backlog costs least if it is spread over the next few.
        """
        if round_tokens == 0:
            return self.max_prefill_tokens
        if round_tokens > self.max_round_tokens:
            return self.max_mixed_tokens
        wanted = max(round_tokens + 1 + backlog // SPREAD, round(BALANCED_TOKENS * self.sparsity))
        return buckets.fit(self.mixed_sizes, min(wanted, self.max_mixed_tokens)) - round_tokens

"""Which shape a step runs at."""

from collections.abc import Iterator, Sequence
from itertools import product

from fusegraph.core import buckets
from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.settings import BeamLimits
from fusegraph.core.step_plan import MAX_PREFILL_ROWS
from fusegraph.core.token_budget import TokenBudget
from fusegraph.runner.graphs.shapes import (
    HEAD_ROWS,
    BeamStep,
    CatchUp,
    DecodeStep,
    FirstPick,
    MixedStep,
    PackedStep,
    Prefill,
    ScoringPrefill,
    Shape,
)

LEAST_LOGITS_ROWS = 8  # with fewer, scoring a prompt would read the head again for nearly every token


class CaptureSizes:
    """The shapes that an engine captures, and the one that a step of a given size runs at.

    With `padded`, steps take one of the shapes in `all` or `scoring`, captured or not, so that eager runs equal
    replays. Start-up captures `all`, and the others wait for their first use.
    """

    def __init__(
        self,
        max_batch_size: int,
        budget: TokenBudget,
        drafts: DraftCounts,
        beam: BeamLimits,
        padded: bool,
        catches_up: bool = False,
    ) -> None:
        self._budget, self._drafts, self._padded = budget, drafts, padded
        self._prefill_rows = min(max_batch_size, MAX_PREFILL_ROWS)
        self._rows = buckets.buckets(buckets.ROWS, max_batch_size)
        self._tokens = buckets.buckets(buckets.TOKENS, budget.max_prefill_tokens)
        self._mixed_rows = buckets.buckets(buckets.MIXED_ROWS, max_batch_size)
        self._searches = buckets.buckets(buckets.SEARCHES, beam.max_requests)
        self._widths = buckets.buckets(buckets.WIDTHS, beam.max_width)
        shapes: list[Shape] = [self._prefill_at(tokens) for tokens in self._tokens]
        shapes += self._round_shapes()
        shapes += dict.fromkeys(self._mixed_shapes())
        shapes += [self._catch_up(self._prefill_at(tokens)) for tokens in self._tokens if catches_up]
        shapes += [BeamStep(searches, width) for searches in self._searches for width in self._widths]
        shapes += [FirstPick(searches) for searches in reversed(self._searches)]
        self.all: Sequence[Shape] = sorted(shapes, key=lambda shape: -shape.tokens)
        self.logits_rows = max(LEAST_LOGITS_ROWS, *(shape.logits_rows for shape in shapes))
        self._scored_tokens = buckets.buckets(buckets.SCORED_TOKENS, budget.max_prefill_tokens)
        self.scoring: Sequence[Shape] = [self._scoring(self._prefill_at(tokens)) for tokens in self._scored_tokens]

    def prefill(self, tokens: int, rows: int, scores: bool = False) -> Prefill:
        sizes = self._scored_tokens if scores else self._tokens
        shape = self._prefill_at(buckets.fit(sizes, tokens)) if self._padded else Prefill(tokens, rows)
        return self._scoring(shape) if scores else shape

    def row_bucket(self, rows: int) -> int:
        return self._fit(self._rows, rows)

    def round(self, rows: int, steps: int) -> DecodeStep:
        return DecodeStep(self.row_bucket(rows), steps)

    def packed(self, rows: int, average: int) -> PackedStep:
        rows = self.row_bucket(rows)
        return PackedStep(rows, self._drafts.reach(rows, average), average)

    def mixed(self, prompt_tokens: int, prompts: int, rows: int, steps: int) -> MixedStep | None:
        """The shape of one pass for those prompts and that round, or None if the round is too large to share one."""
        own = DecodeStep(rows, steps)
        tokens = prompt_tokens + own.tokens
        if own.tokens > self._budget.max_round_tokens or tokens > self._budget.max_mixed_tokens:
            return None
        if not self._padded:
            return MixedStep(Prefill(tokens, prompts), own)
        return self._mixed_at(buckets.fit(self._budget.mixed_sizes, tokens), buckets.fit(self._mixed_rows, rows), steps)

    def catch_up(self, tokens: int, rows: int) -> CatchUp:
        return self._catch_up(self.prefill(tokens, rows))

    def first_pick(self, searches: int) -> FirstPick:
        return FirstPick(self._fit(self._searches, searches))

    def beam_width(self, width: int) -> int:
        return self._fit(self._widths, width)

    def beam_step(self, searches: int, width: int) -> BeamStep:
        return BeamStep(self._fit(self._searches, searches), self.beam_width(width))

    def _fit(self, sizes: Sequence[int], size: int) -> int:
        return buckets.fit(sizes, size) if self._padded else size

    def _prefill_at(self, tokens: int) -> Prefill:
        return Prefill(tokens, min(tokens, self._prefill_rows))

    def _catch_up(self, shape: Prefill) -> CatchUp:
        return CatchUp(shape.tokens, shape.rows)

    def _round_shapes(self) -> Iterator[DecodeStep]:
        for rows in self._rows:
            for steps in self._drafts.captured(rows):
                yield DecodeStep(rows, steps)
                if (reach := self._drafts.reach(rows, steps)) > steps:
                    yield PackedStep(rows, reach, steps)

    def _mixed_shapes(self) -> Iterator[MixedStep]:
        for tokens, rows, steps in product(self._budget.mixed_sizes, self._mixed_rows, self._drafts.captured(1)):
            if (shape := self._mixed_at(tokens, rows, steps)).rows:
                yield shape

    def _mixed_at(self, tokens: int, rows: int, steps: int) -> MixedStep:
        most_rows = min(tokens, self._budget.max_round_tokens) // (steps + 1)
        return MixedStep(self._prefill_at(tokens), DecodeStep(min(rows, most_rows), steps))

    def _scoring(self, shape: Prefill) -> ScoringPrefill:
        """The scoring form of a prefill, sized so that its logits fit the buffer that the other steps need anyway."""
        return ScoringPrefill(shape.tokens, shape.rows, min(shape.tokens, self.logits_rows, HEAD_ROWS))

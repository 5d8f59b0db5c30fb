"""What the device knows of each running sequence. Steps derive their inputs from it and commit their tokens to it."""

from dataclasses import dataclass

import torch

from fusegraph.arena import Fields, make_arena
from fusegraph.kernels import tables
from fusegraph.kernels.logprobs import REPORT_COLUMNS
from fusegraph.kernels.rounds import RESULT_TOKENS, RowTable
from fusegraph.plan import MAX_PREFILL_ROWS, NOT_DRAFTED, pages_for


@dataclass(frozen=True, slots=True)
class RowLayout:
    max_batch_size: int
    max_context_tokens: int
    max_steps: int
    stop_ids: int
    vocab_size: int
    keeps_proposals: bool

    @property
    def positions(self) -> int:
        """A round at the very end of the context still indexes past it, though it stores no state there."""
        return self.max_context_tokens + self.max_steps + 2

    @property
    def result_drafts(self) -> int:
        """The column from which a guided round shows the next drafts."""
        return RESULT_TOKENS + self.max_steps + 1

    @property
    def fields(self) -> Fields:
        rows, width = self.max_batch_size + 1, self.max_steps + 1
        return {
            "tokens": (rows, self.positions),
            "page_table": (rows, pages_for(self.positions)),
            **dict.fromkeys(("length", "limit", "live", "drafted"), (rows,)),
            "stop_ids": (rows, self.stop_ids),
            "settings": (rows, tables.COLUMNS),
            "round_rows": (self.max_batch_size,),
            "chunk_rows": (MAX_PREFILL_ROWS,),
            "chunk_positions": (MAX_PREFILL_ROWS,),
            "chunk_starts": (MAX_PREFILL_ROWS + 1,),
            "results": (MAX_PREFILL_ROWS + self.max_batch_size, self.result_drafts + self.max_steps),
            "logprobs": (MAX_PREFILL_ROWS + self.max_batch_size * width, REPORT_COLUMNS),
            "marks": (rows, self.vocab_size),
            "bias": (rows, self.vocab_size),
            "masks": (rows, width, -(-self.vocab_size // 32)),
            "proposals": (rows, self.max_steps * self.keeps_proposals, self.vocab_size),
        }


class Rows:
    """Row 0 is padding: it is never live, and its page table names page 0."""

    def __init__(self, layout: RowLayout, device: torch.device) -> None:
        self.layout = layout
        self.arena, views = make_arena(layout.fields, device)

        self.tokens = views["tokens"]  # prompt and answer, and after them the drafts
        self.page_table = views["page_table"]
        self.length = views["length"]  # committed tokens; once prefilled, all but the last have state
        self.limit = views["limit"]  # the length at which the row ends
        self.live = views["live"]  # 0 once it has ended: the step that the host launched ahead then changes nothing
        self.drafted = views["drafted"]
        self.stop_ids = views["stop_ids"]  # padded with -1
        self.sampling = tables.SamplingTable(
            settings=views["settings"],
            tokens=self.tokens,
            drafted=self.drafted,
            marks=views["marks"],
            bias=views["bias"].view(torch.float32),
            masks=views["masks"],
            proposals=views["proposals"].view(torch.float32) if layout.keeps_proposals else None,
        )

        # This step's work, padded with row 0, and what came of it.
        self.round_rows = views["round_rows"]
        self.chunk_rows = views["chunk_rows"]
        self.chunk_positions = views["chunk_positions"]  # of each chunk's first token, in its sequence
        self.chunk_starts = views["chunk_starts"]  # of the same token, in the batch
        self.results = views["results"]  # by row
        self.logprobs = views["logprobs"]  # by token
        self.chunk_results, self.round_results = self.results.tensor_split([MAX_PREFILL_ROWS])
        self.chunk_logprobs, self.round_logprobs = self.logprobs.tensor_split([MAX_PREFILL_ROWS])

        self.length[0] = 1
        self.drafted[0] = NOT_DRAFTED
        self.sampling.settings[0, tables.LOGPROBS] = -1

    @property
    def table(self) -> RowTable:
        fields = self.tokens, self.page_table, self.length, self.limit, self.live, self.drafted, self.stop_ids
        return RowTable(*fields, self.sampling.marks)

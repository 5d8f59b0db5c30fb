"""What the device knows of each running sequence. Steps derive their inputs from it and commit their tokens to it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fusegraph.core.cache_groups import PagedGroup
from fusegraph.core.step_plan import END_OF_ANSWER, MAX_PREFILL_ROWS, NOT_DRAFTED, pages_for
from fusegraph.kernels.gdn.spans import STATE_COLUMNS
from fusegraph.kernels.sampling import tables
from fusegraph.kernels.sampling.logprobs import REPORT_COLUMNS
from fusegraph.kernels.step.reference import RESULT_TOKENS, RowTable
from fusegraph.kernels.step.suffix import SuffixTable
from fusegraph.runner.state.arena import ArenaFields, make_arena


@dataclass(frozen=True, slots=True)
class RowLayout:
    """The sizes of a `RequestTable`."""

    max_batch_size: int
    max_context_tokens: int
    max_prefill_tokens: int
    max_steps: int
    stop_ids: int
    vocab_size: int
    keeps_proposals: bool
    groups: tuple[PagedGroup, ...]  # each has a page table
    packs: bool = False  # whether some rounds are packed
    answer_tokens: int = 0  # in the ring of recent answers

    @property
    def positions(self) -> int:
        """A round at the very end of the context still indexes past it, though it stores no state there."""
        return self.max_context_tokens + self.max_steps + 2

    @property
    def result_drafts(self) -> int:
        """The column from which a guided round shows the next drafts."""
        return RESULT_TOKENS + self.max_steps + 1

    @property
    def fields(self) -> ArenaFields:
        rows, width = self.max_batch_size + 1, self.max_steps + 1
        return {
            "tokens": (rows, self.positions),
            **{_page_table(group): (rows, pages_for(self.positions)) for group in self.groups},
            **dict.fromkeys(("length", "limit", "live", "drafted", "behind", "adapters"), (rows,)),
            "state_table": (rows, STATE_COLUMNS),
            "stop_ids": (rows, self.stop_ids),
            "settings": (rows, tables.COLUMNS),
            "confidence": (rows, self.max_steps),
            "scopes": (rows, 2),
            "answers": (self.answer_tokens,),
            "answer_scopes": (2, self.answer_tokens),
            "oldest_answer": (1,),
            "draft_limit": (1,),
            "round_rows": (self.max_batch_size,),
            "chunk_rows": (MAX_PREFILL_ROWS,),
            "chunk_positions": (MAX_PREFILL_ROWS,),
            "chunk_starts": (MAX_PREFILL_ROWS + 1,),
            "results": (MAX_PREFILL_ROWS + self.max_batch_size, self.result_drafts + self.max_steps),
            "logprobs": (MAX_PREFILL_ROWS + self.max_batch_size * width, REPORT_COLUMNS),
            "prompt_logprobs": (self.max_prefill_tokens, REPORT_COLUMNS),
            "marks": (rows, self.vocab_size),
            "bias": (rows, self.vocab_size),
            "masks": (rows, width, -(-self.vocab_size // 32)),
            "proposals": (rows, self.max_steps if self.keeps_proposals else 0, self.vocab_size),
        }


class RequestTable:
    """The device's tables of the running sequences, with a row for each.

    Row 0 is padding: it is never live, and its page tables name page 0.
    """

    def __init__(
        self, layout: RowLayout, device: torch.device, scratch_maps: Mapping[PagedGroup, Tensor] | None = None
    ) -> None:
        """`scratch_maps` are those of the `CachePool`."""
        self.layout, self.scratch_maps = layout, scratch_maps or {}
        self.arena, views = make_arena(layout.fields, device)

        self.tokens = views["tokens"]  # prompt and answer, and after them the drafts
        self.length = views["length"]  # committed tokens; once prefilled, all but the last have state
        self.limit = views["limit"]  # the length at which the row ends
        self.live = views["live"]  # 0 once it has ended: the step that the host launched ahead then changes nothing
        self.drafted = views["drafted"]
        self.behind = views["behind"]  # 1 if it is in `StepPlan.behind`
        self.state_table = views["state_table"]  # where its recurrent state is; see `kernels.gdn.spans`
        self.adapters = views["adapters"]  # the slot of its adapter
        self.stop_ids = views["stop_ids"]  # padded with -1
        # For each draft, how likely it stands along with those before it. Only packed rounds read that.
        self.confidence = views["confidence"].view(torch.float32)
        self.suffixes = SuffixTable(
            tokens=self.tokens,
            length=self.length,
            drafted=self.drafted,
            confidence=self.confidence,
            scopes=views["scopes"],
            answers=views["answers"].fill_(END_OF_ANSWER),
            answer_scopes=views["answer_scopes"],
            oldest=views["oldest_answer"],
        )
        self.sampling = tables.SamplingTable(
            settings=views["settings"],
            tokens=self.tokens,
            drafted=self.drafted,
            marks=views["marks"],
            bias=views["bias"].view(torch.float32),
            masks=views["masks"],
            proposals=views["proposals"].view(torch.float32) if layout.keeps_proposals else None,
        )
        # What the step kernels take, for each paged group. They differ only in their page table.
        self.tables = {
            group: RowTable(
                tokens=self.tokens,
                page_table=views[_page_table(group)],
                length=self.length,
                limit=self.limit,
                live=self.live,
                drafted=self.drafted,
                stop_ids=self.stop_ids,
                marks=self.sampling.marks,
            )
            for group in layout.groups
        }
        self.table = self.tables[layout.groups[0]]  # for the kernels that read no page table
        self.page_tables = {f"rows.{_page_table(group)}": table.page_table for group, table in self.tables.items()}

        # This step's work, padded with row 0, and what came of it.
        self.round_rows = views["round_rows"]
        self.draft_limit = views["draft_limit"]  # the most that a row of a packed round verifies
        self.chunk_rows = views["chunk_rows"]
        self.chunk_positions = views["chunk_positions"]  # of each chunk's first token, in its sequence
        self.chunk_starts = views["chunk_starts"]  # of the same token, in the batch
        self.results = views["results"]  # by row
        self.logprobs = views["logprobs"]  # by token
        self.prompt_logprobs = views["prompt_logprobs"]  # by token of a prefill, for the token after it
        self.chunk_results, self.round_results = self.results.tensor_split([MAX_PREFILL_ROWS])
        self.chunk_logprobs, self.round_logprobs = self.logprobs.tensor_split([MAX_PREFILL_ROWS])

        self.length[0] = 1
        self.drafted[0] = NOT_DRAFTED
        self.sampling.settings[0, tables.LOGPROBS] = self.sampling.settings[0, tables.PROMPT_LOGPROBS] = -1


def _page_table(group: PagedGroup) -> str:
    return f"page_table[{group.name}]"

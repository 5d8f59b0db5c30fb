"""The target's forward pass in a prefill. Only each chunk's last token goes on to the head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fusegraph.batch import Batch, Ends
from fusegraph.models.dense import DenseModel, Hidden

NARROW_TOKENS = 256  # below this a layer takes about as long as reading its weights, however few tokens it has


@dataclass(frozen=True, slots=True)
class PromptPass:
    model: DenseModel
    taps: tuple[int, ...]

    def __call__(self, batch: Batch, state: Sequence[Tensor], last: Tensor) -> Hidden:
        """The head's input for the tokens `last`, one for each sequence, and the features of all tokens."""
        hidden, features = self.model(batch, state, self.taps)
        return Hidden(hidden.index_select(0, last), features)


@dataclass(frozen=True, slots=True)
class NarrowingPass(PromptPass):
    """In the last block the other tokens only store their keys and values."""

    def __call__(self, batch: Batch, state: Sequence[Tensor], last: Tensor) -> Hidden:
        if len(batch.token_ids) < NARROW_TOKENS:
            return PromptPass.__call__(self, batch, state, last)
        view = replace(batch.view, positions=batch.view.positions.index_select(0, last), starts=None)
        return self.model.at(Ends(last, view), batch, state, self.taps)


def choose_pass(model: DenseModel, taps: tuple[int, ...] | None) -> PromptPass:
    """`taps` are the drafter's, or None if it reads no hidden states."""
    reads_output = taps is not None and (not taps or len(model.blocks) in taps)
    return (NarrowingPass if model.narrows and not reads_output else PromptPass)(model, taps or ())

"""DSpark's Markov heads. The drafts of a block are computed at once, so these add what each owes to the one before."""

import torch
from torch import Tensor

from fusegraph.models.dflash.config import DFlashConfig
from fusegraph.models.formats.unquantized import UnquantizedLinear
from fusegraph.models.layer_factory import LayerFactory

NAME = "markov_head"


class MarkovHead:
    """A low-rank bias of the logits, from the token before."""

    def __init__(self, config: DFlashConfig, make: LayerFactory) -> None:
        rank = config.markov_rank
        self.embedding = make.parameters.stacked({f"{NAME}.markov_w1.weight": config.layers.vocab_size}, rank)
        self._out = make.linear({f"{NAME}.markov_w2": config.draft_vocab_size}, rank)

    @property
    def plain_weight(self) -> Tensor | None:
        """The matrix whose product with the embedded token before is the whole bias, if there is one."""
        return self._out.weight if type(self) is MarkovHead and isinstance(self._out, UnquantizedLinear) else None

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    def bias(self, before: Tensor, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One draft's bias and the next state. `before` is the embedded token before; a state starts at 0."""
        return self._out(before), state


class GatedMarkovHead(MarkovHead):
    """A Markov head whose bias is gated by the draft's hidden state."""

    def __init__(self, config: DFlashConfig, make: LayerFactory) -> None:
        super().__init__(config, make)
        rank = config.markov_rank
        self._gate = make.linear({f"{NAME}.gate_proj": rank}, make.hidden_size + rank, bias=True)

    def bias(self, before: Tensor, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self._out(before * self._gate(torch.cat([hidden, before], dim=1)).sigmoid()), state


class RecurrentMarkovHead(MarkovHead):
    """A Markov head that carries a state through the block."""

    def __init__(self, config: DFlashConfig, make: LayerFactory) -> None:
        super().__init__(config, make)
        rank = config.markov_rank
        self._joint = make.linear({f"{NAME}.joint_proj": 3 * rank}, 2 * rank + make.hidden_size, bias=True)

    def bias(self, before: Tensor, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        keep, candidate, output = self._joint(torch.cat([state, before, hidden], dim=1)).chunk(3, dim=1)
        return self._out(output.tanh()), torch.lerp(candidate.tanh(), state, keep.sigmoid())


MARKOV_HEADS = {"vanilla": MarkovHead, "gated": GatedMarkovHead, "rnn": RecurrentMarkovHead}

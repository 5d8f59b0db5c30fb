"""What a training run is asked for, and what it gives back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusegraph.core.settings import MAX_STEPS
from fusegraph.errors import InvalidSettings
from fusegraph.models.dflash.config import usual_aux_layers

_DEFAULT_SECONDS = 60.0
_DEFAULT_EPOCHS = 20.0
_STEPS = {"eagle3": (3, 8), "dflash": (7, MAX_STEPS), "dspark": (7, MAX_STEPS)}  # each method's usual and most
_BLOCK_AUX_LAYERS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The options of `fusegraph train-draft`, under the same names."""

    method: str = "eagle3"
    seconds: float | None = None
    epochs: float | None = None
    answers: int = 2  # for each prompt: one greedy, the others sampled
    temperature: float = 0.8  # of the sampled ones
    answer_tokens: int = 256
    steps: int | None = None
    layers: int | None = None  # of a DFlash or DSpark head
    draft_vocab: int = 16384
    taps: Sequence[int] | None = None  # the layers whose inputs the head reads
    batch_tokens: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in _STEPS:
            raise InvalidSettings(f"--method is {self.method!r}, but must be one of {', '.join(_STEPS)}.")
        if self.layers is not None and not self._drafts_blocks:
            raise InvalidSettings("--layers is for the methods dflash and dspark. An EAGLE-3 head has one layer.")
        for name in ("seconds", "epochs", "temperature", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InvalidSettings(f"{_option(name)} is {value}, but must be a finite number above 0.")
        for name, least, most in (
            ("answers", 1, math.inf),
            ("steps", 1, _STEPS[self.method][1]),
            ("layers", 1, 16),
            ("answer_tokens", 2, math.inf),
            ("draft_vocab", 2, math.inf),
            ("batch_tokens", 1, math.inf),
            ("seed", 0, 2**32 - 1),
        ):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and least <= value <= most):
                expected = f"{least} or more" if most == math.inf else f"from {least} to {most}"
                raise InvalidSettings(f"{_option(name)} is {value}, but must be an integer, {expected}.")

    @property
    def limits(self) -> tuple[float, float]:
        """The seconds and the epochs, of which the first to run out ends training."""
        if self.seconds is None and self.epochs is None:
            return _DEFAULT_SECONDS, _DEFAULT_EPOCHS
        return self.seconds or math.inf, self.epochs or math.inf

    @property
    def draft_steps(self) -> int:
        return self.steps or _STEPS[self.method][0]

    def head_layers(self, layers: int) -> int:
        """The head's layers, for a target with this many."""
        return self.layers or (min(max(layers // 8, 2), 5) if self._drafts_blocks else 1)

    @property
    def _drafts_blocks(self) -> bool:
        return self.method != "eagle3"

    def aux_layers(self, layers: int) -> list[int]:
        """The layers whose inputs the head reads, in a target with this many: `taps`, or else the default."""
        if self.taps is None:
            if layers > 6 and self._drafts_blocks:
                return sorted(set(usual_aux_layers(layers, _BLOCK_AUX_LAYERS)))
            if layers > 6:
                return [2, layers // 2, layers - 3]
            return sorted({0, layers // 2, layers - 1})
        taps = list(self.taps)
        if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= layers:
            raise InvalidSettings(f"--tap names the layers {taps}, but they must rise and lie in 0 to {layers - 1}.")
        return taps


@dataclass(frozen=True, slots=True)
class Report:
    """The result of a training run. Its figures are for greedy decoding of prompts that were kept out of training."""

    output: Path
    tokens_per_round: float  # the target's own token included
    accuracy: list[float]  # of each draft step, given the right tokens before it


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")

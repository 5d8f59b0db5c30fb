"""The shapes of steps, which are also the keys of their graphs."""

import math
from dataclasses import dataclass
from typing import ClassVar

HEAD_ROWS = 512  # tokens whose logits exist at once; from here on the GEMM is no longer bound by reading the head


@dataclass(frozen=True, slots=True)
class Prefill:
    """A prefill of `tokens` in all, from `rows` prompts."""

    tokens: int
    rows: int

    @property
    def logits_rows(self) -> int:
        return self.rows


@dataclass(frozen=True, slots=True)
class ScoringPrefill(Prefill):
    """A prefill that also gives the log-probabilities of prompt tokens."""

    head_rows: int  # the tokens whose logits are computed together

    @property
    def logits_rows(self) -> int:
        return max(self.rows, self.head_rows)


@dataclass(frozen=True, slots=True)
class CatchUp(Prefill):
    """A prefill of the drafter alone."""

    @property
    def logits_rows(self) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class DecodeStep:
    """A decode step of `rows` sequences, each of which verifies `steps` drafts."""

    rows: int
    steps: int

    @property
    def tokens(self) -> int:
        return self.rows * (self.steps + 1)

    @property
    def logits_rows(self) -> int:
        return self.tokens


@dataclass(frozen=True, slots=True)
class PackedStep(DecodeStep):
    """A decode step whose rows verify `average` drafts each, and up to `steps` for one."""

    average: int

    @property
    def tokens(self) -> int:
        return self.rows * (self.average + 1)

    @property
    def logits_rows(self) -> int:
        return self.rows * (self.steps + 1)  # its drafter's may be that many


@dataclass(frozen=True, slots=True)
class MixedStep:
    """A prefill and a round in one forward pass. The round's tokens are the last of the prefill's."""

    prefill: Prefill
    round: DecodeStep

    @property
    def tokens(self) -> int:
        return self.prefill.tokens

    @property
    def rows(self) -> int:
        return self.round.rows

    @property
    def steps(self) -> int:
        return self.round.steps

    @property
    def logits_rows(self) -> int:
        return self.prefill.logits_rows + self.round.logits_rows


@dataclass(frozen=True, slots=True)
class FirstPick:
    """The choice of the first tokens of some beam searches, from their prefilled prompts."""

    searches: int

    tokens: ClassVar[int] = 0

    @property
    def chunk(self) -> tuple[int, int]:
        return self.searches, 1

    @property
    def logits_rows(self) -> int:
        return self.searches


@dataclass(frozen=True, slots=True)
class BeamStep:
    """One more token for each beam of some searches."""

    searches: int
    width: int

    @property
    def tokens(self) -> int:
        return self.searches * self.width

    @property
    def chunk(self) -> tuple[int, int]:
        """The searches, and the beams of each, whose logits are computed together."""
        return max(min(HEAD_ROWS // self.width, self.searches), 1), min(self.width, HEAD_ROWS)

    @property
    def logits_rows(self) -> int:
        return math.prod(self.chunk)


Shape = Prefill | DecodeStep | MixedStep | FirstPick | BeamStep

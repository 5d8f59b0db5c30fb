"""The loads of the scenarios that can run beam searches, and the settings that an engine needs for them."""

from collections.abc import Iterable
from dataclasses import dataclass

from fusegraph.core.beam_params import Search
from fusegraph.core.request import Sampling
from fusegraph.core.settings import Settings
from fusegraph.errors import FusegraphError, InvalidSettings

_MOST_PREFILL_TOKENS = 65536


@dataclass(frozen=True)
class SearchLoad:
    """The load of a search scenario. It runs each `batch` size at each `context` length."""

    name: str
    options: tuple[str, ...]  # the fields below that a user can change
    width: int
    context: tuple[int, ...]
    batch: tuple[int, ...] = (1, 2, 4, 8)
    tokens: int = 3
    items: int = 0  # how many the catalog has; 0: no catalog
    codes: int = 1024  # the ids that each of an item's tokens is drawn from
    repeats: int = 1
    requests: int = 0  # how many a run over HTTP sends; there `batch` is the number of clients
    may_be_greedy: bool = False  # a width of 1 is plain decoding, and not a search with one beam

    @property
    def greedy(self) -> bool:
        return self.may_be_greedy and self.width == 1

    @property
    def cells(self) -> list[tuple[int, int]]:
        return [(context, batch) for context in self.context for batch in self.batch]

    @property
    def prefill_limit(self) -> str:
        """The `--set` that lets one step prefill a whole batch. Only then do its searches advance together."""
        return f"limits.maxPrefillTokens={min(max(self.batch) * max(self.context), _MOST_PREFILL_TOKENS)}"

    @property
    def limits(self) -> list[str]:
        """The limits that are just enough for this load, in the form of `--set`."""
        most = max(self.batch)
        of_beams = [f"beam.maxWidth={self.width}", f"beam.maxSteps={self.tokens}", f"beam.maxRequests={most}"]
        return [*([] if self.greedy else of_beams), f"limits.maxBatchSize={most}"]

    def sampling(self, catalog: int | None = None) -> Sampling:
        return Sampling(max_tokens=self.tokens, ignore_eos=True, beam=Search(self.width, catalog=catalog))

    def check(self, settings: Settings) -> None:
        """Refuse limits that the user set too low, before an engine takes its time to start."""
        beam, most = settings.beam, max(self.batch)
        of_beams = [
            ("beam.maxWidth", beam.max_width, self.width),
            ("beam.maxSteps", beam.max_steps, -(-self.tokens * self.width // beam.max_width)),
            ("beam.maxRequests", beam.max_requests, most),
        ]
        for field, value, needed in (
            *([] if self.greedy else of_beams),
            ("limits.maxBatchSize", settings.limits.max_batch_size, most),
            ("limits.maxContextTokens", settings.limits.max_context_tokens, max(self.context) + self.tokens),
        ):
            if value is not None and value < needed:
                raise InvalidSettings(f"{self.name} needs {field} {needed}, but it is set to {value}. Unset it.")
        if beam.catalog is not None:
            raise InvalidSettings(f"{self.name} reads no catalog file. Unset beam.catalog.")
        if self.items > self.codes**self.tokens:
            raise InvalidSettings(
                f"{self.tokens} tokens of {self.codes} codes make {self.codes**self.tokens} different items, not "
                f"{self.items}. Lower items, or raise codes."
            )


def check_beam_lengths(lengths: Iterable[int], beams: int, tokens: int) -> None:
    if (whole := sum(length == tokens for length in lengths)) != beams:
        raise FusegraphError(f"A search gave {whole} beams of {tokens} tokens, not {beams}, so it would mislead.")


_SHAPE = ("width", "context", "batch", "tokens")
SEARCHES = {
    load.name: load
    for load in (
        SearchLoad(
            "beam", (*_SHAPE, "items", "codes", "repeats"), width=256, context=(1000, 5000), items=1_000_000, repeats=8
        ),
        SearchLoad("beam-memory", _SHAPE, width=1024, context=(4000,)),
        SearchLoad(
            "beam-http",
            (*_SHAPE, "requests", "repeats"),
            width=256,
            context=(5000,),
            batch=(4,),
            repeats=3,
            requests=64,
        ),
        SearchLoad("profile", _SHAPE, width=1, context=(512, 4096), batch=(1,), tokens=33, may_be_greedy=True),
    )
}

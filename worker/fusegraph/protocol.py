"""What goes into the engine and what comes out: plain data, in token ids, with no torch."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fusegraph.errors import RequestRejected
from fusegraph.search import Beam, Search, is_integer

MAX_STOP_TOKENS = 32  # of a request; the model's own end tokens come on top
MAX_LOGPROBS = 20  # alternatives for each token

_NEUTRAL_IN_A_SEARCH: dict[str, tuple[float | None, ...]] = {
    "temperature": (0, 1),
    "top_k": (0, -1),
    **dict.fromkeys(("top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "min_tokens"), (0,)),
    **dict.fromkeys(("logprobs", "json_schema", "regex"), (None,)),
}

Finish = Literal["stop", "length"]
Stage = Literal["Downloading", "Loading", "Capturing", "Serving"]
Progress = Callable[[Stage, int, int], None]  # stage, done, total


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The local folders of the checkpoints that the settings name."""

    target: Path
    draft: Path | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    min_p: float = 0.0  # drop tokens less likely than this share of the likeliest
    presence_penalty: float = 0.0  # these two count the answer's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one the prompt's too
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0  # no stop token comes before the answer has this many
    logprobs: int | None = None  # report each token's log-probability, and this many alternatives
    json_schema: Mapping[str, Any] | None = None  # the answer is JSON of this schema,
    regex: str | None = None  # or matches this pattern
    beam: Search | None = None  # search instead of sampling; `max_tokens` is then at most `Capacity.longest_search`

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None


class Logprobs(NamedTuple):
    """Of one generated token, by the model's own distribution: before temperature, penalties, bias and masks."""

    chosen: float
    top: list[tuple[int, float]]  # token id and log-probability, the likeliest first


@dataclass(frozen=True, slots=True)
class Request:
    id: int  # never reused while the engine runs
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    session: str | None = None  # keeps its state for the next request of this name; such requests take turns
    pause_after: int | None = None  # stop after so many tokens, and keep its state in place until it is aborted


@dataclass(frozen=True, slots=True)
class Output:
    """The tokens that one step added to a request. When `finish` is "stop", the last one is the stop token.

    A search has two outputs: an empty one when it has chosen its first tokens, and the last, with `beams`. The tokens
    of that are the best beam's.
    """

    id: int
    tokens: list[int]
    finish: Finish | None
    cached_tokens: int  # of the prompt, taken from the prefix cache
    logprobs: list[Logprobs] | None = None  # one for each token, if asked for
    error: str | None = None  # why the answer cannot go on. `finish` is then "length", and the answer a failure
    beams: list[Beam] | None = None  # the best first; fewer than asked for, or none, if no more are legal
    unavailable: bool = False  # the `error` is another worker's failure, not the request's: it may be sent again


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a started engine takes, after unset limits were lowered to fit."""

    vocab_size: int
    max_context_tokens: int
    max_batch_size: int
    max_prefill_tokens: int
    eos_token_ids: tuple[int, ...]
    max_beam_width: int = 1
    max_beam_steps: int = 1
    max_sessions: int = 0

    def longest_search(self, width: int) -> int:
        """In tokens. What is reserved for a search at full width lets a narrower one run longer."""
        return self.max_beam_width * self.max_beam_steps // width

    def check(self, prompt: Sequence[int], sampling: Sampling) -> None:
        """Raise `RequestRejected` unless the engine can run this request to its end."""
        self._check_length(len(prompt), sampling.max_tokens)
        self._check_ids("prompt", prompt)
        if len(sampling.stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestRejected(
                f"stop_token_ids has {len(sampling.stop_token_ids)} entries; the limit is {MAX_STOP_TOKENS}.",
                "stop_token_ids",
            )
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_bias(sampling.logit_bias or {})
        seed, logprobs, least = sampling.seed, sampling.logprobs, sampling.min_tokens
        most = sampling.max_tokens or self.max_context_tokens - len(prompt)
        for name, valid, expected in (
            ("temperature", 0 <= sampling.temperature < math.inf, "a finite number, 0 or more"),
            ("top_p", 0 <= sampling.top_p <= 1, "between 0 and 1"),
            ("top_k", is_integer(sampling.top_k) and sampling.top_k >= -1, "a positive integer, or 0 or -1 for off"),
            ("seed", seed is None or (is_integer(seed) and -(2**63) <= seed < 2**64), "a 64-bit integer"),
            ("min_p", 0 <= sampling.min_p <= 1, "between 0 and 1"),
            ("presence_penalty", -2 <= sampling.presence_penalty <= 2, "between -2 and 2"),
            ("frequency_penalty", -2 <= sampling.frequency_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0.01 <= sampling.repetition_penalty <= 100, "between 0.01 and 100; 1 is off"),
            ("min_tokens", is_integer(least) and 0 <= least <= most, f"an integer from 0 to max_tokens ({most})"),
            (
                "logprobs",
                logprobs is None or (is_integer(logprobs) and 0 <= logprobs <= MAX_LOGPROBS),
                f"an integer from 0 to {MAX_LOGPROBS}",
            ),
        ):
            if not valid:
                raise RequestRejected(f"{name} is {getattr(sampling, name)}, but must be {expected}.", name)
        if sampling.beam is not None:
            self._check_search(sampling.beam, sampling)

    def _check_search(self, search: Search, sampling: Sampling) -> None:
        search.check(self.max_beam_width)
        for adjustment in search.adjustments:
            self._check_ids("logits_processors", list(adjustment.values))
        if (sampling.max_tokens or 0) > (longest := self.longest_search(search.width)):
            raise RequestRejected(
                f"max_tokens is {sampling.max_tokens}, but a search of width {search.width} can run for {longest} "
                f"tokens (beam.maxWidth {self.max_beam_width} times beam.maxSteps {self.max_beam_steps}, over the "
                "width). Lower one of the two.",
                "max_tokens",
            )
        for name, neutral in _NEUTRAL_IN_A_SEARCH.items():
            if getattr(sampling, name) not in neutral:
                param = "response_format" if name in ("json_schema", "regex") else name
                raise RequestRejected(f"{param} is not supported with beam search. Leave it out.", param)
        if search.catalog is not None and (sampling.stop_token_ids or search.stop):
            raise RequestRejected(
                "With a catalog every beam is a whole item, so stop tokens and stop strings cannot be given.",
                "stop_token_ids" if sampling.stop_token_ids else "stop",
            )

    def _check_length(self, prompt_tokens: int, max_tokens: int | None) -> None:
        if prompt_tokens == 0:
            raise RequestRejected("The prompt is empty; it needs at least one token.", "prompt")
        if max_tokens is not None and not (is_integer(max_tokens) and max_tokens >= 1):
            raise RequestRejected(f"max_tokens is {max_tokens}, but must be an integer, 1 or more.", "max_tokens")
        limit = f"the context limit is {self.max_context_tokens} tokens (limits.maxContextTokens)"
        room = self.max_context_tokens - prompt_tokens
        if room < 1:
            raise RequestRejected(
                f"The prompt has {prompt_tokens} tokens, but {limit}, answer included. Shorten the prompt.",
                "prompt",
                "context_length_exceeded",
            )
        if max_tokens is not None and max_tokens > room:
            raise RequestRejected(
                f"The prompt has {prompt_tokens} tokens and max_tokens is {max_tokens}, but {limit}. "
                f"Shorten the prompt or lower max_tokens to {room}.",
                "max_tokens",
                "context_length_exceeded",
            )

    def _check_bias(self, bias: Mapping[int, float]) -> None:
        self._check_ids("logit_bias", list(bias))
        for token, value in bias.items():
            if not -100 <= value <= 100:
                raise RequestRejected(
                    f"logit_bias gives the token {token} a bias of {value}, but it must be between -100 and 100.",
                    "logit_bias",
                )

    def _check_ids(self, name: str, ids: Sequence[int]) -> None:
        with suppress(TypeError, OverflowError):  # without running Python for each token of a long prompt
            array("I").fromlist(list(ids))  # takes only integers, and none below 0
            if not len(ids) or max(ids) < self.vocab_size:
                return
        for token in ids:
            if not (is_integer(token) and 0 <= token < self.vocab_size):
                raise RequestRejected(
                    f"{name} holds the token id {token!r}, but ids go from 0 to {self.vocab_size - 1}.", name
                )

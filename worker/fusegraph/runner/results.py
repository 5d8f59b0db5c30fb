"""Bringing a step's results to the host. Only `wait` waits."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fusegraph.kernels import selection
from fusegraph.kernels.logprobs import CHOSEN, TOP_IDS, TOP_VALUES
from fusegraph.kernels.rounds import RESULT_COUNT, RESULT_DRAFTED, RESULT_TOKENS
from fusegraph.plan import MAX_PREFILL_ROWS, Candidates, StepPlan, StepResult
from fusegraph.protocol import Logprobs


class Moment:
    """When the device has done all that was launched before this was made."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        return float(earlier._event.elapsed_time(self._event)) / 1000


def fetch(tensor: Tensor) -> Tensor:
    """A copy on the host, which is filled by the next `Moment`."""
    return tensor.to("cpu", non_blocking=True, copy=True)


@dataclass(frozen=True, slots=True)
class Picked:
    settings: Tensor
    candidates: Tensor

    def of(self, lane: int) -> Candidates:
        scores, parents, tokens, nodes, ended = self.candidates.numpy()[lane]
        width = int(self.settings.numpy()[lane, selection.WIDTH])
        return Candidates(width, scores.view(np.float32), parents, tokens, nodes, ended)


@dataclass(frozen=True, slots=True)
class Launched:
    plan: StepPlan
    results: Tensor
    drafts_column: int | None  # in a guided round
    reports: Tensor | None
    alternatives: dict[int, int]  # for the chunks and round rows that want log-probabilities, by their index
    picked: Picked | None
    round_times: tuple[Moment, Moment] | None
    ended: Moment

    def wait(self) -> StepResult:
        self.ended.wait()
        plan, results = self.plan, self.results.numpy()
        chunks = results[: len(plan.chunks)].tolist()
        rounds = results[MAX_PREFILL_ROWS : MAX_PREFILL_ROWS + len(plan.round_rows)].tolist()
        tokens = [result[RESULT_TOKENS : RESULT_TOKENS + result[RESULT_COUNT]] for result in chunks + rounds]
        drafts = []
        if (column := self.drafts_column) is not None:
            drafts = [[token for token in result[column : column + plan.steps] if token >= 0] for result in rounds]
        return StepResult(
            tokens=tokens,
            drafted=[result[RESULT_DRAFTED] for result in rounds],
            drafts=drafts,
            logprobs={index: self._logprobs(index, len(tokens[index])) for index in self.alternatives},
            round_seconds=self.round_times[1].seconds_since(self.round_times[0]) if self.round_times else 0.0,
            candidates=[self.picked.of(pick.lane) for pick in plan.picks] if self.picked else [],
        )

    def _logprobs(self, index: int, count: int) -> list[Logprobs]:
        assert self.reports is not None
        chunks, top = len(self.plan.chunks), self.alternatives[index]
        first = index if index < chunks else MAX_PREFILL_ROWS + (index - chunks) * (self.plan.steps + 1)
        reports = self.reports.numpy()[first : first + count]
        return [
            Logprobs(values[CHOSEN], list(zip(ids, values[TOP_VALUES : TOP_VALUES + top], strict=True)))
            for values, ids in zip(
                reports.view(np.float32).tolist(), reports[:, TOP_IDS : TOP_IDS + top].tolist(), strict=True
            )
        ]

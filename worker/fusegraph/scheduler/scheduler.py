"""Continuous batching, planned while earlier steps still run.

The host learns what a step produced only after it has planned the next. So it reserves pages for the most that the
steps in flight can add, and frees a row and its pages only once no step in flight uses them.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fusegraph.core.pool_shape import PoolShape
from fusegraph.core.request import Caller, Capacity, Logprobs, Output, PromptLogprobs, Request
from fusegraph.core.step_plan import NO_TOKEN, PAGE_TOKENS, StepPlan, StepResult
from fusegraph.core.token_budget import TokenBudget
from fusegraph.errors import FusegraphError
from fusegraph.scheduler.adapter_slots import AdapterSlots
from fusegraph.scheduler.cache_tier import CacheTier
from fusegraph.scheduler.catch_up import CatchUpPlanner, NoCatchUp
from fusegraph.scheduler.connector import KVConnector
from fusegraph.scheduler.host_cache import HostCache
from fusegraph.scheduler.loads import Loads
from fusegraph.scheduler.planner import ScheduledStep, StepPlanner
from fusegraph.scheduler.prefix_cache import PrefixCache
from fusegraph.scheduler.recent_answers import RecentAnswers
from fusegraph.scheduler.running import RunningBatch
from fusegraph.scheduler.sequence import Sequence, SequenceState
from fusegraph.scheduler.sessions import Sessions
from fusegraph.scheduler.waiting import WaitingSequences

NAN_LOGITS = (
    "The model's logits for this request are NaN or infinite. If model.dtype is float16, it has probably overflowed: "
    "set it to bfloat16. Otherwise the weights may be damaged."
)


class Scheduler:
    """Takes in requests, plans steps for them, and turns the steps' results into outputs.

    For each step the engine calls `poll_connectors`, `plan` and `launched`, and `retire` once it has the result.
    """

    def __init__(
        self,
        capacity: Capacity,
        shape: PoolShape,
        blocks: int,
        lookahead: int = 0,
        connectors: Iterable[KVConnector] = (),
        answer_tokens: int = 0,
        host_blocks: int = 0,
        adapter_slots: int = 0,
        budget: TokenBudget | None = None,
        drafter_lags: bool = False,
    ) -> None:
        """The cache pool has so many `blocks` of that `shape`, and the one in host memory `host_blocks`.

        `lookahead` is 1 if a position's state depends on the next token, as an EAGLE head's does, and else 0.
        The first of the `connectors` that matches a prompt loads it. `answer_tokens` is the size of the ring of
        recent answers. Unset, the `budget` is that of a dense model with no drafts.
        """
        self.capacity, self._lookahead = capacity, lookahead
        self.connectors = list(connectors)
        longest = shape.blocks_for(capacity.max_context_tokens, capacity.max_prefill_tokens)
        assert blocks >= longest, "the oldest sequence must be able to finish"
        self._device = device = CacheTier(shape, blocks)
        self.shape, self.blocks, self.pages, self.states = shape, device.blocks, device.pages, device.states
        self.sessions = Sessions(capacity.max_sessions, self.pages, self.states)
        self.host = HostCache(shape, host_blocks, device, self.sessions)
        catch_up = CatchUpPlanner(device, self.host.tier, capacity.max_prefill_tokens) if drafter_lags else NoCatchUp()
        self._cache = PrefixCache(device, self.host, self.sessions, lookahead, catch_up)
        self._waiting = WaitingSequences()
        self.batch = RunningBatch(capacity.max_batch_size, self._waiting, self._cache)
        self._loads = Loads(self.connectors, self.batch, self.pages, self.states, self._cache)
        self.adapters = AdapterSlots(adapter_slots, self.batch)
        self._planner = StepPlanner(
            budget or TokenBudget(capacity.max_prefill_tokens),
            waiting=self._waiting,
            batch=self.batch,
            loads=self._loads,
            pages=self.pages,
            cache=self._cache,
            sessions=self.sessions,
            adapters=self.adapters,
            catch_up=catch_up,
        )
        self._answers = RecentAnswers(answer_tokens)
        self._expected: dict[int, Caller] = {}  # of the requests that wait for a grammar or a search row
        self._in_flight: deque[ScheduledStep] = deque()

    @property
    def running(self) -> int:
        return len(self.batch.running)

    @property
    def queued(self) -> int:
        return len(self._waiting) + sum(not sequence.ended for sequence in self.batch.leaving)

    @property
    def tags(self) -> set[str]:
        """The sessions that have something of their own in the cache."""
        return self._device.tags | self.host.tier.tags

    def decoding(self) -> tuple[int, bool]:
        """How many sequences are due a round, and whether one of them was given a seed."""
        seeds = [sequence.sampling.seed for sequence in self.batch.running.values() if sequence.due]
        return len(seeds), seeds.count(None) < len(seeds)

    def adapter_versions(self) -> tuple[set[str], set[str]]:
        """The versions of adapters that the requests with a row use, and those that the other open ones do."""
        waiting = [*(each.caller for each in self._waiting), *self._expected.values()]
        return self.adapters.in_batch(), {each.adapter for each in waiting} - {""}

    def sequence(self, request_id: int) -> Sequence:
        """The running sequence of a request."""
        return self.batch.running[request_id]

    @contextmanager
    def expecting(self, request: Request) -> Iterator[None]:
        """Announce a request that will be submitted or aborted later, so that `forget` applies to it from now on.

        A request that is rejected inside the block is not expected.
        """
        self._expected[request.id] = request.caller
        try:
            yield
        except FusegraphError:
            self._expected.pop(request.id, None)
            raise

    def submit(self, request: Request, hold: bool = False) -> None:
        """Queue a request. With `hold`, only its prompt is computed, and it keeps its room until it is aborted."""
        request = replace(request, caller=self._expected.pop(request.id, request.caller))
        session = self.sessions.get(request.session)
        self._waiting.add(Sequence(request, self.capacity, self._lookahead, hold, session, self.pages.none()))

    def abort(self, request_id: int) -> None:
        """End a request wherever it is. An id that has ended, or never began, is ignored."""
        self._expected.pop(request_id, None)
        if (running := self.batch.running.get(request_id)) is not None:
            self._answers.add(running)  # a stop string ends an answer this way
            self.batch.stop(running, SequenceState.ABORTED)
            return
        self._waiting.remove(request_id)
        for sequence in self.batch.leaving:
            if sequence.id == request_id and not sequence.ended:
                self.batch.stop(sequence, SequenceState.ABORTED)

    def forget(self, tag: str) -> None:
        """Uncache what only requests with this tag have used. Those that are open go on, and leave nothing."""
        self._device.forget(tag)
        self.host.forget(tag)
        self._answers.forget(tag)
        self._expected |= {id: caller.isolated() for id, caller in self._expected.items() if caller.tag == tag}
        for sequence in (*self._waiting, *self.batch.running.values(), *self.batch.leaving):
            if sequence.caller.tag == tag:
                sequence.isolate()
        for connector in self.connectors:
            connector.forget(tag)

    def poll_connectors(self) -> list[Output]:
        """Take in the loads that have ended. Returns the tokens that came with them, and their failures."""
        return self._loads.poll()

    def plan(self, steps: int, average_steps: int | None = None) -> StepPlan | None:
        """The next step, with `steps` drafts in its rounds, or None if nothing can run until a step has retired."""
        self._cache.publish_pending()
        if (step := self._planner.plan(steps, average_steps)) is None:
            return None
        step.plan.answer_writes = self._answers.take_writes()
        self._in_flight.append(step)
        return step.plan

    def take_refused(self) -> list[Output]:
        """The last outputs of the requests that `plan` could not admit."""
        refused, self._planner.refused = self._planner.refused, []
        return refused

    def launched(self, plan: StepPlan) -> None:
        """Start the plan's loads, now that the device has its work."""
        self._loads.launched(plan)

    def retire(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        self._cache.publish_pending()
        outputs, step = [], self._in_flight.popleft()
        for sequence in step.loaded:
            sequence.steps_in_flight -= 1
        drafts = [0] * (len(step.scheduled) - len(result.drafted)) + result.drafted
        for index, (part, tokens, drafted) in enumerate(zip(step.scheduled, result.tokens, drafts, strict=True)):
            sequence = part.sequence
            sequence.steps_in_flight -= 1
            sequence.least_in_flight -= part.least
            sequence.most_in_flight -= part.most
            if drafted > 0 and NO_TOKEN in tokens:
                # The NaN may be a wrong draft's, spread to the tokens before it. A prefill has no drafts.
                if sequence.id in self.batch.running:
                    self.batch.preempt(sequence)
            elif not sequence.ended:
                outputs += self._take(sequence, tokens, result.logprobs.get(index), result.prompt_logprobs.get(index))
        self.batch.release_retired()
        self._loads.retired(step.plan)
        return outputs

    def fail(self, sequence: Sequence) -> list[Output]:
        """Stop a sequence whose logits were NaN or infinite. Returns its last output, or none if it gets another try.

        A token's NaN spreads to the state of the tokens before it in its chunk, and pages are shared before any result
        is known. So a sequence that started from the cache may have another's NaN, and starts again without it.
        """
        self._cache.publish_pending()
        self._cache.discard(sequence)
        sequence.gave_nan, sequence.cached_tokens = True, None
        if sequence.borrowed:
            self.batch.stop(sequence, SequenceState.PREEMPTED)
            return []
        self.batch.stop(sequence, SequenceState.ABORTED)
        return [Output(sequence.id, [], "length", 0, error=NAN_LOGITS, fault="model")]

    def _take(
        self, sequence: Sequence, tokens: list[int], logprobs: list[Logprobs] | None, scores: PromptLogprobs | None
    ) -> list[Output]:
        """Add one step's tokens to a sequence, and return its output, if it has one."""
        if scores is not None and sequence.scores is not None:
            sequence.scores.add(scores)
            if sequence.scores.has_nan:
                return self.fail(sequence)
        if NO_TOKEN in tokens:
            return [] if sequence.held else self.fail(sequence)  # a search hears of it from its first pick
        if not tokens:
            return []
        sequence.borrowed = False
        if sequence.held:
            return []
        sequence.tokens += tokens
        if (computed := len(sequence.tokens) - 1) // PAGE_TOKENS > sequence.published:
            self._cache.advance(sequence, computed)
        if (finish := sequence.finish) is not None:
            self._answers.add(sequence)
            self.batch.stop(sequence, SequenceState.FINISHED)
        cached = sequence.cached_tokens or 0
        return [Output(sequence.id, tokens, finish, cached, logprobs, prompt_logprobs=sequence.take_scores())]

"""Every two of an engine's choices meet in some engine, which gives transformers' log-probabilities in float32."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from fusegraph.core.request import Sampling
from fusegraph.scheduler.spec_decode import RoundSize
from tests.distributed.prefill_decode.conftest import over_tcp  # noqa: F401
from tests.distributed.prefill_decode.pair import Pair
from tests.matrix.combinations import SPLITS, VOCAB, covering
from tests.support.beams import searching
from tests.support.engines import Answer, advance, drain, greedy, leave_only, random_prompts, submit
from tests.support.oracle import fp8_logits, oracle_logits
from tests.support.packed_rounds import always_packed

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore:.*(jit.script_method|`past_key_values` is deprecated)"),
]

GREEDY = greedy(24, ignore_eos=True, logprobs=0)
SAMPLED = Sampling(24, temperature=3, seed=1, ignore_eos=True, logprobs=0)


@dataclass
class Client:
    """Sends requests, which take turns among the plain model and the adapter, and holds their answers to the oracle."""

    engine: object
    oracles: dict
    logits_of: object
    errors: list

    def ask(self, prompts, samplings, sessions=None, apart=2):
        """Each prompt comes so many steps after the one before."""
        answers, asked = defaultdict(Answer), {}
        for index, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            name = list(self.oracles)[~index % len(self.oracles)]
            asked[submit(self.engine, prompt, sampling, sessions and sessions[index], name)] = name, prompt, sampling
            for _ in range(apart):
                advance(self.engine, answers)
        drain(self.engine, answers)
        for id, request in asked.items():
            self._check(*request, answers[id])
        return [answers[id] for id in asked]

    def _logprobs(self, name, prompt, tokens):
        every = self.logits_of(self.oracles[name], prompt, list(tokens)).log_softmax(-1)
        return every[range(len(tokens)), list(tokens)], every.amax(-1)

    def _check(self, name, prompt, sampling, answer):
        assert answer.error is None
        if sampling.beam is not None:
            assert len(answer.beams) == sampling.beam.width
            scores = [self._logprobs(name, prompt, beam.tokens)[0].sum() - beam.logprob for beam in answer.beams]
            self.errors.append(torch.stack(scores).abs())
            return
        assert len(answer.tokens) == sampling.max_tokens
        own, best = self._logprobs(name, prompt, answer.tokens)
        self.errors.append((own - torch.tensor([each.chosen for each in answer.logprobs])).abs())
        if sampling.temperature == 0:
            self.errors.append(best - own)
        if sampling.prompt_logprobs is not None:
            own, _ = self._logprobs(name, prompt[:1], prompt[1:])
            self.errors.append((own - torch.as_tensor(answer.prompt_logprobs.chosen)).abs())


def mixed_batch(client):
    """The second time, the long prompts are cached."""
    prompts = random_prompts([5, 100, 47, 40, 70], vocab=VOCAB)
    scoring = greedy(3, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    samplings = [GREEDY, SAMPLED, searching(3, 5, ignore_eos=True), scoring, GREEDY]
    client.ask(prompts, samplings)
    assert client.ask(prompts, samplings)[1].cached >= 64


def sessions(client, from_host):
    histories, scheduler = random_prompts([70, 100], seed=1, vocab=VOCAB), client.engine.scheduler
    first = client.ask(histories, [GREEDY, SAMPLED], "ab")
    if from_host:
        while scheduler.sessions.evict():
            pass
        leave_only(client.engine, 0)()
    histories = [[*history, *turn.tokens, 3, 4] for history, turn in zip(histories, first, strict=True)]
    assert all(turn.cached >= 48 for turn in client.ask(histories, [GREEDY, SAMPLED], "ab"))
    while scheduler.sessions.evict():
        pass


def packed_rounds(client, engine):
    """Only a large batch is packed."""
    prompts = random_prompts([3] * 36, seed=3, vocab=VOCAB)
    with mock.patch.object(engine._speculation, "observe", wraps=engine._speculation.observe) as observe:
        client.ask(prompts, [GREEDY, SAMPLED, GREEDY] * 12, apart=0)
    assert any(call.args[0].average_steps for call in observe.call_args_list)


def seldom_drafting(engine):
    """A draft model then misses prompts and rounds, and drafts for some rows while others are behind."""
    steps = itertools.cycle([0] * 19 + [3] * 4)
    engine._speculation.choose_steps = lambda decoding: RoundSize(next(steps))


def preemption(client):
    engine, long = client.engine, greedy(100, ignore_eos=True, logprobs=0)
    give_back = leave_only(engine, engine.scheduler.shape.blocks_for(140, 64) + 1)
    client.ask(random_prompts([20, 21, 22, 23], seed=2, vocab=VOCAB), [long] * 4)
    give_back()


@pytest.mark.parametrize("chosen", covering(), ids=lambda chosen: chosen.name)
def test_the_choices_combine(tiny, tmp_path, chosen):
    served, draft, adapter, oracles = chosen.write(tiny, tmp_path)
    with SPLITS[chosen.split](served, chosen.platform, draft=draft, **chosen.spec()) as engine:
        workers = (engine.decode, engine.prefill) if isinstance(engine, Pair) else (engine,)
        for worker in workers * chosen.adapter:
            worker.adapters.load_now("tuned", adapter)
        client = Client(engine, oracles, fp8_logits if chosen.kv_dtype == "fp8" else oracle_logits, [])
        if chosen.rounds == "packed":
            packed_rounds(client, always_packed(workers[0]))
        if chosen.rounds == "lagging":
            seldom_drafting(workers[0])
        mixed_batch(client)
        sessions(client, chosen.host_cache)
        preemption(client)
        status = engine.status()
    errors = torch.cat(client.errors)
    # A float32's last bit can move a value to the next FP8 code, and that a token to another expert.
    assert errors.mean() < 2e-3 if chosen.kv_dtype == "fp8" else errors.max() < 3e-4
    assert chosen.drafter == "off" or status["mtp"]["accepted"] > 0
    assert status["graphs"].get("replayPercent", 100) == 100
    if chosen.split != "prefill_decode":  # where the hand-offs' timing decides, and the prefill worker has a cache too
        assert status["kv"]["preemptions"] > 0
        assert not chosen.host_cache or status["hostCache"]["loadedBytes"] > 0

"""The real SmolLM2-135M in float32, against transformers' own `generate`."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.beams import assert_beams, naive_search, search, searching
from tests.support.checkpoints import smollm
from tests.support.engines import CHEAP_PLATFORMS, answer, generate, greedy, start
from tests.support.oracle import assert_greedy, oracle

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Repeat this three times: the quick brown fox jumps over the lazy dog.",
    "Why is the sky blue?",
    "Translate to German: good morning, how are you?",
    "List five fruits.",
    "What is 17 times 3?",
    "Hi",
    "Give me a haiku about winter.",
    "Summarize: The meeting moved to Tuesday because the room was booked, and the budget talk is put off to March.",
    "Explain recursion to a child.",
    "Fix the grammar: she don't like no apples.",
    "¿Cuál es el río más largo del mundo?",
    "Who wrote Pride and Prejudice?",
    "Count from one to twenty.",
    "Turn this into JSON: name Ada, age 36, city London.",
    "What does a Kubernetes operator do?",
    "Tell me a joke 🙂",
    "How do I boil an egg?",
    "Continue: 1, 1, 2, 3, 5, 8,",
]
COUNT = 16
SAMPLING = greedy(COUNT)

pytestmark = pytest.mark.parametrize("platform", CHEAP_PLATFORMS)


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(smollm())
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def expected(prompts):
    model, answers = oracle(smollm()), []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, do_sample=False)
        answers.append(output[0, len(prompt) :].tolist())
    yield answers
    oracle.cache_clear()


def engine_for(platform, kv=128, folder=None, limits=None, **spec):
    limits = {"maxBatchSize": 8, "maxPrefillTokens": 128, "maxContextTokens": 96} | (limits or {})
    return start(folder or smollm(), platform, memory={"kvCacheMiB": kv}, limits=limits, **spec)


@pytest.mark.full
def test_alone(platform, prompts, expected):
    engine = engine_for(platform, limits={"maxBatchSize": 1})
    assert [generate(engine, [prompt], SAMPLING)[0] for prompt in prompts] == expected


def test_batched_and_then_from_the_prefix_cache(platform, prompts, expected):
    engine = engine_for(platform, limits={"maxBatchSize": 20})
    assert generate(engine, prompts, SAMPLING) == expected
    again = answer(engine, prompts, SAMPLING)
    assert [each.cached for each in again] == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]
    assert [each.tokens for each in again] == expected


@pytest.mark.full
def test_chunked(platform, prompts, expected):
    assert generate(engine_for(platform, limits={"maxPrefillTokens": 11}), prompts, SAMPLING) == expected


@pytest.mark.full
def test_preempted(platform, prompts):
    engine = engine_for(platform, kv=16)
    answers = generate(engine, prompts, greedy(34, ignore_eos=True))  # outgrows what admission leaves free
    assert engine.status()["kv"]["preemptions"] >= 3
    assert_greedy(smollm(), prompts, answers, 34)


@pytest.mark.full
def test_with_ngram_drafts(platform, prompts, expected):
    engine = engine_for(platform, mtp={"steps": 3, "maxSteps": 3})
    assert generate(engine, prompts, SAMPLING) == expected
    assert engine.status()["mtp"]["accepted"] > 0


@pytest.mark.full
def test_with_itself_as_the_draft(platform, prompts, expected):
    engine = engine_for(platform, draft=smollm(), mtp={"steps": 2, "maxSteps": 2})
    assert generate(engine, prompts, SAMPLING) == expected
    assert float(engine.status()["mtp"]["acceptedPerRound"]) > 2.5


@pytest.mark.full
def test_drafting_for_the_360m_model(platform, prompts):
    if platform != "eager":
        pytest.skip("the CPU run covers the pair")
    engine = engine_for(platform, folder=smollm("360M"), draft=smollm(), mtp={"steps": 3})
    answers = generate(engine, prompts[:4], greedy(COUNT, ignore_eos=True))
    assert float(engine.status()["mtp"]["acceptedPerRound"]) > 2
    engine.close()
    assert_greedy(smollm("360M"), prompts[:4], answers, COUNT)


@pytest.mark.parametrize(("width", "length_penalty"), [(4, 1.0), (12, 0.0)])
@pytest.mark.full
def test_beams_and_scores_are_those_of_num_beams(platform, prompts, width, length_penalty):
    chosen, reasons = [prompts[0], prompts[6], prompts[17]], set()
    engine = engine_for(platform, beam={"maxWidth": 12, "maxSteps": 12, "maxRequests": 3})
    found = search(engine, chosen, searching(width, 12, length_penalty=length_penalty))
    for prompt, beams in zip(chosen, found, strict=True):
        theirs = oracle(smollm()).generate(
            torch.tensor([prompt]),
            num_beams=width,
            num_return_sequences=width,
            length_penalty=length_penalty,
            max_new_tokens=12,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
        )
        lengths = (theirs.beam_indices >= 0).sum(1).tolist()
        tokens = [each[len(prompt) :][:length] for each, length in zip(theirs.sequences.tolist(), lengths, strict=True)]
        assert_beams(beams, list(zip(tokens, theirs.sequences_scores.tolist(), strict=True)), tolerance=1e-3)
        reasons |= {beam.finish for beam in beams}
    assert reasons == {"stop", "length"}


@pytest.mark.full
def test_a_search_wider_than_a_chunk_of_the_head_is_the_naive_one(platform, prompts):
    engine = engine_for(platform, beam={"maxWidth": 520, "maxSteps": 2})
    prompt, sampling = prompts[7][-2:], searching(520, 2, returned=400)
    assert_beams(search(engine, [prompt], sampling)[0], naive_search(smollm(), prompt, sampling), tolerance=1e-3)

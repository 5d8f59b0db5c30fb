"""Sampled answers under speculation follow the target's distribution."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from fusegraph.core.request import Sampling
from fusegraph.kernels.sampling import reference
from fusegraph.scheduler import sequence
from tests.support.dflash import AuthorsHead, SpecForgeDSpark
from tests.support.engines import generate, start
from tests.support.features import oracle_scores
from tests.support.packed_rounds import always_packed
from tests.support.statistics import chi_square_p

VOCAB, LENGTH, PROMPT = 4, 5, [1, 3, 0]
# The prefill and the first round give a token each. The last three come out of rounds that verify drafts.
SAMPLING = Sampling(LENGTH, temperature=1.2, top_k=3, frequency_penalty=0.3, ignore_eos=True)


@pytest.fixture(scope="module")
def pair(tiny):
    shape = {"vocab_size": VOCAB, "num_hidden_layers": 1}
    return tiny(**shape), tiny(seed=1, **shape)


@pytest.fixture(scope="module")
def exact(pair):
    """The probability of each run of the last three tokens."""
    shares = torch.zeros([VOCAB] * LENGTH, dtype=torch.float64)
    for start_ in itertools.product(range(VOCAB), repeat=LENGTH - 1):
        chances = oracle_scores(pair[0], PROMPT, [*start_, 0], SAMPLING).double().softmax(-1)
        shares[start_] = chances[range(LENGTH - 1), start_].prod() * chances[-1]
    return shares.sum((0, 1)).flatten()


@pytest.fixture(autouse=True)
def seeded_engine(monkeypatch):
    """Requests without a seed take one from the system. Take those from a seeded source."""
    monkeypatch.setattr(sequence.secrets, "randbits", random.Random(0).getrandbits)


def p_value(pair, exact, platform, mode, seeded=False, packed=False):
    draws = 20_000 if platform == "cuda" else 1200
    limits = {"maxBatchSize": 64, "maxPrefillTokens": 128, "maxContextTokens": 16}
    mtp = {"steps": 2, "maxSteps": 2, "sampling": mode, "adaptive": packed}
    engine = start(pair[0], platform, pair[1], limits=limits, mtp=mtp)
    if packed:
        always_packed(engine)
    each = [replace(SAMPLING, seed=draw if seeded else None) for draw in range(draws)]
    answers = generate(engine, [PROMPT] * draws, each)
    status = engine.status()["mtp"]
    assert 0.1 < status["accepted"] / status["rounds"] < 1.5
    return chi_square_p([(a * VOCAB + b) * VOCAB + c for *_, a, b, c in answers], exact)


@pytest.mark.parametrize("platform", ["eager", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("mode", "seeded"),
    [
        ("Rejection", False),
        pytest.param("Greedy", False, marks=pytest.mark.full),
        pytest.param("Rejection", True, marks=pytest.mark.full),
    ],
)
def test_the_distribution_is_the_targets(pair, exact, platform, mode, seeded):
    assert p_value(pair, exact, platform, mode, seeded) > 0.001


@pytest.mark.parametrize("platform", ["eager", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("method", "mode", "packed"),
    [
        ("DSpark", "Rejection", True),
        ("DFlash", "Rejection", True),
        ("DFlash", "Greedy", False),
        ("Ngram", "Greedy", True),
    ],
)
@pytest.mark.full
def test_blocks_suffixes_and_packed_rounds_keep_the_distribution(pair, exact, platform, method, mode, packed, tmp_path):
    if method == "DFlash":
        # With the default mask, this random head's first choice is one that the target hardly ever takes.
        AuthorsHead(pair[0], tmp_path, target_layer_ids=[0], mask_token_id=2)
    elif method == "DSpark":
        SpecForgeDSpark(pair[0], tmp_path, target_layer_ids=[0], markov_rank=4)
    assert p_value((pair[0], None if method == "Ngram" else tmp_path), exact, platform, mode, packed=packed) > 0.001


@pytest.mark.full
def test_a_wrong_residual_is_noticed(pair, exact, monkeypatch):
    monkeypatch.setattr(reference, "residual", lambda target, proposal: target.clone())
    assert p_value(pair, exact, "eager", "Rejection") < 0.001


def test_rejection_accepts_all_that_a_perfect_draft_draws(pair, platform):
    accepted = {}
    for mode, seed in (("Greedy", None), ("Rejection", None), ("Rejection", 5)):
        engine = start(pair[0], platform, pair[0], mtp={"steps": 2, "maxSteps": 2, "sampling": mode})
        generate(engine, [PROMPT] * 4, Sampling(62, temperature=1.5, seed=seed, ignore_eos=True))
        accepted[mode, seed] = engine.status()["mtp"]["acceptedPerRound"]
    assert float(accepted.pop(("Greedy", None))) < 2.5
    assert set(accepted.values()) == {"3.0"}

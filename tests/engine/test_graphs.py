"""The graph settings, and what replays may and may not touch."""

from collections import defaultdict

import pytest
import torch

from fusegraph.core.beam_params import Search
from fusegraph.core.request import Sampling
from fusegraph.core.step_plan import PAGE_TOKENS
from tests.support.engines import (
    GRAPH_PLATFORMS,
    Answer,
    advance,
    drain,
    generate,
    greedy,
    random_prompts,
    start,
    submit,
)
from tests.support.oracle import assert_greedy

PROMPTS = random_prompts([5, 70, 31])
FULL = greedy(12, ignore_eos=True)
MTP = {"steps": 2, "maxSteps": 2}
PREFILLS, ROUNDS = 3, 3  # buckets: 16, 32 and 64 tokens; 1, 2 and 4 rows
SEARCHING = 3  # the first pick, and steps of 4 and 16 beams
MIXED = 1  # 64 tokens with 4 rows. It is always cut where a grammar's masks may come
CATCH_UPS = PREFILLS
FUSED = PREFILLS + 3 * (ROUNDS + 2 * MIXED) + CATCH_UPS + SEARCHING
# The target, the sampler, and each draft pass; a beam step and its pick.
SEPARATE = 2 * PREFILLS + (2 + 3 + 4) * ROUNDS + (2 + 3 + 4) * MIXED + CATCH_UPS + 1 + 2 + 2


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize(
    ("graphs", "captured"),
    [
        ({}, FUSED),
        ({"sharePool": False}, FUSED),
        ({"shareLogits": False}, FUSED),
        ({"mode": "Separate"}, SEPARATE),
        ({"mode": "Separate", "sharePool": False, "shareLogits": False}, SEPARATE),
        ({"mode": "Eager"}, 0),
        ({"mode": "Eager", "shareLogits": False}, 0),
    ],
)
def test_every_setting_gives_the_same_answers(model, near_model, platform, graphs, captured):
    engine = start(model, platform, near_model, mtp=MTP, graphs=graphs)
    assert_greedy(model, PROMPTS, generate(engine, PROMPTS, FULL), 12)
    status = engine.status()
    assert status["mtp"]["accepted"] > 0
    assert (status["graphs"]["captured"], status["graphs"]["replayPercent"]) == (captured, 100 if captured else 0)
    assert [each["cause"] for each in status["graphs"]["fallbacks"]] == ([] if captured else ["EagerMode"])
    assert status["decode_cuda_graph_shared_pool"] == graphs.get("sharePool", True)
    assert status["decode_cuda_graph_shared_output_buffers"] == graphs.get("shareLogits", True)


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize("shared", [True, False])
def test_sharing_means_one_pool_and_one_buffer(model, platform, shared):
    runner = start(model, platform, graphs={"sharePool": shared, "shareLogits": shared})._runner
    count = 1 if shared else PREFILLS + ROUNDS + MIXED + SEARCHING
    assert len({entry.pool for entry in runner.graphs._entries.values()}) == count
    assert len({buffer.data_ptr() for buffer in runner.decoder.logits._buffers.values()}) == count


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
def test_the_least_recently_used_graph_is_evicted_and_captured_again(model, platform):
    engine = start(model, platform, graphs={"maxEntries": 2})

    def misses_after(prompt_tokens):
        prompts = random_prompts([prompt_tokens], seed=engine.status()["graphs"]["replays"])
        assert_greedy(model, prompts, generate(engine, prompts, greedy(1)), 1)
        return engine.status()["graphs"]["misses"]

    assert [misses_after(tokens) for tokens in (16, 32, 16, 64, 16, 32)] == [1, 2, 2, 3, 3, 4]
    graphs = engine.status()["graphs"]
    assert (graphs["captured"], graphs["replayPercent"]) == (2, 100)
    assert graphs["evictions"] == PREFILLS + ROUNDS + MIXED + SEARCHING + 4 - 2


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
def test_a_buffer_and_a_pool_go_with_their_last_graph(model, platform):
    engine = start(model, platform, graphs={"maxEntries": 2, "sharePool": False, "shareLogits": False})
    graphs, buffers = engine._runner.graphs, engine._runner.decoder.logits._buffers
    generate(engine, PROMPTS[:1], FULL)
    held = graphs.pool_bytes
    for sampling in (greedy(4, regex="[a-z]{9}"), FULL, Sampling(max_tokens=3, beam=Search(16)), FULL):
        generate(engine, PROMPTS[:1], sampling)  # a guided round has the buffer of the plain one
        assert set(buffers) == {key.shape for key in graphs._entries}
    assert graphs.pool_bytes == held > 0


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize("entries", [0, 1])
def test_speculation_with_hardly_any_graphs(model, near_model, platform, entries):
    engine = start(model, platform, near_model, mtp=MTP, graphs={"maxEntries": entries})
    assert_greedy(model, PROMPTS, generate(engine, PROMPTS, FULL), 12)
    graphs = engine.status()["graphs"]
    assert graphs["captured"] == entries
    assert graphs["fallbacks"] == ([] if entries else [{"cause": "MaxEntries", "count": graphs["eagerRuns"]}])


def test_padding_changes_no_other_row_and_no_page(model, near_model, platform):
    engine, answers = start(model, platform, near_model, mtp=MTP), defaultdict(Answer)
    generate(engine, random_prompts([40] * 4, seed=1), FULL)  # fills the bucket of 4
    decoder = engine._runner.decoder
    paged = (engine.scheduler.blocks.total + 1) * PAGE_TOKENS
    pools = [layer[:paged] for layer in decoder.cache_tensors.values()]
    pools_before, tokens_before = [pool.clone() for pool in pools], decoder.rows.tokens.clone()

    for prompt in PROMPTS:
        submit(engine, prompt, FULL)
    rows, pages = {0}, {0}
    while engine.busy:
        advance(engine, answers)
        for sequence in engine.scheduler.batch.running.values():
            rows, pages = rows | {sequence.row}, pages | set(sequence.pages.by_group[0])
    drain(engine)

    assert set((decoder.rows.tokens != tokens_before).any(1).nonzero().flatten().tolist()) <= rows != set(range(5))
    for pool, before in zip(pools, pools_before, strict=True):
        changed = (pool != before).flatten(1).any(1).nonzero().flatten() // PAGE_TOKENS
        assert {0} < set(changed.tolist()) | {0} <= pages


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles and does not interpret")
@pytest.mark.parametrize("method", ["Ngram", "DraftModel"])
@pytest.mark.full
def test_the_engine_on_interpreted_kernels(tiny, method):
    model = tiny("qwen3", vocab_size=12, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    spec = {"mtp": MTP, "limits": {"maxBatchSize": 2, "maxPrefillTokens": 16}}
    draft, prompts = model if method == "DraftModel" else None, random_prompts([21, 3], vocab=12)
    each = [greedy(8, ignore_eos=True), Sampling(max_tokens=8, top_k=5, top_p=0.9, seed=1, ignore_eos=True)]
    engine = start(model, "interpreter", draft, **spec)
    assert generate(engine, prompts, each) == generate(start(model), prompts, each)
    assert engine.status()["mtp"]["rounds"] > 0

"""In bfloat16: our error against transformers' own, and the same bits from every replay of a step."""

import copy
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fusegraph.cli.bench.shapes import SHAPES
from fusegraph.runner.graphs.shapes import DecodeStep
from fusegraph.runner.steps import Key
from tests.support.engines import greedy, logits_along, random_prompts, start, submit
from tests.support.oracle import oracle, oracle_logits

GPU, FULL = pytest.mark.gpu, pytest.mark.full
FOUR_LAYERS = {"num_hidden_layers": 4}  # the whole of these does not fit a card in float32
TWO_LAYERS = {"num_hidden_layers": 2}
SHORT_WINDOW = {"sliding_window": 256}  # so that the longer prompt passes it
ONE_OF_EACH = TWO_LAYERS | SHORT_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
# A token that changes an expert outweighs all rounding, so in a short answer the ratio of the errors is mostly chance.
ANSWER_TOKENS = {"glm-4.7-flash": 400}


@pytest.mark.parametrize(
    ("platform", "shape", "changes"),
    [
        pytest.param("eager", "qwen3-0.6b", {"num_hidden_layers": 2, "vocab_size": 4096}, marks=FULL),
        pytest.param("cuda", "qwen3-0.6b", {}, marks=GPU),
        pytest.param("cuda", "qwen3-1.7b", {}, marks=GPU),
        pytest.param("cuda", "qwen3-8b", {}, marks=[GPU, FULL]),
        pytest.param("cuda", "qwen3.5-27b", FOUR_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "qwen3.5-35b-a3b", FOUR_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "mistral-7b", FOUR_LAYERS | SHORT_WINDOW, marks=[GPU, FULL]),
        pytest.param("cuda", "mixtral-8x7b", TWO_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "gemma-3-27b", ONE_OF_EACH, marks=[GPU, FULL]),
        pytest.param("cuda", "gemma-4-31b", ONE_OF_EACH, marks=[GPU, FULL]),
        pytest.param("cuda", "gemma-4-26b-a4b", ONE_OF_EACH, marks=[GPU, FULL]),
        pytest.param("cuda", "gpt-oss-20b", FOUR_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "deepseek-v2-lite", FOUR_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "deepseek-v3", FOUR_LAYERS | {"n_routed_experts": 32}, marks=[GPU, FULL]),
        pytest.param("cuda", "glm-4.5-air", TWO_LAYERS, marks=[GPU, FULL]),
        pytest.param("cuda", "glm-4.7-flash", FOUR_LAYERS, marks=[GPU, FULL]),
    ],
)
def test_logits_err_at_most_half_as_much_again_as_transformers(tmp_path, record_property, platform, shape, changes):
    device, folder = "cuda" if platform == "cuda" else "cpu", tmp_path / "model"
    plain = copy.deepcopy(SHAPES[shape] | changes)
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model(**{key: value for key, value in plain.items() if key != "quantization_config"})
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    limits = {"maxContextTokens": 1024, "maxPrefillTokens": 512}
    engine = start(folder, platform, dtype="bfloat16", memory={"kvCacheMiB": 256}, limits=limits)
    prompts = random_prompts([20, 600], vocab=4096)
    answers = [logits_along(engine, prompt, ANSWER_TOKENS.get(shape, 24)) for prompt in prompts]
    engine.close()

    def theirs(dtype):
        runs = zip(prompts, answers, strict=True)
        logits = torch.cat([oracle_logits(folder, prompt, tokens, dtype, device) for prompt, (tokens, _) in runs])
        oracle.cache_clear()
        return logits

    ours, rounded, exact = torch.cat([logits for _, logits in answers]), theirs(torch.bfloat16), theirs(torch.float32)
    shutil.rmtree(folder)
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (ours, rounded)]
    record_property("relative errors, ours and transformers'", errors)
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(("platform", "replays"), [("tape", 3), pytest.param("cuda", 10_000, marks=GPU)])
def test_every_replay_of_a_step_gives_the_same_bits(tiny, platform, replays, rows):
    """On a GPU the layers are as wide as Qwen3-0.6B's, so that the tuned kernels race if they can."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    wide = sizes | {"head_dim": 128, "num_hidden_layers": 4, "initializer_range": 0.02} if platform == "cuda" else {}
    engine = start(tiny("qwen3", **wide), platform, dtype="bfloat16", memory={"kvCacheMiB": 32})
    for prompt in random_prompts([200] + [20] * (rows - 1)):
        submit(engine, prompt, greedy(50, ignore_eos=True))
    for _ in range(10):
        engine.step()
    runner = engine._runner
    key, table = Key(DecodeStep(rows, 0)), runner.decoder.rows.arena
    logits, before = runner.decoder.logits.buffer(key.shape)[: rows * 300], table.clone()
    counted = engine.status()["graphs"]["replays"]

    def replay():
        table.copy_(before)
        logits.fill_(torch.nan)
        runner._steps.run(key)
        return logits.clone(), table.clone()

    first_logits, first_table = replay()
    assert not torch.equal(first_table, before)
    differing = torch.zeros((), device=table.device)
    for _ in range(replays):
        later_logits, later_table = replay()
        differing += (later_logits != first_logits).any() | (later_table != first_table).any()
    assert differing.item() == 0
    assert engine.status()["graphs"]["replays"] == counted + 1 + replays
    engine.close()

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fusegraph import LLM, Sampling
from fusegraph.cli.main import app
from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.text import dummy_tokenizer
from fusegraph.training import Recipe, train_draft
from fusegraph.training.answers import answer
from tests.support.eagle import SMALL_ENGINE, read_config
from tests.support.eagle_rounds import start_drafting
from tests.support.engines import generate, greedy, random_prompts, start
from tests.support.oracle import assert_greedy

PROMPTS = random_prompts([4, 5, 6, 7] * 2)


def train(target, output, prompts=PROMPTS, overrides=(), **recipe):
    recipe = Recipe(**{"epochs": 2, "answer_tokens": 8} | recipe)
    return train_draft(target, prompts, output, recipe, [*SMALL_ENGINE, *overrides])


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setattr("fusegraph.training.run.build_engine", lambda *_: pytest.fail("The work began."))


@pytest.mark.parametrize("template", [dummy_tokenizer.CHAT_TEMPLATE, None], ids=["chat", "base"])
def test_the_command_gives_a_model_a_drafter(tiny, tmp_path, monkeypatch, template):
    model = shutil.copytree(tiny(), tmp_path / "small")
    dummy_tokenizer.byte_level(300).save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(6)))
    monkeypatch.chdir(tmp_path)
    options = ["--prompts=prompts.jsonl", "--epochs=2", "--answer-tokens=8", "--draft-vocab=100", "--steps=2"]
    result = CliRunner().invoke(app, ["train-draft", "small", *options, *(f"--set={each}" for each in SMALL_ENGINE)])
    assert result.exit_code == 0, result.exception
    head = tmp_path / "small-eagle3"
    assert "tokens a round" in result.stdout
    assert result.stdout.endswith(f"--set mtp.draft.uri={head}\n")
    assert sorted(path.name for path in head.iterdir()) == ["config.json", "model.safetensors"]
    config = read_config(head)
    assert (config["draft_vocab_size"], config["speculators_config"]["verifier"]["name_or_path"]) == (100, str(model))
    mtp = {"draft": {"uri": str(head)}, "adaptive": False}
    with LLM(model, gpu={"count": 0}, memory={"kvCacheMiB": 1}, mtp=mtp) as llm:
        llm.generate("Count to 9.", Sampling(max_tokens=8, ignore_eos=True))
        assert llm.status()["mtp"]["drafted"] > 0


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"num_hidden_layers": 1, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"num_hidden_layers": 7}),
        pytest.param("qwen3_moe", {}, marks=pytest.mark.full),
        ("qwen3_5_moe", {}),
        *(pytest.param(each, {}, marks=pytest.mark.full) for each in ("gemma4", "mistral3", "gpt_oss", "deepseek_v3")),
    ],
)
def test_every_family_and_depth(tiny, tmp_path, architecture, config):
    target = tiny(architecture, **config)
    engine = start_drafting(target, "eager", train(target, tmp_path).output)
    assert_greedy(target, PROMPTS[:2], generate(engine, PROMPTS[:2], greedy(8, ignore_eos=True)), 8)
    assert engine.status()["mtp"]["drafted"] > 0


@pytest.mark.parametrize(("method", "steps"), [("dflash", 1), ("dflash", 16), ("dspark", 1), ("dspark", 5)])
def test_a_block_head_of_any_size_drafts(tiny, tmp_path, method, steps):
    report = train(tiny(), tmp_path, method=method, steps=steps, answer_tokens=20, draft_vocab=100)
    assert len(report.accuracy) == steps
    engine = start_drafting(tiny(), "eager", report.output, steps)
    assert_greedy(tiny(), PROMPTS[:2], generate(engine, PROMPTS[:2], greedy(8, ignore_eos=True)), 8)
    assert engine.status()["mtp"]["drafted"] > 0


def test_the_seed_decides_the_weights_and_an_earlier_head_is_replaced(tiny, tmp_path):
    weights = [(train(tiny(), tmp_path, seed=seed).output / "model.safetensors").read_bytes() for seed in (1, 2, 1)]
    assert weights[0] == weights[2] != weights[1]


@pytest.mark.parametrize(("temperature", "distinct"), [(1e-6, 1), (5, 3)])
def test_the_temperature_decides_how_far_the_sampled_answers_stray(tiny, temperature, distinct):
    recipe = Recipe(answers=3, answer_tokens=8, temperature=temperature)
    examples, _ = answer(start(tiny(), "eager"), list(map(tuple, PROMPTS[:2])), recipe, lambda done, total: None)
    assert (len(examples), len({tuple(each.answer) for each in examples})) == (3, distinct)


def test_the_clock_ends_training(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fusegraph.training.trainer.time", SimpleNamespace(monotonic=itertools.count().__next__))
    train(tiny(), tmp_path, epochs=None, seconds=1, batch_tokens=1)
    assert "Raise --seconds" in caplog.text


def test_a_prompt_that_fills_the_context_is_skipped(tiny, tmp_path, caplog):
    train(tiny(), tmp_path, PROMPTS + random_prompts([127, 124]))
    assert "Skipping 1 of the prompts" in caplog.text


def test_a_run_that_diverges_leaves_the_earlier_head(tiny, tmp_path):
    before = (train(tiny(), tmp_path).output / "model.safetensors").read_bytes()
    with pytest.raises(FusegraphError, match="diverged"):
        train(tiny(), tmp_path, learning_rate=1e30)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_an_output_that_is_not_ours_or_not_writable_is_refused_first(tiny, tmp_path, no_engine):
    (notes := tmp_path / "notes.txt").write_text("Keep me.")
    for output, cause in (
        (tmp_path, "did not write"),
        (tiny(), "did not write"),
        (notes, "is a file"),
        (notes / "head", "Cannot write"),
    ):
        with pytest.raises(InvalidSettings, match=cause):
            train(tiny(), output)
    assert (list(tmp_path.iterdir()), notes.read_text()) == ([notes], "Keep me.")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seconds": float("nan")}, "--seconds is nan"),
        ({"epochs": 0}, "--epochs is 0"),
        ({"temperature": 0}, "--temperature is 0"),
        ({"steps": 9}, "--steps is 9.*1 to 8"),
        ({"answer_tokens": 1}, "--answer-tokens is 1"),
        ({"taps": [0, 2]}, "0 to 1"),
        ({"taps": [1, 0]}, "must rise"),
        ({"overrides": ["model.weights=Random"]}, "real weights"),
        ({"overrides": ["disaggregation.ffn.attentionPerFfn=2"]}, "train-draft runs a single engine"),
        ({"prompts": ["Hello", "there"]}, "Prompt 1 must be a list"),
    ],
)
def test_bad_options_are_refused_first(tiny, tmp_path, no_engine, arguments, cause):
    with pytest.raises(InvalidSettings, match=cause):
        train(tiny(), tmp_path / "head", **arguments)
    assert not (tmp_path / "head").exists()


def test_too_little_to_learn_from(tiny, tmp_path):
    with pytest.raises(InvalidSettings, match="at least 2 different prompts"):
        train(tiny(), tmp_path, PROMPTS[:1] * 5)
    with pytest.raises(InvalidSettings, match="end too soon"):
        train(tiny(), tmp_path, [[5], [6]], answer_tokens=2)

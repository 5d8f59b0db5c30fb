"""LoRA adapters in one batch: each request gets PEFT's tokens, whatever the others use."""

import json
import shutil
from collections import defaultdict

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from fusegraph import LLM
from fusegraph.core.request import Sampling
from fusegraph.errors import DoesNotFit, InvalidSettings, ModelUnavailable, RequestRejected, UnsupportedModel
from fusegraph.kernels.ops import Ops
from tests.distributed.attention_ffn.group import Group
from tests.distributed.prefill_decode.pair import Pair
from tests.distributed.tensor_parallel.ranks import GPUS, assert_in_step, running
from tests.support.adapters import with_adapter, write_adapter
from tests.support.beams import assert_beams, naive_search, searching
from tests.support.checkpoints import smollm
from tests.support.engines import (
    CHEAP_PLATFORMS,
    GRAPH_PLATFORMS,
    Answer,
    advance,
    drain,
    greedy,
    random_prompts,
    start,
    submit,
)
from tests.support.oracle import assert_greedy, oracle
from tests.support.packed_rounds import always_packed

FULL = greedy(10, ignore_eos=True)
SLOTS = {"maxRank": 12, "maxLoaded": 3}
KINDS = {
    "all": {},
    "attention": {"r": 12, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "patterns": {
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 7, r"layers\.1\.mlp\.down_proj": 1},
        "alpha_pattern": {"proj": 99, r"0\.mlp\.up_proj": 3, "up_proj": 20},
    },
}
NAMES = [*KINDS, None]
PROMPTS = random_prompts([5, 70, 33, 18])


def write_all(model, folder, kinds=KINDS):
    """Each adapter by its name. None stands for the plain model."""
    written = {name: write_adapter(model, folder / name, seed, **kinds[name]) for seed, name in enumerate(kinds)}
    return written | {None: (None, model)}


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return write_all(model, tmp_path_factory.mktemp("adapters"))


def loaded(engine, adapters):
    for name, (folder, _) in adapters.items():
        if name is not None:
            engine.adapters.load_now(name, folder)
    return engine


def ask(engine, names, prompts, sampling=FULL, apart=False):
    """With `apart`, each prompt comes while those before it decode."""
    answers, ids = defaultdict(Answer), []
    for name, prompt in zip(names, prompts, strict=True):
        ids.append(submit(engine, prompt, sampling, adapter=name))
        for _ in range(2 * apart):
            advance(engine, answers)
    drain(engine, answers)
    return [answers[each] for each in ids]


def assert_right(adapters, names, prompts, answers, count=10):
    for name, prompt, got in zip(names, prompts, answers, strict=True):
        assert_greedy(adapters[name][1], [prompt], [got.tokens], count)


@pytest.mark.parametrize("platform", ["eager", *GRAPH_PLATFORMS])
def test_any_mix_replays_the_graphs_of_the_start(model, adapters, platform):
    engine = start(model, platform, adapters=SLOTS)
    captured = engine.status()["graphs"]["captured"]
    loaded(engine, adapters)
    for apart in (False, True):
        assert_right(adapters, NAMES, PROMPTS, ask(engine, NAMES, PROMPTS, apart=apart))
    same = ask(engine, NAMES, [PROMPTS[1]] * 4)
    assert len({tuple(each.tokens) for each in same}) == 4
    assert [each.cached for each in same] == [0, 64, 0, 0]  # only what the same adapter has computed
    assert_right(adapters, NAMES, [PROMPTS[1]] * 4, same)
    graphs = engine.status()["graphs"]
    assert (graphs["captured"], graphs.get("replayPercent", 100)) == (captured, 100)


@pytest.mark.full
def test_on_smollm2_one_batch_gives_each_request_the_tokens_that_peft_generates(tmp_path):
    """PEFT runs each adapter unmerged. Without it, the model answers otherwise."""
    tokenizer = AutoTokenizer.from_pretrained(smollm())
    chat = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
    prompt, expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False), {}
    engine = start(smollm(), "tape", memory={"kvCacheMiB": 64}, limits={"maxContextTokens": 96}, adapters=SLOTS)
    for seed, name in enumerate(NAMES):
        model = with_adapter(smollm(), seed, strength=0.15, **KINDS[name]) if name else oracle.__wrapped__(smollm())
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False)
        expected[name] = output[0, len(prompt) :].tolist()
        if name:
            model.save_pretrained(tmp_path / name)
            engine.adapters.load_now(name, tmp_path / name)
    assert len(set(map(tuple, expected.values()))) == len(NAMES)
    got = ask(engine, NAMES, [prompt] * len(NAMES), greedy(16))
    assert {name: each.tokens for name, each in zip(NAMES, got, strict=True)} == expected
    assert engine.status()["graphs"]["replayPercent"] == 100


def test_a_batch_without_adapters_runs_none_of_their_kernels(model, adapters, monkeypatch):
    engine = loaded(start(model, adapters=SLOTS), adapters)
    ask(engine, ["all"], PROMPTS[:1])
    monkeypatch.setattr(Ops, "add_adapters", staticmethod(lambda *_: pytest.fail("An adapter ran.")))
    assert_right(adapters, [None] * 2, PROMPTS[:2], ask(engine, [None] * 2, PROMPTS[:2]))


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_more_adapters_than_slots_take_turns(model, adapters, platform):
    engine = loaded(start(model, platform, adapters=SLOTS | {"maxLoaded": 1}), adapters)
    names, prompts, answers = NAMES * 2, PROMPTS + PROMPTS[::-1], defaultdict(Answer)
    ids = [submit(engine, prompt, FULL, adapter=name) for name, prompt in zip(names, prompts, strict=True)]
    advance(engine, answers)
    assert engine.status()["adapterUse"] == {"slots": 1, "running": ["all"], "waiting": sorted(KINDS)}
    drain(engine, answers)
    assert_right(adapters, names, prompts, [answers[each] for each in ids])


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_with_speculation_grammars_beams_and_sessions(model, adapters, platform, monkeypatch):
    monkeypatch.setattr("fusegraph.core.draft_counts.FREE_TOKENS", 0)
    engine = start(model, platform, adapters=SLOTS, mtp={"steps": 3, "maxSteps": 3, "adaptive": True})
    always_packed(loaded(engine, adapters))
    for _ in range(2):  # the second time, each drafts its own earlier answer
        assert_right(adapters, NAMES, PROMPTS, ask(engine, NAMES, PROMPTS, apart=True))
    assert engine.status()["mtp"]["accepted"] > 4

    beams = searching(4, 3)
    for name, got in zip(NAMES, ask(engine, NAMES, PROMPTS[:1] * 4, beams), strict=True):
        assert_beams(got.beams, naive_search(adapters[name][1], PROMPTS[0], beams))

    guided = Sampling(8, seed=2, regex="[a-z]{8}", prompt_logprobs=0)
    merged = shutil.copytree(model, adapters["all"].merged.with_name(f"spoken-{platform}"))
    shutil.copy(adapters["all"].merged / "model.safetensors", merged)
    [got], [expected] = ask(engine, ["all"], PROMPTS[:1], guided), ask(start(merged), [None], PROMPTS[:1], guided)
    assert got.tokens == expected.tokens
    assert got.prompt_logprobs.chosen == pytest.approx(expected.prompt_logprobs.chosen, abs=1e-3, nan_ok=True)

    history = random_prompts([9], seed=5)[0]
    for name, resumes in (("all", False), ("all", True), ("patterns", False)):
        request = submit(engine, history, FULL, "chat", adapter=name)
        got = drain(engine)[request]
        assert (got.cached > 0) == resumes
        assert_right(adapters, [name], [history], [got])
        history = [*history, *got.tokens, 7]


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_open_requests_keep_the_version_that_they_got(model, adapters, platform):
    """One runs, and one waits for its slot, while their adapter is replaced and then removed."""
    engine, answers = start(model, platform, adapters=SLOTS | {"maxLoaded": 1}), defaultdict(Answer)
    ids = []
    for version in KINDS:
        engine.adapters.load_now("sql", adapters[version].folder)
        ids.append(submit(engine, PROMPTS[1], FULL, adapter="sql"))
        advance(engine, answers)
    engine.adapters.remove("sql")
    with pytest.raises(RequestRejected, match="no adapter 'sql'"):
        submit(engine, PROMPTS[1], FULL, adapter="sql")
    drain(engine, answers)
    assert_right(adapters, KINDS, [PROMPTS[1]] * 3, [answers[each] for each in ids])
    engine.step()
    assert engine._runner.adapters._versions == {}


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        *(
            pytest.param(family, targets, marks=pytest.mark.full)
            for family, targets in (
                ("qwen2", "all-linear"),
                ("gemma3_text", "all-linear"),
                ("qwen3_moe", ["q_proj", "o_proj"]),
                ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
            )
        ),
    ],
)
def test_other_families(tiny, tmp_path, family, targets):
    adapters = write_all(tiny(family), tmp_path, {"one": {"target_modules": targets}})
    engine, names = loaded(start(tiny(family), adapters=SLOTS, memory={"kvCacheMiB": 4}), adapters), ["one", None]
    answers = ask(engine, names, [PROMPTS[2]] * 2, apart=True)
    assert answers[0].tokens != answers[1].tokens
    assert_right(adapters, names, [PROMPTS[2]] * 2, answers)


@pytest.mark.parametrize("platform", [pytest.param("tape", marks=pytest.mark.full), GPUS])
def test_on_two_ranks(tiny, tmp_path, platform):
    model = tiny("qwen3_5_text")
    adapters, names = write_all(model, tmp_path, {"one": {}, "other": {"r": 9}}), ["one", None, "other", "one"]
    with running(model, platform, adapters=SLOTS, memory={"kvCacheMiB": 4}) as (engine, probes):
        with pytest.raises(ModelUnavailable):
            engine.adapters.load_now("absent", tmp_path)
        assert_right(adapters, names, PROMPTS, ask(loaded(engine, adapters), names, PROMPTS, apart=True))
        assert_in_step(engine, probes)


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_an_attention_worker_adapts_only_its_own_projections(model, adapters, platform, monkeypatch):
    monkeypatch.setattr("fusegraph.distributed.attention_ffn.model.SPLIT_TOKENS", 2)
    with Group(model, platform, adapters=SLOTS) as group:
        engine, names = group.attention(group.ffn().address), ["attention", None, "attention"]
        with pytest.raises(UnsupportedModel, match=r"is for .*mlp.* It adapts q_proj, k_proj, v_proj, o_proj in"):
            engine.adapters.load_now("all", adapters["all"].folder)
        engine.adapters.load_now("attention", adapters["attention"].folder)
        assert_right(adapters, names, PROMPTS[:3], ask(engine, names, PROMPTS[:3], apart=True))


def test_a_prefill_worker_computes_only_the_versions_that_it_has(model, adapters):
    with Pair(model, adapters=SLOTS) as pair:
        loaded(pair.decode, adapters)
        pair.prefill.adapters.load_now("all", adapters["all"].folder)
        pair.prefill.adapters.load_now("attention", adapters["patterns"].folder)  # the same name, with other weights
        names = ["all", "attention", None]
        assert_right(adapters, names, PROMPTS[:3], ask(pair, names, PROMPTS[:3]))
        assert (pair.counts["received"], pair.counts["computedLocally"]) == (2, 1)


def test_from_python(model, adapters):
    models = [{"name": name, "uri": str(adapters[name].folder)} for name in KINDS]
    with LLM(model, gpu={"count": 0}, memory={"kvCacheMiB": 1}, adapters=SLOTS | {"models": models}) as llm:
        for name, prompt, got in zip(NAMES, PROMPTS, llm.generate(PROMPTS, FULL, adapter=NAMES), strict=True):
            assert_greedy(adapters[name][1], [prompt], [list(got.token_ids)], 10)
    with pytest.raises(InvalidSettings, match="more than one adapter named 'all'"):
        LLM(model, adapters={"models": [models[0], models[0]]})


def changed(change):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        tensors = load_file(path)
        change(tensors, next(iter(tensors)))
        save_file(tensors, path)

    return edit


def configured(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


BAD = {
    "DoRA": ({"use_dora": True}, None, r"DoRA \(use_dora\)"),
    "modules": ({"modules_to_save": ["norm"]}, None, "modules_to_save"),
    "embedding": ({"target_modules": ["embed_tokens", "q_proj"]}, None, "embed_tokens"),
    "head": ({"target_modules": ["lm_head"]}, None, "lm_head"),
    "rank": ({"r": 13}, None, "the rank 13 for .*, but adapters.maxRank is 12"),
    "bias": (None, configured(bias="all"), "bias is 'all'"),
    "PiSSA": (None, configured(init_lora_weights="pissa"), "changed base weights"),
    "IA3": (None, configured(peft_type="IA3"), "peft_type 'IA3'"),
    "a later PEFT's variant": (None, configured(use_novel_trick=True), "use_novel_trick"),
    "pattern": (None, configured(alpha_pattern={"(": 1}), "alpha_pattern"),
    "slow pattern": (None, configured(alpha_pattern={r"(.|\S|\D)*(.)\3\3": 1}), "alpha_pattern takes too long"),
    "huge pattern": (None, configured(alpha_pattern={"(a{9999}){9999}": 1}), "alpha_pattern could repeat"),
    "shape": (None, changed(lambda all, name: all.update({name: all[name][:, 1:].clone()})), "made for another model"),
    "half": (None, changed(lambda all, name: all.pop(name)), "made for another model"),
    "layer": (None, changed(lambda all, name: all.update({name.replace("0", "9"): all[name].clone()})), "layers.9"),
    "NaN": (None, changed(lambda all, name: all[name].fill_(torch.nan)), "NaN"),
    "nested": (None, lambda folder: (folder / "adapter_config.json").write_text("[" * 10**5), "cannot be read"),
    "cut": (None, lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\x10" * 99), "damaged"),
    "missing": (None, lambda folder: (folder / "adapter_model.safetensors").unlink(), "cannot be read"),
}


@pytest.fixture(scope="module")
def serving(model, adapters):
    return loaded(start(model, adapters=SLOTS), adapters)


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("case", BAD)
def test_what_cannot_run_is_refused_by_name_and_harms_no_other(model, adapters, serving, tmp_path, case):
    (options, edit, message), folder = BAD[case], tmp_path / "bad"
    if edit is None:
        with_adapter(model, **options).save_pretrained(folder)
    else:
        edit(shutil.copytree(adapters["all"].folder, folder))
    with pytest.raises((UnsupportedModel, ModelUnavailable), match=message):
        serving.adapters.load_now("all", folder)
    assert_right(adapters, ["all"], PROMPTS[:1], ask(serving, ["all"], PROMPTS[:1], greedy(3, ignore_eos=True)), 3)


@pytest.mark.full
def test_two_ranks_share_the_host_s_room(model, adapters, monkeypatch):
    with running(model, "tape", adapters=SLOTS, memory={"kvCacheMiB": 4}) as (engine, _):
        enough_for_one = psutil.Process().memory_info().rss * 3 // 2
        monkeypatch.setattr("fusegraph.runner.device.memory_limit", lambda: enough_for_one)
        with pytest.raises(DoesNotFit, match="no room for another adapter"):
            engine.adapters.load_now("all", adapters["all"].folder)


def test_one_for_which_the_host_has_no_room_is_refused_and_harms_no_other(adapters, serving, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fusegraph.runner.device.memory_limit", lambda: 64 << 20)
        with pytest.raises(DoesNotFit, match="64 MiB of host memory have no room for another adapter"):
            serving.adapters.load_now("all", adapters["all"].folder)
    assert_right(adapters, ["all"], PROMPTS[:1], ask(serving, ["all"], PROMPTS[:1], greedy(3, ignore_eos=True)), 3)

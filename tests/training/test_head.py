"""What training computes for all positions at once is what serving computes for one."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from fusegraph.models.registry import read_config
from fusegraph.training import Recipe
from fusegraph.training.answers import Example
from fusegraph.training.batches import choose_vocabulary, make_batches
from fusegraph.training.checkpoint import describe_head, save_head
from fusegraph.training.dflash import TrainableDFlash, TrainableDSpark
from fusegraph.training.eagle import TrainableEagle
from fusegraph.training.head import HeadInputs, head_config
from fusegraph.training.muon import Muon
from fusegraph.training.teacher import Teacher
from fusegraph.training.trainer import Trainer, accepted_runs
from tests.support.dflash import SpeculatorsHead
from tests.support.eagle import plain_speculators, random_weight
from tests.support.eagle_oracle import target_features
from tests.support.engines import random_prompts

CPU, TAPS, STEPS = torch.device("cpu"), [0, 2, 3], 4


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3", num_hidden_layers=4)


def new_head(kind, target, teacher, sample, steps, vocabulary=slice(None)):
    config = head_config(read_config(target), 1 if kind is TrainableEagle else 2)
    output_head = teacher.head[vocabulary].bfloat16().to(teacher.head.dtype)  # as it will be stored
    return kind(
        HeadInputs(
            config=config, embedding=teacher.embedding, output_head=output_head, sample=teacher(sample), steps=steps
        )
    )


def logits_by_step(head, batch, teacher):
    """`[steps, scored, vocabulary]`, from all cuts at once."""
    logits, steps = head.drafts(batch, teacher(batch).aux, range(head.cuts))
    return torch.stack([logits[steps == step] for step in range(head.steps)])


def test_the_unrolled_steps_are_the_chains_of_the_saved_head(target, tmp_path):
    prompts = random_prompts([19, 7])
    teacher = Teacher(target, TAPS, torch.float32, CPU)
    (sample,) = make_batches([Example(prompts[0], prompts[1])], STEPS, 1000, CPU)
    generator, vocabulary = torch.Generator().manual_seed(0), torch.arange(1, 300, 2)
    head = new_head(TrainableEagle, target, teacher, sample, STEPS, vocabulary)
    for weight in (*head.parameters(), head.aux_scale):
        weight.data = random_weight(weight.shape, generator).bfloat16().float()  # as it will be stored
    save_head(tmp_path, describe_head(head, TAPS, {}), head, vocabulary)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"embed_tokens.weight": teacher.embedding}, tmp_path / "model.safetensors")  # not rounded

    oracle = plain_speculators(target, tmp_path)
    chains = [oracle.chain(prompt, target_features(target, prompt[:-1], TAPS), STEPS) for prompt in prompts]
    examples = [Example(each[:-1], each[-1:] + drafts) for each, (drafts, _) in zip(prompts, chains, strict=True)]
    (batch,) = make_batches(examples, STEPS, 1000, CPU)
    by_example = logits_by_step(head, batch, teacher).split(batch.spans, 1)
    for logits, (_, expected) in zip(by_example, chains, strict=True):
        torch.testing.assert_close(logits.diagonal().T, expected, atol=1e-4, rtol=1e-4)  # step s drafts token s


@pytest.mark.parametrize("kind", [TrainableDFlash, TrainableDSpark])
def test_the_blocks_of_all_anchors_are_those_of_the_saved_head(target, tmp_path, kind):
    """The speculators package loads the head, and is the oracle."""
    prompts, vocabulary = random_prompts([19, 7]), torch.arange(1, 300, 2)
    teacher = Teacher(target, TAPS, torch.float32, CPU, normed=False)
    (sample,) = make_batches([Example(prompts[0], prompts[1])], STEPS, 1000, CPU)
    head, generator = new_head(kind, target, teacher, sample, STEPS, vocabulary), torch.Generator().manual_seed(0)
    for weight in head.parameters():
        weight.data = random_weight(weight.shape, generator).bfloat16().float()
    head.aux_scale = 2.0 ** torch.randint(-2, 3, head.aux_scale.shape, generator=generator)
    verifier = {"name_or_path": str(target), "architectures": ["Qwen3ForCausalLM"]}
    save_head(tmp_path, describe_head(head, TAPS, verifier), head, vocabulary)

    oracle = SpeculatorsHead.load(tmp_path)
    chains = [oracle.chain(prompt, target_features(target, prompt[:-1], TAPS), STEPS) for prompt in prompts]
    examples = [Example(each[:-1], each[-1:] + drafts) for each, (drafts, _) in zip(prompts, chains, strict=True)]
    (batch,) = make_batches(examples, STEPS, 1000, CPU)
    by_example = logits_by_step(head, batch, teacher).split(batch.spans, 1)
    for logits, (_, expected) in zip(by_example, chains, strict=True):
        torch.testing.assert_close(logits.diagonal().T, expected, atol=1e-3, rtol=1e-4)


def test_features_that_do_not_fit_are_computed_again(target, monkeypatch):
    batches = make_batches([Example(each[:5], each[5:]) for each in random_prompts([9, 30])], STEPS, 1, CPU)
    roomy = Teacher(target, TAPS, torch.float32, CPU)
    roomy.start_keeping()
    monkeypatch.setattr("fusegraph.training.teacher._CACHE_SHARE", 0)
    full = Teacher(target, TAPS, torch.float32, CPU)
    full.start_keeping()
    for batch in batches * 2:
        torch.testing.assert_close(full(batch), roomy(batch))
        assert roomy(batch) is roomy(batch)
        assert full(batch) is not full(batch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "kind",
    [TrainableEagle, *(pytest.param(each, marks=pytest.mark.full) for each in (TrainableDFlash, TrainableDSpark))],
)
def test_training_in_bfloat16_learns_a_batch(target, kind, device):
    device = torch.device(device)
    teacher = Teacher(target, TAPS, torch.bfloat16, device, kind.normed_features)
    tokens = torch.tensor(random_prompts([4] * 4), device=device)
    for _ in range(11):
        best = (teacher._trunk(tokens).last_hidden_state[:, -1] @ teacher.head.T).argmax(-1)
        tokens = torch.cat([tokens, best[:, None]], 1)
    batches = make_batches([Example(each[:4], each[4:]) for each in tokens.tolist()], 3, 1000, device)
    head = new_head(kind, target, teacher, batches[0], 3)
    trainer = Trainer(head, teacher, torch.arange(300, device=device), Recipe(epochs=150, learning_rate=0.01))
    assert trainer.estimate(batches)[0] < 1.2
    trainer.fit(batches, batches, lambda done, total: None)
    assert trainer.estimate(batches)[0] > 2.5


@pytest.mark.parametrize("kind", [TrainableEagle, TrainableDSpark])
def test_an_update_reads_nothing_back(target, kind):
    """On a GPU, each of these would make the host wait."""
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function.overloadpacket.__name__)
            return function(*arguments, **(options or {}))

    teacher = Teacher(target, TAPS, torch.bfloat16, CPU)
    teacher.start_keeping()
    (batch,) = make_batches([Example(*random_prompts([5, 9]))], 3, 1000, CPU)
    head = new_head(kind, target, teacher, batch, 3)
    trainer = Trainer(head, teacher, torch.arange(300), Recipe())
    with Spy():
        trainer._update(batch, 0.01)
    assert "_fused_adamw_" in seen
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"} & set(seen)


def test_a_draft_counts_half_after_each_miss_in_its_block_and_an_anchor_not_at_all(target):
    teacher = Teacher(target, TAPS, torch.float32, CPU)
    (batch,) = make_batches([Example(*random_prompts([5, 9]))], 3, 1000, CPU)
    weigh = new_head(TrainableDFlash, target, teacher, batch, 3).loss_weights
    steps, right = torch.tensor([[0, 1, 2, 3, 0, 1, 2]]).T, torch.tensor([[0, 0, 1, 0, 1, 0, 1]]).T.bool()
    unmissed = weigh(steps, torch.ones_like(right))
    assert unmissed[:4, 0].tolist() == pytest.approx([1, 0.37**0.5, 0.37, 0])
    torch.testing.assert_close(weigh(steps, right), unmissed * torch.tensor([[1, 0.5, 0.25, 0, 1, 1, 0.5]]).T)


def test_muon_takes_the_steps_of_torchs():
    generator = torch.Generator().manual_seed(0)
    first = [torch.randn(shape, generator=generator) for shape in ((24, 64), (64, 24), (24, 64))]
    ours, theirs = ([each.clone() for each in first] for _ in range(2))
    optimizers = Muon(ours, 0.1), torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for group in optimizers[0].param_groups:
        group["lr"] = 0.1
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn(own.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    for own, other, before in zip(ours, theirs, first, strict=True):
        assert (own - other).norm() < 0.03 * (other - before).norm()  # torch's iterates in bfloat16


def test_a_round_ends_at_its_first_miss_and_the_next_starts_after_the_targets_token():
    hits = [[1, 1, 1, 1, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0, 1], [1, 1, 1, 1, 1, 1, 1, 1]]
    assert list(accepted_runs(hits)) == [3, 0, 1, 1]


def test_the_vocabulary_prefers_the_answers_tokens_and_then_the_prompts():
    examples = [Example([8, 8, 8, 4], [9, 9, 6])]
    chosen = [choose_vocabulary(examples, size, 10).tolist() for size in (1, 3, 5, 99)]
    assert chosen == [[9], [6, 8, 9], [0, 4, 6, 8, 9], list(range(10))]

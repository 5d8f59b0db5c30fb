import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fusegraph.core.step_plan import NO_TOKEN
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.sampling import noise, tables
from fusegraph.kernels.sampling.logprobs import CHOSEN, REPORT_COLUMNS, TOP_IDS
from fusegraph.kernels.sampling.scores import adjusted, tempered
from tests.support.statistics import chi_square_p

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

PENALTIES = {"MARKED": 1, "PRESENCE": 0.7, "FREQUENCY": 0.3, "REPETITION": 1.4}
ROWS = [
    {"TEMPERATURE": 0.0, "TOP_K": 5, "TOP_P": 0.5},
    {},
    {"TEMPERATURE": 0.7, "TOP_K": 20},
    {"TEMPERATURE": 1.3, "TOP_P": 0.8},
    {"TEMPERATURE": 2.0, "TOP_K": 200, "TOP_P": 0.6, "MIN_P": 0.05},
    {"TEMPERATURE": 5.0, "TOP_P": 0.0},
    {"TEMPERATURE": 0.0, "BIASED": 1, "MIN_LENGTH": 100, **PENALTIES},
    {"TOP_K": 10, "TOP_P": 0.9, "MASKED": 1, "BIASED": 1, **PENALTIES},
    {"RESAMPLES": 1},
    {"RESAMPLES": 1, "TEMPERATURE": 0.8, "TOP_K": 30, "MIN_P": 0.02, **PENALTIES},
]


def settings_of(rows):
    settings = torch.zeros(len(rows), tables.COLUMNS, dtype=torch.int32)
    for index, row in enumerate(rows):
        for name, value in ({"TEMPERATURE": 1.0, "TOP_P": 1.0, "SEED_LOW": 77 * index - 200} | row).items():
            (settings.view(torch.float32) if isinstance(value, float) else settings)[index, getattr(tables, name)] = (
                value
            )
    return settings


def table_of(rows, vocab, width=1, device="cpu"):
    """With random marks, bias, masks, drafts and proposals in every row, whether its settings use them or not."""
    count, generator = len(rows), torch.Generator().manual_seed(0)

    def ints(top, *shape):
        return torch.randint(top, shape, generator=generator)

    flags = tables.IN_PROMPT * (ints(4, count, vocab) == 0) + tables.IS_STOP * (ints(2, count, vocab) == 0)
    parts = (
        settings_of(rows),
        ints(8, count, 80).int(),
        torch.tensor([width - 1 - index % 2 for index in range(count)]).int(),
        (ints(3, count, vocab) + flags).int(),
        torch.randn(count, vocab, generator=generator),
        ints(2**32, count, width, -(-vocab // 32)).int(),
        torch.randn(count, width, vocab, generator=generator).softmax(-1),
    )
    return tables.SamplingTable(*(part.to(device) for part in parts))


def shuffled_rows(target):
    return target.ints(torch.randperm(len(ROWS), generator=target.generator))


@pytest.mark.parametrize(("vocab", "width", "shift"), [(300, 3, 0), (9000, 1, -30)])
def test_the_kernels_draw_the_reference_tokens(target, vocab, width, shift):
    table, rows = table_of(ROWS, vocab, width, target.device), shuffled_rows(target)
    logits = 2 * target.random(len(rows) * width, vocab) + shift
    logits[:, :8] += 4  # the tokens that the drafts are
    logits[:, 9] = -torch.inf
    positions = target.ints(range(5, 5 + len(logits)))
    expected = REFERENCE.sample(logits, rows, positions, table)
    assert (expected != logits.argmax(-1)).any()
    assert torch.equal(target.ops.sample(logits, rows, positions, table), expected)


def check_floors(logits):
    from fusegraph.kernels.sampling.scores_triton import find_floors

    table = table_of(ROWS, logits.shape[1], 1, logits.device)
    rows = torch.tensor([2, 3, 4, 5, 7, 8, 9], dtype=torch.int32, device=logits.device)
    floors, scales = find_floors(logits, rows, torch.zeros_like(rows), table)
    for index, row in enumerate(rows.tolist()):
        scores = adjusted(logits[index], table, row, 0, 0)
        kept = tempered(scores, table.settings[row])
        bits = scores.view(torch.int32).long()
        # Only penalties round. Just below a negative floor lies the next bfloat16, so plain logits get no slack.
        floor = floors[index].long() - (4 if "MARKED" in ROWS[row] else 0)
        ours = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >= floor) & scores.isfinite()
        assert (ours != kept.isfinite()).sum() <= kept.isfinite().sum() // 5000  # long sums round differently
        if "RESAMPLES" in ROWS[row]:
            torch.testing.assert_close(scales[index], torch.stack([scores.max(), kept.exp().sum()]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("spread", [0.3, 4])  # the search must read the whole vocabulary, or need not
def test_floors_keep_the_reference_tokens(target, spread):
    check_floors(spread * target.random(7, 151_936 if target.device == "cuda" else 600))


@pytest.mark.parametrize("level", [0.0, -3.0])
def test_a_floor_keeps_all_its_ties_and_either_zero(target, level):
    from fusegraph.kernels.sampling.scores_triton import find_floors

    logits = torch.tensor([1.0, 0.0, -0.0, -1.0, -torch.inf], dtype=target.dtype).repeat(2, 120).to(target.device)
    logits = logits + level if level else logits
    table = table_of([{"TOP_P": 0.8}, {"TOP_K": 121}], 600, 1, target.device)
    floors, _ = find_floors(logits, target.ints([0, 1]), target.ints([0, 0]), table)
    bits = (logits.float() + 0.0).view(torch.int32)
    assert torch.equal(bits ^ ((bits >> 31) & 0x7FFFFFFF) >= floors[:, None], logits >= level)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles and does not interpret")
def test_floors_of_a_whole_flat_vocabulary_in_bfloat16():
    """This kernel only loads bfloat16, which the interpreter does rightly."""
    check_floors(0.3 * torch.randn(7, 151_936, generator=torch.Generator().manual_seed(0)).bfloat16())


@pytest.mark.parametrize("mapped", [False, True])
def test_drafts_are_drawn_as_by_the_reference(target, mapped):
    settings, rows = settings_of(ROWS).to(target.device), shuffled_rows(target)
    logits, positions = target.random(len(rows), 5000), target.ints(range(len(rows)))
    token_ids = target.ints(range(3, 10003, 2)) if mapped else None
    expected = REFERENCE.draw(logits, token_ids, rows, positions, settings)
    assert (expected != logits.argmax(-1)).any()
    assert torch.equal(target.ops.draw(logits, token_ids, rows, positions, settings), expected)


@pytest.mark.parametrize("vocab", [20, 300, 20_000])
def test_logprobs(target, vocab):
    settings = settings_of([{"LOGPROBS": count} for count in (-1, 0, 3, 20)]).to(target.device)
    logits, rows, chosen = 3 * target.random(8, vocab), target.ints([3, 0, 2, 1]), target.ints(range(8))
    logits[1] = logits[1].round()  # many ties
    actual, expected = (target.ints([[7] * REPORT_COLUMNS] * 8) for _ in range(2))
    target.ops.report_logprobs(logits, chosen, rows, settings, tables.LOGPROBS, actual)
    REFERENCE.report_logprobs(logits, chosen, rows, settings, tables.LOGPROBS, expected)
    assert torch.equal(actual[:, TOP_IDS:], expected[:, TOP_IDS:])
    assert torch.equal(actual == 7, expected == 7)
    values = (reports.view(torch.float32)[:, :TOP_IDS] for reports in (actual, expected))
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_the_top_chance_is_the_softmaxs_highest_also_past_a_block_of_impossible_tokens(target):
    logits = 4 * target.random(3, 9100)[:, :9000]
    logits[0, :4096] = -torch.inf
    logits[1, 8999] = 90
    for ops in (target.ops, REFERENCE):
        target.assert_close(ops.top_chance(logits), logits.float().softmax(-1).amax(-1))


@pytest.mark.parametrize(("rows", "rank", "mapped"), [(1, 256, True), (18, 8, False), (3, 300, True)])
def test_markov_drafts_follow_each_other(target, rows, rank, mapped):
    """Small integers keep every sum exact, and make ties, of which the first column wins."""
    vocab = 150
    logits, embedding, weight = (
        target.random(*shape).sign() for shape in ((rows, 4, vocab), (2 * vocab, rank), (vocab, rank))
    )
    logits[0, 1] -= 100
    anchors = target.ints(range(3 * rows))[::3]
    arguments = anchors, embedding, weight, target.ints(range(1, 2 * vocab, 2)) if mapped else None
    expected = REFERENCE.markov_drafts(biased := logits.clone(), *arguments)
    assert target.ops.markov_drafts(logits, *arguments).tolist() == expected.tolist()
    assert torch.equal(logits, biased)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf], ids=["nan", "-nan", "-inf"])
def test_markov_drafts_are_tokens_whatever_the_logits(target, value):
    logits, matrix = target.random(2, 3, 70).fill_(value), target.random(70, 16)
    drafts = target.ops.markov_drafts(logits, target.ints([1, 2]), matrix, matrix, None)
    assert all(0 <= token < 70 for token in drafts.flatten().tolist())


def test_argmax_takes_the_first_of_equals_in_a_slice(target):
    logits = target.random(3, 9100)[:, :9000]
    logits[0, [8999, 4097, 4200]] = 9
    logits[1, 8999] = 9
    assert target.ops.argmax(logits).tolist() == [4097, 8999, int(logits[2].argmax())]


@pytest.mark.parametrize(("value", "where"), [(torch.nan, slice(None)), (torch.nan, 4500), (torch.inf, 7)], ids=str)
def test_a_logit_that_is_nan_or_infinite_gives_no_token(target, value, where):
    """In every kind of row, and in no other than its own."""
    table, rows = table_of(ROWS, 4600, 2, target.device), target.ints(range(len(ROWS)))
    logits, positions = target.random(2 * len(ROWS), 4600), target.ints([5, 6] * len(ROWS))
    expected = REFERENCE.sample(logits, rows, positions, table)
    broken = [2 * row + row % 2 for row in range(len(ROWS))]
    logits[broken, where], expected[broken] = value, NO_TOKEN
    for ops in (target.ops, REFERENCE):
        assert ops.sample(logits, rows, positions, table).tolist() == expected.tolist()
        drafts = torch.cat([ops.argmax(logits), ops.draw(logits[:10], None, rows, positions, table.settings)])
        assert all(0 <= token < 4600 for token in drafts.tolist())


def test_a_proposal_of_nan_leaves_the_targets_own_draw(target):
    """The rest is 0, as for a drafter with a smaller vocabulary."""
    plain, resampling = (table_of([{"RESAMPLES": resamples}] * 12, 300, 2, target.device) for resamples in range(2))
    resampling.proposals[:, :, :200], resampling.proposals[:, :, 200:] = torch.nan, 0
    arguments = target.random(24, 300), target.ints(range(12)), target.ints([5, 6] * 12)
    for ops in (target.ops, REFERENCE):
        assert ops.sample(*arguments, resampling).tolist() == REFERENCE.sample(*arguments, plain).tolist()


def test_a_report_shows_a_logit_that_is_nan_or_infinite(target):
    logits, settings = target.random(4, 5000), settings_of([{"PROMPT_LOGPROBS": 2}]).to(target.device)
    logits[0], logits[1, 4999], logits[2, 17], logits[3, 17] = torch.nan, torch.nan, torch.inf, -torch.inf
    for ops in (target.ops, REFERENCE):
        reports, chosen = target.ints([[0] * REPORT_COLUMNS] * 4), target.ints([NO_TOKEN, 3, 3, 3])
        ops.report_logprobs(logits, chosen, target.ints([0]), settings, tables.PROMPT_LOGPROBS, reports)
        assert reports.view(torch.float32)[:, CHOSEN].isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(1.0, 0, 1.0, 0.0), (0.7, 0, 1.0, 0.1), (1.5, 20, 0.8, 0.0)]
)
def test_draws_follow_the_distribution_that_transformers_defines(varied, temperature, top_k, top_p, min_p):
    draws = 1500
    scores = logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(1))
    warpers = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper
    for warper, value in zip(warpers, (temperature, top_k or 40, top_p, min_p), strict=True):
        scores = warper(value)(None, scores)
    row = {"TEMPERATURE": temperature, "TOP_K": top_k, "TOP_P": top_p, "MIN_P": min_p}
    table = table_of([row | {"SEED_LOW": draw * (varied == "seed")} for draw in range(draws)], 40)
    index = torch.arange(draws, dtype=torch.int32)
    tokens = REFERENCE.sample(logits.expand(draws, -1), index, index * (varied == "position"), table)
    assert chi_square_p(tokens, scores.softmax(-1)[0]) > 0.001
    assert chi_square_p(tokens, (scores * 1.5).softmax(-1)[0]) < 0.001


def test_noise_is_gumbel_far_into_its_tail():
    tokens, settings = torch.arange(200_000, dtype=torch.int32), settings_of([{}])[0]
    values = torch.cat([noise.gumbel(settings, noise.TARGET, position, tokens) for position in tokens[:10]])
    edges = torch.arange(-2.0, 12).double()
    shares = torch.exp(-torch.exp(-edges)).diff(prepend=torch.zeros(1), append=torch.ones(1))
    assert values.isfinite().all()
    assert chi_square_p(torch.bucketize(values.double(), edges), shares) > 0.001

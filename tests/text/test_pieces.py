import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from fusegraph.text.chat import Chat
from fusegraph.text.pieces import border_tokens, pieces_of
from tests.support.checkpoints import smollm
from tests.text.tokenizing import KINDS, SPECIAL, TAGS, backend_of

UNITS = [*SPECIAL, *TAGS[:2], " ", "  ", "\n", "a", "=", "<", "<|im_", "e", "\u0301", "日本"]


@pytest.fixture(scope="module", params=KINDS)
def backend(request):
    return backend_of(request.param)


@given(units=st.lists(st.sampled_from(UNITS), max_size=30))
@example(units=["a", " ", "<s>", "a", "[INST]", " ", "a"])
def test_the_pieces_give_the_ids_of_the_whole(backend, units):
    text, borders = "".join(units), border_tokens(backend.get_added_tokens_decoder().values(), " ".join(SPECIAL))
    pieces = pieces_of(text, borders, size=1)
    assert len(pieces) > sum(unit in SPECIAL for unit in units[1:])
    assert [id for piece in pieces for id in backend.encode(piece).ids] == backend.encode(text).ids


@pytest.mark.parametrize(
    "other",
    [
        AddedToken("x<a", normalized=False),
        AddedToken("<a>b", normalized=False, lstrip=True),
        AddedToken("<a>b", normalized=False, single_word=True),
    ],
    ids=repr,
)
def test_a_token_is_no_border_if_what_precedes_it_can_matter(other):
    own = [AddedToken(text, special=True) for text in ("<a>", "[b]", "[unwritten]")]
    assert border_tokens(own, "<a>[b]") == ["<a>", "[b]"]
    assert border_tokens([*own, other], "<a>[b]") == ["[b]"]


def test_a_long_chat_is_cut_and_keeps_its_ids(smol):
    messages = [{"role": role, "content": "The sea is wide. " * 100} for role in ["user", "assistant"] * 10]
    text = smol.template.render(Chat(messages)).text
    assert len(pieces_of(text, smol.template.borders)) > 3
    assert smol.encode_chat(messages) == Tokenizer.from_file(str(smollm() / "tokenizer.json")).encode(text).ids

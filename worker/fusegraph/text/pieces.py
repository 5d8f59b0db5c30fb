"""Cuts a long chat into pieces that the tokenizers library takes in parallel, and that give the ids of the whole."""

from collections.abc import Collection

import tokenizers

PIECE = 8192  # characters, at least
MOST_BORDERS = 16  # each costs a search of the text


def border_tokens(added: Collection[tokenizers.AddedToken], template_text: str) -> list[str]:
    """The template's special tokens before which a tokenizer is sure to cut, whatever precedes them.

    It finds added tokens first, and then tokenizes the stretches between them apart.
    """
    inner = {character for token in added for character in token.content[1:]}  # there, another token might overlap
    looking_back = [token.content for token in added if token.normalized or token.lstrip or token.single_word]
    written = (token.content for token in added if token.special and token.content in template_text)
    apart = (text for text in written if text[0] in "<[" and text[0] not in inner)
    return [text for text in apart if not any(other.startswith(text) for other in looking_back)][:MOST_BORDERS]


def pieces_of(text: str, borders: Collection[str], size: int = PIECE) -> list[str]:
    """Each piece but the first begins with one of the `borders`."""
    starts = [0]
    while found := [at for border in borders if (at := text.find(border, starts[-1] + size)) >= 0]:
        starts.append(min(found))
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]

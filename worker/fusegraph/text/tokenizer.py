"""A checkpoint's tokenizer, read with the `tokenizers` library so that neither torch nor checkpoint code runs."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import tokenizers

from fusegraph.errors import ModelUnavailable, RequestRejected
from fusegraph.text import dummy_tokenizer, kimi_tokenizer
from fusegraph.text.chat import Chat, ChatTemplate, Rendered, read_chat_template
from fusegraph.text.control_tokens import Speller
from fusegraph.text.pieces import pieces_of
from fusegraph.text.windows import encode_in_windows

_ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LONG_DECODE = 4096  # tokens
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in enumerate(dummy_tokenizer.byte_symbols())}


class Tokenizer:
    """A model's tokenizer together with its chat template."""

    def __init__(self, backend: tokenizers.Tokenizer, template: ChatTemplate | None) -> None:
        # Some checkpoints were saved with their training settings, which would cut or pad prompts.
        backend.no_truncation()
        backend.no_padding()
        self._backend, self._template = backend, template
        self._longest_token = max(map(len, backend.get_vocab()))
        self._before, self._after = _ids_around_a_prompt(backend)
        self._bytes: dict[int, bytes] = {}
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.size: int = backend.get_vocab_size()

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise RequestRejected("This model has no chat template. Send it a plain prompt instead.", "messages")
        return self._template

    def encode(self, text: str, max_tokens: int | None = None, add_special_tokens: bool = True) -> list[int]:
        """The ids of a plain prompt. Text that is far beyond `max_tokens` is refused without being tokenized whole."""
        return self._encode(self._backend, text, "prompt", max_tokens, add_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], max_tokens: int | None = None) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer starts."""
        return self.encode_rendered(self.template.render(Chat(messages)), max_tokens)

    def encode_rendered(
        self, rendered: Rendered, max_tokens: int | None = None, add_special_tokens: bool = False
    ) -> list[int]:
        """The ids of a chat's prompt. Only the template writes control tokens, and the start token is among them."""
        backend = self._speller.backend if rendered.typed else self._backend
        text = Speller.with_breaks(rendered.text, rendered.typed)
        return self._encode(backend, text, "messages", max_tokens, add_special_tokens)

    def token_name(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def decode(self, ids: list[int]) -> str:
        text: str
        if len(ids) > _LONG_DECODE:  # unlike `decode`, the batch call releases the GIL
            text = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        else:
            text = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def answer_text(self, ids: list[int]) -> str:
        """Decodes an answer, in which special tokens have no text."""
        return self.decode([token for token in ids if token not in self.special_ids])

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text. An id that only pads the vocabulary has no bytes."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def to_json(self) -> str:
        """The tokenizer in the format of tokenizer.json, for grammars.

        llguidance tokenizes pieces from the middle of an answer, so nothing may be put before them. It turns off the
        usual steps that do so, but neither byte-level's blank nor a replacement at the start of the text.
        """
        serialized: str = self._backend.to_str().replace('"add_prefix_space":true', '"add_prefix_space":false')
        return serialized.replace(r'"pattern":{"Regex":"\\A', '"pattern":{"Regex":"(?!)')

    def _find_bytes(self, token: int) -> bytes:
        alone = self.decode([token])
        if "\ufffd" in alone:  # part of a character, which a decoder does not hand out
            piece = self.token_name(token)
            if fallback := _BYTE_FALLBACK.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(symbol in _BYTE_OF_SYMBOL for symbol in piece):
                return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return self.decode([token, token])[len(alone) :].encode()  # SentencePiece drops the first one's space

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._backend, self.template.control)

    def _encode(
        self, backend: tokenizers.Tokenizer, text: str, param: str, max_tokens: int | None, add_special_tokens: bool
    ) -> list[int]:
        may_fit = max_tokens is None or len(text) <= max_tokens * self._longest_token
        whole = partial(_encode_whole, backend, self._template.borders if self._template else (), param)
        ids = encode_in_windows(whole, text, max_tokens) if may_fit else None
        if ids is None:
            raise RequestRejected(
                f"The prompt has {len(text)} characters, but the context limit is {max_tokens} tokens "
                "(limits.maxContextTokens). Shorten the prompt.",
                param,
                "context_length_exceeded",
            )
        return [*self._before, *ids, *self._after] if add_special_tokens else ids


def _encode_whole(backend: tokenizers.Tokenizer, borders: Sequence[str], param: str, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestRejected("The prompt holds a lone surrogate, which is not valid Unicode.", param) from None
    # Unlike `encode`, the batch call releases the GIL.
    encoded = backend.encode_batch_fast(pieces_of(text, borders), add_special_tokens=False)
    return list(chain.from_iterable(piece.ids for piece in encoded))


def _ids_around_a_prompt(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer adds before a text, and those that it adds after it."""
    encoded = backend.encode("a")
    own = [at for at, added in enumerate(encoded.special_tokens_mask) if not added]
    return (encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]) if own else (encoded.ids, [])


def load_tokenizer(folder: Path, dummy_size: int | None = None) -> Tokenizer:
    """Loads the folder's tokenizer. If it has none and `dummy_size` is given, makes a dummy with that many tokens."""
    if not any(
        (folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", kimi_tokenizer.FILE)
    ):
        if dummy_size is None:
            raise ModelUnavailable(f"{folder} has no tokenizer.json. Copy it there from the original checkpoint.")
        backend = dummy_tokenizer.byte_level(dummy_size, _end_ids(folder))
        added = backend.get_added_tokens_decoder().values()
        return Tokenizer(backend, ChatTemplate(dummy_tokenizer.CHAT_TEMPLATE, {}, added_tokens=added))
    config = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
    try:
        backend = _read_backend(folder, config)
        return Tokenizer(backend, read_chat_template(folder, config, backend.get_added_tokens_decoder().values()))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelUnavailable(f"Cannot read the tokenizer in {folder}: {' '.join(str(error).split())}") from error


def _end_ids(folder: Path) -> list[int]:
    config = _read_object(folder / "config.json")
    sections = config, config.get("text_config"), _read_object(folder / "generation_config.json")
    given = [section.get("eos_token_id") for section in sections if isinstance(section, dict)]
    return [id for each in given for id in (each if isinstance(each, list) else [each]) if isinstance(id, int)]


def _read_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    added = {
        int(id): tokenizers.AddedToken(
            token["content"], **{name: token[name] for name in _ADDED_TOKEN_OPTIONS if name in token}
        )
        for id, token in config.get("added_tokens_decoder", {}).items()
    }
    if (folder / "tokenizer.json").is_file():
        backend = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        # Fine-tunes often declare their new tokens only in tokenizer_config.json.
        backend.add_tokens([added[id] for id in sorted(added) if backend.token_to_id(added[id].content) is None])
        return backend
    if (folder / kimi_tokenizer.FILE).is_file():
        if config.get("tokenizer_class") != kimi_tokenizer.CLASS:
            raise ValueError(f"only Kimi's {kimi_tokenizer.FILE} is read. Add a tokenizer.json.")
        return kimi_tokenizer.read(folder, added)
    from transformers import AutoTokenizer  # converts the older formats, but imports torch

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return cast(tokenizers.Tokenizer, converted.backend_tokenizer)


def _read_object(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        return {key: value for key, value in json.loads(file.read_bytes()).items() if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise ModelUnavailable(f"Cannot read {file} as a JSON object: {error}") from None

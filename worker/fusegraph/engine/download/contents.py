"""Which files of a folder the engine reads: those of a checkpoint, or those of a LoRA adapter."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from fusegraph.models.loader.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    MASK_EMBEDDING,
    MODELOPT_CONFIG,
    PICKLED,
    WEIGHTS,
    shard_names,
)

_TOKENIZER = "tokenizer.json"
_OLDER_TOKENIZER = ("tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt", "added_tokens.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_CHAT_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
_PICKLED_ADAPTER = "adapter_model.bin"


class Contents(ABC):
    """What is wanted of a folder. `present` is always the names of the files that the folder has."""

    config: str  # the file that makes a folder one of this kind
    kind: str  # for messages
    weights = True  # whether those are wanted too

    @abstractmethod
    def small_files(self, present: Collection[str]) -> list[str]:
        """The files that come before the weights. Some may be absent."""

    @abstractmethod
    def weight_names(self, folder: Path, present: Collection[str]) -> list[str]:
        """The files of the weights. `folder` has the small files."""

    @abstractmethod
    def explain_absent_weights(self, present: Collection[str]) -> str: ...

    def has_weights(self, folder: Path, present: Collection[str]) -> bool:
        return all((folder / name).is_file() for name in self.weight_names(folder, present))

    def is_whole(self, folder: Path, present: Collection[str]) -> bool:
        """Whether a copy in the cache has all that is needed."""
        return self.has_weights(folder, present)


class CheckpointContents(Contents):
    """A model in transformers' format. A draft needs no tokenizer, and may have pickled weights."""

    config, kind = CONFIG, "a checkpoint in transformers' format"

    def __init__(self, *, weights: bool, draft: bool) -> None:
        self.weights, self._draft = weights, draft

    def small_files(self, present: Collection[str]) -> list[str]:
        names = [CONFIG, "generation_config.json", MODELOPT_CONFIG]
        if self._draft:
            names.append(MASK_EMBEDDING)
        else:
            names += [_TOKENIZER] if _TOKENIZER in present else _OLDER_TOKENIZER
            names += [*_TOKENIZER_SETTINGS, *_CHAT_TEMPLATES]
        return [*names, INDEX] if self.weights and WEIGHTS not in present else names

    def weight_names(self, folder: Path, present: Collection[str]) -> list[str]:
        if WEIGHTS in present:  # as in transformers; an index beside it is left over from an earlier upload
            return [WEIGHTS]
        if INDEX in present:
            return shard_names(folder)
        return [PICKLED if self._draft and PICKLED in present else WEIGHTS]

    def explain_absent_weights(self, present: Collection[str]) -> str:
        other = f", or a draft's {PICKLED}" if self._draft else ""
        return f"Only safetensors weights are read{other}."

    def is_whole(self, folder: Path, present: Collection[str]) -> bool:
        has_tokenizer = self._draft or any(name in present for name in (_TOKENIZER, *_OLDER_TOKENIZER))
        return not self.weights or (has_tokenizer and self.has_weights(folder, present))


class AdapterContents(Contents):
    """A LoRA adapter, as PEFT saves it."""

    config, kind = ADAPTER_CONFIG, "an adapter in PEFT's format"

    def small_files(self, present: Collection[str]) -> list[str]:
        return [self.config]

    def weight_names(self, folder: Path, present: Collection[str]) -> list[str]:
        return [ADAPTER_WEIGHTS]

    def explain_absent_weights(self, present: Collection[str]) -> str:
        if _PICKLED_ADAPTER in present:
            return f"Its {_PICKLED_ADAPTER} is a pickle, which is not read. Save the adapter again with a current PEFT."
        return "Only safetensors weights are read."

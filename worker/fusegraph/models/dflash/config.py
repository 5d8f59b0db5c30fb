"""The config.json of a DFlash or DSpark head, in each published layout."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fusegraph.errors import UnsupportedModel
from fusegraph.models.config import ModelConfig
from fusegraph.models.families.qwen3 import Qwen3
from fusegraph.models.loader.json_files import parse

SPECULATORS_TYPES = ("dflash", "dspark")
ARCHITECTURES = ("DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
SLIDING = "sliding_attention"
# Keys by which some heads compute otherwise, with the one value of each that is supported.
ONLY_VALUES = {
    "output_multiplier": 1,
    "logit_scale": 1,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "projector_type": "dspark",
}


class _Keys(BaseModel):
    """The keys beside those of the layers. A layout has them at the top, or under `dflash_config`."""

    block_size: PositiveInt = 16
    mask_token_id: NonNegativeInt
    draft_vocab_size: PositiveInt | None = None
    aux_hidden_state_layer_ids: list[int] | None = None  # speculators' name the layers whose inputs are read,
    target_layer_ids: list[int] | None = None  # and the others' those whose outputs are
    num_target_layers: PositiveInt | None = None
    sample_from_anchor: bool | None = None
    projector_type: str | None = None
    input_embedding_scale: PositiveFloat = 1.0
    is_causal: bool | None = Field(None, validation_alias=AliasChoices("is_causal", "causal"))
    use_swa: bool = False  # all layers have the window, if `layer_types` gives it to none
    swa_window_size: PositiveInt | None = None
    sliding_window_non_causal: bool = False
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool | None = None
    confidence_head_alpha: float = 0.0
    confidence_head_with_markov: bool = False


class _Windows(BaseModel):
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class BlockMask:
    """What the tokens of a block see in one layer. The block's first token, the anchor, is the last one committed."""

    causal: bool = False  # a token does not see the later ones of its block
    from_anchor: bool = False  # the layer's window ends at the anchor for all of them, and not at each one's own place


@dataclass(frozen=True, slots=True)
class DFlashConfig:
    """The shape of a DFlash head. With a Markov or a confidence head it is a DSpark head."""

    method: Literal["DFlash", "DSpark"]
    layers: ModelConfig
    masks: tuple[BlockMask, ...]  # for each layer
    stored: frozenset[str]  # the checkpoint's tensor names, which tell its optional parts
    aux_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    block_size: int
    mask_token_id: int
    anchor_drafts: bool  # each token of a block predicts the next. Otherwise each mask predicts its own
    embedding_scale: float
    embeds_as_target: bool  # it also has the target's own scale, as in Gemma
    draft_vocab_size: int
    markov_rank: int  # 0 for no Markov head
    markov_head_type: str
    confidence_inputs: int  # 0 for no confidence head

    @property
    def max_drafts(self) -> int:
        return self.block_size if self.anchor_drafts else self.block_size - 1

    def block_for(self, drafts: int) -> int:
        """The tokens of a block that yields that many drafts."""
        return drafts if self.anchor_drafts else drafts + 1


def is_dflash(content: dict[str, Any]) -> bool:
    """Whether this config.json is of the DFlash family, supported or not."""
    named = f"{content.get('speculators_model_type')} {content.get('architectures')}".lower()
    return "dflash_config" in content or any(kind in named for kind in SPECULATORS_TYPES)


def read_dflash(content: dict[str, Any], path: Path, stored: frozenset[str]) -> DFlashConfig:
    """Reads the layouts of speculators, of DFlash's authors and SpecForge, and of DSpark's authors."""
    speculators = "speculators_model_type" in content
    kind = _kind(content, path, speculators)
    nested = content.get("dflash_config")
    given = content | (nested if isinstance(nested, dict) else {})
    if other := [
        f"the {key} {given[key]!r}" for key, only in ONLY_VALUES.items() if given.get(key) not in (None, only)
    ]:
        raise UnsupportedModel(f"{path} asks for what is not supported: {', '.join(other)}.")
    keys = parse(_Keys, given, path)
    dspark = "dspark" in kind.lower() or keys.projector_type == "dspark" or keys.markov_rank > 0
    of_layers = content.get("transformer_layer_config") if speculators else content
    if not isinstance(of_layers, dict):
        raise UnsupportedModel(f"{path} has no transformer_layer_config.")
    layers, masks = _layers(of_layers, path, keys, speculators)

    has_confidence = (
        keys.confidence_head_alpha > 0 if keys.enable_confidence_head is None else keys.enable_confidence_head
    )
    confidence_inputs = layers.hidden_size + (keys.markov_rank if keys.confidence_head_with_markov else 0)
    config = DFlashConfig(
        method="DSpark" if dspark else "DFlash",
        layers=layers,
        masks=masks,
        stored=stored,
        aux_layers=_aux_layers(keys, layers.num_layers, path),
        block_size=keys.block_size,
        mask_token_id=keys.mask_token_id,
        anchor_drafts=dspark if keys.sample_from_anchor is None else keys.sample_from_anchor,
        embedding_scale=keys.input_embedding_scale,
        embeds_as_target=not (speculators or dspark),  # DFlash's authors train so. The others read the bare matrix
        draft_vocab_size=keys.draft_vocab_size or layers.vocab_size,
        markov_rank=keys.markov_rank,
        markov_head_type=keys.markov_head_type,
        confidence_inputs=confidence_inputs if has_confidence else 0,
    )
    if config.max_drafts == 0:
        raise UnsupportedModel(f"{path} has a block_size of 1, which leaves no room for a draft.")
    return config


def check_dflash(draft: DFlashConfig, target: ModelConfig, folder: Path) -> None:
    """Refuse a head that was made for another model."""
    layers = draft.layers
    if (
        (layers.hidden_size, layers.vocab_size) != (target.hidden_size, target.vocab_size)
        or draft.draft_vocab_size > target.vocab_size
        or draft.mask_token_id >= target.vocab_size
        or not all(0 <= layer <= target.num_layers for layer in draft.aux_layers)
    ):
        raise UnsupportedModel(
            f"The {draft.method} head in {folder} is made for a hidden size of {layers.hidden_size} and a vocabulary "
            f"of {layers.vocab_size}, with the mask token {draft.mask_token_id}, and reads the inputs of layers "
            f"{list(draft.aux_layers)}. The target has a hidden size of {target.hidden_size}, a vocabulary of "
            f"{target.vocab_size} and {target.num_layers} layers. Choose a head made for this model, or train one with "
            "`fusegraph train-draft`."
        )


def _kind(content: dict[str, Any], path: Path, speculators: bool) -> str:
    known: tuple[str, ...]
    if speculators:
        kind, known = content["speculators_model_type"], SPECULATORS_TYPES
    else:
        named = content.get("architectures") or [ARCHITECTURES[0]]
        kind, known = named[0] if isinstance(named, list) else named, ARCHITECTURES
    if kind not in known:
        raise UnsupportedModel(f"{path} is of the kind {kind!r}. Of block drafters, {', '.join(known)} are read.")
    return str(kind)


def _layers(
    content: dict[str, Any], path: Path, keys: _Keys, speculators: bool
) -> tuple[ModelConfig, tuple[BlockMask, ...]]:
    """The layers are Qwen3's, whatever `model_type` they have taken over from the target."""
    plain = Qwen3.read(content | {"layer_types": None, "use_sliding_window": False}, path, [])
    windows = parse(_Windows, content, path)
    kinds = windows.layer_types or ["full_attention"] * plain.num_layers
    if len(kinds) != plain.num_layers:
        raise UnsupportedModel(f"{path} has {len(kinds)} layer_types for {plain.num_layers} layers.")
    size, everywhere = keys.swa_window_size or windows.sliding_window, keys.use_swa and SLIDING not in kinds
    blocks, masks = [], []
    for block, kind in zip(plain.blocks, kinds, strict=True):
        window = size if kind == SLIDING or everywhere else None
        if speculators:  # its window holds that many tokens before the anchor
            window = window and window + 1
            causal = bool(window) and not keys.sliding_window_non_causal
            masks.append(BlockMask(causal, from_anchor=bool(window)))
        else:
            masks.append(BlockMask(causal=kind == SLIDING if keys.is_causal is None else keys.is_causal))
        blocks.append(replace(block, mixer=replace(block.mixer, window=window)))  # type: ignore[type-var]
    return replace(plain, blocks=tuple(blocks)), tuple(masks)


def _aux_layers(keys: _Keys, own_layers: int, path: Path) -> tuple[int, ...]:
    if keys.aux_hidden_state_layer_ids:
        return tuple(keys.aux_hidden_state_layer_ids)
    if keys.target_layer_ids:
        return tuple(layer + 1 for layer in keys.target_layer_ids)
    if keys.num_target_layers is None:
        raise UnsupportedModel(f"{path} does not say which of the target's layers it reads (target_layer_ids).")
    return usual_aux_layers(keys.num_target_layers, own_layers)


def usual_aux_layers(target_layers: int, count: int) -> tuple[int, ...]:
    """The authors' choice: `count` layers spread evenly, less the first and the last two."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + index * (target_layers - 4) / (count - 1)) + 1 for index in range(count))

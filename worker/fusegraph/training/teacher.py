"""The target's hidden states for each batch: computed by transformers, and kept while there is room."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.runner.device import usage
from fusegraph.training.batches import TrainingBatch

log = logging.getLogger(__name__)

_CACHE_SHARE = 0.7  # of the memory that an update leaves free; the rest is for batches that need more


class Features(NamedTuple):
    """The target's hidden states for one batch."""

    aux: Tensor  # [sequences, width, aux layers * hidden]: each one's input
    final: Tensor  # [scored, hidden]: the input of the target's own head


class Teacher:
    """The frozen target model, whose hidden states a draft head is trained on."""

    def __init__(
        self, folder: Path, aux_layers: list[int], dtype: torch.dtype, device: torch.device, normed: bool = True
    ) -> None:
        """With `normed`, each aux layer's input is scaled to a root mean square of 1."""
        model = _load(folder, dtype)
        model.to(device).eval().requires_grad_(False)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.head: Tensor = model.get_output_embeddings().weight.detach()
        self._trunk = getattr(model.model, "language_model", model.model)  # beside a vision tower, or alone
        text = model.config.get_text_config()
        self.logit_cap: float | None = getattr(text, "final_logit_softcapping", None)
        self._aux: list[Tensor] = []
        eps = text.rms_norm_eps if normed else None
        for layer in aux_layers:
            self._trunk.layers[layer].register_forward_pre_hook(partial(_record, self._aux, eps))
        self._room = 0.0
        self._cache: dict[TrainingBatch, Features] = {}

    def start_keeping(self) -> None:
        """Keep the features from now on. Call it after an update, whose memory the allocator then still holds."""
        memory = usage(self.head.device)
        self._room = _CACHE_SHARE * (memory.total - memory.used)

    @torch.no_grad()
    def __call__(self, batch: TrainingBatch) -> Features:
        if (features := self._cache.get(batch)) is not None:
            return features
        self._aux.clear()
        # Padding comes last, so causal attention needs no mask for it.
        final = self._trunk(batch.tokens[:, : batch.width], use_cache=False).last_hidden_state
        features = Features(torch.cat(self._aux, -1), final.flatten(0, 1).index_select(0, batch.scored))
        if (size := features.aux.nbytes + features.final.nbytes) <= self._room:
            self._cache[batch] = features
            self._room -= size
        elif self._room:
            log.info("The hidden states of %d batches fit in memory; the rest are computed each time", len(self._cache))
            self._room = 0
        return features


def _load(folder: Path, dtype: torch.dtype) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils import logging as bars

    causal = type(AutoConfig.from_pretrained(folder, trust_remote_code=False)) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if causal else AutoModelForImageTextToText
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()  # its bar would break up ours
    try:
        return auto.from_pretrained(folder, dtype=dtype, local_files_only=True, trust_remote_code=False)
    finally:
        if shown:
            bars.enable_progress_bar()


def _record(aux: list[Tensor], eps: float | None, layer: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
    hidden = arguments[0]
    if eps is not None:
        hidden = functional.rms_norm(hidden.float(), hidden.shape[-1:], eps=eps).to(hidden.dtype)
    aux.append(hidden)

"""Random DFlash and DSpark heads, written and run by the packages that define their layouts.

Each oracle has the interface of `PlainHead`, and keeps its last block's confidence logits.
"""

import importlib
import json
import sys
import types
from functools import cache
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.eagle import random_weight, read_config, vocabulary_maps
from tests.support.eagle_speculators import package as speculators_package
from tests.support.oracle import oracle
from tests.support.packages import installed

MASK = 1
LAYERS = {
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}


def layer_config(target, **changes):
    from transformers import Qwen3Config

    shape = read_config(target)
    shape = shape.get("text_config", shape)
    return Qwen3Config(hidden_size=shape["hidden_size"], vocab_size=shape["vocab_size"], **LAYERS | changes)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = random_weight(parameter.shape, generator)
    return model.eval()


class SpeculatorsHead:
    def __init__(self, target, folder, kind="dflash", layers=None, draft_vocab=None, block_size=5, **options):
        package = speculators_package()
        from speculators.models import dflash, dspark

        config_type, model_type = {
            "dflash": (dflash.DFlashSpeculatorConfig, dflash.DFlashDraftModel),
            "dspark": (dspark.DSparkSpeculatorConfig, dspark.DSparkDraftModel),
        }[kind]
        layers = layer_config(target, **layers or {})
        layers._attn_implementation = "eager"
        self.taps = [1, 4, 6]
        config = config_type(
            transformer_layer_config=layers,
            draft_vocab_size=draft_vocab or layers.vocab_size,
            block_size=block_size,
            mask_token_id=MASK,
            aux_hidden_state_layer_ids=self.taps,
            speculators_config=package.SpeculatorsConfig(
                algorithm=kind,
                proposal_methods=[package.proposals.greedy.GreedyTokenProposalConfig(speculative_tokens=3)],
                default_proposal_method="greedy",
                verifier=package.VerifierConfig.from_pretrained(str(target)),
            ),
            **options,
        )
        self.model = randomized(model_type(config))
        if draft_vocab:
            self.model.load_vocab_mappings(*vocabulary_maps(layers.vocab_size, draft_vocab))
        self.model.load_verifier_weights()
        self.model.save_pretrained(folder)
        self.steps, self.folder = block_size - (not config.sample_from_anchor), folder

    @classmethod
    def load(cls, folder):
        package, head = speculators_package(), object.__new__(cls)
        config = package.SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        head.model = package.SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()
        head.taps = head.model.target_layer_ids
        return head

    @torch.no_grad()
    def chain(self, tokens, features, steps):
        """Its forward pass is the trainer's, which is fed the tokens: so it is run again for each draft."""
        model, anchor, drafts = self.model, len(tokens) - 1, []
        length = len(tokens) + 2 * model.block_size
        padded = torch.cat([features, features.new_zeros(length - anchor, features.shape[1])])[None]
        anchors = (torch.arange(length) == anchor)[None].float()
        last = padded.new_zeros(1, length, model.fc.out_features)
        for step in range(steps):
            ids = torch.tensor([(tokens + drafts + [0] * length)[:length]])
            with mock.patch.object(sys.modules[type(model).__module__], "compute_metrics", return_value=(0, 0)) as seen:
                model(padded, ids, anchors, last, torch.zeros_like(ids), max_anchors=1)
            logits, _, confidence, *_ = seen.call_args.args
            logits = logits[0, -steps:]
            best = int(logits[step].argmax())
            drafts.append(best if model.d2t is None else best + int(model.d2t[best]))
        self.confidence = confidence[0, -steps:] if getattr(model, "confidence_head", None) else None
        return drafts, logits


@cache
def authors_module():
    sys.path.append(str(installed("dflash==0.1.0")))
    return importlib.import_module("dflash.model")


@cache
def specforge_module():
    """Its package of drafts imports every trainer's needs, so that package's own `__init__` is left out."""
    home = installed("specforge==0.2.0")
    sys.path.append(str(home))
    drafts = sys.modules["specforge.modeling.draft"] = types.ModuleType("specforge.modeling.draft")
    drafts.__path__ = [str(home / "specforge/modeling/draft")]
    return importlib.import_module("specforge.modeling.draft.dspark")


class AuthorsHead:
    """The layout of DFlash's authors. It has no embedding and no LM head."""

    first_draft = 1

    def __init__(self, target, folder, layers=None, block_size=5, **options):
        config = layer_config(target, **layers or {})
        config.block_size, config.num_target_layers = (
            block_size,
            oracle(target).config.get_text_config().num_hidden_layers,
        )
        config.dflash_config = {"mask_token_id": MASK} | options
        self.model, self.target = randomized(self.model_type()(config)), oracle(target)
        self.model.save_pretrained(folder)
        self.taps = [layer + 1 for layer in self.model.target_layer_ids]
        self.steps, self.folder, self.scale = (
            block_size - self.first_draft,
            folder,
            options.get("input_embedding_scale", 1),
        )

    def model_type(self):
        return authors_module().DFlashDraftModel

    def embed(self, block):
        """With Gemma's scale, as in the package's MLX model. Its torch model is not for Gemma."""
        return self.target.get_input_embeddings()(block)

    @torch.no_grad()
    def chain(self, tokens, features, steps):
        block = torch.tensor([[tokens[-1]] + [MASK] * (steps + self.first_draft - 1)])
        hidden = self.model(
            position_ids=torch.arange(len(features) + block.shape[1])[None],
            noise_embedding=self.embed(block) * self.scale,
            target_hidden=features[None],
        )[:, self.first_draft :]
        return self.choose(self.target.lm_head(hidden), hidden, block[:, :1])

    def choose(self, logits, hidden, anchor):
        self.confidence = None
        return logits[0].argmax(-1).tolist(), logits[0]


class LearnedMaskHead(AuthorsHead):
    """Its mask token has a vector of its own, filed as vLLM reads it. `content` makes the file's content of that."""

    def __init__(self, target, folder, content, **options):
        super().__init__(target, folder, **options)
        self.mask = random_weight([1, self.model.config.hidden_size], torch.Generator().manual_seed(1))
        torch.save(content(self.mask), folder / "mask_embedding.pt")

    def embed(self, block):
        embedded = super().embed(block)
        embedded[block == MASK] = self.mask
        return embedded


class SpecForgeDSpark(AuthorsHead):
    """SpecForge's DSpark, whose trainer has every token of a block predict the next."""

    first_draft = 0

    def model_type(self):
        return specforge_module().DSparkDraftModel

    def embed(self, block):
        return self.target.get_input_embeddings().weight[block]

    def choose(self, logits, hidden, anchor):
        head = self.model.markov_head
        drafts, logits = head.sample_block_tokens(logits, first_prev_token_ids=anchor[:, 0], hidden_states=hidden)
        confidence = self.model.predict_confidence(hidden, prev_token_ids=torch.cat([anchor, drafts[:, :-1]], 1))
        self.confidence = None if confidence is None else confidence[0]
        return drafts[0].tolist(), logits[0]


class DeepSpecDSpark(SpecForgeDSpark):
    """The same head, filed as DSpark's authors do: its keys at the top, with an embedding and an LM head of its own.

    Their package is not published, so SpecForge's model runs it.
    """

    def __init__(self, target, folder, **options):
        super().__init__(target, folder, **options)
        config = read_config(folder)
        config |= config.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"]}
        del config["projector_type"]
        (folder / "config.json").write_text(json.dumps(config))
        own = {"embed_tokens": self.target.get_input_embeddings(), "lm_head": self.target.lm_head}
        tensors = {f"{name}.weight": module.weight.detach().clone() for name, module in own.items()}
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")

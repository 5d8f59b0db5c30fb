"""The choices that make an engine, and a few combinations of them in which every two choices meet."""

import itertools
import random
from typing import NamedTuple

from tests.support.adapters import write_adapter
from tests.support.checkpoints import GEMMA4_EXPERTS, SLIDING, blurred, with_native_head
from tests.support.deployments import alone, attention_ffn, prefill_decode, tensor_parallel
from tests.support.dflash import WINDOWED, AuthorsHead, SpecForgeDSpark
from tests.support.eagle import write_specforge
from tests.support.engines import LIMITS
from tests.support.quantized import HYBRID_WIDTHS, PLAIN, WIDTHS, write_compressed, write_fp8

VOCAB = 6  # so few tokens that a random drafter is often right
TAPS = {"target_layer_ids": [0, 1]}
UNQUANTIZED = rf"{PLAIN}|.*router.*"
ATTENTION = r".*attn\.(q_proj|q_b_proj|kv_a_proj_with_mqa|v_proj|o_proj|in_proj_qkv|out_proj)"
FEED_FORWARD = r".*(mlp|shared_experts?)\.(gate|up|down)_proj"

FAMILIES = {
    "qwen3": ("qwen3", WIDTHS),
    "qwen3.5": ("qwen3_5_moe_text", HYBRID_WIDTHS),
    "mixtral": ("mixtral", WIDTHS | SLIDING),
    "gemma4": ("gemma4_text", WIDTHS | GEMMA4_EXPERTS),
    "gpt-oss": ("gpt_oss", WIDTHS),
    "deepseek": ("deepseek_v3", WIDTHS | {"moe_intermediate_size": 32, "q_lora_rank": 32, "v_head_dim": 32}),
    "glm": ("glm4_moe", WIDTHS | {"moe_intermediate_size": 32}),
}
WITH_NATIVE_HEAD = ("qwen3.5", "deepseek", "glm")


def compressed(preset, **changes):
    return lambda source, out: write_compressed(source, out, {"Linear": (preset, changes)}, [f"re:({UNQUANTIZED})$"])


# Each gives the checkpoint to serve, and one with the same values in float32.
WEIGHTS = {
    "plain": lambda source, out: (source, source),
    "fp8": lambda source, out: write_fp8(source, out, (32, 32), plain=UNQUANTIZED),
    "int4": compressed("W4A16_ASYM", group_size=32),
    "nvfp4": compressed("NVFP4A16"),
}


def eagle(target, out):
    write_specforge(target, out, [0, 1, 2], eagle_aux_hidden_state_layer_ids=[-1, 0, 1])
    return out


# Each writes the draft's checkpoint for a target, if it has one.
DRAFTERS = {
    "off": None,
    "Ngram": None,
    "Native": None,
    "Eagle": eagle,
    "DraftModel": lambda target, out: blurred(target, out, 0.005),
    "DFlash": lambda target, out: AuthorsHead(target, out, layers=WINDOWED, **TAPS).folder,
    "DSpark": lambda target, out: SpecForgeDSpark(target, out, markov_rank=4, **TAPS).folder,
}
PACKING = ("Ngram", "DFlash", "DSpark")
SPLITS = {each.__name__: each for each in (alone, tensor_parallel, prefill_decode, attention_ffn)}


class Combination(NamedTuple):
    family: str
    weights: str
    kv_dtype: str
    drafter: str
    rounds: str
    adapter: bool
    host_cache: bool
    split: str
    platform: str

    @property
    def name(self):
        return "-".join(field if value is True else value for field, value in self._asdict().items() if value)

    @property
    def exists(self):
        return (
            (self.drafter != "Native" or self.family in WITH_NATIVE_HEAD)
            and (self.drafter, self.family) != ("DraftModel", "qwen3.5")  # which would have recurrent state
            and (self.rounds != "packed" or self.drafter in PACKING)
            and (self.rounds != "lagging" or self.drafter == "DraftModel")
        )

    def write(self, tiny, out):
        """The checkpoint to serve, the draft's, the adapter's, and transformers' for each name of an adapter."""
        architecture, config = FAMILIES[self.family]
        source = tiny(architecture, vocab_size=VOCAB, **config)
        if self.drafter == "Native":
            source = with_native_head(source, out / "native")
        served, plain = WEIGHTS[self.weights](source, out)
        draft = (write := DRAFTERS[self.drafter]) and write(plain, out / "draft")
        if not self.adapter:
            return served, draft, None, {None: plain}
        # In these families PEFT takes the name of any feed-forward projection for the routed experts' too.
        only_attention = self.split == "attention_ffn" or self.family in ("deepseek", "glm")
        targets = ATTENTION if only_attention else f"{ATTENTION}|{FEED_FORWARD}"
        adapter = write_adapter(plain, out / "adapter", target_modules=targets)
        return served, draft, adapter.folder, {None: plain, "tuned": adapter.merged}

    def spec(self):
        memory = {"kvCacheMiB": 4, "kvDtype": self.kv_dtype} | ({"hostCacheMiB": 16} if self.host_cache else {})
        spec = {"memory": memory, "beam": {"maxWidth": 3}}
        spec["limits"] = LIMITS | ({"maxBatchSize": 36} if self.rounds == "packed" else {})
        if self.drafter != "off":
            sampling = "Rejection" if self.rounds == "rejection" else "Greedy"
            mtp = {"method": self.drafter, "sampling": sampling, "adaptive": self.rounds == "packed"}
            spec["mtp"] = mtp | {"steps": 3, "maxSteps": 3}
        return spec | ({"adapters": {"maxRank": 4, "maxLoaded": 1}} if self.adapter else {})


CHOICES = Combination(
    family=FAMILIES,
    weights=WEIGHTS,
    kv_dtype=("auto", "fp8"),
    drafter=DRAFTERS,
    rounds=("greedy", "rejection", "packed", "lagging"),
    adapter=(False, True),
    host_cache=(False, True),
    split=SPLITS,
    platform=("eager", "tape"),
)


def covering(seed=0):
    """Of so many random combinations, some 15 have even the rarest pair. Each one taken has the most new pairs."""
    draw, taken = random.Random(seed), []
    drawn = (Combination._make(draw.choice(list(each)) for each in CHOICES) for _ in range(3000))
    pairs = {each: set(itertools.combinations(enumerate(each), 2)) for each in drawn if each.exists}
    unmet = set().union(*pairs.values())
    while unmet:
        taken.append(max(pairs, key=lambda each: len(unmet & pairs[each])))
        unmet -= pairs[taken[-1]]
    return taken

"""The table of operations that an engine is built with."""

from collections.abc import Callable
from typing import Any

from fusegraph.kernels.activation import reference as activation
from fusegraph.kernels.attention import reference as attention
from fusegraph.kernels.beam import picks
from fusegraph.kernels.beam import reference as selection
from fusegraph.kernels.gdn import beams as gdn_beams
from fusegraph.kernels.gdn import conv
from fusegraph.kernels.gdn import gated_norm as delta_norm
from fusegraph.kernels.gdn import reference as delta
from fusegraph.kernels.gemm import reference as gemm
from fusegraph.kernels.lora import reference as lora
from fusegraph.kernels.moe import reference as experts
from fusegraph.kernels.moe import routing
from fusegraph.kernels.norm import reference as norm
from fusegraph.kernels.quant import reference as quantized
from fusegraph.kernels.rope import gate
from fusegraph.kernels.rope import general as general_rope
from fusegraph.kernels.rope import latent as latent_rope
from fusegraph.kernels.rope import reference as rope
from fusegraph.kernels.sampling import logprobs, markov
from fusegraph.kernels.sampling import reference as sampling
from fusegraph.kernels.step import blocks, suffix
from fusegraph.kernels.step import reference as rounds


class Ops:
    """The device operations that layers and the runner call, here as their references in torch.

    A reference is its operation's signature and specification, and the CPU path. `TritonOps` replaces each by a kernel.
    """

    add = staticmethod(norm.add)
    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    sandwich_rms_norm = staticmethod(norm.sandwich_rms_norm)
    linear = staticmethod(gemm.linear)
    gated_linear = staticmethod(gemm.gated_linear)
    quantized_linear = staticmethod(quantized.quantized_linear)
    project_and_store = staticmethod(rope.project_and_store)
    silu_mul = staticmethod(activation.silu_mul)
    activate = staticmethod(activation.activate)
    soft_cap = staticmethod(activation.soft_cap)
    sort_tokens = staticmethod(lora.sort_tokens)
    add_adapters = staticmethod(lora.add_adapters)
    rope_and_store = staticmethod(rope.rope_and_store)
    general_rope_and_store = staticmethod(general_rope.general_rope_and_store)
    latent_rope_and_store = staticmethod(latent_rope.latent_rope_and_store)
    sigmoid_gate = staticmethod(gate.sigmoid_gate)
    precise_logits = staticmethod(routing.precise_logits)
    route = staticmethod(routing.route)
    mix_experts = staticmethod(experts.mix_experts)
    mix_quantized_experts = staticmethod(quantized.mix_quantized_experts)
    attend = staticmethod(attention.attend)
    attend_mixed = staticmethod(attention.attend_mixed)
    convolve = staticmethod(conv.convolve)
    convolve_beams = staticmethod(conv.convolve_beams)
    delta_rule = staticmethod(delta.delta_rule)
    delta_beams = staticmethod(gdn_beams.delta_beams)
    gated_norm = staticmethod(delta_norm.gated_norm)
    locate = staticmethod(rounds.locate)
    read_window = staticmethod(rounds.read_window)
    commit = staticmethod(rounds.commit)
    sample = staticmethod(sampling.sample)
    argmax = staticmethod(sampling.argmax)
    top_chance = staticmethod(sampling.top_chance)
    markov_drafts = staticmethod(markov.markov_drafts)
    draw = staticmethod(sampling.draw)
    report_logprobs = staticmethod(logprobs.report_logprobs)
    read_blocks = staticmethod(blocks.read_blocks)
    write_drafts = staticmethod(blocks.write_drafts)
    draft_suffixes = staticmethod(suffix.draft_suffixes)
    read_roots = staticmethod(picks.read_roots)
    branch = staticmethod(picks.branch)
    best_continuations = staticmethod(selection.best_continuations)
    keep_candidates = staticmethod(picks.keep_candidates)

    def map(self, change: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Ops":
        """A table that has `change(operation)` in place of each operation."""
        changed = Ops()
        for name in NAMES:
            setattr(changed, name, change(getattr(self, name)))
        return changed


NAMES = tuple(name for name, member in vars(Ops).items() if isinstance(member, staticmethod))
REFERENCE = Ops()


def triton_ops() -> Ops:
    from fusegraph.kernels.ops_triton import TRITON  # Triton exists only on Linux

    return TRITON

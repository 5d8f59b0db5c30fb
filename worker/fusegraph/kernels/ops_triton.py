"""The table of operations on a GPU. Importing it imports Triton."""

from fusegraph.kernels.activation import triton as activation
from fusegraph.kernels.attention import triton as attention
from fusegraph.kernels.beam import picks_triton as picks
from fusegraph.kernels.beam import triton as selection
from fusegraph.kernels.gdn import beams_triton as gdn_beams
from fusegraph.kernels.gdn import conv_triton as conv
from fusegraph.kernels.gdn import gated_norm_triton as delta_norm
from fusegraph.kernels.gdn import triton as delta
from fusegraph.kernels.gemm import triton as gemm
from fusegraph.kernels.lora import triton as lora
from fusegraph.kernels.moe import routing_triton as routing
from fusegraph.kernels.moe import triton as experts
from fusegraph.kernels.norm import triton as norm
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.quant import experts_triton as quantized_experts
from fusegraph.kernels.quant import triton as quantized
from fusegraph.kernels.rope import gate_triton as gate
from fusegraph.kernels.rope import general_triton as general_rope
from fusegraph.kernels.rope import latent_triton as latent_rope
from fusegraph.kernels.rope import triton as rope
from fusegraph.kernels.sampling import chance_triton as chance
from fusegraph.kernels.sampling import logprobs_triton as logprobs
from fusegraph.kernels.sampling import markov_triton as markov
from fusegraph.kernels.sampling import triton as sampling
from fusegraph.kernels.step import blocks_triton as blocks
from fusegraph.kernels.step import suffix_triton as suffix
from fusegraph.kernels.step import triton as rounds


class TritonOps(Ops):
    """The operations as kernels. mypy holds each launcher to the signature of its reference."""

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
    mix_quantized_experts = staticmethod(quantized_experts.mix_quantized_experts)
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
    top_chance = staticmethod(chance.top_chance)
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


TRITON = TritonOps()

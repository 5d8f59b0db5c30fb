"""Compiles every kernel for the GPU generation named on the command line, with no GPU, and prints what came out.

The launchers are called as the engine calls them, so the compiler sees the real signatures and specializations.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import GELU_TANH, SILU, clamped_silu
from fusegraph.kernels.attention.layout import Layout
from fusegraph.kernels.attention.merge_triton import empty_parts, merge
from fusegraph.kernels.attention.reference import PLAIN, AttentionMetadata, Branches
from fusegraph.kernels.beam.picks import PickTable
from fusegraph.kernels.beam.reference import SearchTable
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.gemm.triton import multiply
from fusegraph.kernels.lora.reference import LoraStacks
from fusegraph.kernels.moe.pairs_triton import SortedPairs
from fusegraph.kernels.moe.reference import Shared
from fusegraph.kernels.moe.routing import Scoring
from fusegraph.kernels.ops import REFERENCE, triton_ops
from fusegraph.kernels.quant import experts_triton
from fusegraph.kernels.quant.reference import new_arrivals
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tiles import FLOAT32
from fusegraph.kernels.rope.general import RopeVariant
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.sampling.tables import SamplingTable
from fusegraph.kernels.step.reference import RowTable
from fusegraph.kernels.step.suffix import SuffixTable
from fusegraph.kernels.tuning import Attending, AttentionTile, Tile, Tuning
from fusegraph.kernels.tuning.defaults import defaults_for
from fusegraph.layers.batch import Batch
from fusegraph.layers.gdn import DeltaShape, GatedDelta
from fusegraph.models.formats.unquantized import UnquantizedLinear
from fusegraph.runner.state.cache_pool import CachePool
from tests.kernels.quantized import random_weight
from tests.support.cards import CARDS


class NoDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def ints(*shape):
    return torch.zeros(*shape, dtype=torch.int32)


def launch_delta(ops, dtype):
    """At the head sizes of Qwen3.5-27B."""
    shape, values = DeltaShape(16, 48, 128, 128, 4), 48 * 128
    projection, conv, heads, norm, out, x = (
        torch.zeros(size, dtype=dtype)
        for size in ((shape.channels + values + 96, 1), (shape.channels, 1, 4), 48, 128, (1, values), (32, 1))
    )
    projection, out = UnquantizedLinear(REFERENCE, projection), UnquantizedLinear(REFERENCE, out)
    layer = GatedDelta(ops, shape, 4, projection, conv, heads, heads, norm, 1e-6, out, dtype)
    (cache,) = CachePool([layer.cache_spec], x.device, 0).layers
    for sequences, more in ((8, {}), (4, {"starts": ints(5)}), (1, {"branches": Branches(ints(2, 8), *ints(3, 4))})):
        view = AttentionMetadata(ints(2, 8), ints(sequences), ints(sequences), ints(32), **more)
        layer(x, Batch(ints(32), view, {}, 16, state_table=view.page_table, scratch_slots=ints(32)), cache)


def launch_gated_experts(ops, dtype):
    """At the sizes of Qwen3.5-35B-A3B. Nothing touches the experts' memory."""
    projected, pool = torch.zeros(4, 36, 256, dtype=dtype), torch.zeros(4, 2, 2, 256, dtype=dtype)
    norms = HeadNorms(torch.zeros(256), torch.zeros(256), 1e-6)
    variant = RopeVariant(32, gated=True)
    queries = ops.general_rope_and_store(projected, torch.zeros(8, 64), ints(4), pool, ints(4), norms, variant)
    ops.sigmoid_gate(queries, projected)
    gate_up, down = torch.empty(256, 1024, 2048, dtype=dtype), torch.empty(256, 2048, 512, dtype=dtype)
    for tokens in (1, 1024):
        x, logits, gates = (torch.zeros(tokens, width, dtype=dtype) for width in (2048, 256, 1))
        ops.mix_experts(x, ops.route(logits, 8, tokens == 1), gate_up, down, Shared(x, gates) if tokens == 1 else None)
    biases = torch.zeros(256, 1024, dtype=dtype), torch.zeros(256, 2048, dtype=dtype)
    ops.mix_experts(x, ops.route(logits, 8, False), gate_up, down, Shared(x), clamped_silu(1.702, 7.0), *biases)


def launch_blocks(ops, dtype):
    """What Gemma 4 and DeepSeek add to a block, at their sizes."""
    x, weight = torch.zeros(4, 2816, dtype=dtype), torch.zeros(2816, dtype=dtype)
    ops.sandwich_rms_norm(x, weight, x, torch.zeros(1), weight, 1e-6)
    ops.soft_cap(ops.activate(x, GELU_TANH), 30.0)
    ops.route(x[:, :128], 8, True, scales=torch.zeros(128))
    ops.route(torch.zeros(4, 160), 6, False, Scoring(groups=8, kept_groups=3, factor=16.0))
    ops.route(torch.zeros(4, 256), 8, True, Scoring(True, 8, 4, 2.5), bias=torch.zeros(256))


def launch_quantized(dtype):
    """One variant of each kernel. test_quantized.py compiles the others."""
    x, stack = torch.zeros(1, 256, dtype=dtype), random_weight("FP8 blocks", (2, 256, 256), dtype)
    weight = stack.of_expert(0)
    triton_ops().quantized_linear(x, weight, None, SILU, None, new_arrivals(weight))
    experts_triton.multiply(x, stack, None, SortedPairs(2, ints(2), ints(2)), None, FLOAT32)
    round_inputs(x, 128)


def launch_all(dtype, heads, kv_heads, dim, vocab):
    ops = triton_ops()
    hidden, weight = torch.zeros(4, heads * dim, dtype=dtype), torch.zeros(heads * dim, dtype=dtype)
    ops.add(hidden, hidden, hidden)
    ops.rms_norm(hidden, weight, 1e-6)
    ops.add_rms_norm(hidden, hidden, weight, 1e-6)
    matrix = torch.zeros(64, heads * dim, dtype=dtype)
    for gated, bias in ((False, None), (True, weight[:64])):
        for rows, tile in ((4, None), (1, Tile(2, 1024, 4, 1)), (4, Tile(32, 64, 4, 3))):
            multiply(hidden[:rows], matrix, bias, gated, tile)
    ops.gated_linear(hidden[:1], matrix, None)
    qkv, pool = torch.zeros(32, heads + 2 * kv_heads, dim, dtype=dtype), torch.zeros(32, 2, kv_heads, dim, dtype=dtype)
    x, projection = torch.zeros(32, 8, dtype=dtype), torch.zeros(qkv[0].numel(), 8, dtype=dtype)
    for norms in (None, HeadNorms(weight, weight, 1e-6)):
        ops.project_and_store(x, projection, None, torch.zeros(8, dim), ints(32), pool, ints(32), norms)
    queries = qkv[:, :heads].contiguous()
    for splits in (2, 8):  # each has its kernel, and the card's size decides which one attention takes
        merge(queries, pool, *empty_parts(queries, splits), queries, Layout.of(queries, pool, PLAIN))
    for sequences, more in ((32, {}), (1, {}), (32, {"tail": ints(32, 2)}), (4, {"starts": ints(5)})):
        ops.attend(
            qkv[:, :heads], pool, AttentionMetadata(ints(2, 8), ints(sequences), ints(sequences), ints(32), **more)
        )
    for width in (4, 256):
        view = AttentionMetadata(ints(2, 8), ints(1), ints(1), ints(width), branches=Branches(ints(2, 8), *ints(3, 4)))
        ops.attend(torch.zeros(width, heads, dim, dtype=dtype), pool, view)
    turning, compressed, latents = (torch.zeros(size, dtype=dtype) for size in ((4, 16, 64), (4, 576), (4, 1, 1, 576)))
    ops.latent_rope_and_store(turning, compressed, weight[:512], 1e-6, torch.zeros(8, 64), 1, ints(4), latents, ints(4))
    launch_delta(ops, dtype)
    launch_quantized(dtype)
    launch_blocks(ops, dtype)
    launch_gated_experts(ops, dtype)
    logits = torch.zeros(4, vocab, dtype=dtype)
    table = SamplingTable(ints(2, 16), ints(2, 8), ints(2), ints(2, vocab), torch.zeros(2, vocab), ints(2, 2, 8), None)
    for proposals in (None, torch.zeros(2, 1, vocab)):
        ops.sample(logits, ints(2), ints(4), table._replace(proposals=proposals))
    ops.sample(logits, ints(4), ints(4), table._replace(proposals=proposals), offsets=ints(4))
    ops.draw(logits, ints(vocab), ints(4), ints(4), table.settings)
    ops.report_logprobs(logits, ints(4), ints(2), table.settings, 14, ints(4, 42))
    ops.argmax(logits)
    ops.top_chance(logits)
    for rank, token_ids in ((256, ints(vocab)), (600, None)):
        matrix = torch.zeros(vocab, rank, dtype=dtype)
        ops.markov_drafts(logits.view(2, 2, vocab), ints(2), matrix, matrix, token_ids)
    ops.best_continuations(
        logits, ints(2), torch.zeros(2, 2), ints(2, 2), SearchTable(ints(3, 16), ints(3, 2, 8), {}), 4
    )
    search_rows = PickTable(ints(3, 16), ints(3, 33), ints(3, 5, 512), ints(3, 768))
    ops.read_roots(search_rows, ints(2), hidden)
    ops.branch(search_rows, ints(2), 4, 16)
    ops.keep_candidates(search_rows, ints(2), ints(1, 2, 5, 8), 4)
    rows = RowTable(ints(2, 64), ints(2, 4), *ints(4, 4), ints(2, 33), ints(2, vocab))
    ops.read_window(rows, ops.locate(rows, ints(2)), 4)
    ops.read_blocks(rows, ops.locate(rows, ints(2)), 4, 7, 100)
    ops.write_drafts(rows, ints(2), ints(2, 4), torch.zeros(2, 4), torch.zeros(2, 4))
    for active in (ints(2), ints(2).bool()):
        ops.commit(rows, ints(2), ints(2, 4), active, ints(2, 9))
    for tokens, rank in ((1, 16), (100, 128), (200, 128)):
        stacks = LoraStacks(
            torch.zeros(8, 2, rank, 1024, dtype=dtype), torch.zeros(8, 96, rank, dtype=dtype), (0, 48, 96)
        )
        projected, x = torch.zeros(tokens, 96, dtype=dtype), torch.zeros(tokens, 1024, dtype=dtype)
        ops.add_adapters(projected, x, stacks, ops.sort_tokens(ints(tokens), 8), gated=tokens == 1)
    suffixes = SuffixTable(ints(2, 64), ints(2), ints(2), torch.zeros(2, 4), ints(2, 2), ints(64), ints(2, 64), ints(1))
    ops.draft_suffixes(suffixes, ints(2), 3)


def tuning_for(generation):
    """A card's defaults. Those of Hopper would launch CUDA C++, so it gets its largest Triton tile instead."""
    card = CARDS[generation]
    if not card.is_hopper:
        return defaults_for(card)
    return Tuning(True, {}, {Attending("prefill", 128, 1): AttentionTile(128, 128, 8, 3, 1)}, card=card)


def leaves_registers_in_flight(loop):
    """Whether a turn of the loop ends while Hopper's tensor cores may still read an operand from registers."""
    from_registers = re.search(r"warp_group_dot .* : tensor<\S+ #ttg\.dot_op", loop)
    return bool(from_registers) and re.findall(r"pendings = (\d+)", loop)[-1:] not in ([], ["0"])


def main(launch=launch_all):
    Operands.fit = lambda operands: False  # so that Hopper too runs its GEMMs in Triton
    compiled = []
    run = JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled.append({"name": self.__name__, "cubin": len(kernel.asm["cubin"]), "shared": kernel.metadata.shared})
        loops = re.findall(r"scf\.for .*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)
        products = [loop for loop in loops if re.search(r"(tt\.dot|group_dot|gen5_mma) ", loop)]
        compiled[-1]["copiesAhead"] = [loop.count("async_copy_global_to_local") for loop in products]
        compiled[-1]["registersInFlight"] = any(map(leaves_registers_in_flight, products))
        before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        if kernel.metadata.launch_pdl:
            touched = re.findall(r"\b(?:ld|st|atom|red|cp\.async)\.\S*global\S*", before)
            compiled[-1]["beforeWait"] = touched if waits else ["it never waits"]

    triton.runtime.driver.set_active(NoDriver())
    JITFunction.run = compile_only
    chosen = tuning_for(int(sys.argv[1]))
    tuning.of_device = lambda device: chosen
    launch(getattr(torch, sys.argv[2]), *map(int, sys.argv[3:]))
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()

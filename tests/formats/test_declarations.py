"""What a checkpoint declares of its quantization: what is refused, how much memory it takes, and random weights."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

from fusegraph.cli.bench.shapes import SHAPES
from fusegraph.distributed.tensor_parallel.shard import RankExecutor
from fusegraph.errors import InvalidSettings, UnsupportedModel
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.quant.weight import dequantize
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.formats import repacking
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.loader.loading import fill_randomly, load
from fusegraph.models.loader.parameters import RANDOM_DEVIATION, Parameters
from fusegraph.models.registry import read_config
from tests.support.quantized import WEIGHTS, WIDTHS, WRITERS, save

CPU, META = torch.device("cpu"), torch.device("meta")
UP = "model.layers.1.mlp.up_proj"
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "modules_to_not_convert": None}


def compressed(stored_as="pack-quantized", targets=("Linear",), **weights):
    numbers = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    group = {"targets": targets, "weights": numbers, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def config_only(tmp_path, config, declared):
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
    return tmp_path


@pytest.fixture
def config(tiny):
    return json.loads((tiny(**WIDTHS) / "config.json").read_text())


def loaded(folder):
    parameters, counts = Parameters(torch.float32, CPU), []
    model = CausalLM(read_config(folder), parameters, REFERENCE, 0)
    load(parameters, folder, counts.append)
    assert sum(counts) == parameters.nbytes
    return model


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'; fp8, compressed-tensors, modelopt, awq, gptq"),
        ({"load_in_4bit": True}, "names no quant_method"),
        (FP8_BLOCKS | {"fmt": "e5m2"}, "FP8 type 'e5m2'"),
        (FP8_BLOCKS | {"weight_block_size": [128, 24]}, "groups of 24 inputs"),
        (FP8_BLOCKS | {"weight_block_size": [128]}, "not valid. weight_block_size"),
        (FP8_BLOCKS | {"modules_to_not_convert": ["(mlp"]}, r"not valid. The pattern '\(mlp'"),
        (GPTQ | {"bits": 8}, "GPTQ with 8 bits"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "checkpoint_format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "GPTQ with 8 bits"),
        (GPTQ | {"group_size": 0}, "groups of 0 inputs"),
        (AWQ | {"version": "gemv"}, "AWQ version 'gemv'"),
        (AWQ | {"bits": None, "w_bit": 3}, "AWQ with 3 bits"),
        (compressed("int-quantized", num_bits=8, strategy="channel", group_size=None), "INT8 weights by channel"),
        (compressed("mxfp8-quantized", num_bits=8, type="float"), "'mxfp8-quantized'"),
        (compressed("mixed-precision", num_bits=8, type="float", scale_dtype="torch.uint8"), "MXFP8"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed(actorder="group"), "actorder"),
        (compressed(targets=["Linear", "Embedding"]), "target 'Embedding'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse format 'sparse-24-bitmask'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "INT8"}}}, "quant_algo 'INT8'"),
    ],
)
def test_what_cannot_be_run_is_refused_from_the_configuration_alone(config, tmp_path, declared, cause):
    with pytest.raises(UnsupportedModel, match=f"config.json .*{cause}"):
        read_config(config_only(tmp_path, config, declared))


def test_gpt_oss_is_refused_as_modelopt_exports_it_unless_only_its_cache_is_quantized(tmp_path):
    read_config(config_only(tmp_path, SHAPES["gpt-oss-20b"], {"quant_algo": None, "kv_cache_quant_algo": "FP8"}))
    with pytest.raises(UnsupportedModel, match="ModelOpt's layout of gpt-oss's experts"):
        read_config(config_only(tmp_path, SHAPES["gpt-oss-20b"], {"quant_algo": "NVFP4"}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}.weight_scale_inv": None}, f"{UP}.weight .* is F8_E4M3, but .* no quantization for it"),
        ({f"{UP}.weight_scale_inv": torch.ones(2, 3)}, r"has the shape \[2, 3\], but config.json implies \[3, 2\]"),
        ({f"{UP}.weight": torch.ones(160, 96)}, "is F32, but its quantization implies F8_E4M3"),
        ({f"{UP}.pre_quant_scale": torch.ones(96)}, f"no use for {UP}.pre_quant_scale"),
    ],
)
def test_tensors_that_contradict_the_declaration(tiny, tmp_path, changes, cause):
    folder, _ = WRITERS["fp8 blocks"](tiny(**WIDTHS), tmp_path)
    tensors = {name: each for name, each in (load_file(folder / WEIGHTS) | changes).items() if each is not None}
    with pytest.raises(UnsupportedModel, match=cause):
        loaded(save(folder, tmp_path / "changed", tensors))


def with_one_gptq_matrix(source, out, changes, **declared):
    """As AutoGPTQ wrote it. Every weight of it is 9 - 8, times its scale."""
    tensors = load_file(source / WEIGHTS)
    del tensors[f"{UP}.weight"]
    parts = {
        "qweight": torch.full((12, 160), 0x99999999 - 2**32, dtype=torch.int32),
        "qzeros": torch.full((3, 20), 0x77777777, dtype=torch.int32),
        "scales": torch.full((3, 160), 0.5, dtype=torch.float16),
        "g_idx": torch.arange(96, dtype=torch.int32) // 32,
        "bias": torch.zeros(160),
    }
    tensors |= {f"{UP}.{name}": each for name, each in (parts | changes).items()}
    return save(source, out, tensors, quantization_config=GPTQ | declared)


@pytest.mark.parametrize(("version", "weight"), [("gptq", 0.5), ("gptq_v2", 1.0)])
def test_only_the_first_version_of_gptq_stores_zero_points_less_one(tiny, tmp_path, version, weight):
    folder = with_one_gptq_matrix(tiny(**WIDTHS), tmp_path, {}, sym=False, checkpoint_format=version)
    _, up = loaded(folder).blocks[1].ffn.gate_up.parts
    assert torch.equal(dequantize(up.weight), torch.full((160, 96), weight))


@pytest.mark.parametrize(
    "changes",
    [{"g_idx": torch.arange(96) % 3}, {"qzeros": torch.ones(3, 20, dtype=torch.int32)}, {"bias": torch.ones(160)}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_gptq_tensor_that_is_not_loaded_must_say_nothing(tiny, tmp_path, changes):
    loaded(with_one_gptq_matrix(tiny(**WIDTHS), tmp_path / "usual", {}))
    with pytest.raises(UnsupportedModel, match=f"{UP}.{next(iter(changes))} .* other values than"):
        loaded(with_one_gptq_matrix(tiny(**WIDTHS), tmp_path / "changed", changes))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"k_scale": [0.5], "v_scale": 0.25}, [0.5, 0.25]),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, [2, 3]),
        ({"k_scale": [[[0.5]], [[4.0]]]}, [4, 1]),
        ({"kv_scale": 2.0}, [2, 2]),
        ({}, [1, 1]),
        ({"k_scale": 0.0}, "k_scale .* is 0.0, but a scale must be a positive number"),
    ],
)
def test_the_kv_scales(tiny, tmp_path, stored, expected):
    attention = "model.layers.0.self_attn"
    tensors = {f"{attention}.{name}": torch.tensor(each) for name, each in stored.items()}
    folder = save(tiny(**WIDTHS), tmp_path / "model", tensors, quantization_config=FP8_BLOCKS)
    parameters = Parameters(torch.float32, CPU)
    scales = LayerFactory(read_config(folder), parameters, REFERENCE, 0).kv_scales(attention)
    if isinstance(expected, str):
        with pytest.raises(UnsupportedModel, match=expected):
            load(parameters, folder, lambda size: None)
    else:
        load(parameters, folder, lambda size: None)
        assert scales.tolist() == expected


def test_a_matrix_that_is_converted_in_parts_comes_out_the_same(config, tmp_path, monkeypatch):
    def down_of(model):
        parameters = Parameters(torch.float32, CPU)
        down = CausalLM(model, parameters, REFERENCE, 0).blocks[0].ffn.down
        fill_randomly(parameters, 0, lambda size: None)
        return dequantize(down.weight)

    models = read_config(config_only(tmp_path, config, AWQ)), read_config(config_only(tmp_path, config, None), "FP8")
    whole = list(map(down_of, models))
    monkeypatch.setattr(repacking, "WEIGHTS_AT_A_TIME", 160 * 13)
    assert all(map(torch.equal, map(down_of, models), whole))


def test_a_matrix_that_is_needed_plain_keeps_no_quantized_copy(config, tmp_path):
    parameters = Parameters(torch.float32, CPU)
    make = LayerFactory(read_config(config_only(tmp_path, config, FP8_BLOCKS)), parameters, REFERENCE, 0)
    plain = make.matrix("kv_b_proj", 12, 32)
    codes = weakref.ref(parameters.targets["kv_b_proj.weight"].tensor.untyped_storage())
    assert codes() is not None
    fill_randomly(parameters, 0, lambda size: None)
    assert codes() is None
    assert parameters.nbytes == plain.nbytes == 12 * 32 * 4


@pytest.mark.parametrize(
    ("declared", "plain"),
    [
        (FP8_BLOCKS, {"lm_head"}),
        (FP8_BLOCKS | {"modules_to_not_convert": ["model.layers.1", "mlp.gate"]}, {"lm_head", "1.up", "1.down"}),
        (FP8_BLOCKS | {"ignored_layers": ["*.down_proj"]}, {"lm_head", "0.down", "1.down"}),
        (AWQ | {"modules_to_not_convert": ["up_proj"]}, {"lm_head", "0.up", "1.up"}),
        (GPTQ | {"lm_head": True, "dynamic": {r"-:.*\.0\.mlp\.up": {}}}, {"0.up"}),
        (compressed() | {"ignore": ["re:.*0.mlp", "model.layers.1.mlp.up_proj"]}, {"0.up", "0.down", "1.up"}),
        ({"quant_algo": "FP8", "ignore": ["model.layers.0.mlp*"]}, {"0.up", "0.down"}),
    ],
)
def test_without_the_weights_each_methods_list_tells_what_is_plain(config, tmp_path, declared, plain):
    quantization = read_config(config_only(tmp_path, config, declared)).quantization
    modules = {
        f"{layer}.{part}": f"model.layers.{layer}.mlp.{part}_proj" for layer in (0, 1) for part in ("up", "down")
    }
    modules["lm_head"] = "lm_head"
    assert {short for short, name in modules.items() if quantization.scheme_of([name]) is None} == plain


def test_ranks_that_would_cut_a_group_too_finely_are_refused(config, tmp_path):
    model = read_config(config_only(tmp_path, config | {"intermediate_size": 80}, GPTQ))
    with pytest.raises(InvalidSettings, match=r"80 inputs of .*down_proj into parts of 40.* give one: 1, 5\."):
        RankExecutor(0, 2).model(model, Parameters(torch.float32, META), REFERENCE, 0, 1)


# With the bytes that a checkpoint takes for each weight of its blocks.
DECLARED = {
    "FP8 blocks": (FP8_BLOCKS, 1),
    "ModelOpt FP8": ({"quant_algo": "FP8", "ignore": ["lm_head"]}, 1),
    "ModelOpt FP8, weights only": ({"quant_algo": "W8A16_FP8"}, 1),
    "NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 1 / 2 + 1 / 16),
    "CT NVFP4": (compressed("nvfp4-pack-quantized", type="float", group_size=16), 1 / 2 + 1 / 16),
    "MXFP4": (compressed("mxfp4-pack-quantized", type="float"), 1 / 2 + 1 / 32),
    "AWQ": (AWQ, 1 / 2 + 2.5 / 128),
    "GPTQ": (GPTQ | {"group_size": 128, "sym": False}, 1 / 2 + 2.5 / 128),
    "CT INT4": (compressed(), 1 / 2 + 2 / 32),
}


@pytest.mark.parametrize("kind", DECLARED)
def test_qwen3_8b_takes_the_bytes_of_its_checkpoint(tmp_path, kind):
    (declared, each), blocks, embedding_and_head = DECLARED[kind], 6_945_767_424, 2 * 622_329_856
    parameters = Parameters(torch.bfloat16, META)
    CausalLM(read_config(config_only(tmp_path, SHAPES["qwen3-8b"], declared)), parameters, REFERENCE, 0)
    assert parameters.nbytes == pytest.approx(each * blocks + 2 * embedding_and_head, rel=0.006)


@pytest.mark.parametrize("kind", [*DECLARED, "at load"])
def test_random_weights_are_as_large_as_plain_ones_and_the_same_on_two_ranks(config, tmp_path, kind):
    folder = config_only(tmp_path, config, DECLARED[kind][0] if kind in DECLARED else None)
    model, matrices = read_config(folder, None if kind in DECLARED else "FP8"), []
    for rank, ranks in ((0, 1), (1, 2)):
        parameters = Parameters(torch.float32, CPU)
        down = RankExecutor(rank, ranks).model(model, parameters, REFERENCE, 0, 1).blocks[1].ffn.down
        fill_randomly(parameters, 0, lambda size: None)
        matrices.append(dequantize(down.own.weight))
    whole, second_half = matrices
    assert torch.equal(whole[:, 80:], second_half)
    assert float(whole.std()) == pytest.approx(RANDOM_DEVIATION, rel=0.2)
    assert abs(float(whole.mean())) < RANDOM_DEVIATION / 20

"""Reading the quantization that a checkpoint declares. What cannot be run is refused here, before any download."""

import fnmatch
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

from fusegraph.errors import UnsupportedModel
from fusegraph.kernels.quant.weight import GROUPS
from fusegraph.models.formats import schemes
from fusegraph.models.formats.quantization import EVERY_MODULE, Modules, Quantization
from fusegraph.models.formats.schemes import ALL, CHANNEL, TENSOR, Block, Scheme
from fusegraph.models.loader.file_names import MODELOPT_CONFIG
from fusegraph.models.loader.json_files import parse, read_json
from fusegraph.models.loader.tensor_files import tensor_names

PLAIN_NAME = re.compile(r"[\w.]+")


def read_quantization(declared: dict[str, Any] | None, path: Path) -> Quantization | None:
    """`declared` is the `quantization_config` in the config.json at `path`. None means that all weights are plain."""
    if (beside := path.with_name(MODELOPT_CONFIG)).exists():
        content = read_json(beside)
        nested = content.get("quantization")
        declared, path, method = nested if isinstance(nested, dict) else content, beside, "modelopt"
    elif declared is None:
        return None
    else:
        # Some exports of ModelOpt leave the method out.
        method = str(declared.get("quant_method", "modelopt" if "quant_algo" in declared else "")).lower()
    if not method:
        raise UnsupportedModel(f"{path} is not valid. Its quantization_config names no quant_method.")
    if method not in METHODS:
        raise _unsupported(path, f"the quant_method {method!r}; {', '.join(METHODS)} are")
    quantization = parse(METHODS[method], declared | {"path": path}, path).quantization()
    return replace(quantization, method=method, stored=tensor_names(path.parent))


def _unsupported(path: Path, what: str) -> UnsupportedModel:
    return UnsupportedModel(f"{path} asks for a quantization that is not supported: {what}.")


class _Declaration(BaseModel):
    """The settings of one `quant_method`."""

    path: Path  # of the file, for messages

    @abstractmethod
    def quantization(self) -> Quantization: ...

    def refuse(self, found: bool, what: str) -> None:
        if found:
            raise _unsupported(self.path, what)

    def group(self, size: int | None) -> int:
        """The inputs that share a scale. -1 and None mean all."""
        if size in (None, -1):
            return ALL
        self.refuse(size <= 0 or size % GROUPS[0] != 0, f"groups of {size} inputs; multiples of {GROUPS[0]} are")
        return size

    def modules(self, entries: Iterable[str], pattern_of: Callable[[str], str | None]) -> Modules:
        """`pattern_of` gives an entry's regular expression, or None if it is a plain name."""
        names, patterns = set(), []
        for entry in entries:
            if (pattern := pattern_of(entry)) is None:
                names.add(entry)
                continue
            try:
                patterns.append(re.compile(pattern))
            except re.error as error:
                raise UnsupportedModel(f"{self.path} is not valid. The pattern {entry!r}: {error}.") from None
        return Modules(frozenset(names), tuple(patterns))


class _WithSkips(_Declaration):
    """A method whose ignored modules are listed as transformers does it: by any part of their names."""

    modules_to_not_convert: list[str] = Field(
        [], validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )
    lm_head: bool = False  # whether the head is quantized

    def ignored(self) -> Modules:
        return self.modules(self.modules_to_not_convert + ([] if self.lm_head else ["lm_head"]), _anywhere)


def _anywhere(entry: str) -> str | None:
    whole_name = entry.startswith("model.") and PLAIN_NAME.fullmatch(entry)
    pattern = f".{entry}" if entry.startswith("*") else entry.strip(".")  # some are globs
    return None if whole_name else rf"(.*\.)?(?:{pattern})(\..*)?"


class _Fp8(_WithSkips):
    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def quantization(self) -> Quantization:
        self.refuse(self.fmt not in ("e4m3", "float8_e4m3fn"), f"the FP8 type {self.fmt!r}; e4m3 is")
        if self.weight_block_size is None:
            # vLLM's and transformers' exports name the one scale differently.
            options = [schemes.fp8(TENSOR), schemes.fp8(TENSOR, "weight_scale_inv")]
        else:
            block = self.weight_block_size[0], self.group(self.weight_block_size[1])
            options = [schemes.fp8(block, "weight_scale_inv")]
        return Quantization(tuple((EVERY_MODULE, scheme) for scheme in options), self.ignored())


class _Mxfp4(_WithSkips):
    def quantization(self) -> Quantization:
        experts = Modules(patterns=(re.compile(r".*\.experts"),))
        return Quantization(((experts, schemes.GPT_OSS_MXFP4),), self.ignored())


class _Awq(_WithSkips):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = "gemm"

    def quantization(self) -> Quantization:
        self.refuse(self.bits != 4, f"AWQ with {self.bits} bits; 4 are")
        self.refuse(self.version.lower() != "gemm", f"the AWQ version {self.version!r}; gemm is")
        return Quantization(((EVERY_MODULE, schemes.awq(self.group(self.group_size))),), self.ignored())


class _Gptq(_WithSkips):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    is_marlin_format: bool = False
    checkpoint_format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    dynamic: dict[
        str, dict[str, Any]
    ] = {}  # GPTQModel's: "+:pattern" has settings of its own, and "-:pattern" is plain

    def quantization(self) -> Quantization:
        def pattern_of(key: str) -> str:
            return key.removeprefix("+:").removeprefix("-:") + ".*"

        own = [
            (self.modules([key], pattern_of), parse(_Gptq, self.model_dump() | settings, self.path).scheme())
            for key, settings in self.dynamic.items()
            if not key.startswith("-:")
        ]
        listed, left_out = (
            self.ignored(),
            self.modules([key for key in self.dynamic if key.startswith("-:")], pattern_of),
        )
        symmetric_zeros = 0x77777777 if self.checkpoint_format == "gptq" else 0x88888888 - (1 << 32)

        def symmetric(zeros: Tensor) -> bool:
            return bool((zeros == symmetric_zeros).all())

        return Quantization(
            schemes=(*own, (EVERY_MODULE, self.scheme())),
            ignored=replace(listed, patterns=listed.patterns + left_out.patterns),
            # AutoGPTQ wrote a bias of zeros for every matrix.
            assumed={"*.qzeros": symmetric, "*.g_idx": _ascending, "*.bias": _zero},
        )

    def scheme(self) -> Scheme:
        version = "marlin" if self.is_marlin_format else self.checkpoint_format
        self.refuse(self.bits != 4, f"GPTQ with {self.bits} bits; 4 are")
        self.refuse(version not in ("gptq", "gptq_v2"), f"the checkpoint_format {version!r}; gptq and gptq_v2 are")
        reordered = self.desc_act and not self.static_groups and self.group_size != -1
        self.refuse(reordered, "GPTQ with desc_act, which reorders the groups; use a checkpoint without it")
        return schemes.gptq(self.group(self.group_size), symmetric=self.sym, less_one=version == "gptq")


def _ascending(groups: Tensor) -> bool:
    return bool((groups.diff() >= 0).all())


def _zero(values: Tensor) -> bool:
    return not values.float().any()


class _Numbers(BaseModel):
    """How compressed-tensors quantizes weights or activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None
    scale_dtype: str | None = None

    @property
    def kind(self) -> str:
        if (self.type, self.num_bits, self.scale_dtype) == ("float", 8, "torch.uint8"):
            return "MXFP8"
        return f"{'FP' if self.type == 'float' else self.type.upper()}{self.num_bits}"


class _ConfigGroup(BaseModel):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _CompressedTensors(_Declaration):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "dense"
    ignore: list[str] = []
    transform_config: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}

    def quantization(self) -> Quantization:
        self.refuse(bool(self.transform_config), "rotated weights (transform_config)")
        sparse = self.sparsity_config.get("format", "dense")
        self.refuse(sparse != "dense", f"the sparse format {sparse!r}")
        found = []
        for group in self.config_groups.values():
            if group.weights is not None:
                found.append((self._targets(group.targets), self._scheme(group, group.weights)))
        # A module's own name counts before a pattern, and that before the class.
        named = [(Modules(modules.names), scheme) for modules, scheme in found if modules.names]
        found.sort(key=lambda each: EVERY_MODULE.patterns[0] in each[0].patterns)
        # Early versions of the library wrote these for every matrix.
        assumed = {"*.weight_zero_point": _zero, "*.weight_g_idx": _ascending}
        return Quantization((*named, *found), self.modules(self.ignore, _name_or_regex), assumed=assumed)

    def _targets(self, targets: list[str]) -> Modules:
        for target in targets:
            other_class = target != "Linear" and target[:1].isupper()
            self.refuse(other_class or "embed_tokens" in target, f"the target {target!r}; only linear layers are")
        return self.modules(targets, lambda target: ".*" if target == "Linear" else _name_or_regex(target))

    def _scheme(self, group: _ConfigGroup, weights: _Numbers) -> Scheme:
        stored_as, block = group.format or self.format, self._block(weights)
        self.refuse(weights.actorder in (True, "group", "dynamic"), "an actorder that reorders the groups")
        self.refuse(weights.type == "float" and not weights.symmetric, f"{weights.kind} with zero points")
        mixed = stored_as == "mixed-precision"
        if weights.kind == "FP8" and (mixed or stored_as in ("float-quantized", "naive-quantized")):
            return schemes.fp8(block, fp8_inputs=group.input_activations is not None)
        if weights.kind == "INT4" and (mixed or stored_as == "pack-quantized") and block[0] == 1:
            return schemes.packed_int4(block[1], symmetric=weights.symmetric)
        if weights.kind == "FP4" and (mixed or stored_as == "nvfp4-pack-quantized") and block == (1, 16):
            return schemes.PACKED_NVFP4
        if weights.kind == "FP4" and (mixed or stored_as == "mxfp4-pack-quantized") and block == (1, 32):
            return schemes.PACKED_MXFP4
        raise _unsupported(
            self.path,
            f"{weights.kind} weights by {weights.strategy} in the format {stored_as!r}; FP8, INT4, NVFP4 and MXFP4 are",
        )

    def _block(self, weights: _Numbers) -> Block:
        if weights.block_structure is not None:
            return weights.block_structure[0], self.group(weights.block_structure[1])
        if weights.group_size is None and weights.strategy != "channel":
            return TENSOR
        return 1, self.group(weights.group_size)


def _name_or_regex(entry: str) -> str | None:
    return entry.removeprefix("re:") + ".*" if entry.startswith("re:") else None


class _Layer(BaseModel):
    quant_algo: str


class _ModelOpt(_Declaration):
    quant_algo: str | None = None  # None: only the KV cache is quantized
    group_size: int = 16
    exclude_modules: list[str] = Field(["lm_head"], validation_alias=AliasChoices("exclude_modules", "ignore"))
    quantized_layers: dict[str, _Layer] = {}

    def quantization(self) -> Quantization:
        if self.quant_algo is None:
            return Quantization(())
        if self.quant_algo != "MIXED_PRECISION":
            ignored = self.modules(self.exclude_modules, _name_or_glob)
            return Quantization(((EVERY_MODULE, self._scheme(self.quant_algo)),), ignored)
        by_algorithm = defaultdict(list)
        for name, layer in self.quantized_layers.items():
            by_algorithm[layer.quant_algo].append(name)
        found = ((self.modules(names, _name_or_glob), self._scheme(each)) for each, names in by_algorithm.items())
        return Quantization(tuple(found))

    def _scheme(self, algorithm: str) -> Scheme:
        scheme = MODELOPT_ALGORITHMS.get(algorithm.upper())
        if scheme is None:
            raise _unsupported(self.path, f"the quant_algo {algorithm!r}; {', '.join(MODELOPT_ALGORITHMS)} are")
        other_groups = scheme is schemes.MODELOPT_NVFP4 and self.group_size != 16
        self.refuse(other_groups, f"NVFP4 in groups of {self.group_size}; 16 are")
        return scheme


def _name_or_glob(entry: str) -> str | None:
    return None if PLAIN_NAME.fullmatch(entry) else fnmatch.translate(entry)


MODELOPT_ALGORITHMS = {
    "FP8": schemes.fp8(TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": schemes.fp8(CHANNEL),
    "FP8_PB_WO": schemes.fp8((128, 128), fp8_inputs=False),
    "W8A16_FP8": schemes.fp8(TENSOR, fp8_inputs=False),
    "NVFP4": schemes.MODELOPT_NVFP4,
    "W4A16_NVFP4": schemes.MODELOPT_NVFP4,
}
METHODS: dict[str, type[_Declaration]] = {
    "fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
    "awq": _Awq,
    "gptq": _Gptq,
    "mxfp4": _Mxfp4,
}

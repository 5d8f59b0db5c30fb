"""Which of a model's modules are quantized, and by which scheme."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from torch import Tensor

from fusegraph.errors import InvalidSettings
from fusegraph.kernels.quant.weight import Encoding
from fusegraph.models.formats.experts import stacked_name
from fusegraph.models.formats.schemes import AT_LOAD, Scheme

# Routers, gates and the entrance of an MTP head. Most are no linear layers to a quantizer, which so never lists them.
NEVER_LISTED = re.compile(r".*\.(gate|router|shared_expert_gate|eh_proj)")
# The head, and small matrices to which a model is sensitive or that a layer needs plain.
PLAIN_AT_LOAD = re.compile(r"lm_head|mtp\.fc|.*\.(in_proj_(a|b|ba)|router\..*|kv_b_proj|shared_head\.head)")


@dataclass(frozen=True, slots=True)
class Modules:
    """Some of a checkpoint's modules: those with one of these names or within one, and those that a pattern matches."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()  # each must match a whole name

    def __contains__(self, name: str) -> bool:
        within = accumulate(name.split("."), lambda parent, own: f"{parent}.{own}")
        return not self.names.isdisjoint(within) or any(pattern.fullmatch(name) for pattern in self.patterns)


EVERY_MODULE = Modules(patterns=(re.compile(".*"),))


@dataclass(frozen=True, slots=True)
class Quantization:
    """What a checkpoint declares of its quantization, or what `model.quantization` asks for."""

    schemes: tuple[tuple[Modules, Scheme], ...]  # the first that has a module counts
    ignored: Modules = Modules()
    method: str | None = None  # the checkpoint's `quant_method`
    stored: frozenset[str] = frozenset()  # the names of the checkpoint's tensors, if they are known
    # Tensors that are not loaded because they should say nothing: a glob pattern -> whether one is as assumed.
    assumed: Mapping[str, Callable[[Tensor], bool]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """As users see it, such as `FP8` or `FP8+NVFP4`."""
        return "+".join(sorted({scheme.encoding for _, scheme in self.schemes}))

    def scheme_of(self, names: Sequence[str]) -> Scheme | None:
        """The scheme of a module that a checkpoint may know by any of these names. None if its matrix is plain.

        The stored tensors tell whether it is quantized. Each writer has its own rules for the list of ignored modules,
        and leaves some out of it, so that list only serves while the tensors are unknown, as in a plan.
        """
        meant = [scheme for modules, scheme in self.schemes if any(name in modules for name in names)]
        if self.stored and meant != [AT_LOAD]:
            return next((each for each in meant if any(self._stores(name, each.marker) for name in names)), None)
        if not meant or any(name in self.ignored or NEVER_LISTED.fullmatch(name) for name in names):
            return None
        return meant[0]

    @property
    def stores_head(self) -> bool:
        """Whether the checkpoint has a quantized LM head, which then cannot share the embedding's matrix."""
        markers = tuple(f"lm_head.{scheme.marker}" for _, scheme in self.schemes)
        return any(name.endswith(markers) for name in self.stored)

    def _stores(self, module: str, suffix: str) -> bool:
        return f"{module}.{suffix}" in self.stored or stacked_name(module, suffix) in self.stored


def fp8_at_load(declared: Quantization | None) -> Quantization:
    """What `model.quantization: FP8` makes of a checkpoint's own quantization."""
    if declared is None or not declared.schemes:
        ignored = Modules(patterns=(PLAIN_AT_LOAD,))
        return Quantization(((EVERY_MODULE, AT_LOAD),), ignored, stored=declared.stored if declared else frozenset())
    if declared.name != Encoding.FP8:
        raise InvalidSettings(
            f"model.quantization is FP8, but the checkpoint is already quantized to {declared.name}. "
            "Leave the setting out."
        )
    return declared

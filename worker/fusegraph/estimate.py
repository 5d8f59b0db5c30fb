"""Where one role's memory will go, from config.json and the settings. It needs neither a GPU nor the weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from fusegraph.blueprint import Blueprint
from fusegraph.device import Usage, choose_device, usage
from fusegraph.errors import DoesNotFit, InvalidSettings, UnsupportedModel
from fusegraph.kernels.ops import Ops
from fusegraph.membership import Role
from fusegraph.models.config import ModelConfig
from fusegraph.models.dense import DenseModel
from fusegraph.models.parameters import Parameters
from fusegraph.parallel.shard import Shard
from fusegraph.placement import Placement
from fusegraph.protocol import ModelFiles
from fusegraph.remote_ffn.footprint import ffn_breakdown
from fusegraph.remote_ffn.model import AttentionModel
from fusegraph.remote_ffn.terms import Terms
from fusegraph.settings import MAX_RANKS, Settings
from fusegraph.sizing import MIB, Sizes

PLANNED_GPU = "NVIDIA H100 80GB HBM3"
CONTEXT_BYTES = 600 * MIB  # that card with nothing on it but a CUDA context
NCCL_BYTES = 512 * MIB  # an allowance, not a measurement
_META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class Estimate:
    """For one process: with tensor parallelism, the fullest rank."""

    parts: dict[str, int]  # bytes, by the names in `status.memory`
    sizes: Sizes | None  # an FFN worker has no limits of its own

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def unused(settings: Settings, total: int, on_gpu: bool) -> Usage:
    """A device of `total` bytes, as a worker finds it when nothing else runs there."""
    if not on_gpu:
        return replace(usage(torch.device("cpu")), total=total)
    return Usage(PLANNED_GPU, total, CONTEXT_BYTES + NCCL_BYTES * (settings.ranks > 1))


def estimate(settings: Settings, files: ModelFiles, role: Role, device: Usage, on_gpu: bool) -> Estimate:
    """Raises `DoesNotFit`, as that role's worker would."""
    settings = settings.of_role(role)
    if settings.disaggregation.ffn is not None:
        terms = Terms.of(settings, files, torch.device("cuda" if on_gpu else "cpu"))
        if role == "ffn":
            return Estimate(ffn_breakdown(settings, terms, device, on_gpu), None)
        device = replace(device, used=device.used + terms.buffer(terms.tokens, _META).nbytes)
    blueprint = _blueprint(settings, files, on_gpu, settings.ranks, device.name)
    budget = device.budget(settings.memory.utilization_percent, 1 if on_gpu else settings.ranks)
    try:
        sizes = blueprint.choose_sizes(budget)
    except DoesNotFit as error:
        least = blueprint.costs(budget)
        too_large = least.weights + least.working(Sizes(context=1, batch=1, prefill=1)) > budget
        splittable = too_large and on_gpu and len(settings.roles) == 1
        if splittable and (ranks := _ranks_that_fit(settings, files, budget, device.name)):
            field = "gpu.count" if settings.tensor_parallel is None else "gpu.count and tensorParallel"
            raise DoesNotFit(f"{error} With {field} {ranks} it fits.") from None
        raise
    return Estimate(blueprint.breakdown(sizes, device.used), sizes)


def check_room(settings: Settings, files: ModelFiles, roles: Sequence[Role]) -> None:
    """Raise unless one of the roles can start on this machine."""
    refusals: list[Exception] = []
    for role in roles:
        try:
            device = choose_device(settings.of_role(role).gpu.count)
            estimate(settings, files, role, usage(device), device.type == "cuda")
        except (DoesNotFit, InvalidSettings) as error:
            refusals.append(error)
        except UnsupportedModel:
            return  # a draft's tensors may yet show that it suits the target
        else:
            return
    raise refusals[-1]


def _blueprint(settings: Settings, files: ModelFiles, on_gpu: bool, ranks: int, gpu: str) -> Blueprint:
    split = settings.disaggregation.ffn is not None
    placement = Shard(0, ranks) if ranks > 1 else _Attention() if split else Placement()
    placement.close()  # only its model is wanted
    return Blueprint(settings, files, on_gpu, placement, gpu)


def _ranks_that_fit(settings: Settings, files: ModelFiles, budget: int, gpu: str) -> int | None:
    for ranks in range(settings.ranks + 1, MAX_RANKS + 1):
        with suppress(DoesNotFit, InvalidSettings):
            _blueprint(settings, files, True, ranks, gpu).choose_sizes(budget - NCCL_BYTES * (settings.ranks == 1))
            return ranks
    return None


class _Attention(Placement):
    def model(self, config: ModelConfig, parameters: Parameters, ops: Ops, positions: int, width: int) -> DenseModel:
        return AttentionModel(config, parameters, ops, positions, width, torch.empty(0), lambda turn: None)

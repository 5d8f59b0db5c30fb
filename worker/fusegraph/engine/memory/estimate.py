"""Where one role's memory will go, from config.json and the settings. It needs neither a GPU nor the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from fusegraph.core.limits import MIB, Sizes
from fusegraph.core.request import ModelFiles
from fusegraph.core.settings import MAX_RANKS, Settings
from fusegraph.core.topology import Role
from fusegraph.distributed.attention_ffn.config import ExchangeConfig
from fusegraph.distributed.attention_ffn.footprint import ffn_breakdown
from fusegraph.distributed.attention_ffn.model import AttentionModel
from fusegraph.distributed.tensor_parallel.shard import RankExecutor
from fusegraph.engine.config import EngineConfig
from fusegraph.engine.memory.costs import CostModel
from fusegraph.errors import DoesNotFit, InvalidSettings, UnsupportedModel
from fusegraph.kernels.ops import Ops
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.config import ModelConfig
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.device import HOST_PERCENT, MemoryUsage, choose_device, usage
from fusegraph.runner.executor import Executor

PLANNED_GPU = "NVIDIA H100 80GB HBM3"
CONTEXT_BYTES = 600 * MIB  # that card with nothing on it but a CUDA context
NCCL_BYTES = 512 * MIB  # an allowance, not a measurement
MOST_OWN_BYTES = 2048 * MIB  # that a worker's context and NCCL take of a GPU before it has loaded anything
_META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class Estimate:
    """The memory and the limits of one process. With tensor parallelism, they are the fullest rank's."""

    parts: dict[str, int]  # bytes, by the names in `status.memory`
    sizes: Sizes | None  # an FFN worker has no limits of its own
    kv_tokens: int = 0  # that the pool holds, in sequences at the context limit
    host_tokens: int = 0  # likewise, of the cache in host memory
    sequence_bytes: int | None = None  # of one such sequence, if it is not simply so much for each token

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def unused(settings: Settings, total: int, on_gpu: bool) -> MemoryUsage:
    """A device of `total` bytes, as a worker finds it when nothing else runs there."""
    if not on_gpu:
        return replace(usage(torch.device("cpu")), total=total)
    return MemoryUsage(PLANNED_GPU, total, CONTEXT_BYTES + _nccl_bytes(settings.ranks))


def estimate(settings: Settings, files: ModelFiles, role: Role, device: MemoryUsage, on_gpu: bool) -> Estimate:
    """Estimate the memory of one role on `device`. Raises `DoesNotFit`, as that role's worker would."""
    settings = settings.of_role(role)
    if settings.disaggregation.ffn is not None:
        exchange = ExchangeConfig.of(settings, files, torch.device("cuda" if on_gpu else "cpu"))
        if role == "ffn":
            return Estimate(ffn_breakdown(settings, exchange, device, on_gpu), None)
        device = replace(device, used=device.used + exchange.buffer(exchange.tokens, _META).nbytes)
    config = EngineConfig.read(settings, files, on_gpu)
    cost_model = _cost_model(config, settings.ranks, device.name)
    budget = device.budget(settings.memory.percent_on(on_gpu), 1 if on_gpu else settings.ranks)
    try:
        sizes = cost_model.choose_sizes(budget)
    except DoesNotFit as error:
        least = cost_model.costs(budget)
        too_large = least.weights + least.working(Sizes(context=1, batch=1, prefill=1)) > budget
        splittable = too_large and on_gpu and len(settings.roles) == 1
        if splittable and (ranks := _ranks_that_fit(config, budget, device.name)):
            field = "gpu.count" if settings.tensor_parallel is None else "gpu.count and tensorParallel"
            raise DoesNotFit(f"{error} With {field} {ranks} it fits.") from None
        raise
    pool = cost_model.pool
    return Estimate(
        parts=cost_model.breakdown(sizes, device.used),
        sizes=sizes,
        kv_tokens=pool.tokens_in(sizes.blocks, sizes.context),
        host_tokens=pool.tokens_in(sizes.host_blocks, sizes.context),
        sequence_bytes=None if pool.is_linear else int(pool.share_of(sizes.context) * pool.block_bytes),
    )


def check_room(settings: Settings, files: ModelFiles, roles: Sequence[Role]) -> None:
    """Raise unless one of the roles can start on this machine."""
    refusals: list[Exception] = []
    for role in roles:
        try:
            if role != "ffn":
                check_host_memory(settings)
            device = choose_device(settings.of_role(role).gpu.count)
            found, on_gpu = usage(device), device.type == "cuda"
            with naming_other_users(found, on_gpu):
                estimate(settings, files, role, found, on_gpu)
        except (DoesNotFit, InvalidSettings) as error:
            refusals.append(error)
        except UnsupportedModel:
            return  # a draft's tensors may yet show that it suits the target
        else:
            return
    raise refusals[-1]


@contextmanager
def naming_other_users(device: MemoryUsage, on_gpu: bool) -> Iterator[None]:
    """Add to a `DoesNotFit` that something else holds the GPU's memory, if it does."""
    try:
        yield
    except DoesNotFit as error:
        if not on_gpu or device.used <= MOST_OWN_BYTES:
            raise
        raise DoesNotFit(
            f"{error} {device.used // MIB} of this GPU's {device.total // MIB} MiB were already in use, by another "
            "model or program, or by a worker that is still stopping. nvidia-smi shows which."
        ) from None


def check_host_memory(settings: Settings) -> None:
    """Raise `DoesNotFit` if the cache in host memory would get this process killed."""
    host, wanted = usage(torch.device("cpu")), settings.memory.host_cache_mib or 0
    if wanted > (most := max(host.budget(HOST_PERCENT), 0) // MIB):
        raise DoesNotFit(
            f"memory.hostCacheMiB {wanted} does not fit: this container has {host.total // MIB} MiB of host memory. "
            f"Give it more, or lower memory.hostCacheMiB to under {most}."
        )


def _cost_model(config: EngineConfig, ranks: int, gpu: str) -> CostModel:
    split = config.settings.disaggregation.ffn is not None
    executor = RankExecutor(0, ranks) if ranks > 1 else _AttentionShapes() if split else Executor()
    executor.close()  # only its model is wanted
    return CostModel(config, executor, gpu)


def _nccl_bytes(ranks: int) -> int:
    return NCCL_BYTES if ranks > 1 else 0


def _ranks_that_fit(config: EngineConfig, budget: int, gpu: str) -> int | None:
    """The fewest ranks, above the configured number, over which the model fits."""
    configured = config.settings.ranks
    for ranks in range(configured + 1, MAX_RANKS + 1):
        with suppress(DoesNotFit, InvalidSettings):
            _cost_model(config, ranks, gpu).choose_sizes(budget + _nccl_bytes(configured) - _nccl_bytes(ranks))
            return ranks
    return None


class _AttentionShapes(Executor):
    """Declares an attention worker's model, with no FFN worker behind it."""

    def model(self, config: ModelConfig, parameters: Parameters, ops: Ops, positions: int, width: int) -> CausalLM:
        return AttentionModel(config, parameters, ops, positions, width, torch.empty(0), lambda turn: None)

"""The worker's settings: an InferenceDeployment's `spec`, without the fields that only a cluster uses.

`make crd` writes each field's type, bounds, default and docstring into the CRD, and from there into docs/resource.md.
`kubectl explain` shows the docstrings, so they are plain text for users and name fields as a manifest does.
"""

import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from fusegraph.core.topology import Role

MAX_RANKS = 8
MAX_STEPS = 16

# A login before the host, whose password may hold a slash, or a query such as a signature.
_CREDENTIALS = re.compile(r"(?!pvc://)\w+://([^/]*@[^/]*/|[^/:]*:(?![0-9]+/).*@|[^?]*\?[^=]*=)")


def _without_credentials(uri: str) -> str:
    if _CREDENTIALS.match(uri.strip()):
        raise ValueError(
            "it has a login or a query, which logs and /status would show. Give credentials in environment variables, "
            "or in a cluster in model.credentialsSecretRef"
        )
    return uri


GraphMode = Literal["Fused", "Separate", "Eager"]
Positive = Annotated[int, Field(ge=1)]
Uri = Annotated[str, Field(min_length=1), AfterValidator(_without_credentials)]


class Section(BaseModel):
    """A block of settings. It cannot be changed, its keys are in camel case, and it refuses unknown ones."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


class Source(Section):
    """Where a checkpoint is."""

    uri: Uri
    """hf://org/name for the Hugging Face hub, pvc://claim/path for a folder on a PersistentVolumeClaim, s3://, gs:// or
    az://bucket/path for a folder in a bucket, or oci://registry/repository:tag.
    Outside a cluster, a plain hub name or a folder works too."""
    revision: Annotated[str, Field(min_length=1)] = "main"
    """A branch, tag or commit on the hub."""


class Model(Source):
    """The checkpoint to serve, and how it is loaded."""

    served_name: Annotated[str, Field(min_length=1)] | None = None
    """The model's name in requests. Unset, it is metadata.name, or without a manifest the URI as typed."""
    aliases: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=64)] | None = None
    """Further names that the model answers to. Its URI without hf:// always works. A change reaches running workers."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type that the model runs in. auto is bfloat16 on a GPU and float32 on a CPU."""
    quantization: Literal["FP8"] | None = None
    """FP8 quantizes a 16-bit checkpoint as it is loaded, which about halves its weights. A checkpoint that is already
    quantized needs no setting."""
    weights: Literal["Checkpoint", "Random"] = "Checkpoint"
    """Random builds the model and its draft from config.json alone, for benchmarks. If there is no tokenizer, it uses a
    byte-level one."""

    @property
    def random_weights(self) -> bool:
        """Whether the weights are drawn at random, so that only config.json is read."""
        return self.weights == "Random"

    def dtype_on(self, on_gpu: bool) -> str:
        """The name of the model's torch type on that kind of device, with `auto` resolved."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if on_gpu else "float32"


class Gpu(Section):
    """The devices of one worker. With `count` unset, it takes a GPU if there is one."""

    count: Annotated[int, Field(ge=0, le=MAX_RANKS)] | None = None
    """GPUs for each worker. 0 runs on the CPU."""


class Memory(Section):
    """How much of the device's memory a worker takes."""

    utilization_percent: Annotated[int, Field(ge=1, le=100)] | None = None
    """The percentage of the device's memory to fill. Catalogs go into the rest. Unset, it is 96 on a GPU and 90 on a
    CPU."""
    kv_cache_mib: Positive | None = Field(default=None, alias="kvCacheMiB")
    """The size of the KV cache. Unset, it takes all that is left on a GPU, and on a CPU room for a full batch at full
    context, up to 1 GiB. Recurrent states share its pool, and room for them is added to this size."""
    kv_dtype: Literal["auto", "fp8"] | None = None
    """The type of the KV cache. `fp8` holds twice the tokens of a 16-bit model and reads them faster, for a small loss
    of accuracy. It uses the checkpoint's KV scales, if it has any. Unset or `auto`, it is the model's type."""
    host_cache_mib: Annotated[int, Field(ge=0)] | None = Field(default=None, alias="hostCacheMiB")
    """The size of each worker's cache in host memory, from which prompts and sessions come back once the device has
    evicted them. Unset or 0, there is none."""

    def percent_on(self, on_gpu: bool) -> int:
        """`utilizationPercent` on that kind of device, with its default resolved."""
        return self.utilization_percent or (96 if on_gpu else 90)


class Limits(Section):
    """How much work one worker accepts."""

    max_context_tokens: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its answer together. Unset, it is the model's context length."""
    max_batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Requests that run at once. Unset, it is 256 on a GPU and 8 on a CPU."""
    max_prefill_tokens: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Prompt tokens computed in one step. Unset, it is 4,096 on a GPU and 512 on a CPU."""
    max_queued: Annotated[int, Field(ge=0)] = 1024
    """Requests that may wait for a place in the batch; more get a 429. A change reaches running workers."""
    max_requests_per_key: Positive | None = None
    """Requests that one API key may have open on a worker; more get a 429. Unset, there is no such limit. A change
    reaches running workers."""


class Graphs(Section):
    """How steps are captured as CUDA graphs."""

    mode: GraphMode = "Fused"
    """Fused captures a whole decode step or speculative round as one graph, Separate captures each forward pass on its
    own, and Eager captures nothing."""
    share_pool: bool = True
    """Capture all graphs from one memory pool."""
    share_logits: bool = True
    """Let all graphs write their logits into one set of buffers."""
    max_entries: Annotated[int, Field(ge=0)] | None = None
    """How many step shapes stay captured; the least recently used is evicted. 0 runs eagerly. Unset, all stay."""


class Mtp(Section):
    """Speculative decoding, which the manifest calls multi-token prediction."""

    method: Literal["Auto", "Native", "Eagle", "DFlash", "DSpark", "DraftModel", "Ngram"] = "Auto"
    """Where drafts come from. Native is the checkpoint's own head. Auto uses mtp.draft if that is set, else the
    checkpoint's head if it has one, else Ngram, which drafts from the request's text and its key's recent answers."""
    draft: Source | None = None
    """An EAGLE, DFlash or DSpark head for this model, or a small model with the same vocabulary."""
    steps: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 3
    """Tokens drafted in a round, up to mtp.maxSteps; 0 drafts none. A change reaches running workers."""
    max_steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 4
    """The highest value that mtp.steps can take. It sizes the graphs and the scratch memory."""
    adaptive: bool = True
    """Draft fewer tokens than mtp.steps where that is faster."""
    sampling: Literal["Greedy", "Rejection"] = "Greedy"
    """How drafts are drawn. Greedy takes the likeliest token, and Rejection samples one. Neither changes the answer's
    distribution."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.steps > self.max_steps:
            raise ValueError(f"steps is {self.steps}, above maxSteps ({self.max_steps}). Raise maxSteps or lower steps")
        if self.method in ("Eagle", "DFlash", "DSpark", "DraftModel") and self.draft is None:
            raise ValueError(f"method {self.method} needs draft.uri")
        if self.method in ("Ngram", "Native") and self.draft is not None:
            raise ValueError(f"method {self.method} uses no draft. Remove draft, or choose Auto")
        return self


class Adapter(Source):
    """A LoRA adapter as PEFT saves it."""

    name: Annotated[str, Field(min_length=1, max_length=253, pattern=r"^[^\s,]+$")]
    """What a request gives as its model. It has no spaces or commas."""


class Adapters(Section):
    """LoRA adapters, which share the model's weights and its batches."""

    max_rank: Annotated[int, Field(ge=1, le=256)] = 16
    """The highest rank that an adapter may have. It sizes every slot."""
    max_loaded: Annotated[int, Field(ge=1, le=64)] = 8
    """Adapters on the device, and so in one batch. The others wait in host memory."""
    models: Annotated[list[Adapter], Field(max_length=1024)] | None = None
    """The adapters. A change reaches running workers."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = Counter(each.name for each in self.models or ())
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"models has more than one adapter named {repeated[0]!r}")
        return self


class CatalogSource(Section):
    """Where a catalog is."""

    uri: Uri
    """A file of JSON lines: pvc://claim/path, s3://, gs:// or az://bucket/path, or oci://registry/repository:tag.
    Outside a cluster, a plain path works too."""


class BeamLimits(Section):
    """The largest beam searches that a worker runs, and its catalog."""

    max_width: Annotated[int, Field(ge=1, le=4096)] = 16
    """The widest search; a wider request gets a 400."""
    max_steps: Annotated[int, Field(ge=1, le=4096)] = 8
    """Output tokens at full width. A narrower search may run longer in proportion."""
    max_requests: Annotated[int, Field(ge=1, le=64)] = 1
    """Searches that one worker runs at once; more wait. Each also counts against limits.maxBatchSize."""
    catalog: CatalogSource | None = None
    """The items that /generate may return. Unset, a beam is any sequence of tokens."""


class SessionLimits(Section):
    """How many sessions a worker keeps, and for how long."""

    max: Annotated[int, Field(ge=0, le=65536)] | None = None
    """Sessions that one worker keeps; one more closes the longest idle one. 0 keeps none. Unset, it is 16, or more with
    `memory.hostCacheMiB`."""
    idle_seconds: Positive = 600
    """How long a session stays open with no request. A change reaches running workers."""


class PrefillRole(Section):
    """The prefill workers, and how decode workers use them."""

    gpu: Gpu = Gpu()
    """The devices of this role. A field that is unset is taken from the top-level gpu."""
    on_failure: Literal["Compute", "Refuse"] = "Compute"
    """What a decode worker does when no prefill worker answers: Compute the prompt itself, or Refuse with a 503."""
    timeout_seconds: Positive = 60
    """How long a decode worker waits for a prefill worker before onFailure applies."""
    min_tokens: Annotated[int, Field(ge=0)] = 0
    """A decode worker computes a prompt itself if it has fewer uncached tokens than this."""
    checksums: bool = False
    """Check each transferred KV cache against a checksum."""


class FfnRole(Section):
    """The FFN workers of a split between attention and FFN."""

    gpu: Gpu = Gpu()
    """The devices of this role. A field that is unset is taken from the top-level gpu."""
    attention_per_ffn: Annotated[int, Field(ge=1, le=16)] = 1
    """Attention workers for each FFN worker. In a cluster, replicas must be a multiple of it."""


class Disaggregation(Section):
    """The roles that take part of the work from the workers that clients reach."""

    prefill: PrefillRole | None = None
    """Workers that compute prompts, and hand their state to the workers that decode."""
    ffn: FfnRole | None = None
    """Workers that hold the FFN or expert weights, while the others keep attention and the KV cache."""


class Settings(Section):
    """All that a worker is told about what to serve and how."""

    model: Model
    """The checkpoint to serve."""
    gpu: Gpu = Gpu()
    """The devices of each worker."""
    tensor_parallel: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = None
    """The number of ranks that a worker's model is sharded over, each with a GPU or a CPU process. Unset, it is
    gpu.count and at least 1."""
    memory: Memory = Memory()
    """How much of the device's memory a worker takes."""
    limits: Limits = Limits()
    """How much work one worker accepts. An unset limit is lowered until the model fits; one that is set never is."""
    graphs: Graphs = Graphs()
    """How steps are captured as CUDA graphs. A CPU runs them all eagerly."""
    mtp: Mtp | None = None
    """Speculative decoding. An empty block turns it on; without the block, nothing is loaded or reserved for it."""
    adapters: Adapters | None = None
    """LoRA adapters. An empty block reserves their slots, so that they can be added with no restart."""
    beam: BeamLimits = BeamLimits()
    """Beam search. A worker reserves memory for the three limits when it starts."""
    sessions: SessionLimits = SessionLimits()
    """Conversations whose state a worker keeps between their turns."""
    disaggregation: Disaggregation = Disaggregation()
    """Further roles that take part of the work. Clients still talk to one address."""

    @property
    def ranks(self) -> int:
        """The tensor-parallel size."""
        return self.tensor_parallel or self.gpu.count or 1

    @property
    def roles(self) -> list[Role]:
        """The roles that these settings ask for, in the order to start them."""
        split = self.disaggregation
        roles: dict[Role, object] = {"ffn": split.ffn, "prefill": split.prefill, "serve": self}
        return [role for role, section in roles.items() if section is not None]

    def of_role(self, role: Role) -> Self:
        """The settings of one role's engine. A prefill worker holds the whole model, and no sessions or beams."""
        if role == "serve":
            return self
        own = getattr(self.disaggregation, role)
        changes = {"gpu": self.gpu if own.gpu.count is None else own.gpu, "tensor_parallel": self.ranks}
        if role == "prefill":
            changes["disaggregation"] = Disaggregation(prefill=own)
            changes["beam"] = BeamLimits.model_validate({"maxWidth": 1, "maxSteps": 1})
            changes["sessions"] = SessionLimits(max=0)
            if self.mtp is not None:  # it drafts all steps, since it cannot know how many decode will verify
                changes["mtp"] = self.mtp.model_copy(update={"steps": self.mtp.max_steps, "adaptive": False})
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _ranks_agree(self) -> Self:
        split = self.disaggregation
        counts = {"gpu.count": self.gpu.count}
        counts |= {f"disaggregation.{role}.gpu.count": getattr(split, role).gpu.count for role in self.roles[:-1]}
        for name, count in counts.items():
            if count and count != self.ranks:
                raise ValueError(f"{name} is {count}, but must be 0 or tensorParallel ({self.ranks}): a GPU a rank")
        if split.ffn is not None and self.ranks > 1:
            raise ValueError(f"disaggregation.ffn needs tensorParallel 1, but that is {self.ranks}")
        return self

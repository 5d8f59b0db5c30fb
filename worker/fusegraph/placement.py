"""Where a model's parts run. This one runs them all here; its subclasses spread them over processes."""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from fusegraph.decoding.beam import BeamDecoder
from fusegraph.decoding.decoder import Decoder
from fusegraph.device import Platform, Usage, choose_platform
from fusegraph.graphs.cache import Backend, Graphs
from fusegraph.graphs.outputs import LogitsBuffers
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.tuning import Product, Tuning
from fusegraph.mail import Mail
from fusegraph.models.config import ModelConfig
from fusegraph.models.dense import DenseModel
from fusegraph.models.parameters import Parameters
from fusegraph.runner.runner import Runner
from fusegraph.runner.shapes import Shapes
from fusegraph.runner.steps import Key
from fusegraph.settings import Graphs as GraphSettings
from fusegraph.sizing import Sizes
from fusegraph.state import StatePool

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class Each(Generic[T]):
    """One object on each rank."""

    def __init__(self, own: T) -> None:
        self.own = own

    def __call__(self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call a method of its class on all of them, and return the results by rank."""
        return [method(self.own, *args, **kwargs)]


class Placement:
    def __init__(self) -> None:
        self.mail = Mail()

    def platform(self, gpus: int | None) -> Platform:
        return choose_platform(gpus)

    def model(self, config: ModelConfig, parameters: Parameters, ops: Ops, positions: int, width: int) -> DenseModel:
        """The part of the target that this process holds. It is also made on the meta device, for its costs."""
        return DenseModel(config, parameters, ops, positions, width)

    def temporaries(self, config: ModelConfig, tokens: int, logits_rows: int, tuning: Tuning) -> int:
        """The most that the target's forward pass and head hold at once, in elements of its type."""
        inner = config.intermediate_size
        fused = config.experts is None and tuning.tile(Product(tokens, inner, config.hidden_size, True)) is not None
        return tokens * (config.activation_values - 2 * inner * fused)  # a gated kernel stores neither half

    def sizes(self, own: Usage, percent: int, choose: Callable[[int], Sizes]) -> Sizes:
        """`choose` is given the bytes that this process may take."""
        return choose(own.budget(percent))

    def logits(self, model: DenseModel, vocab: int, shared_rows: int | None) -> LogitsBuffers:
        return LogitsBuffers(shared_rows, vocab, model.embedding.dtype, model.embedding.device)

    def graphs(self, backend: Backend | None, settings: GraphSettings) -> Graphs[Key]:
        return Graphs[Key](backend, settings)

    def runner(
        self, decoder: Decoder, beam_decoder: BeamDecoder, pool: StatePool, graphs: Graphs[Key], shapes: Shapes
    ) -> Runner:
        """Called once the weights are loaded, and before any step runs."""
        return Runner(decoder, beam_decoder, pool, graphs, shapes)

    def started(self) -> None:
        """Called once the graphs are captured."""

    def spread(self, make: Callable[[Runner], T], runner: Runner) -> Each[T]:
        """Have each rank make an object from its own runner. `runner` is this process's."""
        return Each(make(runner))

    def status(self) -> dict[str, Any]:
        """Added to the engine's."""
        return {}

    def close(self) -> None:
        self.mail.close()

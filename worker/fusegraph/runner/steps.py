"""Running a step at a shape: from its graph, which is captured first if it is not there."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fusegraph.runner.beam.forward import BeamForward
from fusegraph.runner.forward import Forward
from fusegraph.runner.graphs.bindings import Bindings
from fusegraph.runner.graphs.cache import GraphCache, Step, Work
from fusegraph.runner.graphs.shapes import (
    BeamStep,
    CatchUp,
    DecodeStep,
    FirstPick,
    MixedStep,
    PackedStep,
    Prefill,
    Shape,
)
from fusegraph.runner.prefill import PrefillPass


class Key(NamedTuple):
    """What a graph is captured for. A guided round pauses for its grammars' masks. An adapted step applies adapters,
    and has a graph of its own so that a batch with none pays nothing."""

    shape: Shape
    guided: bool = False
    adapted: bool = False

    @classmethod
    def of(cls, shape: Shape, adapted: bool, guided: bool = False) -> "Key":
        """A mixed step has only the guided form: it lasts so long that a second launch costs nothing. A first pick and
        a catch-up run no layer of the target."""
        runs_target = not isinstance(shape, FirstPick | CatchUp)
        return cls(shape, guided or isinstance(shape, MixedStep), adapted and runs_target)


class Steps:
    """Captures and runs the steps of both forward passes, and refuses a graph whose buffers have moved."""

    def __init__(self, decoder: Forward, beam_decoder: BeamForward, graphs: GraphCache[Key]) -> None:
        self._decoder, self._beam_decoder, self._graphs = decoder, beam_decoder, graphs
        model = decoder.model.adapted(decoder.rows.adapters)
        prompt_pass = PrefillPass(model, decoder.prompt_pass.aux_layers)
        self._adapted = replace(decoder, model=model, prompt_pass=prompt_pass), replace(beam_decoder, model=model)
        self._bindings: dict[Key, Bindings] = {}

    def prepare(self, key: Key, pad: Callable[[], None]) -> None:
        """Capturing runs the step, so `pad` must first turn all of its inputs into padding."""
        if self._graphs.captures and key not in self._graphs:
            pad()
            logits = self._decoder.logits
            logits.acquire(key.shape, key.shape.logits_rows)
            for evicted in self._graphs.capture(key, self._step(key), pauses=key.guided):
                logits.release(evicted.shape)
                del self._bindings[evicted]
            self._bindings[key] = Bindings(self._buffers(key.shape))

    def run(self, key: Key, pause: Work | None = None) -> None:
        if (bindings := self._bindings.get(key)) is not None:
            bindings.check(self._buffers(key.shape), key.shape)
        self._graphs.run(key, self._step(key), pause)

    def _buffers(self, shape: Shape) -> dict[str, Tensor]:
        decoder = self._beam_decoder if isinstance(shape, FirstPick | BeamStep) else self._decoder
        return decoder.buffers() | {"logits": decoder.logits.buffer(shape)}

    def _step(self, key: Key) -> Step:
        decoder, beam_decoder = self._adapted if key.adapted else (self._decoder, self._beam_decoder)
        match shape := key.shape:
            case CatchUp():
                return partial(decoder.catch_up, shape)
            case Prefill():
                return partial(decoder.prefill, shape)
            case PackedStep():
                return partial(decoder.packed_round, shape, key.guided)
            case DecodeStep():
                return partial(decoder.round, shape, key.guided)
            case MixedStep():
                return partial(decoder.mixed, shape, key.guided)
            case FirstPick():
                return partial(beam_decoder.first_pick, shape)
            case BeamStep():
                return partial(beam_decoder.step, shape)

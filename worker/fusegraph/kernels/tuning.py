"""What was measured to be fastest on a kind of GPU. `scripts/tune.py` writes the files.

A GPU without a file gets cuBLAS for every product, attention's usual tiles, and ordinary launches.
"""

import json
import math
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

FOLDER = Path(__file__).with_name("tuned")


class Tile(NamedTuple):
    """The part of the weights that a program reads at a time."""

    outputs: int  # below 16, a product of one row, without tensor cores
    inputs: int
    warps: int
    stages: int


class Product(NamedTuple):
    rows: int
    outputs: int  # of the result, so half the weight's rows if it is gated
    inputs: int
    gated: bool


class AttentionTile(NamedTuple):
    pairs: int  # of a token and a query head; a kernel takes fewer if a sequence has no more
    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor: while there are fewer, decode and beams split the context
    registers: int | None = None  # a limit for each thread, so that more programs run at once


class Attending(NamedTuple):
    kind: str  # decode, prefill or beams
    head_dim: int
    pairs: int  # tokens times query heads


@dataclass(frozen=True, slots=True)
class Tuning:
    dependent_launch: bool
    tiles: dict[Product, Tile | None]  # None: cuBLAS was faster
    attention: dict[Attending, AttentionTile] = field(default_factory=dict)

    def tile(self, product: Product) -> Tile | None:
        """That of the most similar matrix, among those measured at the next number of rows."""
        kin = [each for each in self.tiles if each.rows >= product.rows and each.gated == product.gated]

        def distance(other: Product) -> tuple[int, float]:
            return other.rows, math.hypot(
                math.log(other.outputs / product.outputs), math.log(other.inputs / product.inputs)
            )

        return self.tiles[min(kin, key=distance)] if kin else None

    def attention_tile(self, load: Attending) -> AttentionTile | None:
        """That of the nearest number of pairs, among loads of its kind with heads of its size."""
        kin = [each for each in self.attention if (each.kind, each.head_dim) == (load.kind, load.head_dim)]
        return self.attention[min(kin, key=lambda each: abs(math.log(each.pairs / load.pairs)))] if kin else None


UNTUNED = Tuning(False, {})


def file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()) + ".json"


def parse(content: dict[str, Any]) -> Tuning:
    tiles = {Product(**each["product"]): each["tile"] and Tile(**each["tile"]) for each in content["products"]}
    attention = {Attending(**each["load"]): AttentionTile(**each["tile"]) for each in content.get("attention", ())}
    return Tuning(content["dependentLaunch"], tiles, attention)


@cache
def of_device(device: torch.device) -> Tuning:
    if device.type != "cuda":
        return UNTUNED
    path = FOLDER / file_name(torch.cuda.get_device_name(device))
    return parse(json.loads(path.read_text())) if path.exists() else UNTUNED

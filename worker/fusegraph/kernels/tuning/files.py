"""Tuned files: where they lie, and how one refines a `Tuning`."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field, ValidationError

from fusegraph.errors import InvalidSettings
from fusegraph.kernels.quant.tables import QuantizedGemm
from fusegraph.kernels.tuning.tables import (
    AnyQuantizedTile,
    Attending,
    AttentionTile,
    ChunkTile,
    DeltaHeads,
    ExpertGemm,
    ExpertTile,
    Gemm,
    HopperTile,
    RoundTile,
    Tile,
    Tuning,
)

SHIPPED = Path(__file__).parents[1] / "tuned"

KeyT = TypeVar("KeyT")
TileT = TypeVar("TileT")


class _GemmEntry(BaseModel):
    product: Gemm
    tile: Tile | HopperTile | None


class _Entry(BaseModel, Generic[KeyT, TileT]):
    load: KeyT
    tile: TileT


class _AttentionEntry(_Entry[Attending, AttentionTile]):
    hopper: bool = False


class _Content(BaseModel):
    """What the engine reads of a file. The times in it are for people."""

    dependent_launch: bool | None = Field(None, alias="dependentLaunch")
    products: list[_GemmEntry] = []
    attention: list[_AttentionEntry] = []
    experts: list[_Entry[ExpertGemm, ExpertTile | HopperTile]] = []
    delta_prefill: list[_Entry[DeltaHeads, ChunkTile]] = Field([], alias="deltaPrefill")
    delta_round: list[_Entry[DeltaHeads, RoundTile]] = Field([], alias="deltaRound")
    quantized: list[_Entry[QuantizedGemm, AnyQuantizedTile]] = []


def own_folder() -> Path:
    """Where `fusegraph tune` writes."""
    return Path(os.path.expanduser(os.environ.get("FUSEGRAPH_TUNED_DIR") or "~/.cache/fusegraph/tuned"))


def file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()) + ".json"


def read(path: Path) -> dict[str, Any]:
    """A file's JSON, once it is known to be a tuned file."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        _Content.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise _unusable(path, f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}") from error
    except (OSError, ValueError) as error:
        raise _unusable(path, str(error)) from error
    return content


def _unusable(path: Path, cause: str) -> InvalidSettings:
    return InvalidSettings(f"The tuned file {path} is unusable ({cause}). Delete it, and run fusegraph tune again.")


def refined_by(base: Tuning, path: Path) -> Tuning:
    """`base`, with the file's choices for the loads that it has."""
    content = _Content.model_validate(read(path))
    attention = _tiles(content.attention)
    on_hopper = {each.load for each in content.attention if each.hopper}
    return replace(
        base,
        dependent_launch=base.dependent_launch if content.dependent_launch is None else content.dependent_launch,
        tiles=base.tiles | {each.product: each.tile for each in content.products},
        attention=base.attention | attention,
        hopper_attention=base.hopper_attention.difference(attention).union(on_hopper),
        experts=base.experts | _tiles(content.experts),
        delta_prefill=base.delta_prefill | _tiles(content.delta_prefill),
        delta_round=base.delta_round | _tiles(content.delta_round),
        quantized=base.quantized | _tiles(content.quantized),
        files=(*base.files, str(path)),
    )


def _tiles(entries: Iterable[_Entry[KeyT, TileT]]) -> dict[KeyT, TileT]:
    return {each.load: each.tile for each in entries}

"""`fusegraph plan` against the driver's figure for a worker, at published shapes. It needs an 80 GB card."""

import gc
from dataclasses import replace

import pytest
import torch

from fusegraph.cli.bench.shapes import settings_for
from fusegraph.core.limits import MIB
from fusegraph.engine.download.fetch import fetch_configs
from fusegraph.engine.memory.estimate import estimate, unused
from fusegraph.runner.device import usage
from tests.server.serving import Server, eventually

pytestmark = pytest.mark.gpu

SPECULATION = {
    "qwen3-8b": ["mtp.draft.uri=qwen3-8b-eagle3"],
    "qwen3-30b-a3b": ["mtp.draft.uri=qwen3-30b-a3b-eagle3"],
    "qwen3.5-27b": ["mtp.method=Native"],
    **{shape: ["mtp.method=Ngram"] for shape in ("gemma-4-26b-a4b", "gpt-oss-20b", "deepseek-v2-lite")},
}
WIDE = ["beam.maxWidth=1024", "beam.maxSteps=3"]


def settings_of(shape, speculates, wide, folder):
    return settings_for(shape, SPECULATION[shape] * speculates + WIDE * wide, folder)


@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "speculating"])
@pytest.mark.parametrize("shape", SPECULATION)
def test_the_estimate_is_within_5_percent_beside_the_kv_pool(tmp_path, record_property, shape, speculates, wide):
    settings = settings_of(shape, speculates, wide, tmp_path)
    (spec := tmp_path / "spec.json").write_text(settings.model_dump_json(by_alias=True, exclude_unset=True))
    gc.collect()
    torch.cuda.empty_cache()
    others = usage(torch.device("cuda"))  # this process has a context of its own on the card
    card = unused(settings, others.total, on_gpu=True)
    plan = estimate(settings, fetch_configs(settings), "serve", replace(card, used=card.used + others.used), True)

    with Server(tmp_path, "-f", spec) as server:
        server.listening()
        eventually(lambda: server.process.poll() is not None or server.http.get("/ready").is_success, 600)
        assert server.ready().complete(ignore_eos=True).status_code == 200
        memory = server.status()["memory"]
        server.stop()
    measured = memory["usedMiB"] - memory["kvCacheMiB"] - others.used / MIB
    planned = (plan.total - plan.parts["kvCacheMiB"] - others.used) / MIB
    record_property("memory", memory | {"measuredBesideKvMiB": round(measured), "plannedBesideKvMiB": round(planned)})
    assert planned == pytest.approx(measured, rel=0.05)
    assert abs(memory["estimatedMiB"] - memory["usedMiB"]) <= 0.05 * measured

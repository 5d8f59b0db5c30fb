"""A worker's way from its start to `Serving`, as the resource tells it."""

import pytest

from tests.cluster.driver import ROOT, condition, eventually

pytestmark = [pytest.mark.cluster, pytest.mark.full, pytest.mark.timeout(1800)]

NAME = "staged"


def test_loading_and_capturing_are_reasons_until_they_end_and_then_the_graphs_show(cluster, small, create):
    code = {"sitecustomize.py": (ROOT / "tests/cluster/gated.py").read_text()}
    create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "gates"}, "data": code})
    pod = {
        "env": [{"name": "PYTHONPATH", "value": "/code"}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        "volumes": [{"name": "code", "configMap": {"name": "gates"}}],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
    }
    create(small(NAME, pod=pod))
    for stage in ("Loading", "Capturing"):
        resource = eventually(
            lambda: cluster.get("idep", NAME),
            lambda now, stage=stage: f"is {stage.lower()}" in condition(now).get("message", ""),
        )
        assert (condition(resource)["status"], condition(resource)["reason"]) == ("False", stage)
        eventually(lambda resource=resource, stage=stage: ("Normal", stage) in cluster.events(resource))
        cluster.kubectl("exec", f"deployment/{NAME}", "--", "touch", f"/tmp/{stage}")

    status = cluster.wait_for(NAME, "Serving")["status"]
    assert status["graphs"]["mode"] == "Fused"
    assert status["graphs"]["captured"] == cluster.worker_status(NAME)["graphs"]["captured"] > 0
    assert [restarts for _, restarts in cluster.lives(NAME)] == [0]

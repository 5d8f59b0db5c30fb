"""A real model in a real pod, from `helm install` to `kubectl delete`."""

import re

import pytest

from tests.cluster.driver import NO_KUBECONFIG, OPERATOR_NAMESPACE, ROOT, condition, eventually, manifest

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]


def test_the_demo_reaches_ready_and_is_answered_through_the_service(cluster):
    output = cluster.demo_output
    assert re.search(r"^NAME +MODEL +READY +PODS +REASON +MEMORY +MTP +AGE$", output, re.M)
    assert re.search(
        r"^smollm2 +HuggingFaceTB/SmolLM2-135M-Instruct +True +1/1 +Serving +\d\.\d/3\.0Gi +3 ", output, re.M
    )
    assert "Paris" in output.partition("Asking http://smollm2.default.svc:8000/v1")[2]


def test_the_users_kubeconfig_is_left_alone(cluster):
    assert list(cluster.users_kubeconfig.parent.iterdir()) == [cluster.users_kubeconfig]
    assert cluster.users_kubeconfig.read_text() == NO_KUBECONFIG


def test_the_status_holds_the_workers_own_figures(cluster, smollm2):
    cluster.ask(smollm2["status"]["url"], "Repeat this: one two three four, one two three four, one two three four.")

    def figures(status):
        return status.get("memory"), status.get("limits"), status.get("mtp", {}).get("acceptedPerRound")

    worker, _ = eventually(
        lambda: (figures(cluster.worker_status("smollm2")), figures(cluster.get("idep", "smollm2")["status"])),
        lambda pair: pair[0] == pair[1],
    )
    memory, limits, accepted = worker
    assert memory["totalMiB"] == 3072  # the container's limit
    assert memory["weightsMiB"] == pytest.approx(134.5e6 * 4 / 2**20, abs=2)
    assert memory["weightsMiB"] < memory["usedMiB"] < memory["totalMiB"]
    assert limits["maxContextTokens"] == 2048
    assert float(accepted) > 1


def test_operator_and_worker_pass_the_restricted_pod_security_level(cluster, smollm2):
    label = "pod-security.kubernetes.io/enforce=restricted"
    done = cluster.attempt("kubectl", "label", "--dry-run=server", "namespace", "default", OPERATOR_NAMESPACE, label)
    assert (done.returncode, done.stderr) == (0, "")  # each pod that would fail it gets a warning


def test_live_fields_reach_the_running_worker_and_then_the_status(cluster, smollm2):
    before, queued = cluster.lives("smollm2"), smollm2["spec"]["limits"]["maxQueued"] + 1
    assert smollm2["status"]["mtp"]["steps"] == 3
    cluster.patch("smollm2", mtp={"steps": 1}, limits={"maxQueued": queued})
    status = cluster.wait_for("smollm2", "Serving")["status"]
    for figures in (cluster.worker_status("smollm2"), status):
        assert (figures["mtp"]["steps"], figures["limits"]["maxQueued"]) == (1, queued)
    assert cluster.lives("smollm2") == before


@pytest.mark.full
def test_an_upgrade_of_the_operator_replaces_no_pod(cluster, smollm2):
    before = cluster.lives("smollm2")
    try:
        cluster.upgrade("images.workerCpu=localhost/fusegraph/worker:next", "watchNamespace=default")
        cluster.patch("smollm2", mtp={"steps": 2})  # shows that the new operator works, with a Role alone
        assert cluster.wait_for("smollm2", "Serving")["status"]["mtp"]["steps"] == 2
        assert cluster.lives("smollm2") == before
        assert "fusegraph" not in cluster.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name")
    finally:
        cluster.upgrade()


@pytest.mark.full
def test_share_pool_replaces_the_pod_and_then_shows_in_the_status(cluster, smollm2):
    before, shared = cluster.lives("smollm2"), not smollm2["spec"]["graphs"]["sharePool"]
    assert smollm2["status"]["graphs"]["sharedPool"] is not shared
    cluster.patch("smollm2", graphs={"sharePool": shared}, rollout={"check": False})
    first = eventually(lambda: condition(cluster.get("idep", "smollm2")))
    assert first["status"] == "False"  # Ready never speaks for the pod of the old spec
    resource = cluster.wait_for("smollm2", "Serving")
    worker = eventually(lambda: cluster.worker_status("smollm2"))
    assert worker["graphs"]["sharedPool"] is worker["decode_cuda_graph_shared_pool"] is shared
    assert resource["status"]["graphs"]["sharedPool"] is shared
    assert "Paris" in cluster.ask(resource["status"]["url"], "What is the capital of France?")
    eventually(lambda: cluster.lives("smollm2"), lambda now: len(now) == 1 and now != before)
    eventually(lambda: cluster.children("smollm2", "configmaps"), lambda settings: len(settings) == 1)


@pytest.mark.full
def test_a_model_and_its_draft_are_served_from_a_claim(cluster, create):
    models = ROOT / ".cache/models"
    source = {"uri": f"pvc://models/{next(models.glob('*/snapshots/*')).relative_to(models)}"}
    limits = {"maxContextTokens": 256, "maxBatchSize": 1}
    create(manifest("2.on-a-claim", model=source, mtp={"draft": source}, limits=limits, service={"port": 80}))
    status = cluster.wait_for("2.on-a-claim", "Serving")["status"]
    assert status["mtp"]["method"] == "DraftModel"
    assert status["memory"]["draftWeightsMiB"] == status["memory"]["weightsMiB"]
    assert "Paris" in cluster.ask(status["url"], "What is the capital of France?")


def test_deleting_the_resource_removes_its_children(cluster, smollm2):
    kinds = {child["kind"] for child in cluster.children("smollm2")}
    assert kinds == {"ConfigMap", "Service", "Deployment", "ReplicaSet", "Pod"}
    assert "finalizers" not in smollm2["metadata"]
    assert list(smollm2["metadata"]["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]
    cluster.kubectl("delete", "idep", "smollm2")
    eventually(lambda: cluster.children("smollm2"), lambda children: children == [])


@pytest.mark.full
def test_a_context_that_was_lowered_to_fit_shows_in_the_status_and_an_event(cluster, create):
    create(manifest("tight", memory={"kvCacheMiB": 128}))
    status = cluster.wait_for("tight", "Serving")["status"]
    context = status["limits"]["maxContextTokens"]
    assert {"field": "limits.maxContextTokens", "from": 8192, "to": context} in status["lowered"]
    words = f"limits.maxContextTokens from 8,192 to {context:,}"
    eventually(lambda: words in cluster.kubectl("events", "--for", "idep/tight"))

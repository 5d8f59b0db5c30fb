"""What the API server and Helm take and refuse, before the operator sees anything."""

import itertools
import json

import pytest
import yaml

from fusegraph.core.manifest import load_settings, make_settings
from fusegraph.errors import InvalidSettings
from tests.cluster.driver import ROOT, manifest
from tests.operator.resources import EVERY_FIELD, SCHEMA, fields_of, make, template, with_defaults
from tests.release.released import manifests as released_manifests

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

DRY_RUN = ("kubectl", "apply", "--dry-run=server", "-o", "json", "-f")
METHODS = fields_of(SCHEMA)["spec.mtp.method"]["enum"]
TYPED = """\
apiVersion: fusegraph.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: typed}
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
  gpu: {count: 1}
  mtp:
    method: Ngram
    steps: 2
"""


@pytest.mark.parametrize(
    "spec", [{"model": {"uri": "hf://gpt2"}}, {"model": {"uri": "pvc://a"}, "mtp": {"method": "Native"}}, EVERY_FIELD]
)
def test_defaults_are_filled_in_as_the_unit_tests_assume(cluster, spec):
    stored = json.loads(cluster.run(*DRY_RUN, "-", text=json.dumps(manifest("dry") | {"spec": spec})))
    assert stored["spec"] == with_defaults(spec)


def test_buckets_and_registries_are_taken_for_every_uri(cluster):
    """Only a dry run: a pod would call these stores."""
    uris = ["s3://bucket/a b/c", "gs://bucket/c", "az://container/c", "oci://example.com:5000/team/qwen3-8b:v1.0"]
    uris.append(f"oci://example.com/qwen@sha256:{'0' * 64}")
    bodies = [
        manifest(
            f"store-{number}",
            model={"uri": uri},
            mtp={"draft": {"uri": uri}},
            beam={"catalog": {"uri": uri}},
            adapters={"models": [{"name": "a", "uri": uri}]},
        )
        for number, uri in enumerate(uris)
    ]
    taken = cluster.kubectl("create", "--dry-run=server", "-o=name", "-f-", text=yaml.safe_dump_all(bodies))
    assert len(taken.splitlines()) == len(bodies)


def test_the_manifests_of_the_release_pass_the_rules(cluster):
    bodies = [
        body | {"metadata": {"name": f"released-{number}"}}
        for number, (_, body) in enumerate(released_manifests().values())
    ]
    taken = cluster.kubectl("create", "--dry-run=server", "-o=name", "-f-", text=yaml.safe_dump_all(bodies))
    assert len(taken.splitlines()) == len(bodies)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"model": {}}, "spec.model.uri: Required value"),
        ({"model": {"uri": "Qwen/Qwen3-8B"}}, "must be hf://org/name or pvc://claim/path"),
        ({"model": {"uri": "hf://Qwen/Qwen3-8B@main"}}, "a revision goes in the field revision"),
        ({"model": {"uri": "pvc://Models/x"}}, "must be hf://org/name or pvc://claim/path"),
        ({"model": {"uri": "pvc://models/../x"}}, "must stay inside the claim"),
        ({"mtp": {"draft": {"uri": "ftp://host/x"}}}, "spec.mtp.draft.uri"),
        ({"model": {"uri": "oci://Qwen3"}}, "must be oci://registry/repository:tag"),
        ({"mtp": {"steps": 5}}, "raise maxSteps or lower steps"),
        ({"mtp": {"steps": "3"}}, "must be of type integer"),
        ({"mtp": {"method": "ngram"}}, f"supported values: {', '.join(map(json.dumps, METHODS))}"),
        ({"mtp": {"method": "DraftModel"}}, "needs draft.uri"),
        ({"mtp": {"method": "Eagle"}}, "needs draft.uri"),
        ({"mtp": {"method": "Ngram", "draft": {"uri": "hf://a/b"}}}, "Ngram uses no draft"),
        ({"mtp": {"method": "Native", "draft": {"uri": "hf://a/b"}}}, "Native uses no draft"),
        ({"sessions": {"idleSeconds": 0}}, "spec.sessions.idleSeconds"),
        ({"graphs": {"sharedPool": True}}, 'unknown field "spec.graphs.sharedPool"'),
        ({"graphs": {"maxEntries": -1}}, "spec.graphs.maxEntries"),
        ({"beam": {"maxWidth": 4097}}, "less than or equal to 4096"),
        ({"beam": {"catalog": {"uri": "/data/catalog.jsonl"}}}, "must name a file on a claim"),
        ({"beam": {"catalog": {"uri": "pvc://items/"}}}, "must name a file on a claim"),
        ({"beam": {"catalog": {"uri": "pvc://items/../catalog.jsonl"}}}, "must stay inside the claim"),
        ({"gpu": {"count": 9}}, "spec.gpu.count"),
        ({"gpu": {"resourceName": "memory"}}, "such as nvidia.com/gpu"),
        ({"replicas": 3, "disaggregation": {"ffn": {"attentionPerFfn": 2}}}, "must be a multiple of"),
        ({"rollout": {"maxUnavailable": 0}}, "cannot both be 0"),
        ({"pod": {"volumes": [{"name": "fusegraph-tmp", "emptyDir": {}}]}}, "are the operator's"),
        ({"service": {"corsOrigins": ["https://example.com/chat"]}}, "an origin with no path"),
        ({"adapters": {"models": [{"name": "a", "uri": "hf://a/b"}] * 2}}, "Duplicate value"),
        ({"adapters": {"models": [{"name": "a\xa0", "uri": "hf://a/b"}]}}, "spec.adapters.models[0].name"),
        ({"adapters": {"models": [{"name": "a", "uri": "/adapters/a"}]}}, "spec.adapters.models[0].uri"),
        ({"adapters": {"models": [{"name": "a", "uri": "oci://me:secret@example.com/a"}]}}, "models[0].uri"),
        ({"adapters": {"models": [{"name": "a", "uri": "az://container/a?sig=secret"}]}}, "models[0].uri"),
        ({"model": {"uri": "az://container/a?sig=secret"}}, "cannot have a query"),
        ({"beam": {"catalog": {"uri": "az://container/a?sig=secret"}}}, "cannot have a query"),
        ({"pod": {"shmSize": "1 GB"}}, "spec.pod.shmSize"),
    ],
)
def test_a_bad_spec_is_refused_at_apply(cluster, spec, words):
    done = cluster.attempt(*DRY_RUN, "-", text=json.dumps(manifest("dry", **spec)))
    assert done.returncode != 0
    assert words in done.stderr


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (TYPED.replace("\n", "\r\n"), None),
        (f"\ufeff{TYPED}", None),
        (f"---\napiVersion: v1\nkind: Secret\nmetadata: {{name: hub}}\n---\n# nothing\n---\n{TYPED}---\n", None),
        (TYPED.replace("steps: 2", "steps: 2.0\n    maxSteps: null"), None),
        (TYPED.replace("steps: 2", 'steps: "2"'), ("mtp.steps", "integer")),
        (TYPED.replace("Ngram", "eagle"), ("mtp.method", "Eagle")),
        (TYPED.replace("steps", "step"), ("mtp.step",)),
    ],
    ids=["crlf", "bom", "documents", "float-and-null", "quoted", "lower-case", "misspelt"],
)
def test_kubectl_and_the_worker_read_a_typed_manifest_alike(cluster, tmp_path, typed, words):
    (file := tmp_path / "typed.yaml").write_bytes(typed.encode())
    done = cluster.attempt(*DRY_RUN, file)
    if words is None:
        assert done.returncode == 0, done.stderr
        stored = json.loads(done.stdout)
        assert load_settings(file) == make_settings(stored.get("items", [stored])[-1]["spec"], name="typed")
        return
    with pytest.raises(InvalidSettings) as caught:
        load_settings(file)
    assert done.returncode != 0
    assert [word for word in words if word not in done.stderr or word not in str(caught.value)] == []


def test_the_crd_and_the_worker_agree_on_which_ranks_and_roles_go_together(cluster):
    def counted(count):
        return {} if count is None else {"gpu": {"count": count}}

    def by_the_worker(spec):
        try:
            return bool(make_settings(spec))
        except InvalidSettings:
            return False

    roles = [{}, *({role: counted(count)} for role in ("prefill", "ffn") for count in (None, 0, 1, 2))]
    bodies = [
        manifest(f"case-{number}", **counted(count), **ranks, disaggregation=role)
        for number, (count, ranks, role) in enumerate(
            itertools.product((0, 1, 2), ({}, {"tensorParallel": 1}, {"tensorParallel": 2}), roles)
        )
    ]
    done = cluster.attempt("kubectl", "create", "--dry-run=server", "-o=name", "-f-", text=yaml.safe_dump_all(bodies))
    taken = [line.rpartition("/")[2] for line in done.stdout.splitlines()]
    assert taken == [body["metadata"]["name"] for body in bodies if by_the_worker(body["spec"])]
    for words in ("must equal gpu.count", "cannot be combined", "must be 0 or the tensor-parallel size"):
        assert words in done.stderr


def test_the_chart_makes_monitoring_objects_only_when_asked(cluster):
    def rendered(*settings):
        text = cluster.run("helm", "template", "charts/fusegraph", *(f"--set={each}" for each in settings))
        return [item for item in yaml.safe_load_all(text) if item]

    plain = rendered()
    settings = [f"monitoring.{each}" for each in ("podMonitors=true", "alerts=true", "dashboard=true", "labels.a=b")]
    added = {item["metadata"]["name"].rpartition("-")[2]: item for item in rendered(*settings) if item not in plain}
    assert {item["metadata"]["labels"]["a"] for item in added.values()} == {"b"}
    files = ROOT / "charts/fusegraph/files"
    assert added["alerts"]["spec"] == yaml.safe_load((files / "alerts.yaml").read_text())
    assert added["dashboard"]["data"]["fusegraph.json"] == (files / "dashboard.json").read_text()
    operator = next(item for item in plain if item["kind"] == "Deployment")["spec"]["template"]
    for monitor, pod in ((added["operator"], operator), (added["workers"], template(make()))):
        assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


def test_the_charts_values_reach_the_operators_pod(cluster):
    placement = {
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": EVERY_FIELD["pod"]["affinity"],
        "priorityClassName": "high",
    }
    images = {"registry": "example.com/fg/", "workerCuda": "mine@sha256:00", "pullSecrets": [{"name": "pull"}]}
    values = placement | {"images": images, "podLabels": {"a": "1"}, "podAnnotations": {"b": "2"}}
    rendered = cluster.run("helm", "template", "other", "charts/fusegraph", "-f", "-", text=json.dumps(values))
    cluster.run(*DRY_RUN, "-", text=rendered)
    pod = next(item for item in yaml.safe_load_all(rendered) if item["kind"] == "Deployment")["spec"]["template"]
    assert pod["spec"].items() >= (placement | {"imagePullSecrets": [{"name": "pull"}]}).items()
    assert (pod["metadata"]["labels"]["a"], pod["metadata"]["annotations"]) == ("1", {"b": "2"})
    operator = pod["spec"]["containers"][0]
    version = operator["image"].removeprefix("example.com/fg/operator:")
    assert {"--cuda-image=mine@sha256:00", f"--cpu-image=example.com/fg/worker:{version}-cpu"} < set(operator["args"])


def test_a_mistyped_chart_value_is_refused(cluster):
    done = cluster.attempt("helm", "template", "charts/fusegraph", "--set", "watchNamespaces=a")
    assert done.returncode != 0
    assert "watchNamespaces" in done.stderr

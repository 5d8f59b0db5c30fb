import json

import pytest
import yaml

from fusegraph.core.manifest import load_settings, make_settings
from fusegraph.core.settings import Settings
from fusegraph.errors import InvalidSettings

CLEAN = """\
apiVersion: fusegraph.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: qwen
spec:
  replicas: 2
  model:
    uri: hf://Qwen/Qwen3-8B
    revision: 2025-04-28
    tokenSecretRef: {name: hub, key: token}
    cache: {claimName: models}
  gpu: {count: 1, resourceName: nvidia.com/gpu}
  limits:
    maxQueued: 8
  graphs:
    sharePool: false
  mtp: {}
  rollout: {maxSurge: 0}
  service: {port: 80}
  pod: {env: [{name: A, value: b}]}
"""
EXPECTED = Settings.model_validate(
    {
        "model": {"uri": "hf://Qwen/Qwen3-8B", "revision": "2025-04-28", "servedName": "qwen"},
        "gpu": {"count": 1},
        "limits": {"maxQueued": 8},
        "graphs": {"sharePool": False},
        "mtp": {},
    }
)
RESOURCE = yaml.safe_load(CLEAN.replace("2025-04-28", '"2025-04-28"'))
FROM_CLUSTER = RESOURCE | {"metadata": {"name": "qwen", "uid": "1", "generation": 3}, "status": {"replicas": 2}}
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hub}\n"
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-no-bom": CLEAN.encode("utf-16-be"),
    "legacy-comment": f"# modèle\n{CLEAN}".encode("cp1252"),
    "trailing-blanks": CLEAN.replace("\n", " \t\n").encode(),
    "comments": CLEAN.replace("\n", "  # why\n").encode(),
    "documents": f"---\n{SECRET}---\n# nothing\n---\n{CLEAN}---\n".encode(),
    "joined-files-with-boms": f"\ufeff{SECRET}---\n\ufeff{CLEAN}".encode(),
    "kubectl-get": yaml.safe_dump(FROM_CLUSTER).encode(),
    "kubectl-get-list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [FROM_CLUSTER]}).encode(),
    "json": json.dumps(RESOURCE, indent="\t").encode(),
    "nulls": (CLEAN.replace("maxQueued: 8", "maxQueued: 8\n    maxBatchSize: null") + "  memory:\n").encode(),
    "whole-float": CLEAN.replace("maxQueued: 8", "maxQueued: 8.0").encode(),
    "merge-key": CLEAN.replace("maxQueued: 8", "<<: {maxQueued: 1}\n    maxQueued: 8").encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        file = tmp_path / "model.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(file, overrides)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_was_saved(load, form):
    assert load(SAVED[form]) == EXPECTED


def test_a_file_may_hold_only_the_spec(load):
    settings = load("model: {uri: org/name}\nmtp:\n")
    assert (settings.model.served_name, settings.mtp) == ("org/name", None)


def test_overrides_go_on_top_of_the_file(load):
    settings = load(CLEAN, "mtp.steps=1", "spec.graphs.sharePool=true", "limits.maxQueued=null", "mtp.steps=2")
    assert (settings.mtp.steps, settings.graphs.share_pool, settings.limits.max_queued) == (2, True, 1024)
    assert load(CLEAN, "mtp=null").mtp is None
    assert load(CLEAN, "mtp={draft: {uri: small}}").mtp.draft.uri == "small"


@pytest.mark.parametrize("text", ["1234567", "1.0", "no", "a=b", "[x]: #y"])
def test_an_override_of_a_text_field_stays_as_typed(text):
    settings = make_settings({"model": {"uri": "m"}}, [f"model.revision={text}", f"model.servedName={text}"])
    assert (settings.model.revision, settings.model.served_name) == (text, text)


URI_FIELDS = {
    "model.uri": lambda uri: {"model": {"uri": uri}},
    "mtp.draft.uri": lambda uri: {"mtp": {"draft": {"uri": uri}}},
    "beam.catalog.uri": lambda uri: {"beam": {"catalog": {"uri": uri}}},
    "adapters.models.0.uri": lambda uri: {"adapters": {"models": [{"name": "a", "uri": uri}]}},
}


@pytest.mark.parametrize("field", URI_FIELDS)
@pytest.mark.parametrize(
    "uri",
    [
        "oci://me:hunter2@example.com:5000/team/a:v1",
        "s3://AKIA:hunter2/x+y@bucket/a",
        "https://hunter2@huggingface.co/org/a",
        "az://container/a?sv=2026&sig=hunter2",
        " https://bucket.example.com/a?X-Amz-Signature=hunter2",
    ],
)
def test_a_uri_with_credentials_is_refused_and_not_repeated(field, uri):
    with pytest.raises(InvalidSettings, match=f"{field}: it has a login or a query") as caught:
        make_settings({"model": {"uri": "m"}} | URI_FIELDS[field](uri))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "uri", ["oci://example.com:5000/a:v1@sha256:00", "s3://bucket/me@work/a:b", "pvc://claim/a?b=c", "/me@work/a?b=c"]
)
def test_other_uris_may_have_those_signs(uri):
    assert make_settings({"model": {"uri": uri}}).model.uri == uri


def test_the_callers_spec_is_left_alone():
    spec = {"model": {"uri": "m"}}
    make_settings(spec, ["model.dtype=float32"])
    assert spec == {"model": {"uri": "m"}}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("mtp.step=1", "Unknown setting 'mtp.step'. The nearest known one is mtp.steps."),
        ("limits.max_batch_size=1", "nearest known one is limits.maxBatchSize."),
        ("memory.kvCacheMb=1", "nearest known one is memory.kvCacheMiB."),
        ("maxBatchSize=1", "nearest known one is limits.maxBatchSize."),
        ("graph.mode=Eager", "nearest known one is graphs."),
        ("replica=1", "nearest known one is replicas."),
        ("mtp.draft.url=x", "nearest known one is mtp.draft.uri."),
        ("mtp.steps=three", "mtp.steps is 'three', but must be an integer."),
        ("mtp.steps=true", "mtp.steps is True, but must be an integer."),
        ("mtp.steps=2.5", "mtp.steps is 2.5, but must be an integer."),
        ("mtp.steps=", "mtp.steps is '', but must be an integer."),
        ("mtp.steps=17", "mtp.steps is 17, but must be less than or equal to 16."),
        ("mtp.steps=5", "mtp: steps is 5, above maxSteps (4)."),
        ("mtp=3", "mtp is 3, but must be a mapping"),
        ("graphs.mode=fused", "graphs.mode is 'fused', but must be 'Fused', 'Separate' or 'Eager'."),
        ("graphs.sharePool=1", "graphs.sharePool is 1, but must be true or false."),
        ("model.uri=null", "model.uri is required."),
        ("model.uri.x=1", "model.uri is not a mapping."),
        ("mtp.steps", "--set takes a path and a value"),
        ("mtp={", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(InvalidSettings) as caught:
        make_settings({"model": {"uri": "m"}}, [override])
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "There is no InferenceDeployment in the file."),
        (SECRET, "only Secret."),
        (f"{CLEAN}---\n{CLEAN.replace('name: qwen', 'name: other')}", "2 InferenceDeployments (qwen, other)"),
        (CLEAN + "  limits: {}\n", "'limits' is on line 13 and again on line 21"),
        ('{"model": {"uri": "a", "uri": "b"}}', "'uri' appears twice"),
        (CLEAN.replace("  mtp: {}\n", "") + "mtp: {}\n", "mtp is at the top level. Indent it under spec."),
        (CLEAN.replace("spec:", "specs:"), "The nearest known one is spec."),
        (CLEAN.replace("  mtp: {}", "  mpt:"), "The nearest known one is mtp."),
        (CLEAN.replace("v1alpha1", "v2"), "apiVersion is 'fusegraph.dev/v2'"),
        (CLEAN.replace("    maxQueued", "\tmaxQueued"), "line 14, column 1"),
        (CLEAN.replace("kind: ", "kind:\xa0"), "Line 2 has a no-break space"),
        (CLEAN.replace("2025-04-28", "1234567"), "model.revision is 1234567, but must be a string; put it in quotes."),
        (CLEAN.replace("maxQueued: 8", 'maxQueued: "8"'), "limits.maxQueued is '8', but must be an integer."),
        (CLEAN.replace("hf://Qwen", "/modèles").encode("cp1252"), "Save the file as UTF-8."),
        ("model: !!python/object/apply:os.getcwd []", "Not valid YAML"),
        (b"\x89PNG\r\n\x1a\n\x00\x01", "Not valid YAML"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_bad_file_is_named_with_its_fault(load, content, words):
    with pytest.raises(InvalidSettings, match=r"model\.yaml: ") as caught:
        load(content)
    assert words in str(caught.value)

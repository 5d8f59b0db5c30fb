"""Fetching, against a small hub on loopback."""

import json
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from fusegraph.cli.bench.shapes import SHAPES
from fusegraph.core.manifest import make_settings
from fusegraph.core.settings import Source
from fusegraph.engine.download import fetch as fetching
from fusegraph.engine.download import repository, snapshot
from fusegraph.errors import ModelUnavailable, UnsupportedModel
from tests.server.serving import eventually, write_shape
from tests.support.hub import Hub

INDEX = "model.safetensors.index.json"
SMALL = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}


def download_threads():
    return {thread for thread in threading.enumerate() if thread.name == snapshot.THREAD_NAME}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = dict.fromkeys(
        [*sorted(SMALL), "vocab.json", "pytorch_model.bin", "modeling.py", "extra.safetensors"], b"{}"
    )
    files["config.json"] = (write_shape(tmp_path / "shape") / "config.json").read_bytes()
    files[INDEX] = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode()
    with Hub(files | {"a.safetensors": b"a" * 3000, "b.safetensors": b"b" * 4000}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        earlier = download_threads()
        yield server
        server.answering.set()
        # A thread that was left behind would meet a closed port, and the client then cuts a later test's connections.
        eventually(lambda: download_threads() <= earlier)
        server.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


def fetch(uri="hf://org/model", *overrides, progress=None):
    return fetching.fetch_model(make_settings({"model": {"uri": str(uri)}}, overrides), progress)


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    reports = []
    folder = fetch(progress=lambda *report: reports.append(report)).target
    assert names(folder) == SMALL | {INDEX, "a.safetensors", "b.safetensors"}
    assert reports[-1] == ("Downloading", 7000, 7000)
    assert fetch("org/model").target == folder
    assert sorted(hub.sent) == sorted(names(folder))


def test_random_weights_download_none(hub):
    assert names(fetch("org/model", "model.weights=Random").target) == SMALL


def test_a_draft_needs_no_tokenizer(hub, tmp_path):
    files = fetch(tmp_path / "shape", "mtp.draft.uri=hf://org/model", "mtp.draft.revision=v1")
    assert files.target == tmp_path / "shape"
    assert names(files.draft) == {"config.json", "generation_config.json", INDEX, "a.safetensors", "b.safetensors"}


@pytest.mark.parametrize(
    ("published", "taken"),
    [(["model.safetensors", "pytorch_model.bin"], "model.safetensors"), (["pytorch_model.bin"], "pytorch_model.bin")],
)
def test_an_eagle_head_is_fetched_in_either_format_and_then_works_offline(hub, tmp_path, published, taken):
    hub.files = dict.fromkeys([*published, "training_state.pt", "eagle3.py"], b"x")
    hub.files["config.json"] = json.dumps(SHAPES["qwen3-8b-eagle3"]).encode()
    folder = fetch(tmp_path / "shape", "mtp.draft.uri=hf://org/model").draft
    assert names(folder) == {"config.json", taken}
    disconnect(hub)
    assert fetch(tmp_path / "shape", "mtp.draft.uri=hf://org/model").draft == folder


def test_a_dflash_head_is_fetched_with_its_mask_embedding(hub, tmp_path):
    hub.files = dict.fromkeys(["model.safetensors", "mask_embedding.pt", "optimizer_state_dict.pt"], b"x")
    hub.files["config.json"] = json.dumps(SHAPES["qwen3-8b-dflash"]).encode()
    folder = fetch(tmp_path / "shape", "mtp.draft.uri=hf://org/model").draft
    assert names(folder) == {"config.json", "model.safetensors", "mask_embedding.pt"}


def test_a_draft_that_cannot_run_is_refused_before_its_weights(hub, tmp_path):
    hub.files["config.json"] = json.dumps({"architectures": ["BertModel"], "model_type": "bert"}).encode()
    with pytest.raises(UnsupportedModel, match="models--org--model"):
        fetch(tmp_path / "shape", "mtp.draft.uri=hf://org/model")
    assert "a.safetensors" not in hub.sent


def test_a_moved_branch_is_followed_and_then_works_offline(hub):
    first = fetch().target
    hub.files["a.safetensors"] = b"new"
    second = fetch().target
    assert second != first
    assert (second / "a.safetensors").read_bytes() == b"new"
    disconnect(hub)
    assert fetch().target == second


def test_a_hub_that_hangs_does_not_keep_a_cached_model_from_starting(hub, monkeypatch):
    folder = fetch().target
    monkeypatch.setattr(repository, "_PATIENCE_WITH_COPY_SECONDS", 0.05)
    hub.answering.clear()
    assert fetch().target == folder
    assert fetch("org/model", f"model.revision={hub.commit}").target == folder


def test_a_partial_copy_is_completed_or_refused(hub):
    shard = fetch().target / "b.safetensors"
    shard.unlink()
    assert (fetch().target / "b.safetensors").is_file()
    shard.unlink()
    disconnect(hub)
    with pytest.raises(ModelUnavailable, match=r"Cannot download org/model .* no whole copy of revision main"):
        fetch()


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.token = "hf_example"
    with pytest.raises(ModelUnavailable, match=r"gated.*HF_TOKEN"):
        fetch()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert "a.safetensors" in names(fetch().target)


def test_a_token_without_the_right_to_gated_models_is_named(hub, monkeypatch):
    hub.token, hub.narrow_token = "hf_example", "hf_narrow"
    monkeypatch.setenv("HF_TOKEN", hub.narrow_token)
    with pytest.raises(ModelUnavailable, match=r"fine-grained token.*HF_TOKEN .* the right to read gated repositories"):
        fetch()


@pytest.mark.parametrize("shards_remain", [False, True])
def test_a_stale_index_beside_whole_weights_is_ignored_also_offline(hub, shards_remain):
    hub.files["model.safetensors"] = b"whole"
    if not shards_remain:
        del hub.files["a.safetensors"], hub.files["b.safetensors"]
    folder = fetch().target
    assert names(folder) == SMALL | {"model.safetensors"}
    (folder / INDEX).write_bytes(hub.files[INDEX])  # as another program's download leaves it
    disconnect(hub)
    assert fetch().target == folder


def test_every_file_that_the_tokenizer_reads_is_downloaded(hub):
    del hub.files["tokenizer.json"]
    more = ["tokenizer.model", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"]
    more += ["tiktoken.model", "additional_chat_templates/tool_use.jinja"]
    hub.files |= dict.fromkeys(more, b"{}")
    folder = fetch().target
    assert all((folder / name).is_file() for name in [*more, "vocab.json", *SMALL - {"tokenizer.json"}])


def test_a_shards_name_is_no_pattern(hub):
    hub.files["[a]*.safetensors"] = b"odd"
    hub.files[INDEX] = json.dumps({"weight_map": {"x": "[a]*.safetensors"}}).encode()
    assert names(fetch().target) == SMALL | {INDEX, "[a]*.safetensors"}


def test_quantization_declared_beside_the_config_is_refused_before_the_weights(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    with pytest.raises(UnsupportedModel, match=r"hf_quant_config.json asks for a quantization .* 'W4A8_AWQ'"):
        fetch()
    assert "a.safetensors" not in hub.sent


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"architectures": ["MambaForCausalLM"], "model_type": "mamba"}'
    with pytest.raises(UnsupportedModel):
        fetch()
    assert "a.safetensors" not in hub.sent


def test_pickled_weights_are_not_taken(hub):
    del hub.files[INDEX]
    with pytest.raises(ModelUnavailable, match="Only safetensors"):
        fetch()


def test_an_adapter_is_its_two_files_and_then_works_offline(hub):
    hub.files = ADAPTER | dict.fromkeys(["adapter_model.bin", "tokenizer.json", "training_args.bin"], b"x")
    folder = fetching.fetch_adapter(Source(uri="hf://org/model"))
    assert names(folder) == set(ADAPTER)
    disconnect(hub)
    assert fetching.fetch_adapter(Source(uri="org/model")) == folder
    code = "from fusegraph.engine.download.fetch import *; import sys; fetch_adapter(Source(uri=sys.argv[1])); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules", folder], check=True)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["config.json", "model.safetensors"], "has no adapter_config.json, so it is not an adapter"),
        (["adapter_config.json", "adapter_model.bin"], "has no adapter_model.safetensors. Its adapter_model.bin is a"),
        (["adapter_config.json"], "has no adapter_model.safetensors. Only safetensors"),
    ],
)
def test_what_is_no_adapter_is_explained_on_the_hub_and_in_a_folder(hub, tmp_path, files, words):
    hub.files = dict.fromkeys(files, b"{}")
    for name in files:
        (tmp_path / name).touch()
    for uri in ("hf://org/model", str(tmp_path)):
        with pytest.raises(ModelUnavailable, match=words):
            fetching.fetch_adapter(Source(uri=uri))


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ModelUnavailable, match=r"in the cache .*HF_HUB_CACHE"):
        fetch()


def test_a_claim_is_a_folder_and_a_folder_wins_over_the_hub(hub, tmp_path, monkeypatch):
    folder = write_shape(tmp_path / "org" / "model")
    monkeypatch.setattr("fusegraph.core.claims.CLAIMS", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert fetch("pvc://org/model/").target == fetch("org/model").target == folder
    assert hub.sent == []


@pytest.mark.parametrize(
    ("uri", "overrides", "words"),
    [
        ("org/absent", [], "The hub has no model org/absent, and there is no such folder"),
        ("hf://org/model", ["model.revision=v9"], "org/model has no revision 'v9'"),
        ("hf://org/model@v1", [], "A revision goes in model.revision"),
        ("ftp://host/model", [], "Give hf://org/name"),
        ("pvc://claim/../other", [], "inside the claim"),
        ("pvc:///model", [], "pvc://claim/path"),
        ("./absent", [], "does not exist"),
        ("shape/config.json", [], "is a file"),
        (".", [], "has no config.json"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, tmp_path, monkeypatch, uri, overrides, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelUnavailable) as caught:
        fetch(uri, *overrides)
    assert words in str(caught.value)

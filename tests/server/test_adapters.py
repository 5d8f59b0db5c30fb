"""LoRA adapters on a running server, which follows its manifest. PEFT's merged models are the oracles."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.server.agents.checked import post
from tests.server.serving import Server, eventually
from tests.support.adapters import ON_ATTENTION, write_adapter
from tests.support.features import with_tokenizer
from tests.support.oracle import oracle_logits
from tests.text.templates import HERMES

pytestmark = pytest.mark.full

PROMPT, LENGTH = list(range(10, 50)), 24
HELLO = [{"role": "user", "content": "Hello"}]
SPLITS = {
    "single": {},
    "prefill-decode": {"disaggregation": {"prefill": {}}},
    "attention-ffn": {"disaggregation": {"ffn": {}}},
    "tensor-parallel": {"tensorParallel": 2},
}


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """The folder of the model and its adapters, and the greedy answer of each."""
    folder = tmp_path_factory.mktemp("adapters")
    model = with_tokenizer(tiny(), folder / "model")
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": HERMES}))
    merged = {
        name: write_adapter(model, folder / name, seed, **ON_ATTENTION).merged for seed, name in enumerate(["v1", "v2"])
    }
    write_adapter(model, folder / "too-wide", merge=False, r=32, **ON_ATTENTION)
    answers = {name: greedy(each) for name, each in (merged | {"model": model}).items()}
    assert len({tuple(each[:8]) for each in answers.values()}) == 3
    return folder, answers


def greedy(folder):
    tokens = []
    while len(tokens) < LENGTH:
        tokens.append(int(torch.argmax(oracle_logits(folder, PROMPT, [*tokens, 0])[-1])))
    return tokens


@pytest.fixture(scope="module", params=SPLITS)
def server(request, files, tmp_path_factory):
    folder, out = files[0], tmp_path_factory.mktemp("served")

    def write_spec(**uris):
        models = [{"name": name, "uri": str(folder / uri)} for name, uri in uris.items()]
        spec = {
            "model": {"uri": str(folder / "model"), "servedName": "tiny"},
            "gpu": {"count": 0},
            "memory": {"kvCacheMiB": 8},
            "adapters": {"maxRank": 8, "maxLoaded": 2, "models": models},
        } | SPLITS[request.param]
        (out / "next.json").write_text(json.dumps(spec))
        os.replace(out / "next.json", out / "spec.json")

    write_spec(sql="v1", wide="too-wide", absent="absent", tiny="v2")
    with Server(out, "-f", out / "spec.json", env={"UCX_TLS": "tcp"}) as server:
        server.write_spec, server.at_start = write_spec, server.ready().status()
        yield server
        assert "Traceback" not in server.log
        assert request.param != "prefill-decode" or server.status()["handoff"]["received"] > 0


def states(status):
    """Of the roles together, since prefill workers load the adapters too."""
    roles = (status, *(role for name, role in status.get("roles", {}).items() if name != "ffn"))
    return {(each["name"], os.path.basename(each["uri"]), each["state"]) for role in roles for each in role["adapters"]}


def serve(server, state="Ready", **uris):
    server.write_spec(**uris)
    eventually(lambda: states(server.status()) == {(name, uri, state) for name, uri in uris.items()})


def answer(server, model):
    """By way of the text, in which a token can be part of a character."""
    reply = server.complete(model=model, prompt=PROMPT, max_tokens=LENGTH, temperature=0, ignore_eos=True, logprobs=0)
    assert (reply.status_code, reply.json().get("model")) == (200, model), reply.text
    return reply.json()["choices"][0]["logprobs"]["tokens"]


@pytest.fixture(scope="module")
def expected(server, files):
    def spelled(tokens):
        reply = server.complete(prompt=PROMPT + tokens, max_tokens=0, echo=True, logprobs=0)
        return reply.json()["choices"][0]["logprobs"]["tokens"][-LENGTH:]

    return {name: spelled(tokens) for name, tokens in files[1].items()}


def test_a_worker_is_ready_with_its_adapters_and_a_bad_one_harms_no_other(server, expected):
    failed = {("wide", "too-wide", "Failed"), ("absent", "absent", "Failed"), ("tiny", "v2", "Failed")}
    assert states(server.at_start) == {("sql", "v1", "Ready"), *failed}
    assert (answer(server, "sql"), answer(server, "tiny")) == (expected["v1"], expected["model"])
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("tiny", None), ("sql", "tiny")]
    refused = server.complete(model="wide")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "adapter_failed")
    assert "maxRank" in refused.json()["error"]["message"]
    assert server.complete(model="unlisted").status_code == 404


def test_every_route_takes_an_adapter_as_its_model(server, files):
    serve(server, sql="v1")
    body, texts = {"temperature": 0, "logit_bias": dict.fromkeys(map(str, range(67, 93)), 30)}, {}
    for model in "sql", "tiny":
        own = body | {"model": model}
        chat = server.http.post("/v1/chat/completions", json=own | {"messages": HELLO, "max_tokens": 12}).json()
        response = post(server, "/v1/responses", own | {"input": HELLO, "max_output_tokens": 12}, stream=True)
        message = post(server, "/v1/messages", own | {"messages": HELLO, "max_tokens": 12}, stream=True)
        texts[model] = chat["choices"][0]["message"]["content"]
        assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == texts[model]
        assert {each["model"] for each in (chat, response, message)} == {model}
    assert texts["sql"] != texts["tiny"]
    searched = server.generate(PROMPT, model="sql", sampling_params={"n": 1, "max_new_tokens": 1})
    assert searched.json()["output_ids"] == files[1]["v1"][:1] != files[1]["model"][:1]
    assert server.logged(searched.headers["X-Request-Id"])["adapter"] == "sql"
    assert server.http.post("/tokenize", json={"model": "sql", "prompt": "a"}).status_code == 200

    def is_reported():
        """A busy engine's status may be a second old, which is longer than one answer lasts."""
        with server.stream(400, model="sql"):
            return server.metric("vllm:lora_requests_info", max_lora="2", running_lora_adapters="sql")

    eventually(is_reported)


def test_an_adapter_that_is_replaced_under_load_never_gives_a_mixed_answer(server, expected):
    serve(server, sql="v1")
    done, answers = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            answers.append(answer(server, "sql"))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for version in "v2", "v1", "v2":
                eventually(lambda: answers)
                serve(server, sql=version)
                assert answer(server, "sql") == expected[version]
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * 4
    assert {tuple(each) for each in answers} == {tuple(expected["v1"]), tuple(expected["v2"])}


def test_a_failed_replacement_keeps_the_old_version_and_is_tried_again(server, files, expected):
    serve(server, sql="v1")
    late = f"late-{server.process.pid}"
    serve(server, "Failed", sql=late)
    assert "earlier version still answers" in server.status()["adapters"][0]["message"]
    assert answer(server, "sql") == expected["v1"]
    os.replace(shutil.copytree(files[0] / "v2", files[0] / "copy"), files[0] / late)
    serve(server, sql=late)
    assert answer(server, "sql") == expected["v2"]
    serve(server)
    assert server.complete(model="sql").status_code == 404

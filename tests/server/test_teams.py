"""A worker as it is run for several teams: with named keys, TLS, CORS, a request log and traces."""

import json
import re
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection
from itertools import pairwise

import httpx
import pytest
import trustme

from fusegraph.core.request import Caller
from fusegraph.errors import InvalidSettings, SecretMissing
from fusegraph.server.cors import with_cors
from fusegraph.server.places import Places
from fusegraph.server.telemetry.otlp import start_tracing
from fusegraph.server.tls import Certificate
from tests.server.otlp import Receiver, attributes
from tests.server.serving import LONG, Server, eventually, write_shape
from tests.server.test_keys import mount
from tests.server.test_replicas import owned_by, reserve

KEYS = {"ada": "sk-secret-ada", "ben": "sk-secret-ben"}
PAGE = "https://chat.example.com"
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CHAT = {"messages": [{"role": "user", "content": "A secret question, long enough to fill a page."}], "max_tokens": 3}
AUTHORITY = trustme.CA()


def tls_secret(name="fusegraph.default.svc"):
    issued = AUTHORITY.issue_cert(name)
    chain = [*issued.cert_chain_pems, AUTHORITY.cert_pem]
    return {
        "tls.crt": "".join(each.bytes().decode() for each in chain),
        "tls.key": issued.private_key_pem.bytes().decode(),
    }


def trusting():
    context = ssl.create_default_context()
    AUTHORITY.configure_trust(context)
    context.check_hostname = False
    return context


def write_spec(folder, aliases=None, per_key=None):
    spec = {
        "model": {"uri": "org/tiny", "servedName": "tiny", "weights": "Random", "aliases": aliases},
        "gpu": {"count": 0},
        "memory": {"kvCacheMiB": 64},
        "limits": {"maxRequestsPerKey": per_key},
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def serve(folder, secret, env, *arguments):
    write_shape(folder / "org" / "tiny")
    own = {"FUSEGRAPH_API_KEYS": str(mount(folder / "keys", KEYS)), "FUSEGRAPH_TLS": str(mount(folder / "tls", secret))}
    server = Server(folder, "-f", write_spec(folder), *arguments, env=own | env, verify=trusting())
    server.folder = folder
    server.http.headers["x-api-key"] = KEYS["ada"]
    return server


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    env = {
        "FUSEGRAPH_CORS_ORIGINS": "http://localhost:3000, HTTPS://Chat.example.com:443/",
        "FUSEGRAPH_PROBE_PORT": "0",
    }
    with serve(tmp_path_factory.mktemp("teams"), tls_secret(), env | receiver.environment()) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def send(server, id, key="ada", route="/v1/messages", **body):
    headers = {"X-Request-Id": id, "x-api-key": KEYS.get(key, key), "traceparent": f"00-{id:0>32}-{CALLER}-01"}
    return server.http.post(route, json=CHAT | {"ignore_eos": True} | body, headers=headers)


def test_a_request_has_a_log_line_and_counts_for_its_key(server):
    replies = [send(server, id, "ben") for id in ("a1", "a2")]
    assert [each.headers["X-Request-Id"] for each in replies] == ["a1", "a2"]
    usage, line = replies[1].json()["usage"], server.logged("a2")
    cached = usage["cache_read_input_tokens"]
    prompt = usage["input_tokens"] + cached
    times = {name: line.pop(f"{name}_ms") for name in ("queue", "prefill", "decode", "duration")}
    assert 0 < times["queue"] + times["prefill"] + times["decode"] <= times["duration"] + 0.2
    assert cached > 0 and re.fullmatch(r"20\d\d-.*\+00:00", line.pop("time"))
    assert line == {
        "id": "a2",
        "key": "ben",
        "method": "POST",
        "route": "/v1/messages",
        "status": 200,
        "outcome": "length",
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": 3,
    }
    kinds = ("prompt", "cached", "completion")
    counted = [server.metric("fusegraph_key_tokens_total", key="ben", kind=kind, model_name="tiny") for kind in kinds]
    assert counted == [2 * prompt, cached, 6]
    assert server.metric("fusegraph_key_requests_total", key="ben", status="200") == 2


def test_refused_and_abandoned_requests_are_logged_too(server):
    assert send(server, "b1", "sk-secret-of-nobody").json()["error"]["type"] == "authentication_error"
    assert server.logged("b1").items() >= {"status": 401, "error": "invalid_api_key", "route": "/v1/messages"}.items()
    assert "key" not in server.logged("b1")
    with server.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True, "ignore_eos": True}) as reply:
        next(line for line in reply.iter_lines() if "delta" in line)
    assert server.logged(reply.headers["X-Request-Id"])["outcome"] == "aborted"
    for id in "two words", "x" * 129:
        assert re.fullmatch(
            "[0-9a-f]{32}", server.http.get("/v1/models", headers={"X-Request-Id": id}).headers["X-Request-Id"]
        )


def test_a_client_that_leaves_before_its_answer_is_not_counted_as_answered(server):
    body = json.dumps({"prompt": "Hi", "max_tokens": LONG, "ignore_eos": True})
    with closing(HTTPSConnection(httpx.URL(server.url).netloc.decode(), context=trusting())) as connection:
        connection.request("POST", "/v1/completions", body, {"x-api-key": KEYS["ada"], "X-Request-Id": "b2"})
        eventually(lambda: server.status()["requests"]["running"])
    assert server.logged("b2").items() >= {"status": 499, "outcome": "aborted"}.items()
    assert server.metric("fusegraph_key_requests_total", key="ada", status="499") == 1


def test_spans_for_the_phases_join_the_callers_trace(server, receiver):
    usage = send(server, TRACE, route="/v1/chat/completions").json()["usage"]
    request, *phases = receiver.spans(TRACE, 4)
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/chat/completions", CALLER)
    assert attributes(request)["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert attributes(request)["fusegraph.key"] == "ada"
    assert [(each.name, each.parent_span_id) for each in phases] == [
        (name, request.span_id) for name in ("queue", "prefill", "decode")
    ]
    assert all(each.start_time_unix_nano < each.end_time_unix_nano <= request.end_time_unix_nano for each in phases)
    assert all(first.end_time_unix_nano == second.start_time_unix_nano for first, second in pairwise(phases))
    assert {attributes(resource)["service.name"] for resource, _ in receiver.received()} == {"fusegraph"}


def test_no_log_line_label_or_span_holds_a_prompt_a_key_or_a_sessions_id(server, receiver):
    assert send(server, "c1", session_id="secret-session", cache_salt="secret").status_code == 200
    assert "secret" in send(server, "c2", model="secret-model").text
    assert "secret" in send(server, "c3", temperature="secret").text
    assert send(server, "c4", route="/v1/sessions/secret-session/reset?secret").status_code == 200
    assert send(server, "c5", "sk-secret-of-nobody", route="/v1/sessions/secret-session/reset").status_code == 401
    assert send(server, "c6", route="/secret").status_code == 404
    assert server.logged("c4")["route"] == "/v1/sessions/{id}/reset"
    assert server.logged("c6") and receiver.spans(f"{'c6':0>32}", 1)
    for text in server.log, server.http.get("/metrics").text, str(receiver.received()):
        assert "ada" in text and "secret" not in text


def test_gateways_find_vllms_gauges(server):
    def gauge(name, **labels):
        return server.metric(f"vllm:{name}", model_name="tiny", **labels)

    with server.stream(LONG - 200, prompt=list(range(200))):
        eventually(lambda: (gauge("num_requests_running"), gauge("num_requests_waiting")) == (1, 0))
        assert 200 / server.status()["kv"]["totalTokens"] <= gauge("kv_cache_usage_perc") < 1
    pages = str(server.status()["kv"]["totalTokens"] // 16)
    assert gauge("cache_config_info", block_size="16", num_gpu_blocks=pages) == 1
    assert gauge("lora_requests_info", max_lora="0") > 0


def test_aliases_and_the_limit_for_each_key_follow_the_manifest(server):
    def statuses():
        return [send(server, "d1", model=name).status_code for name in ("tiny", "org/tiny", "gpt-4o")]

    assert statuses() == [200, 200, 404]
    write_spec(server.folder, aliases=["gpt-4o"], per_key=1)
    eventually(lambda: server.status()["model"] == {"aliases": ["gpt-4o"]})
    assert (statuses(), server.status()["limits"]["maxRequestsPerKey"]) == ([200] * 3, 1)
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["tiny", "gpt-4o"]
    with server.stream(LONG, n=2):
        refused = send(server, "d2", route="/v1/chat/completions")
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "key_limit")
        assert send(server, "d2", route="/v1/messages/count_tokens").json()["error"]["type"] == "rate_limit_error"
        assert send(server, "d3", "ben").status_code == 200
        write_spec(server.folder)
        eventually(lambda: send(server, "d4").status_code == 200)


def test_a_request_counts_for_its_key_while_it_is_tokenized():
    places = Places()
    with suppress(ValueError), places.preparing("ada"):
        places.take(Caller("ada", call=1))
        assert (places.open_calls("ada"), places.open_calls("ben")) == (2, 0)
        raise ValueError
    assert places.open_calls("ada") == 1


def test_only_the_named_pages_may_call_from_a_browser(server):
    def preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return server.http.options("/v1/messages", headers=headers | {"x-api-key": ""})

    assert (preflight(PAGE).status_code, preflight(PAGE).headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert "Access-Control-Allow-Origin" not in preflight(f"{PAGE}.evil.example").headers
    refused = server.http.get("/v1/models", headers={"Origin": PAGE, "x-api-key": ""})
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (401, PAGE)


def test_by_default_no_page_may(smol):
    assert "Access-Control-Allow-Origin" not in smol.http.get("/v1/models", headers={"Origin": PAGE}).headers


def test_the_plain_port_has_only_the_probes(server):
    url = re.search(r"also on (http://\S+)", server.log)[1]
    with httpx.Client(base_url=url, trust_env=False) as plain:
        statuses = [plain.get(path).status_code for path in ("/health", "/ready", "/status", "/metrics", "/v1/models")]
    assert (server.url[:6], statuses) == ("https:", [200, 200, 200, 200, 503])


def certified_name(server):
    address = httpx.URL(server.url)
    with trusting().wrap_socket(socket.create_connection((address.host, address.port))) as connection:
        return connection.getpeercert()["subjectAltName"][0][1]


def test_a_renewed_certificate_is_taken_and_a_bad_one_is_not(server):
    with server.stream() as lines:
        mount(server.folder / "tls", tls_secret("unpaired") | {"tls.key": tls_secret()["tls.key"]})
        eventually(lambda: "Keeping the current certificate" in server.log)
        assert certified_name(server) == "fusegraph.default.svc"
        mount(server.folder / "tls", tls_secret("renewed"))
        eventually(lambda: certified_name(server) == "renewed")
        assert next(lines).startswith("data: ") and server.status()["requests"]["running"] == 1


def test_bad_settings_are_named(tmp_path, monkeypatch):
    with pytest.raises(SecretMissing, match=r"tlsSecretRef.*No such file"):
        Certificate(tmp_path)
    monkeypatch.setenv("FUSEGRAPH_CORS_ORIGINS", "chat.example.com")
    with pytest.raises(InvalidSettings, match=r"has 'chat\.example\.com'"):
        with_cors(None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(InvalidSettings, match="must be http/protobuf or grpc"):
        start_tracing("tiny")


@pytest.mark.full
def test_replicas_forward_under_tls_with_the_key_the_id_and_the_trace(tmp_path_factory, receiver):
    with ExitStack() as stack:
        addresses, secret = [reserve(stack) for _ in range(2)], tls_secret()
        env = {"FUSEGRAPH_PEERS": ",".join(map(str, addresses))} | receiver.environment("grpc")
        front, owner = (
            stack.enter_context(serve(tmp_path_factory.mktemp("replica"), secret, env, f"--port={each.port}"))
            for each in addresses
        )
        front.ready()
        owner.ready().address, owner.addresses = addresses[1], addresses
        front.http.headers["x-claude-code-session-id"] = owned_by(owner)

        assert send(front, "e1", stream=True).text.endswith('{"type":"message_stop"}\n\n')
        assert (front.logged("e1")["replica"], owner.logged("e1")["key"]) == (str(addresses[1]), "ada")
        assert [each.metric("fusegraph_key_requests_total") for each in (front, owner)] == [0, 1]
        assert [each.status()["sessions"]["open"] for each in (front, owner)] == [0, 1]
        outer, inner, *_ = receiver.spans(f"{'e1':0>32}", 5)
        assert (outer.parent_span_id.hex(), inner.parent_span_id) == (CALLER, outer.span_id)

        renewed = tls_secret("renewed")
        mount(front.folder / "tls", renewed)
        eventually(lambda: certified_name(front) == "renewed")
        assert send(front, "e2").status_code == 200 and "replica" not in front.logged("e2")
        assert "it has another certificate" in front.log
        mount(owner.folder / "tls", renewed)
        eventually(lambda: "replica" in front.logged(send(front, "").headers["X-Request-Id"]))

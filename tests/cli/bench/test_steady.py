"""The scenario `steady`. No time is judged here."""

import asyncio
import json
import random
import shlex
import socket
import statistics
import sys
import threading
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Mock
from transformers import AutoTokenizer

from fusegraph.cli.bench.peer_command import add_tokenizer, filled_in
from fusegraph.cli.bench.remote import RemoteTarget
from fusegraph.cli.bench.scenarios import Trace
from fusegraph.cli.bench.steady import status_change
from fusegraph.cli.bench.steady_load import Counted, SteadyLoad, drive
from fusegraph.core.request import ModelFiles
from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.text.tokenizer import load_tokenizer
from tests.server.serving import Server, write_shape

RANDOM = ["--set=model.weights=Random", "--set=gpu.count=0", "--set=memory.kvCacheMiB=8"]
SHORT = "input-tokens=12:output-tokens=6:ramp=0:seconds=4:processes=2"


def test_only_the_tokens_and_the_waits_that_ended_within_the_seconds_count():
    traces = [
        Trace(sent=0, arrivals=[8, 11, 13, 20], totals=[1, 2, 5, 6]),
        Trace(sent=9, arrivals=[10, 14], totals=[2, 3]),
        Trace(sent=19),
    ]
    assert Counted.of(traces, 10, 20) == Counted(tokens=7, sent=1, first_tokens=[1], gaps=[3, 2, 4])


def test_lengths_are_spread_around_their_means_and_a_first_answer_is_cut():
    load, draw = SteadyLoad(1, None, 20, 10, 1), random.Random(0)
    jobs = [load.job(draw, 100) for _ in range(500)]
    assert {len(job.prompt) for job in jobs} == set(range(10, 31))
    assert {job.output_tokens for job in jobs} == set(range(5, 16)) and load.context_tokens == 45
    assert statistics.fmean(load.job(draw, 100, cut=True).output_tokens for _ in range(500)) == pytest.approx(5.5, 0.1)


def test_the_replay_share_is_of_the_run_alone_and_rounds_down():
    def status(replays, eager):
        return {"graphs": {"replays": replays, "eagerRuns": eager, "replayPercent": 0}, "kv": {"preemptions": eager}}

    assert status_change(status(0, 50), status(999, 51)) == {"preemptions": 1, "replayPercent": 99}
    assert status_change(None, None) == status_change({"status": "ok"}, {"status": "ok"}) == {}


def drive_a_mock(chunk, process):
    """Runs three clients in two processes, and returns the bodies that one process sent. No stream ever ends."""
    bodies = []

    async def models(request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def completions(request):
        bodies.append(await request.json())
        await (response := web.StreamResponse()).prepare(request)
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await asyncio.Event().wait()

    def clients(url):
        load = SteadyLoad(3, None, 20, 10, repeats=1, ramp=0, seconds=1, processes=2)
        drive(RemoteTarget(url, ""), load, "seed", threading.Barrier(1), process)

    async def run():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
        async with Mock(app) as server:
            await asyncio.to_thread(clients, str(server.make_url("")))

    asyncio.run(run())
    return sorted(body["prompt"] for body in bodies)


@pytest.mark.full
def test_the_processes_share_out_the_clients_and_a_seed_fixes_their_requests():
    chunk = {"choices": [{}], "usage": {"completion_tokens": 1}}
    first, again, second = (drive_a_mock(chunk, process) for process in (0, 0, 1))
    assert first == again and (len(first), len(second)) == (2, 1) and second[0] not in first
    with pytest.raises(FusegraphError, match=r"ignores stream_options\.continuous_usage_stats"):
        drive_a_mock({"choices": [{}]}, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-s", "steady:client=3"], "steady has no option 'client'. Choose from clients, rate"),
        (["-s", "steady:rate=0"], "rate is '0', but must be an integer, 1 or more"),
        (["-s", "steady", "-s", "steady:clients=8,32"], "steady with 32 clients, 512 in, 256 out is given twice"),
        (["-s", "steady", "--peer-command", "vllm"], "--peer-command needs -s steady and the peer's address"),
        (["-s", "steady", "--peer", "x", "--peer-command", "vllm 'serve"], "not a whole command"),
    ],
)
def test_wrong_options_are_refused(bench, arguments, message):
    with pytest.raises(InvalidSettings, match=message):
        bench(*arguments)


@pytest.mark.full
def test_a_server_and_then_a_peer_are_started_and_measured(bench, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    peer = shlex.join([sys.executable, "-m", "fusegraph", "serve", "{model}", f"--port={port}", *RANDOM])
    arguments = "-s", f"steady:clients=3:rate=8:repeats=1:{SHORT}", "--peer", f"127.0.0.1:{port}"
    table, document = bench(write_shape(tmp_path / "model"), *RANDOM, *arguments, "--peer-command", peer)

    (run,) = document["runs"]
    assert [load["load"] for load in run["steady"]] == ["3 clients, 12 in, 6 out", "8 a second, 12 in, 6 out"]
    for load in run["steady"]:
        ours, theirs = (load["servers"][name]["tokensPerSecond"] for name in ("server", "peer"))
        assert ours["ratio"] == pytest.approx(ours["median"] / theirs["median"])
        (only,) = load["servers"]["server"]["runs"]
        assert 0 < only["gapMs"]["p50"] <= only["gapMs"]["p99"] and 0 < only["firstTokens"] <= only["sent"]
        assert load["load"] in table
    assert run["status"]["kernels"]["architecture"] == "CPU"
    assert not (tmp_path / "model" / "tokenizer.json").exists(), "a user's folder is only read"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_peer_s_command_gets_each_folder_as_one_word():
    files, adapters = ModelFiles(Path("/a model"), Path("/draft")), {"x": Path("/1"), "y": Path("/2")}
    words = filled_in("""serve {model} '{"model": "{draft}"}' {adapters}""", files, adapters)
    assert words == ["serve", "/a model", '{"model": "/draft"}', "x=/1", "y=/2"]
    with pytest.raises(InvalidSettings, match=r"has \{draft\}, but mtp.draft.uri is not set"):
        filled_in("serve {draft}", ModelFiles(files.target), {})


def test_transformers_reads_the_tokenizer_that_a_peer_gets_with_a_shape(tmp_path):
    folder, text = write_shape(tmp_path / "shape", vocab_size=1000, eos_token_id=700), "Hello, wörld"
    ours = load_tokenizer(folder, 1000).encode(text)
    add_tokenizer(folder, 1000)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert (len(theirs), theirs.encode(text), theirs.decode([*ours, 700], skip_special_tokens=True)) == (
        1000,
        ours,
        text,
    )


@pytest.mark.full
def test_requests_can_name_random_adapters(bench, tmp_path):
    loads = [f"--scenario=steady:clients=3:repeats=1:{SHORT}:adapters={count}" for count in (0, 2)]
    _, document = bench(write_shape(tmp_path / "model"), *RANDOM, *loads)
    (run,) = document["runs"]
    assert [load["load"] for load in run["steady"]] == [
        "3 clients, 12 in, 6 out",
        "3 clients on 2 adapters, 12 in, 6 out",
    ]
    states = {each["name"]: each["state"] for each in run["status"]["adapters"]}
    assert states == {"adapter-0": "Ready", "adapter-1": "Ready"}
    assert run["status"]["adapterUse"]["slots"] == 2


@pytest.mark.full
def test_a_running_server_gets_new_prompts_and_no_token_is_counted_twice(bench, tmp_path):
    model = write_shape(tmp_path / "model", vocab_size=10_000, max_position_embeddings=128)
    with Server(tmp_path, model, *RANDOM) as server:
        url = server.ready().url
        _, document = bench("--url", url, "-s", f"steady:clients=2:repeats=2:{SHORT}:input-tokens=40:seconds=2")
        counted = sum(
            2 * rate for rate in document["runs"][0]["steady"][0]["servers"]["server"]["tokensPerSecond"]["samples"]
        )
        # The warm-up's four answers and each run's two open ones have at most 9 tokens each.
        assert abs(server.metric("fusegraph_completion_tokens_total") - counted) <= (4 + 2 * 2) * 9 < counted
        assert server.metric("fusegraph_cached_prompt_tokens_total") == 0
        with pytest.raises(InvalidSettings, match=r"needs a context of 1152 tokens, but .* has 128"):
            bench("--url", url, "-s", "steady")

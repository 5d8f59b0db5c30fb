"""Starting, failing to start, draining and dying."""

import signal
import socket
import time

import psutil
import pytest

from tests.server.serving import Server, engine_of, events, eventually, write_shape


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failure(server):
    """The last line of a worker that gave up, which must also be its termination message."""
    assert server.process.wait(120) == 1
    line = server.log.splitlines()[-1]
    assert server.termination_log.read_text() == line
    assert "Traceback" not in server.log
    return line


def test_a_worker_answers_while_it_starts_and_drains_on_sigterm(tmp_path, shape):
    with Server(tmp_path, *shape) as server:
        engine = engine_of(server.listening())
        engine.suspend()
        assert server.url.startswith("http://127.0.0.1:")
        assert [server.http.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200, 503, 200]
        assert server.status() == {"stage": "Loading", "progress": {"done": 0, "total": 1}}
        assert server.complete().json()["error"]["code"] == "starting"
        engine.resume()
        server.ready()

        engine.suspend()
        with server.stream(max_tokens=50, stream_options={"include_usage": True}) as lines:
            server.process.terminate()
            engine.terminate()  # as systemd signals every process of a service
            eventually(lambda: server.http.get("/ready").status_code == 503)
            assert server.http.get("/health").status_code == 200
            assert server.complete().json()["error"]["code"] == "draining"
            assert server.status()["draining"]
            engine.resume()
            assert events(lines)[-1]["usage"]["completion_tokens"] == 50
        assert server.process.wait(60) == 0
        assert has_ended(engine)
        assert not server.termination_log.exists()


@pytest.mark.full
def test_a_second_signal_ends_open_requests(tmp_path, shape):
    with Server(tmp_path, *shape) as server, server.ready().stream() as lines:
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "Draining" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in events(lines)[-1]["error"]["message"]
        assert (server.process.wait(60), "Traceback" in server.log) == (0, False)


def test_a_signal_during_start_up_ends_both_processes(tmp_path, shape):
    with Server(tmp_path, *shape) as server:
        engine = engine_of(server.listening())
        engine.suspend()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert has_ended(engine)
        assert "Traceback" not in server.log


def test_a_killed_engine_fails_open_requests_and_the_worker(tmp_path, shape):
    with Server(tmp_path, *shape) as server, server.ready().stream() as lines:
        engine_of(server).kill()
        assert events(lines)[-1]["error"]["code"] == "engine_stopped"
        assert "SIGKILL" in failure(server)


@pytest.mark.full
def test_a_stuck_engine_fails_open_requests_and_the_worker_but_an_idle_one_does_not(tmp_path, shape):
    with Server(tmp_path, *shape, env={"FUSEGRAPH_STUCK_SECONDS": "2"}) as server:
        engine = engine_of(server.ready())
        time.sleep(3)
        with server.stream() as lines:
            engine.suspend()
            assert events(lines)[-1]["error"]["code"] == "engine_stopped"
        assert "stuck: it has neither answered nor worked for 2 s" in failure(server)
        assert has_ended(engine)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("FUSEGRAPH_API_KEY", "\n", "is empty"),
        ("FUSEGRAPH_API_KEY", "sécret", "not printable ASCII"),
        ("FUSEGRAPH_STUCK_SECONDS", "nan", "1 or more"),
    ],
)
def test_a_variable_that_cannot_be_used_stops_the_worker(tmp_path, shape, variable, value, words):
    with Server(tmp_path, *shape, env={variable: value}) as server:
        line = failure(server)
    assert line.startswith("InvalidSettings: ")
    assert variable in line and words in line and "cret " not in server.log


def test_an_engine_that_is_waiting_for_the_hub_ends_with_its_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        with Server(tmp_path, "org/model", env=env | {"HF_HUB_OFFLINE": "0"}) as server, hub.accept()[0]:
            engine = engine_of(server)
            server.process.kill()
            assert eventually(lambda: has_ended(engine), seconds=20)  # sooner than it would give up on the hub


@pytest.mark.parametrize(
    ("arguments", "start", "words"),
    [
        (["./absent"], "ModelUnavailable: ", "./absent does not exist"),
        (["pvc://claim/model"], "ModelUnavailable: ", "/mnt/fusegraph/claims/claim/model"),
        (["model", "--set", "graphs.sharedPool=false"], "InvalidSettings: ", "graphs.sharePool"),
        (["model", "--set", "mtp.steps=[red]"], "InvalidSettings: ", "mtp.steps is a list"),
        (["-f", "absent.yaml"], "InvalidSettings: ", "absent.yaml: No such file"),
        (["model", "--host", ""], "Failed: ", "Cannot listen on ''"),
        ([], "InvalidSettings: ", "either a model or a manifest"),
    ],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(tmp_path, arguments, start, words):
    with Server(tmp_path, *arguments) as server:
        line = failure(server)
    assert line.startswith(start)
    assert words in line


@pytest.mark.full
def test_the_engines_own_refusal_reaches_the_termination_log(tmp_path):
    folder = write_shape(tmp_path / "model", architectures=["MambaForCausalLM"], model_type="mamba")
    with Server(tmp_path, folder) as server:
        line = failure(server)
    assert line.startswith("UnsupportedModel: ")
    assert "mamba" in line.lower()


@pytest.mark.full
def test_a_checkpoint_without_a_tokenizer_is_refused(tmp_path, tiny):
    with Server(tmp_path, tiny(), "--set=gpu.count=0") as server:
        line = failure(server)
    assert line.startswith("ModelUnavailable: ")
    assert "has no tokenizer.json" in line


def test_a_port_in_use_is_named(tmp_path, shape):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(tmp_path, *shape, "--port", port) as server:
            assert f"port {port}: Address already in use" in failure(server)

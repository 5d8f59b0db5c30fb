"""`fusegraph serve` as a real process."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import TINY

COMMAND = (sys.executable, "-m", "fusegraph")
LONG = 100_000  # tokens: a request of this length runs until it is ended


def write_shape(folder, **config):
    """A tiny model's config.json alone, for `weights: Random`."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": LONG + 100}
    (folder / "config.json").write_text(json.dumps(TINY | names | config))
    return folder


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, folder, *arguments, command=COMMAND, env=None, verify=True):
        self.termination_log = folder / "termination-log"
        self._log = folder / "server.log"
        ours = {"FUSEGRAPH_TERMINATION_LOG": str(self.termination_log), "OMP_NUM_THREADS": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | ours | (env or {}),
            )
        self.key = (env or {}).get("FUSEGRAPH_API_KEY", "").strip()
        headers = {"Authorization": f"Bearer {self.key}"} if self.key.isascii() and self.key else {}
        self.http = httpx.Client(timeout=120, trust_env=False, headers=headers, verify=verify)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Unlike leaving the block, it waits until the engine has given its GPU's memory back."""
        self.process.terminate()
        assert self.process.wait(60) == 0

    @property
    def log(self):
        return self._log.read_text()

    def logged_requests(self):
        return [json.loads(line) for line in self.log.splitlines(True) if line.startswith("{") and line.endswith("\n")]

    def logged(self, id):
        """The log's line for the request with this id, once it is there."""
        return eventually(lambda: next((each for each in self.logged_requests() if each["id"] == id), None))

    def listening(self):
        self.url = self._until(lambda: re.search(r"Listening on (\S+)", self.log))[1]
        self.http.base_url = self.url
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "unused", max_retries=0)
        return self

    def ready(self):
        self.listening()._until(lambda: self.http.get("/ready").status_code == 200)
        return self

    def status(self):
        return self.http.get("/status").json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        )

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 4} | body)

    def generate(self, input_ids, **body):
        return self.http.post("/generate", json={"input_ids": input_ids} | body)

    def beams(self, input_ids, **body):
        response = self.generate(input_ids, **body)
        assert response.status_code == 200, response.text
        return response.json()["meta_info"]["beam_results"]

    @contextmanager
    def stream(self, max_tokens=LONG, **body):
        """The lines of a streamed completion that the server has taken. Leaving the block hangs up."""
        body = {"prompt": "Hello", "max_tokens": max_tokens, "ignore_eos": True, "stream": True} | body
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
            yield response.iter_lines()

    def _until(self, condition):
        def check():
            assert self.process.poll() is None, self.log
            return condition()

        return eventually(check)


def engine_of(server):
    return eventually(psutil.Process(server.process.pid).children)[0]


def events(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line and line != "data: [DONE]"]


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def tool(name, **more):
    return {"type": "function", "function": {"name": name} | more}

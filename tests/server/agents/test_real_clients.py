"""Codex, Claude Code and the OpenAI Agents SDK, set up as docs/agents.md says, each read a file and go on talking.

Their prompts exceed SmolLM2's context, so the model is a tiny random one with its tokenizer, held to a script.
Server and clients share a network namespace that has only loopback. The clients get no variables but their settings.
"""

import json
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest

from tests.server.clients import python
from tests.server.serving import Server, eventually, write_shape
from tests.support.checkpoints import smollm

pytestmark = pytest.mark.full

DOCS = Path(__file__).parents[3] / "docs" / "agents.md"
KEY, MODEL = "sk-dummy", "qwen"
QUESTION, NOTE, FOLLOW_UP = "What does note.txt say?", "marmalade-417", "And in capitals?"
TOO_LONG = "1" * 66_000  # a token for each digit
FETCH_STATUS = "from urllib.request import urlopen; print(urlopen('http://localhost:8000/status').read().decode())"
ISOLATED = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
# It writes reasoning and calls as Qwen3's does, and like Qwen3.5's it takes only one system message.
TEMPLATE = """\
{%- if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('A system message must come first.') }}{% endif %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ '<tool_call>\\n{"name": "' + c.function.name + '", "arguments": ' }}
{{- c.function.arguments | tojson }}{{ '}\\n</tool_call>' }}{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("This needs a network namespace: unshare, nsenter and ip, on Linux.")
    folder = tmp_path_factory.mktemp("agents")
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = write_shape(folder / "model", vocab_size=49152, max_position_embeddings=65536, **small)
    shutil.copy(Path(smollm()) / "tokenizer.json", model)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    settings = ["model.weights=Random", f"model.servedName={MODEL}", "gpu.count=0", "memory.kvCacheMiB=32"]
    command = (*ISOLATED, sys.executable, Path(__file__).with_name("scripted.py"))
    options = ["--port=8000", *(f"--set={each}" for each in settings)]
    with Server(folder, model, *options, command=command, env={"FUSEGRAPH_API_KEY": KEY}) as server:
        server.folder = folder
        server._until(lambda: "ready in" in server.log)
        yield server
        assert "Traceback" not in server.log


class Agent:
    """A client with an empty home. The model's script reads the note there by a call of `tool`."""

    def __init__(self, server, home, env, tool, arguments):
        self._server, self._home, self._began = server, home, datetime.now(UTC)
        self._env = {"HOME": str(home), "PATH": "/usr/bin:/bin"} | env
        self._sessions_before = self._open_sessions()
        (home / "note.txt").write_text(NOTE)
        (server.folder / "prompts.jsonl").write_text("")
        self.script = [
            (FOLLOW_UP, NOTE.upper()),
            (NOTE, f"It says {NOTE}."),
            (QUESTION, f"<think>\nI must read it.\n</think>\n\nOne moment.\n{call(tool, arguments)}"),
        ]

    def run(self, *command):
        (self._server.folder / "script.json").write_text(json.dumps(self.script))
        return self._inside(*command)

    def says(self, *command):
        done = self.run(*command)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:] + self._server.log[-3000:]
        return done.stdout.strip()

    def check_turns(self, route, count, sessions):
        """The answers went back as the model wrote them, and each turn found the one before it cached."""

        def logged():
            # By arrival, since the line of an earlier client's last request can be written after this one began.
            posts = (each for each in self._server.logged_requests() if each["method"] == "POST")
            found = [each for each in posts if datetime.fromisoformat(each["time"]) >= self._began]
            return len(found) >= count and found

        turns = eventually(logged, 10)
        assert [(each["route"], each["status"], each["outcome"]) for each in turns] == [(route, 200, "stop")] * count
        prompts = list(map(json.loads, (self._server.folder / "prompts.jsonl").read_text().splitlines()))
        assert "<think>\nI must read it.\n</think>\n\nOne moment.<tool_call>" in prompts[-1]
        for first, second in pairwise(turns):
            print(f"{second['cached_tokens']} of {first['prompt_tokens']} tokens were cached")
            assert second["cached_tokens"] >= 0.9 * first["prompt_tokens"]
        assert self._open_sessions() == self._sessions_before + sessions

    def _open_sessions(self):
        return json.loads(self._inside(sys.executable, "-c", FETCH_STATUS).stdout)["sessions"]["open"]

    def _inside(self, *command):
        enter = ["nsenter", f"--target={self._server.process.pid}", "--net", "--user", "--preserve-credentials"]
        return subprocess.run(
            [*enter, *command], cwd=self._home, env=self._env, input="", capture_output=True, text=True, timeout=300
        )


def call(tool, arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def documented(heading, language):
    """The first such block of code under a heading."""
    return re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]


def exports(heading):
    pairs = re.findall(r"^export (\w+)=(\S+)", documented(heading, "sh"), re.MULTILINE)
    return {name: KEY if value == "KEY" else value for name, value in pairs}


def program(path):
    return next(python("agents").parents[1].glob(f"lib/*/site-packages/{path}"))


def test_codex(server, tmp_path):
    agent = Agent(server, tmp_path, exports("Codex"), "exec_command", {"cmd": "cat note.txt"})
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(documented("Codex", "toml"))
    codex = (program("codex_cli_bin/bin/codex"), "exec", "--skip-git-repo-check")
    assert agent.says(*codex, QUESTION) == f"It says {NOTE}."
    assert agent.says(*codex, "resume", "--last", FOLLOW_UP) == NOTE.upper()
    agent.check_turns("/v1/responses", 3, sessions=1)
    assert "ran out of room in the model's context window" in agent.run(*codex, TOO_LONG).stderr


def test_claude_code(server, tmp_path):
    """It first searches for a tool, which it then adds to those of its requests."""
    agent = Agent(server, tmp_path, exports("Claude Code"), "Read", {"file_path": str(tmp_path / "note.txt")})
    _, reading = agent.script.pop()
    search = call("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})
    agent.script += [('now available: {"name": "NotebookEdit"', reading), (QUESTION, search)]
    claude = (program("claude_agent_sdk/_bundled/claude"), "--print", "--max-turns=4")
    assert agent.says(*claude, QUESTION) == f"It says {NOTE}."
    assert agent.says(*claude, "--continue", FOLLOW_UP) == NOTE.upper()
    agent.check_turns("/v1/messages", 4, sessions=1)
    assert "Prompt is too long" in agent.run(*claude, TOO_LONG).stdout


def test_the_agents_sdk(server, tmp_path):
    agent = Agent(server, tmp_path, exports("OpenAI Agents SDK"), "read_file", {"path": "note.txt"})
    said = agent.says(python("agents"), "-c", documented("OpenAI Agents SDK", "python"))
    assert said.splitlines() == [f"It says {NOTE}.", NOTE.upper()]
    agent.check_turns("/v1/responses", 3, sessions=0)

"""`--peer-command`: starting another server on the same model, and stopping it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fusegraph.cli.bench.remote import peer_at
from fusegraph.cli.bench.scenarios import Job
from fusegraph.core.request import ModelFiles
from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.text.tokenizer import load_tokenizer

_STOP_SECONDS = 30


def filled_in(command: str, files: ModelFiles, adapters: Mapping[str, Path]) -> list[str]:
    """The command's words, with the folders in place of `{model}`, `{draft}` and `{adapters}`."""
    if "{draft}" in command and files.draft is None:
        raise InvalidSettings("--peer-command has {draft}, but mtp.draft.uri is not set.")
    words = []
    for word in shlex.split(command):
        if word == "{adapters}":
            words += [f"{name}={folder}" for name, folder in adapters.items()]
        else:
            words.append(word.replace("{model}", str(files.target)).replace("{draft}", str(files.draft)))
    return words


def add_tokenizer(shape: Path, vocab_size: int) -> None:
    """Saves the dummy tokenizer in a shape's folder. Another server needs one, and then writes the same text."""
    (shape / "tokenizer.json").write_text(load_tokenizer(shape, vocab_size).to_json(), "utf-8")
    (shape / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def is_answering(url: str) -> bool:
    """Whether it gives a token. A server may list its model while it still loads that."""
    with suppress(FusegraphError):
        peer_at(url).run([Job([0], 1)])
        return True
    return False


@contextmanager
def started(command: list[str], url: str) -> Iterator[None]:
    """The command as a group of processes, from when it answers at `url`. Its output goes to standard error."""
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, start_new_session=True)
    except OSError as error:
        raise InvalidSettings(f"Cannot start --peer-command: {error}.") from None
    try:
        while not is_answering(url):
            if (status := process.poll()) is not None:
                raise FusegraphError(f"--peer-command ended with status {status} before it answered at {url}.")
            time.sleep(0.5)
        yield
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):  # a child that is left would keep the GPU's memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

"""The `fusegraph` command. Each subcommand imports its own parts, so that help and errors come at once."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from fusegraph.core.manifest import load_settings, make_settings
from fusegraph.core.progress import log_to_stderr
from fusegraph.core.settings import Settings
from fusegraph.core.topology import PEER_PORT, SHORTEST_SECRET, Address, Membership, parse_addresses
from fusegraph.errors import FusegraphError, InvalidSettings

_TERMINATION_LOG_BYTES = 4096  # what Kubernetes keeps

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ModelArgument = Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]
Manifest = Annotated[
    Path | None, typer.Option("--file", "-f", readable=False, help="An InferenceDeployment; - for standard input.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Set a field of the spec, such as mtp.steps=3. Repeatable."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("fusegraph"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An inference engine that runs whole decoding rounds inside CUDA graphs."""


@app.command()
def serve(
    model: ModelArgument = None,
    file: Manifest = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    peers: Annotated[
        str,
        typer.Option(
            envvar="FUSEGRAPH_PEERS",
            metavar="HOST[:PORT],...",
            help="All replicas, this one included, that share sessions. A name stands for all of its addresses.",
        ),
    ] = "",
    role: Annotated[
        str | None, typer.Option(metavar="serve|prefill|ffn", help="Run only this role of spec.disaggregation.")
    ] = None,
    peer_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Where a prefill or ffn role listens for peers; 0 takes a free one.")
    ] = PEER_PORT,
    prefill: Annotated[
        str, typer.Option(envvar="FUSEGRAPH_PREFILL", metavar="HOST[:PORT],...", help="The prefill workers.")
    ] = "",
    ffn: Annotated[str, typer.Option(envvar="FUSEGRAPH_FFN", metavar="HOST[:PORT],...", help="The FFN workers.")] = "",
    overrides: Overrides = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    # Process 1 of a container ignores every signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    read = _reader("serve", model, file, overrides or [])
    settings = read()
    reread = read if file is not None and file.is_file() else None  # a pipe can be read only once
    membership = _membership(settings, role, Address(host, peer_port), {"prefill": prefill, "ffn": ffn})

    from fusegraph.server import lifecycle as run

    run.serve(settings, host, port, reread, peers, membership)


def _reader(command: str, model: str | None, file: Path | None, overrides: list[str]) -> Callable[[], Settings]:
    """Returns a function that reads the settings, from the model's name or from the manifest."""
    if (model is None) == (file is None):
        usage = f"fusegraph {command} MODEL, or fusegraph {command} -f FILE"
        raise InvalidSettings(f"Give either a model or a manifest: {usage}.")
    if file is None:
        return partial(make_settings, {"model": {"uri": model}}, overrides)
    return partial(load_settings, Path("/dev/stdin") if str(file) == "-" else file, overrides)


def _membership(settings: Settings, role: str | None, listen: Address, typed: dict[str, str]) -> Membership | None:
    """This process's role and its peers' addresses, from the command line. None if all roles are to run here."""
    given = {name: tuple(parse_addresses(text, PEER_PORT, f"--{name}")) for name, text in typed.items()}
    if role is None and not any(given.values()):
        return None
    roles = {str(each): each for each in settings.roles}
    if (own := roles.get((role or "serve").strip().lower())) is None:
        raise InvalidSettings(f"--role is {role!r}, but by spec.disaggregation it must be {' or '.join(roles)}.")
    for name, addresses in given.items():
        if own == "serve" and addresses and name not in roles:
            raise InvalidSettings(f"--{name} is given, but the spec has no disaggregation.{name}.")
        if own == "serve" and not addresses and name in roles:
            raise InvalidSettings(f"The serve role needs --{name}, the addresses of its {name} workers.")
    secret = os.environ.get("FUSEGRAPH_PEER_SECRET", "").strip()
    if len(roles) > 1 and len(secret) < SHORTEST_SECRET:
        raise InvalidSettings(
            f"Give all roles the same FUSEGRAPH_PEER_SECRET, of {SHORTEST_SECRET} characters or more, "
            "such as the output of: openssl rand -hex 16"
        )
    revision = os.environ.get("FUSEGRAPH_REVISION", "")
    return Membership(own, listen, prefill=given["prefill"], ffn=given["ffn"], secret=secret, revision=revision)


@app.command()
def plan(
    gpu_memory: Annotated[str, typer.Option(metavar="SIZE", help="The memory of one GPU, such as 80Gi.")],
    model: ModelArgument = None,
    file: Manifest = None,
    overrides: Overrides = None,
) -> None:
    """Say whether a model fits and where the memory goes, without a GPU or the weights."""
    settings = _reader("plan", model, file, overrides or [])()

    from fusegraph.cli.plan import print_plan

    print_plan(settings, gpu_memory)


@app.command()
def check(
    model: ModelArgument = None,
    file: Manifest = None,
    memory: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=SIZE", help="The memory of a role's device, such as serve=80Gi. Repeatable."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Look for what would stop a worker's start, without a GPU or the weights."""
    settings = _reader("check", model, file, overrides or [])()

    from fusegraph.cli.check import check_settings

    check_settings(settings, memory or [])


@app.command()
def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="A shape with random weights, such as qwen3-8b; a hub name, a folder or, with --url, its model.",
        ),
    ] = None,
    scenarios: Annotated[
        list[str] | None,
        typer.Option(
            "--scenario",
            "-s",
            metavar="NAME",
            help="decode, throughput, first-token, first-token-512, first-token-4096, long-context, mixed, round, "
            "round-32 or start. These take options of their own, as in features:output-tokens=64 or beam:batch=1,8: "
            "curve, round-cost, features, sweep, closed-loop, sessions, follow-up, prompts, http, steady, soak, "
            "beam, beam-memory, beam-http and profile. Repeatable.",
        ),
    ] = None,
    url: Annotated[str | None, typer.Option(help="Measure this OpenAI-compatible server, not an engine here.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Timed runs: 3; closed-loop 6; beam 8.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, help="Prompt length, where the scenario leaves it open.")] = 512,
    output_tokens: Annotated[int, typer.Option(min=2, help="Answer length, where the scenario leaves it open.")] = 256,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=VALUE", help="How a comparison's reference differs; mtp=null if unset. Repeatable."),
    ] = None,
    concurrency: Annotated[str | None, typer.Option(metavar="N,N", help="Numbers of clients in comparisons.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Timed requests for each client of a comparison.")] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(readable=False, help="Measure speculation on these prompts. Repeatable.")
    ] = None,
    baseline: Annotated[bool, typer.Option(help="Time the baseline beside decode and round.")] = True,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")] = None,
    overrides: Overrides = None,
    peer: Annotated[
        str | None, typer.Option(metavar="URL", help="A server that gets the same requests in curve and steady.")
    ] = None,
    peer_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="In steady: starts --peer once our server has left the GPU.")
    ] = None,
) -> None:
    """Measure latency and throughput."""
    from fusegraph.cli.bench import run
    from fusegraph.cli.bench.options import Options

    run.bench(
        Options(
            models=models or [],
            scenarios=scenarios or [],
            url=url,
            repeats=repeats,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            baseline=baseline,
            json_file=json_file,
            overrides=overrides or [],
            against=against or [],
            concurrency=concurrency,
            requests=requests,
            prompts=prompts or [],
            peer=peer,
            peer_command=peer_command,
        )
    )


class TunedKernels(StrEnum):
    """The kinds of kernels that can be tuned."""

    GEMM = "gemm"
    ATTENTION = "attention"
    EXPERTS = "experts"
    DELTA = "delta"
    QUANTIZED = "quantized"


@app.command()
def tune(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="As for bench. Only its config.json is read. Repeatable.")
    ],
    only: Annotated[
        list[TunedKernels] | None, typer.Option(help="Tune these kernels, and keep the rest of the file. Repeatable.")
    ] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="N,N", help="Tune GEMMs of so many rows: 1, or powers of 2 from 16 to 8192.")
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="Write here, not where the engine looks.")] = None,
    overrides: Overrides = None,
) -> None:
    """Find the fastest kernels for these models on this GPU. The engine uses them from its next start."""
    from fusegraph.cli.tune import run

    run.tune(models, only or list(TunedKernels), rows, folder, overrides or [])


@app.command("train-draft")
def train_draft(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    prompts: Annotated[Path, typer.Option(readable=False, help="Prompts for the model to answer, as JSON lines.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", readable=False, help="The head's folder; NAME-METHOD if unset.")
    ] = None,
    method: Annotated[str, typer.Option(help="The kind of head: eagle3, dflash or dspark.")] = "eagle3",
    seconds: Annotated[float | None, typer.Option(help="Train this long; 60 if --epochs is unset too.")] = None,
    epochs: Annotated[float | None, typer.Option(help="Passes over the answers; 20 if --seconds is unset too.")] = None,
    answers: Annotated[int, typer.Option(help="Answers to each prompt: one greedy, the others sampled.")] = 2,
    temperature: Annotated[float, typer.Option(help="The temperature of the sampled answers.")] = 0.8,
    answer_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 256,
    steps: Annotated[int | None, typer.Option(help="Drafts to train for: 3 for eagle3, and else 7.")] = None,
    layers: Annotated[int | None, typer.Option(help="Layers of a dflash or dspark head; 2 to 5 if unset.")] = None,
    draft_vocab: Annotated[int, typer.Option(help="How many different tokens the head can draft.")] = 16384,
    taps: Annotated[
        list[int] | None, typer.Option("--tap", metavar="LAYER", help="A layer whose input the head reads. Repeatable.")
    ] = None,
    batch_tokens: Annotated[int | None, typer.Option(help="Tokens in an update: 8192 on a GPU, 1024 on a CPU.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate; chosen by size if unset.")] = None,
    seed: Annotated[int, typer.Option(help="Decides the split, the sampled answers and the first weights.")] = 0,
    overrides: Overrides = None,
) -> None:
    """Train a draft head for a model, on its own answers."""
    from fusegraph.core.prompt_files import read_prompts

    conversations = read_prompts(prompts)

    from fusegraph import training

    recipe = training.Recipe(
        method=method,
        seconds=seconds,
        epochs=epochs,
        answers=answers,
        temperature=temperature,
        answer_tokens=answer_tokens,
        steps=steps,
        layers=layers,
        draft_vocab=draft_vocab,
        taps=taps or None,
        batch_tokens=batch_tokens,
        learning_rate=learning_rate,
        seed=seed,
    )
    report = training.train_draft(model, conversations, output, recipe, overrides or ())
    accuracy = " ".join(f"{each:.1%}" for each in report.accuracy)
    print(f"On held-out prompts: {report.tokens_per_round:.2f} tokens a round, accuracy by step {accuracy}")
    drafts = (
        "" if method == "eagle3" else f" --set mtp.steps={recipe.draft_steps} --set mtp.maxSteps={recipe.draft_steps}"
    )
    print(f"Saved the head. Serve with --set mtp.draft.uri={report.output.absolute()}{drafts}")


def main() -> None:
    log_to_stderr()
    try:
        app(prog_name="fusegraph")
    except FusegraphError as error:
        line = f"{error.reason}: {' '.join(str(error).splitlines())}"
        print(line, file=sys.stderr)
        if path := os.environ.get("FUSEGRAPH_TERMINATION_LOG"):
            with suppress(OSError):
                kept = line.encode(errors="replace")[:_TERMINATION_LOG_BYTES].decode(errors="ignore")
                Path(path).write_text(kept, "utf-8")
        sys.exit(1)

"""The scenario `steady` on a server that the command starts, and on a peer that it may start afterwards."""

from pathlib import Path

from fusegraph.cli.bench.adapters import with_random_adapters
from fusegraph.cli.bench.local import describe_device
from fusegraph.cli.bench.options import Options
from fusegraph.cli.bench.peer_command import add_tokenizer, filled_in, is_answering, started
from fusegraph.cli.bench.remote import RemoteTarget, peer_at
from fusegraph.cli.bench.report import BenchReport
from fusegraph.cli.bench.served import serving
from fusegraph.cli.bench.shapes import recorded, settings_for
from fusegraph.cli.bench.steady import SteadyRuns
from fusegraph.cli.bench.steady_load import adapter_name
from fusegraph.core.progress import ProgressDisplay
from fusegraph.engine.download.fetch import fetch_model
from fusegraph.errors import InvalidSettings
from fusegraph.models.registry import read_config


class SteadyOnOwnServer:
    """Runs the scenario `steady` with the settings as given, so by default with a server's own limits and memory."""

    def __init__(self, model: str, options: Options, scratch: Path) -> None:
        self._model, self._options, self._scratch = model, options, scratch
        self._settings, self._loads = settings_for(model, options.overrides, scratch), options.steady_loads()

    def measure(self, report: BenchReport) -> None:
        url, command = self._options.peer, self._options.peer_command
        with ProgressDisplay() as progress:
            files = fetch_model(self._settings, progress)
        if adapters := max(load.adapters for load in self._loads):
            self._settings = with_random_adapters(self._settings, files, adapters, self._scratch)
        vocab_size, runs = read_config(files.target).vocab_size, SteadyRuns(self._loads, report)
        folders = {name: self._scratch / name for name in map(adapter_name, range(adapters))}
        words = filled_in(command or "", files, folders)
        if url is not None and words and is_answering(url):
            raise InvalidSettings(f"A server already answers at {url}. Stop it, or leave --peer-command out.")
        running = {"peer": peer_at(url, vocab_size)} if url is not None and not words else {}
        facts = {"peer": {"url": url}} if url else {}
        settings = recorded(self._settings, self._scratch)
        report.begin(self._model, **describe_device(self._settings), settings=settings, **facts)

        with serving(self._settings) as served:
            server = RemoteTarget(served.url, "", served.key, vocab_size)
            runs.measure({"server": server, **running})
            report.add_status(server.status())
        if url is not None and words:
            if files.target.is_relative_to(self._scratch):
                add_tokenizer(files.target, vocab_size)
            with started(words, url):
                runs.measure({"peer": peer_at(url, vocab_size)})

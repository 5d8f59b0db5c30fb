"""One rank's adapters in host memory, from where a step's plan has them copied into the model's slots."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from fusegraph.core.limits import MIB
from fusegraph.core.step_plan import AdapterLoad
from fusegraph.errors import DoesNotFit, FusegraphError, ModelUnavailable
from fusegraph.models.adapters.bank import AdapterBank
from fusegraph.models.adapters.peft import read_adapter
from fusegraph.runner.device import HOST_PERCENT, usage


class HostAdapters:
    """The adapters that have been read, by version. Files are read in a thread, so that steps go on meanwhile."""

    def __init__(self, bank: AdapterBank) -> None:
        self._bank = bank
        self._versions: dict[str, list[Tensor]] = {}
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="adapters")
        self.reading: dict[int, Future[str]] = {}  # by ticket: the version, once it is known
        self._unread: dict[int, list[Tensor]] = {}

    def begin(self, ticket: int, folder: Path, ranks: int) -> None:
        """Start to read an adapter. So many `ranks` share the container's memory."""
        host = usage(torch.device("cpu"))
        if 2 * self._bank.slot_bytes > host.budget(HOST_PERCENT, ranks):  # torch pins in powers of two
            self._unread[ticket], self.reading[ticket] = [], Future()
            message = f"This container's {host.total // MIB} MiB of host memory have no room for another adapter."
            self.reading[ticket].set_exception(DoesNotFit(f"{message} Give it more, or remove an adapter."))
            return
        room = self._unread[ticket] = self._bank.on_host()  # here: pinning in a thread would break a capture
        self.reading[ticket] = self._reader.submit(self._read, folder, room)

    def finish(self, ticket: int) -> str:
        """Wait for a read, keep the adapter and return its version. Raises what the read did."""
        room = self._unread.pop(ticket)
        version = self.reading.pop(ticket).result()
        self._versions.setdefault(version, room)
        return version

    def keep_only(self, versions: set[str]) -> None:
        self._versions = {version: room for version, room in self._versions.items() if version in versions}

    def load(self, load: AdapterLoad) -> None:
        self._bank.fill(load.slot, self._versions[load.version])

    def _read(self, folder: Path, room: list[Tensor]) -> str:
        try:
            return read_adapter(folder, self._bank, room)
        except FusegraphError:
            raise
        except Exception as error:  # raised as it is, it would end the engine and all its other requests
            raise ModelUnavailable(f"The adapter in {folder} cannot be read: {error!r}.") from error

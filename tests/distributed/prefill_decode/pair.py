"""A prefill and a decode engine in one process, with a real connection and real NIXL between them."""

import time
from contextlib import ExitStack

from fusegraph.core.request import ModelFiles
from fusegraph.core.topology import Address, Membership
from fusegraph.engine.builder import build_engine
from tests.support.engines import platform_for, settings_for
from tests.support.roles import SECRET


class Pair(ExitStack):
    """Works as one engine. `theirs` is what the prefill engine has instead of `spec`, and `role` the spec's block."""

    def __init__(self, folder, platform="eager", role=None, theirs=None, **spec):
        super().__init__()
        spec = {"folder": folder, "platform": platform, "disaggregation": {"prefill": role or {}}} | spec
        theirs = dict(theirs or {})
        own = {"secret": theirs.pop("secret", SECRET), "revision": theirs.pop("revision", "")}
        self.prefill = self._start(spec | theirs, Membership("prefill", Address("127.0.0.1", 0), **own))
        (self.prefill_connector,) = self.prefill.scheduler.connectors
        self.decode = self._start(spec, Membership(prefill=(self.prefill_connector.address,), secret=SECRET))
        (self.decode_connector,) = self.decode.scheduler.connectors
        self.submit, self.abort, self.status = self.decode.submit, self.decode.abort, self.decode.status
        self.scheduler, self.prefill_runs = self.decode.scheduler, True

    @property
    def busy(self):
        return self.decode.busy

    @property
    def counts(self):
        return self.status()["handoff"]

    def step(self):
        if self.prefill_runs and self.prefill.busy:
            assert self.prefill.step() == []
        return self.decode.step()

    def until(self, condition):
        deadline, outputs = time.monotonic() + 60, []
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            outputs += self.step()
        return outputs

    def prefill_is_empty(self):
        status = self.prefill.status()
        return status["handoff"]["held"] == 0 and status["kv"]["freeTokens"] == status["kv"]["totalTokens"]

    def _start(self, spec, membership):
        settings = settings_for(**spec).of_role(membership.role)
        files = ModelFiles(spec["folder"], spec.get("draft"))
        engine = build_engine(settings, files, platform=platform_for(spec["platform"]), membership=membership)
        self.callback(engine.close)
        engine.start_connectors()
        return engine

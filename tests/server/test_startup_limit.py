"""A start that hangs ends, and a download that advances does not."""

import asyncio

import pytest

from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.server.startup_limit import VARIABLE, StartupLimit, startup_seconds
from tests.server.serving import Server, engine_of
from tests.server.test_lifecycle import failure, has_ended


def start_with(reports):
    """Runs a start under a limit of 100 s, on a clock that moves 60 s before each report. Returns those passed on."""
    passed_on = []
    limit = StartupLimit(100, lambda stage, done, total: passed_on.append(stage))

    async def start():
        for done, stage in enumerate(reports):
            loop.now += 60
            for _ in range(3):  # for a timer that is due to fire
                await asyncio.sleep(0)
            limit(stage, done, len(reports))

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        loop.now, loop.time = 0, lambda: loop.now
        runner.run(limit.enforce(start()))
    return passed_on


def test_a_download_that_advances_may_take_many_times_the_limit():
    reports = ["Downloading"] * 20 + ["Loading"]
    assert start_with(reports) == reports


def test_loading_and_capturing_share_the_limit():
    with pytest.raises(FusegraphError, match="still loading after 100 s"):
        start_with(["Downloading", "Loading", "Capturing"])


@pytest.mark.parametrize("value", ["0", "nan", "soon"])
def test_a_limit_that_is_no_number_of_seconds_is_refused(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(InvalidSettings, match=VARIABLE):
        startup_seconds()


@pytest.mark.parametrize("role", [[], ["--set", "disaggregation.ffn={}", "--role", "ffn", "--peer-port", "0"]])
@pytest.mark.full
def test_a_worker_whose_engine_hangs_while_it_starts_ends_and_says_why(tmp_path, shape, role):
    with Server(tmp_path, *shape, *role, env={VARIABLE: "2", "FUSEGRAPH_PEER_SECRET": "s" * 16}) as server:
        engine = engine_of(server)
        engine.suspend()
        assert failure(server).startswith("Failed: The worker is still loading after 2 s")
        assert has_ended(engine)

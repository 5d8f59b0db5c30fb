"""As `sitecustomize`, makes a CPU worker capture graphs on the tape, and holds each stage until a file appears."""

import sys
import time
from pathlib import Path


def gated(function, name):
    def call(*arguments):
        while not Path("/tmp", name).exists():
            time.sleep(0.1)
        return function(*arguments)

    return call


if "fusegraph.process.loop" in sys.orig_argv:
    import torch

    from fusegraph import build, placement
    from fusegraph.device import Platform
    from fusegraph.graphs.tape import TapeBackend
    from fusegraph.kernels.ops import REFERENCE

    tape = TapeBackend()
    tape.warm_up, build.load = gated(tape.warm_up, "Capturing"), gated(build.load, "Loading")
    placement.choose_platform = lambda gpus: Platform(torch.device("cpu"), REFERENCE.map(tape.kernel), tape, True)

"""The scripts on a machine where no cluster can run."""

import os
import subprocess
import sys

import pytest

from tests.cluster.driver import ROOT


@pytest.fixture
def run(tmp_path):
    """Runs a command where Docker has no engine and namespaces are not allowed."""
    for name in ("docker", "unshare"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name not in ("CLUSTER_BACKEND", "QUESTION")}
    environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
    return lambda *command, **variables: subprocess.run(
        command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )


@pytest.mark.full
def test_the_demo_serves_the_same_manifest_and_says_so(run):
    demo = run("scripts/demo.sh")
    assert demo.returncode == 0, demo.stderr
    assert "no cluster can run here: kind needs a running Docker engine, and a cluster without Docker" in demo.stderr
    assert "Serving the same manifest without a cluster" in demo.stderr
    assert "Paris" in demo.stdout


@pytest.mark.parametrize(("ci", "outcome"), [("true", "1 error"), ("", "1 skipped")])
@pytest.mark.full
def test_the_cluster_tests_skip_except_in_ci(run, ci, outcome):
    test = "tests/cluster/test_admission.py::test_a_mistyped_chart_value_is_refused"
    done = run(sys.executable, "-m", "pytest", "--confcutdir=tests/cluster", "-p", "no:cacheprovider", test, CI=ci)
    assert outcome in done.stdout
    assert "no cluster can run here" in done.stdout

"""A fit on executors that come on demand, one of which is killed."""

import sys

import pytest

from tests.deployment.support import ROOT, call

pytestmark = pytest.mark.slow
SERVER = "docker/with-cluster.sh", "connect-dynamic"


@pytest.mark.parametrize("server", [(), SERVER], ids=["classic", "connect"])
def test_a_fit_loses_an_executor_and_ends_with_the_same_bits(server, tmp_path):
    job = sys.executable, "-m", "tests.deployment.dynamic_job", tmp_path
    printed = call(*server, *job, PYTHONPATH=str(ROOT))
    assert "numWorkers is 3, but 2 arrived" in printed
    # Under Connect the workers meet on an executor, which may be the one that is killed.
    losses = ["a worker was lost (worker 1 of 2", *["the workers' meeting point"] * bool(server)]
    assert any(f"resuming from the checkpoint after: {loss}" in printed for loss in losses)
    assert printed.count("training the same model on") == printed.count("same model on 2")
    assert "the same bits: True" in printed

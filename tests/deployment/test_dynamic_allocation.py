"""A fit on executors that come on demand, one of which is killed."""

import sys

import pytest

from tests.deployment.support import call


@pytest.mark.slow
def test_a_fit_loses_an_executor_and_ends_with_the_same_bits(tmp_path):
    printed = call(sys.executable, "-m", "tests.deployment.dynamic_job", tmp_path)
    assert "numWorkers is 3, but 2 arrived" in printed
    assert "resuming from the checkpoint after: a worker was lost (worker 1 of 2" in printed
    assert "the same bits: True" in printed

"""Lost and frozen processes. Executors are killed only where they are not the driver's JVM."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparknorm import nn
from sparknorm.errors import CommunicationError, SparknormWarning
from sparknorm.spark import fit_statistics, module_udf
from sparknorm.spark.training import cluster
from tests.optim.support import assert_same_weights, mlp
from tests.spark.support import column, table
from tests.spark.test_training import X, Y, classifier, on_arrays, saboteur


def executor_killer():
    """A function for a task, which is nested so that executors need not import the tests."""

    def kill():
        daemon = Path(f"/proc/{os.getppid()}/stat").read_text()
        os.kill(int(daemon.rpartition(")")[2].split()[1]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    return kill


@pytest.fixture
def kill_executor(spark):
    if cluster.in_one_jvm(spark):
        pytest.skip("needs executors in their own processes: make test-clusters")

    yield executor_killer()
    assert cluster.settled_slots(spark, 4) > 0


@pytest.mark.killed_executor
def test_an_executor_killed_during_statistics_and_transform(spark, kill_executor, tmp_path):
    marker = tmp_path / "struck"

    class KillsOnce(nn.Module):
        def apply(self, x, ctx):
            if (x == 70).any() and not marker.exists():
                marker.touch()
                kill_executor()
            return x, None

    df, values = spark.range(100, numPartitions=8), np.arange(100)
    fitted = fit_statistics(nn.Sequential(KillsOnce(), nn.BatchNorm(1, eps=0)), df, "id")
    marker.unlink()
    out = column(df.withColumn("y", module_udf(fitted)("id")))
    assert marker.exists()
    assert_allclose(out[:, 0], (values - values.mean()) / values.std(ddof=1), rtol=1e-14)


@pytest.mark.killed_executor
def test_an_executor_killed_during_training(spark, kill_executor, tmp_path):
    net = mlp().add(saboteur(tmp_path / "struck", kill_executor))
    with pytest.warns(SparknormWarning, match=r"resuming .* was lost \(worker \d of 2"):
        model = classifier(net, checkpointDir=tmp_path).fit(table(spark, X, label=Y))
    assert_same_weights(model.module, on_arrays(net).module)


@pytest.mark.slow
def test_a_frozen_worker_is_named_within_the_timeout(spark, tmp_path):
    marker, df = tmp_path / "struck", table(spark, X, label=Y)
    net = mlp().add(saboteur(marker, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
    classifier(mlp()).fit(df)  # Loads the kernels, so that a short timeout is enough.
    with pytest.raises(CommunicationError, match="heard nothing from worker 1 at tcp://"):
        classifier(net, timeout=10).fit(df)
    assert_same_weights(classifier(net, numWorkers=4).fit(df).module, on_arrays(net).module)

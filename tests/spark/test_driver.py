"""What a fit owes its caller: progress, Ctrl-C, plain errors, and a start on any platform."""

import signal
import threading
from types import SimpleNamespace

import pandas as pd
import pytest

from sparknorm import nn
from sparknorm.errors import ConfigError, DataError
from sparknorm.ml import (
    BatchNormEstimator,
    ModuleTransformer,
    NNClassificationModel,
    NNClassifier,
    NNRegressionModel,
    NNRegressor,
)
from sparknorm.spark import fit_statistics
from sparknorm.spark.platform.remote_errors import plain_errors, sql_error
from sparknorm.spark.training import cluster, slots
from sparknorm.spark.training.failures import explained
from tests.deployment.support import wait_for
from tests.spark.support import is_classic, setting, table
from tests.spark.test_training import X, Y, classifier


@pytest.fixture
def df(spark):
    return table(spark, X, label=Y)


@pytest.mark.parametrize("address", ["127.0.0.1", None], ids=["live", "out of reach"])
@pytest.mark.oldest
@pytest.mark.connect
def test_each_epoch_is_reported_once_on_the_callers_thread(df, address, monkeypatch):
    monkeypatch.setattr(cluster, "driver_address", lambda spark, local: address)
    reports = []

    def note(record):
        if record["step"] % 10 == 0:
            reports.append((threading.current_thread(), record["epoch"], record["total_steps"]))

    classifier(nn.Linear(4, 3), numWorkers=1).setProgressCallback(note).fit(df)
    assert reports == [(threading.current_thread(), epoch, 20) for epoch in (1, 2)]


@pytest.mark.oldest
@pytest.mark.connect
def test_ctrl_c_cancels_the_job(spark, df, tmp_path):
    endless = classifier(nn.Linear(4, 3), numWorkers=1, maxEpochs=10**6, checkpointDir=tmp_path)

    def interrupt():
        wait_for(lambda: any(tmp_path.rglob("*.safetensors")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # This is a notebook's handler. PySpark's own would cancel every job of the application.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            endless.fit(df)
    finally:
        signal.signal(signal.SIGINT, before)
    if is_classic(spark):
        wait_for(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds(), 60)
    else:
        assert spark.interruptAll() == []


@pytest.mark.oldest
@pytest.mark.connect
def test_an_executors_error_keeps_all_its_lines(spark):
    message = "the rows were:\n  first\n\n  second"

    class Complains(nn.Module):
        def apply(self, x, ctx):
            if len(x):
                raise DataError(message)
            return x, None

    with pytest.raises(DataError) as in_python:
        fit_statistics(nn.Sequential(Complains(), nn.BatchNorm(1)), spark.range(1, 2, 1, 1), "id")
    with pytest.raises(DataError) as in_sql, plain_errors():
        spark.range(1, numPartitions=1).select(sql_error(message)).collect()
    assert [str(in_python.value), str(in_sql.value)] == [message, message]


def test_a_lost_lone_worker_is_named_by_its_host():
    failure = RuntimeError(
        "Task 0 in stage 3.0 failed 4 times, most recent failure: Lost task 0.3 in stage 3.0 "
        "(TID 9) (node7 executor 2): ExecutorLostFailure (executor 2 exited)\nDriver stacktrace:"
    )
    assert str(explained(failure, 1)) == (
        "a worker was lost (on node7, executor 2): ExecutorLostFailure (executor 2 exited)"
    )


@pytest.mark.slow
@pytest.mark.connect
def test_slots_are_counted_without_the_scheduler(spark, monkeypatch):
    monkeypatch.setattr(slots, "task_slots", lambda spark: None)
    assert slots.slots(spark) == 4
    with setting(spark, "spark.sql.leafNodeDefaultParallelism", "50"):
        # Tasks that start far apart are not seen together, which only lowers the count.
        assert 2 <= slots.slots(spark, enough=5) <= 4


@pytest.mark.parametrize(
    "settings", [{"spark.task.cpus": "0.5"}, {"spark.default.parallelism": "200"}, None]
)
def test_unusual_or_hidden_settings_lead_to_a_trial(settings, monkeypatch):
    monkeypatch.setattr(slots, "_seen_together", lambda spark, tasks: min(tasks, 11))
    session = SimpleNamespace(conf=settings)
    assert [slots.slots(session), slots.slots(session, enough=6)] == [11, 6]


def test_a_platform_that_hides_its_settings_gets_encryption_and_late_reports():
    session = SimpleNamespace(conf=None, sparkContext=object())
    network = cluster.network_of(session, 1)
    assert network.credentials.encrypt
    assert network.driver_host is None


@pytest.mark.parametrize(
    ("given", "meant"),
    [("maxIter", "maxEpochs"), ("max_iter", "maxEpochs"), ("stepSize", "learningRate")],
)
def test_another_librarys_name_for_a_param_gets_ours(given, meant):
    with pytest.raises(ConfigError, match=f"did you mean '{meant}'"):
        NNClassifier(**{given: 3})


@pytest.mark.parametrize("kind", [NNClassifier, NNRegressor])
def test_a_bad_param_names_its_stage_however_it_is_set(kind):
    stage, expected = kind(), f"^{kind.__name__}: batchSize must be"
    with pytest.raises(ConfigError, match=expected):
        kind(batchSize=0)
    with pytest.raises(ConfigError, match=expected):
        stage.copy({stage.batchSize: 0})


@pytest.mark.parametrize(
    ("stage", "method"),
    [(kind, "fit") for kind in (NNClassifier, NNRegressor, BatchNormEstimator)]
    + [
        (kind, "transform")
        for kind in (NNClassificationModel, NNRegressionModel, ModuleTransformer)
    ],
)
def test_a_pandas_frame_is_refused_by_name(stage, method):
    expected = f"^{stage.__name__}.{method} takes a Spark DataFrame, not a pandas DataFrame; make"
    with pytest.raises(ConfigError, match=expected):
        getattr(stage(module=nn.Linear(1, 2)), method)(pd.DataFrame({"features": [1.0]}))

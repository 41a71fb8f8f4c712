import sys
import threading
from types import SimpleNamespace

import pytest

from sparknorm.errors import SparknormWarning
from sparknorm.optim.fitting import reporting

EPOCHS = [{"epoch": epoch, "loss": 1 / epoch, "total_steps": 3} for epoch in (1, 2, 3)]


def mlflow_with(log_batch):
    return SimpleNamespace(
        active_run=lambda: SimpleNamespace(info=SimpleNamespace(run_id="run")),
        MlflowClient=lambda: SimpleNamespace(log_batch=log_batch),
        entities=SimpleNamespace(Metric=lambda *fields: fields),
    )


def report_all():
    seen = []
    with reporting.reporters(seen.append) as report:
        for record in EPOCHS:
            report(record)
    assert seen == EPOCHS


def test_a_hanging_mlflow_server_does_not_stop_the_fit(monkeypatch):
    released = threading.Event()
    monkeypatch.setitem(sys.modules, "mlflow", mlflow_with(lambda *_, **__: released.wait(60)))
    monkeypatch.setattr(reporting, "_SECONDS_FOR_MLFLOW", 0.05)
    with pytest.warns(SparknormWarning, match="MLflow: its server did not answer"):
        report_all()
    released.set()


def test_a_failing_mlflow_server_does_not_stop_the_fit(monkeypatch):
    def refuse(*_, **__):
        raise OSError("disk full")

    monkeypatch.setitem(sys.modules, "mlflow", mlflow_with(refuse))
    with pytest.warns(SparknormWarning, match="MLflow: disk full"):
        report_all()


@pytest.mark.slow
def test_each_epoch_reaches_the_active_run(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        with mlflow.start_run(experiment_id="0") as run:
            report_all()
        curve = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    finally:
        mlflow.set_tracking_uri(None)
    assert sorted((point.step, point.value) for point in curve) == [(1, 1), (2, 1 / 2), (3, 1 / 3)]

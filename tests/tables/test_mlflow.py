import json

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import nn, optim
from sparknorm.ml import NNClassificationModel
from tests.models.support import loans
from tests.spark.support import needs_classic
from tests.tables.support import mixed, small_net

mlflow = pytest.importorskip("mlflow")
OPTIONS = {"optimizer": optim.Adam(0.01), "criterion": nn.CrossEntropy(), "max_epochs": 3}


@pytest.fixture(scope="module")
def frame():
    return mixed()[["size", "town", "day", "is_new", "note", "label"]]


@pytest.fixture
def saved(frame, tmp_path, monkeypatch):
    from sparknorm.formats import mlflow as tracking

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    net = optim.fit(small_net(), frame.drop(columns="label"), frame.label, **OPTIONS).module
    stage = NNClassificationModel(module=net, threshold=0.3)
    tracking.save(stage, tmp_path / "model")
    return str(tmp_path / "model"), stage.predict(frame)


def test_the_model_takes_raw_columns_in_process_and_as_json(saved, frame):
    from mlflow.pyfunc import scoring_server

    model, expected = mlflow.pyfunc.load_model(saved[0]), saved[1]
    found = model.predict(frame)
    assert found.predictedLabel.tolist() == expected.predictedLabel.tolist()
    np.testing.assert_array_equal(found.probability.tolist(), np.stack(expected.probability))
    body = json.dumps({"dataframe_records": frame.to_dict("records")}, default=str)
    answer = scoring_server.invocations(
        body, "application/json", model, model.metadata.get_input_schema()
    )
    assert json.loads(answer.response)["predictions"] == found.to_dict("records")


@pytest.mark.slow
def test_the_model_takes_raw_columns_as_a_spark_udf(saved, frame, spark):
    needs_classic(spark)
    schema = "size double, town string, day date, is_new boolean, note string, label string"
    df = spark.createDataFrame(frame.to_numpy().tolist(), schema).coalesce(1)
    found = (
        df.select(mlflow.pyfunc.spark_udf(spark, saved[0])().alias("y")).select("y.*").toPandas()
    )
    assert found.predictedLabel.tolist() == saved[1].predictedLabel.tolist()
    np.testing.assert_array_equal(np.stack(found.probability), np.stack(saved[1].probability))


@pytest.mark.parametrize("label", ["repaid", "amount", "grade"])
def test_a_few_rows_give_what_they_give_among_many(label):
    from sparknorm.formats.mlflow_frames import FramePyfunc

    rows = loans().assign(amount=np.arange(120) / 7, grade=[10, 20, 30] * 40, id=2**60)
    options = {"features_cols": ["years", "town"], "handle_invalid": "skip", "max_epochs": 1}
    served = FramePyfunc(sparknorm.fit(rows, label, **options))
    rows = rows.set_index(rows.index * 2).astype({"town": "category"})
    pd.testing.assert_frame_equal(
        served.predict(rows[3:6]), served.predict(rows)[3:6], check_exact=True
    )
    rows["years"] = rows["years"].astype(str).mask(rows.index == 8, "many")
    assert repr(served.predict(rows[3:6]).to_dict()) == repr(served.predict(rows)[3:6].to_dict())

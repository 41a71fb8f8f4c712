import json

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import DataError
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


@pytest.fixture(scope="module")
def with_ids(tmp_path_factory):
    from sparknorm.formats import mlflow as tracking

    rows = loans()[["town", "repaid"]].assign(
        code=pd.array([None, 2**60 + 1, 2**60 + 2, 2**60 + 3] * 30, "Int64"),
        wait=pd.to_timedelta([1, 30, 2] * 40, "h"),
    )
    model, path = sparknorm.fit(rows, "repaid", max_epochs=1), tmp_path_factory.mktemp("ids")
    tracking.save(model, path)
    return model, mlflow.pyfunc.load_model(path), rows.drop(columns="repaid")


@pytest.mark.parametrize("count", [4, 12])
def test_each_form_of_request_keeps_large_integers_and_durations(with_ids, count):
    from mlflow.pyfunc import scoring_server

    model, served, rows = with_ids
    rows = rows[:count].assign(town=rows.town.mask(rows.index == 1))
    expected = np.stack(model.predict(rows).probability).tolist()
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    columns = {name: [row[name] for row in records] for name in rows}
    sparse = [{key: value for key, value in row.items() if value is not None} for row in records]
    bodies = [{"inputs": records}, {"inputs": columns}, {"instances": sparse}]
    requests = [(json.dumps(body), "application/json") for body in bodies]
    for request in *requests, (rows.to_csv(index=False), "text/csv"):
        answer = scoring_server.invocations(*request, served, served.metadata.get_input_schema())
        found = json.loads(answer.response)["predictions"]
        assert [row["probability"] for row in found] == expected
    assert served.predict(records).probability.tolist() == expected


def test_a_spark_udf_refuses_integers_that_spark_has_rounded(with_ids, monkeypatch):
    monkeypatch.setattr("sparknorm.formats.mlflow_frames._zone_of_spark_udf", lambda: "UTC")
    model, served, rows = with_ids
    with pytest.raises(DataError, match="'code' has nulls and large integers"):
        served.predict(rows.astype({"code": float}))
    found = served.predict(rows.astype({"code": "string"})).probability.tolist()
    assert found == np.stack(model.predict(rows).probability).tolist()

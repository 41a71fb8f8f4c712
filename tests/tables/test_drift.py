import numpy as np
import pandas as pd
import pytest

from sparknorm import nn, optim
from sparknorm.frames.drift import drift_report
from sparknorm.ml import NNRegressionModel


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    size, age = rng.normal(50, 5, (2, 400))
    return pd.DataFrame({"size": size, "age": age, "town": rng.choice(["a", "b", "c"], 400)})


@pytest.fixture(scope="module")
def net(frame):
    net = nn.Sequential(nn.TableEncoder({"age": "scaled"}), nn.Linear(None, 1))
    options = {"optimizer": optim.SGD(0.01), "criterion": nn.MSE(), "max_steps": 1}
    return optim.fit(net, frame, np.zeros((400, 1)), **options).module


def moved(frame):
    towns = np.where(frame.index < 100, "new", np.where(frame.index < 200, None, frame.town))
    return frame.assign(size=frame["size"] + 10, town=towns)


def test_a_model_with_an_encoder_reports_its_drift(spark, frame, net):
    model = NNRegressionModel(module=net)
    same, other = (
        {row.column: row for row in model.drift(spark.createDataFrame(rows).coalesce(2)).collect()}
        for rows in (frame, moved(frame))
    )
    assert same["size"][1:] == pytest.approx((400, 0, 1, 0, 0, 0, None))
    assert (same["town"].psi, same["town"].unseen_share) == (0, 0)
    assert (same["age"].mean_shift, same["age"].psi) == (0, 0)
    assert other["size"].mean_shift == pytest.approx(10 / frame["size"].std(ddof=0))
    assert min(other["size"].psi, other["town"].psi) > 1
    assert (other["town"].null_share, other["town"].unseen_share) == (1 / 4, 1 / 3)
    in_memory = drift_report(net, moved(frame))
    on_spark = pd.DataFrame([row.asDict() for row in other.values()])
    pd.testing.assert_frame_equal(on_spark, in_memory, check_exact=True)

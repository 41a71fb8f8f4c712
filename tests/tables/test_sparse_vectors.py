import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from sparknorm import nn, optim
from sparknorm.core.signature import object_array
from sparknorm.errors import DataError
from sparknorm.ml import NNClassifier
from sparknorm.nn.layers.sparse_linear import taking_entries, taking_rows
from sparknorm.spark.platform.remote_errors import plain_errors


def entries(x):
    return object_array(
        [np.column_stack([np.flatnonzero(row), row[row != 0]]).astype(x.dtype) for row in x]
    )


@pytest.mark.parametrize("share", [0.0005, 0.03, 0.5])
def test_entries_give_the_bits_of_dense_rows(share, rng):
    x = (rng.normal(size=(40, 3000)) * (rng.random((40, 3000)) < share)).astype(np.float32)
    net, labels = nn.Sequential(nn.Linear(3000, 5), nn.ReLU()), rng.integers(5, size=40)
    np.testing.assert_array_equal(taking_entries(net).predict(entries(x)), net.predict(x))
    dense, sparse = (
        optim.Trainer(m, optim.Adam(), nn.CrossEntropy()) for m in (net, taking_entries(net))
    )
    assert dense.step(x, labels) == sparse.step(entries(x), labels)
    assert taking_rows(sparse.module) == dense.module


@pytest.mark.slow
def test_wide_vectors_train_and_score_without_being_made_dense(spark):
    size = 2**20  # As dense rows these would be 4 GiB.
    rows = [(Vectors.sparse(size, {i % 2: 1.0, 999 * i + 2: 0.5}), i % 2) for i in range(1000)]
    df = spark.createDataFrame(rows, ["features", "label"]).coalesce(1)
    estimator = NNClassifier(module=nn.Linear(None, 2), learningRate=0.1, maxEpochs=1)
    model = estimator.setMemoryBudgetMB(1).fit(df)
    assert type(model.module) is nn.Linear
    assert model.transform(df).where("prediction != label").count() == 0
    wrong = spark.createDataFrame([(Vectors.dense([1.0]),)], ["features"]).coalesce(1)
    with pytest.raises(DataError, match="length 1, where 1048576"), plain_errors():
        model.transform(wrong).collect()

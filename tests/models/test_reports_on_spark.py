"""A stage's report equals its model's, and its SQL function gives what it transforms."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import nn
from sparknorm.errors import DataError
from sparknorm.ml import ModuleTransformer, NNClassifier, as_stage
from sparknorm.models.tasks import Regression
from tests.models.support import loans
from tests.models.test_evaluation import classifier, passing_on, table
from tests.spark.support import setting

pytestmark = [pytest.mark.oldest, pytest.mark.connect]


def test_a_classifier_of_a_table_has_one_report(spark):
    model = sparknorm.fit(loans(), label="repaid", max_epochs=2)
    frame = loans(seed=1)
    frame.loc[3:4, "repaid"] = None, "later"
    stage = as_stage(model)
    df = stage.transform(spark.createDataFrame(frame).repartition(3))
    assert stage.setParams(probabilityCol="").evaluate(df) == model.evaluate(frame)
    with pytest.raises(DataError, match="no row has both"):
        stage.evaluate(df.limit(0))


@pytest.mark.parametrize("is_regressor", [False, True])
def test_nets_of_arrays_have_one_report(is_regressor, spark, rng):
    x = rng.normal(size=(3000, 3))
    labels = (x + rng.normal(size=x.shape)).tolist() if is_regressor else rng.integers(3, size=3000)
    rows = table(x, labels)
    df = spark.createDataFrame(rows.to_pylist()).repartition(3)
    model = classifier()
    if is_regressor:
        model = passing_on(Regression(prediction_type="vector"))
        df = df.withColumn("label", array_to_vector("label"))
    assert as_stage(model).evaluate(df) == model.evaluate(rows)


def test_a_registered_model_gives_the_bits_of_transform(spark, tmp_path):
    start = datetime(2024, 1, 1, tzinfo=UTC)
    rows = [
        (i, None if i == 7 else years, town, start + timedelta(hours=37 * i), repaid)
        for i, (years, town, repaid) in enumerate(loans().itertuples(index=False))
    ]
    df = spark.createDataFrame(rows, "id int, years double, town string, at timestamp, y string")
    with setting(spark, "spark.sql.session.timeZone", "Asia/Kolkata"):
        fitted = NNClassifier(labelCol="y", maxEpochs=1).fit(df.drop("id"))
        others = array_to_vector(sf.array("id")).alias("v"), sf.create_map("id", "y").alias("m")
        shuffled = df.select(*others, "y", "at", sf.col("town").alias("TOWN"), "years", "id")
        shuffled.write.parquet(str(tmp_path / "rows"))
        spark.read.parquet(str(tmp_path / "rows")).createOrReplaceTempView("customers")
        fitted.register("it's a; score")
        call = "SELECT id, `it's a; score`(struct({})) AS s FROM customers"
        found = spark.sql(call.format("*")).select("id", "s.*")
        vectors = {name: vector_to_array(sf.col(name)) for name in ("rawPrediction", "probability")}
        expected = fitted.transform(df).withColumns(vectors).drop(*df.columns[1:])
        assert found.columns == expected.columns
        assert sorted(found.collect()) == sorted(expected.collect())
        unlabelled = spark.sql(call.format("years, town, at")).first().s
        assert unlabelled.labelIndex is None
        with pytest.raises(Exception, match="no field 'town'"):
            spark.sql(call.format("years, at")).collect()


def test_a_registered_net_of_vectors_gives_nulls_for_an_invalid_row(spark):
    net = nn.Sequential(nn.Linear(2, 3), nn.Softmax())
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), Vectors.dense(np.nan, 1), None]
    df = spark.createDataFrame(list(enumerate(vectors)), ["id", "x"]).coalesce(1)
    df.createOrReplaceTempView("points")
    for options in {"outputType": "array"}, {"topK": 2}:
        stage = ModuleTransformer(module=net, inputCol="x", handleInvalid="skip", **options)
        stage.register("embed", spark)
        found = spark.sql("SELECT id, embed(struct(*)).output FROM points").collect()
        valid = stage.transform(df).drop("x").collect()
        assert sorted(found) == [*sorted(valid), (2, None), (3, None)]

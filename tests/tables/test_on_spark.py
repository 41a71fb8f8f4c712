import warnings

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import functions as sf

from sparknorm import nn, optim
from sparknorm.errors import ConfigError, DataError, SchemaError, SparknormWarning
from sparknorm.ml import ModuleTransformer, NNClassificationModel, NNClassifier, NNRegressor
from tests.spark.support import no_jobs, setting
from tests.tables.support import SCHEMA, mixed, small_net


def on_spark(spark, frame):
    rows = [
        [cell.to_pydatetime() if isinstance(cell, pd.Timestamp) else cell for cell in row]
        for row in frame.to_numpy()
    ]
    return spark.createDataFrame(rows, SCHEMA).coalesce(1).cache()


@pytest.fixture(scope="module")
def df(spark):
    return on_spark(spark, mixed())


@pytest.fixture(scope="module")
def model(df):
    return NNClassifier().fit(df)


@pytest.mark.oldest
@pytest.mark.connect
def test_the_defaults_learn_a_raw_table(model):
    scored = model.predict(mixed(seed=1))
    assert model.labels == ["no", "yes"]
    assert (scored.predictedLabel == scored.label).mean() > 0.75
    assert "  town     4 categories; 2.5% null\n" in model.summary()


def test_a_fit_ignores_the_split_and_the_time_zone_and_equals_one_on_pandas(df, spark):
    net, frame = small_net(), mixed()
    options = {"optimizer": optim.Adam(0.01), "criterion": nn.CrossEntropy()}
    local = optim.fit(
        net,
        frame.drop(columns="label"),
        frame.label,
        validation_fraction=0.2,
        patience=5,
        **options,
    )
    estimator = NNClassifier(module=net, validationFraction=0.2, numWorkers=2, **options)
    with setting(spark, "spark.sql.session.timeZone", "America/Los_Angeles"):
        model = estimator.fit(df.repartition(3))
    assert model.module.fingerprint() == local.module.fingerprint()


@pytest.mark.parametrize("route", ["auto", "pandas"])
def test_spark_and_pandas_score_to_the_same_bits(model, df, spark, route):
    with no_jobs(spark):
        expected = model.predict(mixed())
    with setting(spark, "spark.sql.session.timeZone", "America/Los_Angeles"):
        scored = model.copy({model.route: route}).transform(df)
        rows = scored.select("probability", "predictedLabel", "labelIndex").collect()
    assert scored.columns == list(expected)
    np.testing.assert_array_equal(
        [row[0].toArray() for row in rows], np.stack(expected.probability)
    )
    assert [row[1:] for row in rows] == list(
        zip(expected.predictedLabel, expected.labelIndex, strict=True)
    )


def test_a_saved_stage_keeps_its_encoder_and_a_transformer_needs_no_columns(model, df, tmp_path):
    model.save(str(tmp_path / "model"))
    loaded = NNClassificationModel.load(str(tmp_path / "model"))
    assert (loaded.module, loaded.summary()) == (model.module, model.summary())
    encoded = ModuleTransformer(module=loaded.module[0]).transform(df).select("output").first()[0]
    assert encoded == model.module[0].predict(mixed()[:1])[0].tolist()


def test_a_regressor_predicts_in_the_units_of_its_label(spark, rng):
    x = rng.uniform(size=300)
    rows = [
        (i, Vectors.sparse(10**6, {i % 3: 1.0}), float(v), [1e12 + 10 * float(v), 1e-3 * (i % 3)])
        for i, v in enumerate(x)
    ]
    df = spark.createDataFrame(rows, ["id", "v", "x", "label"]).coalesce(1)
    with pytest.warns(SparknormWarning, match="left out of the model: 'id'"):
        model = NNRegressor().fit(df)
    scored = model.transform(df).toPandas()
    errors = np.stack(scored.prediction) - np.stack(scored.label)
    assert (np.sqrt((errors**2).mean(axis=0)) < 0.25 * np.stack(scored.label).std(axis=0)).all()


def test_a_net_of_one_s_own_is_warned_of_columns_far_from_unit_scale(spark):
    df = spark.range(20, numPartitions=1).selectExpr("id / 9 a", "id * 1e3 b", "id * 1e-6 label")
    with pytest.warns(SparknormWarning) as caught:
        NNRegressor(module=nn.Linear(2, 1), featuresCols=["a", "b"], maxEpochs=1).fit(df)
    features, target = (str(w.message) for w in caught if w.category is SparknormWarning)
    assert "learning: 'b' (about 1.1e+04);" in features
    assert "learning: 'label' (about 1.1e-05);" in target


def test_what_cannot_work_is_refused_before_any_job(df, spark):
    with no_jobs(spark):
        with pytest.raises(SchemaError, match="'m' has the type map<int,int>, which a TableEnc"):
            NNClassifier().fit(df.withColumn("m", sf.create_map(sf.lit(1), sf.lit(1))))
        with pytest.raises(SchemaError, match="no column 'lable'"):
            NNClassifier(labelCol="lable").fit(df)
        with pytest.raises(ConfigError, match="cannot be one of the features"):
            NNClassifier(featuresCols=["size", "LABEL"]).fit(df)
    with pytest.raises(DataError, match="holds only the label 'no'"):
        NNClassifier().fit(df.where("label = 'no'"))


@pytest.mark.slow
def test_a_cross_validator_tunes_on_text_labels(df):
    estimator = NNClassifier(featuresCols=["size", "town", "note"])
    grid = [{estimator.learningRate: rate} for rate in (0.0, 0.01)]
    evaluator = BinaryClassificationEvaluator(labelCol="labelIndex")
    with warnings.catch_warnings():
        warnings.simplefilter("error", SparknormWarning)
        tuned = CrossValidator(
            estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2
        ).fit(df)
    assert tuned.avgMetrics[1] > max(tuned.avgMetrics[0], 0.9)

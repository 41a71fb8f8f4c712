"""`sparknorm.fit` and the estimators give one model, and a stage gives what its model gives."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StandardScaler, StringIndexer, VectorAssembler
from pyspark.ml.tuning import CrossValidator

import sparknorm
from sparknorm import Model, nn
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError
from sparknorm.ml import ModuleTransformer, NNClassifier, NNRegressor, as_stage
from sparknorm.optim.fitting.settings import param_name
from sparknorm.spark import ImageOptions
from tests.models.support import loans
from tests.models.test_module_treatment import embedder, reviews
from tests.spark.support import needs_classic, no_jobs, setting


def weighted():
    frame = loans().assign(w=np.arange(120) % 4 / 2, held=np.arange(120) % 7 == 0)
    frame.loc[3, "repaid"] = None
    return frame.rename(columns={"repaid": "label"})


def amounts():
    frame = loans().assign(label=lambda rows: 1e4 + 300 * rows.years)
    frame.loc[5, "label"] = np.nan
    return frame


def pictures():
    files = [io.BytesIO() for _ in range(24)]
    for shade, file in enumerate(files):
        Image.new("RGB", (5, 4), (10 * shade, 0, 99)).save(file, "PNG")
    return pd.DataFrame({"file": [f.getvalue() for f in files], "label": np.arange(24) // 12})


def own_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(None, 2))


SKIP, SLOW = {"handle_invalid": "skip"}, pytest.mark.slow
MARKED = {"weight_col": "w", "validation_indicator_col": "held", "class_weights": "balanced"}
CASES = [
    pytest.param(
        NNClassifier, weighted, MARKED | SKIP, marks=[pytest.mark.oldest, pytest.mark.connect]
    ),
    pytest.param(NNRegressor, amounts, SKIP),
    pytest.param(NNClassifier, reviews, {"module": nn.TableEncoder({"ids": embedder()})}),
    pytest.param(
        NNClassifier,
        pictures,
        {"module": own_net(), "features_col": "file", "image": ImageOptions((4, 4))},
        marks=SLOW,
    ),
    pytest.param(
        NNRegressor,
        lambda: amounts().dropna().assign(label=lambda rows: [[y, -y] for y in rows.years]),
        {"module": own_net(), "features_cols": ["years", "years"]},
        marks=SLOW,
    ),
    pytest.param(
        NNClassifier,
        lambda: reviews().dropna(),
        {"module": nn.Sequential(embedder(1), nn.Linear(None, 1)), "features_col": "ids"},
        marks=SLOW,
    ),
]


@pytest.mark.parametrize(("estimator", "table", "options"), CASES)
def test_a_frame_and_a_cluster_give_the_same_model(spark, estimator, table, options):
    frame, options = table(), options | {"max_epochs": 2, "batch_size": 32}
    local = sparknorm.fit(frame, **options)
    df = spark.createDataFrame(frame.to_dict("records")).repartition(2)
    fitted = estimator(**{param_name(name): value for name, value in options.items()}).fit(df)
    assert fitted.model.fingerprint() == local.fingerprint()
    with no_jobs(spark):
        stage = as_stage(local)
        assert stage.model.fingerprint() == local.fingerprint()
        assert sorted(stage.transform(df).columns) == sorted(local.predict(frame))


def test_a_stage_keeps_its_model_through_a_saved_folder(spark, tmp_path):
    frame = loans().assign(repaid=lambda rows: 1 + (rows.repaid == "yes"))
    model = sparknorm.fit(frame, "repaid", threshold=0.3, probability_col="p", max_epochs=2)
    as_stage(model).save(str(tmp_path / "stage"))
    loaded = Model.load(tmp_path / "stage")
    assert (loaded.fingerprint(), loaded.history) == (model.fingerprint(), model.history)
    scored = as_stage(loaded).transform(spark.createDataFrame(frame).coalesce(1)).toPandas()
    expected = model.predict(frame)
    assert scored.prediction.tolist() == expected.prediction.tolist()
    np.testing.assert_array_equal([p.toArray() for p in scored.p], np.stack(expected.p))


@pytest.mark.parametrize(
    "params", [{}, {"outputCols": ["a", "b", "c"], "handleInvalid": "skip"}, {"topK": 2}]
)
def test_the_model_of_a_transformer_gives_its_columns(spark, params):
    net, frame = nn.Linear(1, 3), loans(5)[["years"]]
    net.class_names = ["x", "y", "z"]
    stage = ModuleTransformer(module=net, inputCol="years", **params)
    rows = stage.transform(spark.createDataFrame(frame).coalesce(1)).collect()
    found = stage.model.predict(frame).map(lambda v: v.tolist() if hasattr(v, "tolist") else v)
    assert found.to_dict("records") == [row.asDict(recursive=True) for row in rows]


def test_times_that_to_pandas_gives_without_their_zone_keep_their_instant(spark):
    frame = loans().assign(seen=pd.date_range("2024-01-01", periods=120, freq="7h", tz="UTC"))
    with setting(spark, "spark.sql.session.timeZone", "Asia/Tokyo"):
        df = spark.createDataFrame(frame).coalesce(1)
        fitted, naive = NNClassifier(labelCol="repaid", maxEpochs=1).fit(df), df.toPandas()
        from_stage = fitted.predict(naive)
    expected = np.stack(fitted.model.predict(frame).probability)
    np.testing.assert_array_equal(np.stack(from_stage.probability), expected)
    np.testing.assert_array_equal(np.stack(fitted.model.predict(naive).probability), expected)
    assert fitted.model.fingerprint() == sparknorm.fit(frame, "repaid", max_epochs=1).fingerprint()


@pytest.mark.parametrize(
    ("assembles", "expected"), [(True, ("features",)), (False, ("town", "years"))]
)
def test_the_text_that_a_label_was_indexed_from_is_no_feature(spark, assembles, expected):
    needs_classic(spark)
    stages = [StringIndexer(inputCol="repaid", outputCol="label")]
    if assembles:
        stages += [
            VectorAssembler(inputCols=["years"], outputCol="assembled"),
            StandardScaler(inputCol="assembled", outputCol="features"),
        ]
    pipeline = Pipeline(stages=[*stages, NNClassifier(maxEpochs=1)])
    fitted = pipeline.fit(spark.createDataFrame(loans()).coalesce(1)).stages[-1]
    assert table_columns(fitted.module) == expected


@pytest.mark.slow
def test_the_fold_column_of_a_cross_validator_is_no_feature(spark):
    df = spark.createDataFrame(loans().assign(Fold=np.arange(120) % 2)).coalesce(1)
    tuner = CrossValidator(
        estimator=Pipeline(stages=[NNClassifier(labelCol="repaid", maxEpochs=1)]),
        estimatorParamMaps=[{}],
        evaluator=BinaryClassificationEvaluator(labelCol="labelIndex"),
        numFolds=2,
        foldCol="Fold",
        collectSubModels=True,
    ).fit(df)
    for pipeline in tuner.bestModel, tuner.subModels[0][0]:
        assert table_columns(pipeline.stages[0].module) == ("town", "years")


def test_each_kind_of_frame_is_sent_to_its_own_method(spark):
    with pytest.raises(
        ConfigError, match=r"not a Spark DataFrame; use as_stage\(model\).transform"
    ):
        Model(nn.ReLU()).predict(spark.range(1))
    with pytest.raises(ConfigError, match="use NNClassifier or NNRegressor"):
        sparknorm.fit(spark.range(1))

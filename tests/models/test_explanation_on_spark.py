"""A stage explains a DataFrame as its model does a frame."""

import pytest
from pyspark.sql import functions as sf

import sparknorm
from sparknorm.errors import DataError, SchemaError
from sparknorm.ml import as_stage
from tests.models.support import loans

pytestmark = [pytest.mark.oldest, pytest.mark.connect]


def test_explanations_and_importances_are_equal(spark, tmp_path):
    def with_notes(frame):
        return frame.assign(**{"it's a note": frame.town + " at " + frame.years.astype(str)})

    model = sparknorm.fit(with_notes(loans()), label="repaid", max_epochs=2)
    frame = with_notes(loans(12, seed=1)).assign(id=range(12))
    stage, df = as_stage(model), spark.createDataFrame(frame).repartition(3)
    found, expected = stage.explain(df, topK=2), model.explain(frame, top_k=2)
    assert found.columns == list(expected)
    rows = [row.asDict(recursive=True) for row in sorted(found.collect(), key=lambda row: row.id)]
    for name in ("prediction", "base", "contributions", "reasons"):
        assert [row[name] for row in rows] == expected[name].tolist()
    assert stage.importance(df.drop("repaid")).equals(model.importance(frame))
    as_text = df.withColumn("years", sf.when(df.id > 0, df.years.cast("string")).otherwise("many"))
    kept = stage.copy().setParams(handleInvalid="keep").explain(as_text).where("id = 0").first()
    assert kept.base is kept.contributions is kept.reasons is None
    with pytest.raises(SchemaError, match="'base' already exists"):
        stage.explain(df.withColumnRenamed("id", "base"))
    stream = spark.readStream.schema(df.schema).parquet(str(tmp_path))
    assert stage.explain(stream).isStreaming
    with pytest.raises(DataError, match="with an end"):
        stage.importance(stream)

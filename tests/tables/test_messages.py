import pytest

from sparknorm.cli.job.choosing import chosen_label
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.ml.frames import checked_frame


def test_a_missing_label_names_its_flag():
    assert chosen_label("sex", ["mass", "Sex"]) == ["Sex"]
    with pytest.raises(SchemaError, match="no column 'label' for --label; choose from mass, Sex"):
        chosen_label("label", ["mass", "Sex"])


def test_predict_tells_a_spark_frame_from_a_pandas_one(spark):
    with pytest.raises(ConfigError, match="not a Spark DataFrame; use transform"):
        checked_frame(spark.range(1), "predict")

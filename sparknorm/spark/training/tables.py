"""Fitting a TableEncoder to a DataFrame, and coding that DataFrame's rows for the training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame

from sparknorm.frames.outputs import Output
from sparknorm.frames.scorer import column_per_tensor
from sparknorm.nn import TableEncoder
from sparknorm.spark.columns.sources import Source, find, scratch_name
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.scoring.transform import add_columns
from sparknorm.spark.statistics.profiles import profiles_of
from sparknorm.spark.training.driver import validation_marks


def fit_encoder(encoder: TableEncoder, df: DataFrame, names: Sequence[str], seed: int) -> None:
    """Fit `encoder` to these columns, in one pass."""
    encoder.fit_columns(names, partial(profiles_of, df), seed)


def training_rows(df: DataFrame, label: str, validation: str | None) -> DataFrame:
    """Those that have a label, and are not marked for validation."""
    return df.where(find(df, label)[0].isNotNull() & ~validation_marks(df, validation))


def with_codes(df: DataFrame, encoder: TableEncoder, route: str) -> tuple[DataFrame, Source]:
    """`df` with a further column for the encoder's codes, and that column as a net's input."""
    coder, name = encoder.coder(), scratch_name()
    output = Output(name, "array<float>" if coder.dtype == "float32" else "array<double>")
    source = table_source(df, encoder.columns)
    coded = add_columns(
        df, coder, source, [output], column_per_tensor, skip=False, route=route, engine=None
    )
    codes = Source.of(coded, name, wanted=coder.output_type(source.input_types))
    return coded, replace(codes, spec=replace(codes.spec, names=source.spec.names))

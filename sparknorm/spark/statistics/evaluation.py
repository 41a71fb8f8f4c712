"""A model's report on a DataFrame."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as st

from sparknorm.errors import DataError
from sparknorm.models.evaluation.passes import Evaluation, Summarize
from sparknorm.models.evaluation.report import Report
from sparknorm.models.evaluation.sums import Sums
from sparknorm.models.model import Model
from sparknorm.models.tasks import Classification
from sparknorm.spark.columns.sources import find, vector_parts
from sparknorm.spark.scoring.routes import Batches, RoutedRows
from sparknorm.spark.scoring.transform import predictions
from sparknorm.spark.statistics.aggregation import Codec, aggregate

# Of one task's sums for a regressor, or for each class that is ranked.
_USUAL_BYTES = 128 << 10
_CODEC = Codec(Sums.pack, Sums.unpack, Sums.merged)


def evaluated(df: DataFrame, model: Model, route: str, engine: str | None) -> Report:
    """What `model.evaluate` gives for the same rows. Only sums reach the driver."""
    if df.isStreaming:
        raise DataError("evaluate needs a DataFrame with an end; use foreachBatch on a stream")
    plan = Evaluation(model.module, model.task, model.inputs)
    scored = predictions(df, replace(model, task=plan.task, inputs=plan.inputs), route, engine)
    rows = RoutedRows.of(scored, [_as_sent(scored, name) for name in (plan.label, *plan.outputs)])
    ranked = 1
    if isinstance(model.task, Classification) and model.task.binary_classes is None:
        known = scored.schema[plan.outputs[1]].metadata.get("ml_attr", {})
        ranked = min(known.get("num_attrs", 100) - 1, 100) or 1

    def summed(summarize: Summarize) -> Sums:
        found = aggregate(rows, partial(_named_sums, summarize), _CODEC, ranked * _USUAL_BYTES)
        return found.get("sums", Sums(0, 0))

    return plan.report(summed)


def _as_sent(df: DataFrame, name: str) -> Column:
    column, kind = find(df, name)
    if isinstance(kind, VectorUDT):
        return vector_parts(column)
    return column.cast("string") if isinstance(kind, st.StringType) else column


def _named_sums(summarize: Summarize, batches: Batches) -> Iterator[tuple[str, Sums]]:
    for batch in batches:
        yield "sums", summarize(batch)

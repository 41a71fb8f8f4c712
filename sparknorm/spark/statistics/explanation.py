"""A model's explanations of a DataFrame's rows, and its importances there."""

from collections.abc import Iterator
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.errors import DataError
from sparknorm.frames.scorer import ONNXRUNTIME
from sparknorm.models.explanation.importance import BUCKETS, Importance, Part, Summarize
from sparknorm.models.explanation.reasons import COLUMNS, OUTPUTS, REASON_FIELDS, Reasons
from sparknorm.models.explanation.shapley import Explainer
from sparknorm.models.model import Model
from sparknorm.spark.columns.inputs import source_for
from sparknorm.spark.columns.sources import scratch_name
from sparknorm.spark.scoring.routes import Batches, choose_rows
from sparknorm.spark.scoring.transform import add_columns, check_new_columns, predictions
from sparknorm.spark.statistics.aggregation import Codec, aggregate


def explained(df: DataFrame, model: Model, top_k: int, route: str, engine: str | None) -> DataFrame:
    """`df` with the columns that `model.explain` adds to a frame. It starts no job."""
    head = Reasons.of(model.module, model.task, top_k)
    source = source_for(model.module, df, model.inputs)
    check_new_columns(df, COLUMNS, source)
    outputs = [output._replace(name=scratch_name()) for output in OUTPUTS]
    found = add_columns(
        df,
        head.explainer.coder,
        source,
        outputs,
        head,
        skip=False,
        route=route,
        engine=None if engine == ONNXRUNTIME else engine,
    )
    base, values, top = (sf.col(output.name) for output in outputs)
    names = sf.array(*map(sf.lit, head.explainer.columns))
    column, contribution = REASON_FIELDS
    reasons = sf.transform(
        top, lambda i: sf.struct(names[i].alias(column), values[i].alias(contribution))
    )
    added = dict(zip(COLUMNS, (base, sf.map_from_arrays(names, values), reasons), strict=True))
    scored = predictions(found, model, route, engine).withColumns(added)
    return scored.drop(*(output.name for output in outputs))


class SparkImportance(Importance):
    """The importances of a DataFrame. Only counts of hashes and sums reach the driver."""

    def __init__(self, df: DataFrame, model: Model) -> None:
        if df.isStreaming:
            raise DataError(
                "importance needs a DataFrame with an end; use foreachBatch on a stream"
            )
        explainer = Explainer(model.module, model.task)
        self._rows, spec = choose_rows(df, source_for(model.module, df, model.inputs), "arrow")
        super().__init__(explainer, spec)

    def merged(self, summarize: Summarize[Part], kind: type[Part]) -> Part | None:
        codec = Codec(kind.pack, kind.unpack)
        return aggregate(self._rows, partial(_named, summarize), codec, 24 * BUCKETS).get("part")


def _named(summarize: Summarize[Part], batches: Batches) -> Iterator[tuple[str, Part]]:
    for part in summarize(column for (column,) in batches):
        yield "part", part

"""Running a net's fixed trunk over a table, ahead of the fit of the rest."""

from pyspark.sql import DataFrame

from sparknorm.core.context import arrays_in
from sparknorm.core.module import Module
from sparknorm.frames.outputs import Output, column_type
from sparknorm.frames.scorer import column_per_tensor
from sparknorm.optim.fitting.trunk import Split, may_have_trunk, split_trunk
from sparknorm.spark.columns.inputs import types_of_first_row
from sparknorm.spark.columns.sources import Source, scratch_name
from sparknorm.spark.scoring.transform import add_columns


def through_trunk(
    df: DataFrame, net: Module, features: Source, engine: str | None
) -> tuple[DataFrame, Source, Split | None]:
    """The table and the features on which to train the split's rest, or else those for `net`."""
    types = features.input_types
    if may_have_trunk(net) and any(kind.shape is None for kind in arrays_in(types)):
        types = types_of_first_row(df, features)
    if (split := split_trunk(net, types)) is None:
        return df, features, None
    floats = f"array<{features.number_type}>"
    outputs = [Output(scratch_name(), column_type(kind, floats)) for kind in split.types]
    # An invalid row gets nulls here, for which the fit then leaves it out.
    df = add_columns(
        df,
        split.trunk,
        features,
        outputs,
        column_per_tensor,
        skip=False,
        route="auto",
        engine=engine,
    )
    invalid, dtype = "error" if features.spec.strict else "skip", features.spec.dtype
    parts = [
        Source.of(df, output.name, None, None, invalid, dtype, kind)
        for output, kind in zip(outputs, split.types, strict=True)
    ]
    assert dtype is not None
    return df, Source.together(parts, dtype) if parts[1:] else parts[0], split
